"""Where each backend's kernels can run, and what to do where they cannot."""

import functools
import importlib
import importlib.util
import os

import torch

from torch_kernels import _gpu, _native
from torch_kernels.ops._core._support import for_dtype, why_no_gpu

BACKENDS = ("cutlass", "triton", "cutile")

HAS_TRITON = importlib.util.find_spec("triton") is not None
# Triton reads this when a kernel is defined. Its interpreter then runs them on CPU tensors too.
TRITON_IS_INTERPRETED = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"

_OLDEST_ARCH = 80  # of the Triton and cuTile kernels


def why_unavailable(backend: str, dtype: torch.dtype, device: torch.device | str) -> str | None:
    """Why the backend's own GEMM does not serve `dtype` on `device`; None if it does."""
    device = torch.device(device)
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, but must be one of {BACKENDS}")
    is_interpreted = backend == "triton" and TRITON_IS_INTERPRETED
    if backend == "cutlass":
        return why_no_gpu(device) or for_dtype("gemm", dtype, _gpu.describe(device).arch).reason
    if not (_is_gpu(device) or (is_interpreted and device.type == "cpu")):
        return "the kernels need an NVIDIA GPU"
    if is_interpreted and dtype == torch.bfloat16:
        return "Triton's interpreter lacks bfloat16"
    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return "the kernels need float16, bfloat16 or float32"
    return _why_not_on(backend, device) if device.type == "cuda" else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def require(op_name: str, backend: str, device: torch.device) -> None:
    """Raises if `device` is a GPU on which the backend, asked for by name, cannot run."""
    if _is_gpu(device):
        reason = _why_not_on(backend, device)
        if reason:
            raise RuntimeError(f"{op_name}: the {backend} backend cannot run: {reason}")


def _is_gpu(device: torch.device) -> bool:
    # Fake tensors may name a GPU that is not there.
    return device.type == "cuda" and torch.cuda.is_available()


def _why_not_on(backend: str, device: torch.device) -> str | None:
    if torch.version.hip:
        return 'the kernels need an NVIDIA GPU. Use backend="auto"'
    return _why_not_on_gpu(backend, _gpu.describe(device))


@functools.cache
def _why_not_on_gpu(backend: str, gpu: _gpu.Gpu) -> str | None:
    this_gpu = f"{gpu.name} is sm_{gpu.arch}"
    if gpu.arch < _OLDEST_ARCH:
        return f'it needs sm_{_OLDEST_ARCH} or newer, and {this_gpu}. Use backend="auto"'
    if backend == "triton":
        return None if HAS_TRITON else "Triton is missing. Install it with `pip install triton`"
    if backend == "cutile":
        return _why_no_cutile(gpu.arch)
    if reason := for_dtype("gemm", torch.float16, gpu.arch).reason:
        return (
            f'{reason}, and {this_gpu}. Use backend="auto", or '
            'backend="triton" (`pip install triton`)'
        )
    return _native.cuda_unavailable_reason()


def _why_no_cutile(arch: int) -> str | None:
    try:
        probe = importlib.import_module("torch_kernels.cutile._probe")
    except ImportError as error:
        cause: str | None = f"cuda.tile cannot be imported ({error})"
    else:
        cause = probe.why_compiler_fails(arch)
    return cause and (
        f'{cause}. Install it with `pip install "cuda-tile>=1.9" "nvidia-cuda-tileiras>=13.4"`, '
        "which is the extra torch_kernels[cutile]"
    )
