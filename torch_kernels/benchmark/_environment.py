"""What a measurement ran on."""

import importlib.metadata
import importlib.util
import platform
from pathlib import Path

import torch_kernels
from torch_kernels import _native


def cpu_name() -> str:
    # On Linux, platform.processor() gives the architecture at most.
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text(encoding="utf-8").splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def format_environment_info() -> dict[str, str]:
    """The hardware and the versions that speed depends on. It names no user, host or path."""
    gpu, torch_version = "none", "not installed"
    if importlib.util.find_spec("torch") is not None:
        import torch

        torch_version = str(torch.__version__)
        if torch.cuda.is_available():
            gpu = torch.cuda.get_device_name()
    return {
        "GPU": gpu,
        "torch": torch_version,
        "torch_kernels": torch_kernels.__version__,
        "built with CUDA": _native.cuda_version() or "no",
        "triton": _version("triton"),
        "cuda-tile": _version("cuda-tile"),
        "CPU": cpu_name(),
        "Python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
    }
