"""What the build machine has: a GPU, cores and memory."""

import os
import shutil
import subprocess
from pathlib import Path

# nvcc's peak on a translation unit full of CuTe templates.
BYTES_PER_CUDA_JOB = 3 << 30

_CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def has_nvidia_gpu() -> bool:
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    # WSL has no device nodes, and a headless server creates them on first use.
    smi = shutil.which("nvidia-smi")
    if smi is None:
        return False
    listing = subprocess.run([smi, "-L"], capture_output=True, text=True, check=False)
    return listing.stdout.startswith("GPU ")


def job_count() -> int:
    """MAX_JOBS, as in PyTorch's own builds; else the cores that this process may use."""
    if requested := os.environ.get("MAX_JOBS"):
        if not requested.isdecimal() or int(requested) < 1:
            raise ValueError(f"MAX_JOBS must be a positive integer, got {requested!r}")
        return int(requested)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_memory() -> int:
    """Bytes that new processes can take on Linux, within a container's limit."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    limits = [int(fields["MemAvailable"].split()[0]) * 1024]
    for path in map(Path, _CGROUP_MEMORY_LIMITS):
        if path.exists() and (limit := path.read_text().strip()).isdecimal():
            limits.append(int(limit))
    return min(limits)


def cuda_job_count() -> int:
    return max(1, min(job_count(), free_memory() // BYTES_PER_CUDA_JOB))
