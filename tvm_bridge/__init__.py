"""Our kernels inside Apache TVM, and TVM's kernels inside PyTorch. It needs the extra `[tvm]`.

Each name imports what it needs when it is first used, so that `load` works without PyTorch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tvm_bridge._load import load
    from tvm_bridge.importing import (
        compile,
        convert_to_relax,
        export,
        load_pytorch_model,
        run_auto_scheduler,
    )
    from tvm_bridge.loops._kernel import Kernel, kernel
    from tvm_bridge.loops.frontend._hints import optimize_hint, precision
    from tvm_bridge.runtime._decoder import generate
    from tvm_bridge.runtime._errors import KernelError
    from tvm_bridge.runtime._library import library_path, load_library
    from tvm_bridge.runtime._tensors import to_torch, to_tvm
    from tvm_bridge.runtime._torch_op import as_torch_op
    from tvm_bridge.schedules import (
        apply_gpu_schedule,
        apply_schedule_primitives,
        benchmark_schedule,
        create_matmul_module,
        verify_correctness,
    )

__all__ = [
    "Kernel",
    "KernelError",
    "apply_gpu_schedule",
    "apply_schedule_primitives",
    "as_torch_op",
    "benchmark_schedule",
    "compile",
    "convert_to_relax",
    "create_matmul_module",
    "export",
    "generate",
    "kernel",
    "library_path",
    "load",
    "load_library",
    "load_pytorch_model",
    "optimize_hint",
    "precision",
    "run_auto_scheduler",
    "to_torch",
    "to_tvm",
    "verify_correctness",
]

_NAMES_BY_MODULE = {
    "runtime._library": ("library_path", "load_library"),
    "_load": ("load",),
    "runtime._decoder": ("generate",),
    "runtime._tensors": ("to_torch", "to_tvm"),
    "runtime._torch_op": ("as_torch_op",),
    "importing": (
        "compile",
        "convert_to_relax",
        "export",
        "load_pytorch_model",
        "run_auto_scheduler",
    ),
    "runtime._errors": ("KernelError",),
    "loops.frontend._hints": ("optimize_hint", "precision"),
    "loops._kernel": ("Kernel", "kernel"),
    "schedules": (
        "apply_gpu_schedule",
        "apply_schedule_primitives",
        "benchmark_schedule",
        "create_matmul_module",
        "verify_correctness",
    ),
}
_INSTALLED_BY = {
    "tvm": "apache-tvm apache-tvm-ffi==0.1.14.post1",
    "tvm_ffi": "apache-tvm apache-tvm-ffi==0.1.14.post1",
    "torch": "torch",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        module = next((key for key, names in _NAMES_BY_MODULE.items() if name in names), None)
        if module is None:
            raise AttributeError(f"module 'tvm_bridge' has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f"tvm_bridge.{module}"), name)
        except ModuleNotFoundError as error:
            if error.name not in _INSTALLED_BY:
                raise
            raise ImportError(
                f"tvm_bridge.{name} needs {error.name}, which is not installed. Install it with "
                f"`pip install {_INSTALLED_BY[error.name]}`."
            ) from error
