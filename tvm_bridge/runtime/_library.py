"""The native library that makes each op a packed function."""

import ctypes
import functools
import importlib.util
import sys
from pathlib import Path

import tvm_ffi  # noqa: F401 (the library takes tvm-ffi's functions from the process)

from tvm_bridge.runtime._checks import register_checks

_FILE_NAME = "libtorch_kernels_tvm" + (".dylib" if sys.platform == "darwin" else ".so")


def library_path() -> str:
    """The library to load after tvm-ffi. It needs only the other files of its folder."""
    # Importing torch_kernels would import torch.
    spec = importlib.util.find_spec("torch_kernels")
    package = Path(spec.origin).parent if spec and spec.origin else Path("torch_kernels")
    path = package.resolve() / "lib" / _FILE_NAME
    if not path.is_file():
        raise ImportError(
            f"torch_kernels is not built: {path} is missing. Reinstall with "
            "`pip install --force-reinstall --no-deps .` from the source tree."
        )
    return str(path)


@functools.cache
def load_library() -> None:
    """Registers the global packed function `torch_kernels.<name>` for each native op."""
    register_checks()
    ctypes.CDLL(library_path())
