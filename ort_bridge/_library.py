"""The native custom-op library."""

import ctypes
from typing import Any

from ort_bridge._user_kernels import Libraries, register_kernels
from torch_kernels_common import c_api


def library_path() -> str:
    """The library to register with ONNX Runtime. It needs only the other files of its folder."""
    return str(c_api.library_path("libtorch_kernels_ort"))


def register_custom_ops(session_options: Any, kernels: Libraries = ()) -> str:
    """Registers the library with an `onnxruntime.SessionOptions`, and returns its path.

    The options then suit a session on any provider. Registering twice is harmless. `kernels` is as
    for `create_session`.
    """
    path = library_path()
    session_options.register_custom_ops_library(path)
    register_kernels(session_options, kernels)
    return path


def why_no_gpu_kernels() -> str | None:
    """Why our nodes would run their function bodies on the CUDA provider; None if they don't."""
    library = ctypes.CDLL(library_path())
    library.tk_private_serves_a_gpu.restype = ctypes.c_bool
    library.tk_cuda_unavailable_reason.restype = ctypes.c_char_p
    library.tk_find_op.restype = ctypes.c_void_p
    # An op that every supported GPU has a kernel for.
    if library.tk_private_serves_a_gpu(ctypes.c_void_p(library.tk_find_op(b"gelu"))):
        return None
    reason: bytes | None = library.tk_cuda_unavailable_reason()
    return reason.decode() if reason else "the kernels need an sm_80 or newer GPU"
