"""Decides whether to build for CUDA, and finds the toolkit."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from build_support import machine
from build_support.staging import stage

SUPPORTED_MAJOR_VERSIONS = (12, 13)
DEFAULT_CUDA_HOME = "/usr/local/cuda"

CUTLASS_REQUIREMENT = "nvidia-cutlass==4.2.0.0"
TOOLKIT_REQUIREMENT = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]==13.0.2"
_TOOLKIT_DISTRIBUTIONS = (
    "nvidia-cuda-nvcc",
    "nvidia-cuda-cccl",
    "nvidia-cuda-runtime",
    "nvidia-cuda-crt",
    "nvidia-nvvm",
)


@dataclass(frozen=True)
class Toolkit:
    nvcc: Path
    version: str
    include_dirs: tuple[Path, ...]
    library_dirs: tuple[Path, ...]


def wanted() -> bool:
    """FORCE_CUDA decides when it is set; otherwise, whether there is an NVIDIA GPU."""
    force = os.environ.get("FORCE_CUDA", "")
    if force not in ("", "0", "1"):
        raise ValueError(f"FORCE_CUDA must be 0 or 1, got {force!r}")
    if sys.platform != "linux" and force == "1":
        raise RuntimeError(f"FORCE_CUDA=1 needs Linux, and this is {sys.platform}")
    return force == "1" if force else sys.platform == "linux" and machine.has_nvidia_gpu()


def build_requirements() -> list[str]:
    """What this machine needs beyond pyproject.toml's `build-system.requires`."""
    if not wanted():
        return []
    return [CUTLASS_REQUIREMENT] if system_nvcc() else [CUTLASS_REQUIREMENT, TOOLKIT_REQUIREMENT]


def system_nvcc() -> Path | None:
    """The first nvcc of a supported version in CUDA_HOME, CUDA_PATH, PATH or the usual place."""
    homes = filter(None, (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")))
    directories = [*(f"{home}/bin" for home in homes), *os.get_exec_path()]
    for directory in (*directories, f"{DEFAULT_CUDA_HOME}/bin"):
        nvcc = shutil.which("nvcc", path=directory)
        if nvcc and int(_version(Path(nvcc)).split(".")[0]) in SUPPORTED_MAJOR_VERSIONS:
            return Path(nvcc)
    return None


def find_toolkit() -> Toolkit:
    return toolkit_of(system_nvcc() or stage(_TOOLKIT_DISTRIBUTIONS, "nvidia/cu13") / "bin/nvcc")


def toolkit_of(nvcc: Path) -> Toolkit:
    # nvcc may be a wrapper script far from its toolkit, so ask it where things are.
    dry_run = _output(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
    settings = dict(re.findall(r"^#\$ (\w+)=(.*)$", dry_run, re.MULTILINE))
    library_dirs = _flag_paths(settings.get("LIBRARIES", ""), "-L")
    if "TOP" in settings:
        library_dirs += (Path(settings["TOP"], "lib"),)  # the wheel's nvcc says lib64, but has lib
    include_dirs = _flag_paths(settings.get("INCLUDES", ""), "-I")
    return Toolkit(nvcc, _version(nvcc), include_dirs, library_dirs)


def _flag_paths(flags: str, option: str) -> tuple[Path, ...]:
    words = shlex.split(flags)
    return tuple(Path(word.removeprefix(option)) for word in words if word.startswith(option))


def _version(nvcc: Path) -> str:
    banner = _output(nvcc, "--version")
    release = re.search(r"release (\d+\.\d+)", banner)
    if release is None:
        raise RuntimeError(f"`{nvcc} --version` names no release:\n{banner}")
    return release[1]


def _output(nvcc: Path, *arguments: str) -> str:
    result = subprocess.run([nvcc, *arguments], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RuntimeError(f"`{nvcc} {shlex.join(arguments)}` failed:\n{result.stderr}")
    return result.stdout + result.stderr
