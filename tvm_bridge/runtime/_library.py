"""The native library that makes each op a packed function."""

import ctypes
import functools

import tvm  # noqa: F401 (the library takes TVM's functions from the process)

from torch_kernels_common import c_api
from tvm_bridge.runtime._checks import register_checks


def library_path() -> str:
    """The library to load after tvm-ffi. It needs only the other files of its folder."""
    return str(c_api.library_path("libtorch_kernels_tvm"))


@functools.cache
def load_library() -> None:
    """Registers the global packed function `torch_kernels.<name>` for each native op."""
    register_checks()
    ctypes.CDLL(library_path())
