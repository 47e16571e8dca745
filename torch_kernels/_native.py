"""Where the native libraries are, and the core's diagnostics. Free of torch."""

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

_PACKAGE = Path(__file__).resolve().parent
_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
_HOW_TO_BUILD = (
    "Reinstall with `pip install --force-reinstall --no-deps .` from the source tree, or build "
    "in place there with `python setup.py build_ext --inplace`."
)

_Loaded = TypeVar("_Loaded")


def _built(path: Path) -> str:
    if not path.exists():
        raise ImportError(f"torch_kernels is not built: {path} is missing. {_HOW_TO_BUILD}")
    return str(path)


def library_path() -> str:
    """The PyTorch binding, for `torch.ops.load_library`."""
    return _built(_PACKAGE / "lib" / f"libtorch_kernels_torch{_SUFFIX}")


def core_library_path() -> str:
    """The framework-free library that exports the C API."""
    return _built(_PACKAGE / "lib" / f"libtorch_kernels{_SUFFIX}")


def include_dir() -> str:
    """The folder to put on the include path for `<torch_kernels/c_api.h>`."""
    return _built(_PACKAGE / "include")


def load(path: str, loader: Callable[[str], _Loaded]) -> _Loaded:
    """Returns `loader(path)`, or raises an ImportError with the cause and the fix."""
    try:
        return loader(path)
    except OSError as error:
        # torch.ops.load_library keeps the dynamic linker's message in the cause.
        reason = error.__cause__ or error
        raise ImportError(f"torch_kernels cannot load {path}: {reason}. {_HOW_TO_BUILD}") from error


@functools.cache
def _core() -> ctypes.CDLL:
    core = load(core_library_path(), ctypes.CDLL)
    core.tk_last_kernel.restype = core.tk_last_error.restype = ctypes.c_char_p
    core.tk_cuda_unavailable_reason.restype = ctypes.c_char_p
    return core


def call(function: str, *args: object) -> None:
    """Calls a function of the core that returns a status, and raises a ValueError if it fails."""
    if getattr(_core(), function)(*args) != 0:
        raise ValueError(_core().tk_last_error().decode())


def last_kernel() -> str:
    """The kernel and configuration that this thread launched last."""
    name: bytes | None = _core().tk_last_kernel()
    return name.decode() if name else ""


def record_kernel(name: str) -> None:
    """Makes `last_kernel` report a kernel that was launched from Python."""
    _core().tk_private_record_kernel(name.encode())


def pass_to_binding(message: str, is_out_of_memory: bool) -> None:
    """What the PyTorch binding raises for a failed reference, whose exception it never sees."""
    binding = load(library_path(), ctypes.CDLL)
    binding.tk_private_reference_failed(is_out_of_memory, message.encode(errors="replace"))


def sm_count(ordinal: int, stream: int) -> int:
    """How many SMs `stream` may use; 0 if this build cannot run on that GPU."""
    count: int = _core().tk_private_sm_count(ordinal, ctypes.c_void_p(stream))
    return count


def cuda_version() -> str | None:
    """The CUDA version of the build, such as "13.0"; None in a CPU-only build."""
    version: int = _core().tk_cuda_version()
    return f"{version // 1000}.{version % 1000 // 10}" if version else None


def cuda_unavailable_reason() -> str | None:
    """Why no CUDA kernel can run, with the fix; None when they can."""
    reason: bytes | None = _core().tk_cuda_unavailable_reason()
    return reason.decode() if reason else None
