"""The native custom-op library."""

import ctypes
import importlib.util
import sys
from pathlib import Path
from typing import Any

_FILE_NAME = "libtorch_kernels_ort" + (".dylib" if sys.platform == "darwin" else ".so")


def kernels_folder() -> Path:
    # Importing torch_kernels would import torch.
    spec = importlib.util.find_spec("torch_kernels")
    return (Path(spec.origin).parent if spec and spec.origin else Path("torch_kernels")).resolve()


def library_path() -> str:
    """The library to register with ONNX Runtime. It needs only the other files of its folder."""
    path = kernels_folder() / "lib" / _FILE_NAME
    if not path.is_file():
        raise ImportError(
            f"torch_kernels is not built: {path} is missing. Reinstall with "
            "`pip install --force-reinstall --no-deps .` from the source tree."
        )
    return str(path)


def register_custom_ops(session_options: Any) -> str:
    """Registers the library with an `onnxruntime.SessionOptions`, and returns its path.

    The options then suit a session on any provider. Registering twice is harmless.
    """
    path = library_path()
    session_options.register_custom_ops_library(path)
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
