"""`python -m torch_kernels info`: what is installed, and what it can run here."""

import importlib.util
import os
import platform
from collections.abc import Iterator

import torch_kernels
from torch_kernels import _native


def main() -> int:
    for label, value in (*_installation(), *_pytorch()):
        print(f"{label:<20}{value}")
    return 0


def _installation() -> Iterator[tuple[str, str]]:
    cuda = _native.cuda_version()
    reason = _native.cuda_unavailable_reason()
    yield "torch_kernels", torch_kernels.__version__
    yield "Build", f"CUDA {cuda}" if cuda else "CPU only"
    yield "CUDA kernels", f"unavailable: {reason}" if reason else "available"
    yield "Core library", _native.core_library_path()
    yield "PyTorch binding", _native.library_path()
    yield "Headers", _native.include_dir()
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    for name, value in sorted(os.environ.items()):
        if name.startswith("TORCH_KERNELS_"):
            yield "Environment", f"{name}={value}"


def _pytorch() -> Iterator[tuple[str, str]]:
    if importlib.util.find_spec("torch") is None:
        yield "PyTorch", "not installed"
        return

    import torch

    from torch_kernels.ops.backends import why_unavailable

    yield "PyTorch", f"{torch.__version__}, CUDA {torch.version.cuda or 'not built in'}"
    if not torch.cuda.is_available():
        yield "GPU", "none found; every op runs PyTorch's own kernels"
        return

    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        yield f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}"
        for name, tensor_count in (("gemm", 2), ("linear", 2), ("gelu", 1)):
            is_supported = getattr(torch.ops.Kernels, f"_{name}_supported")
            served = [
                str(dtype).removeprefix("torch.")
                for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
                if is_supported(*[torch.empty(64, 64, dtype=dtype, device=index)] * tensor_count)
            ]
            yield f"  {name}", f"our kernel for {', '.join(served)}" if served else "PyTorch's"
        for backend in ("triton", "cutile"):
            reason = why_unavailable(backend, torch.float16, torch.device("cuda", index))
            yield f"  {backend}", f"unavailable: {reason}" if reason else "available"
