"""Exports models that use torch_kernels to ONNX, and serves them in ONNX Runtime.

Only the exporting names import PyTorch, when they are first used.
"""

import importlib
from typing import TYPE_CHECKING

from ort_bridge._gelu_model import create_gelu_test_model
from ort_bridge._generate import generate
from ort_bridge._library import library_path, register_custom_ops
from ort_bridge._optional import require
from ort_bridge._session import create_session, run_inference

_EXPORTING = ("add_function_bodies", "export", "translation_table")

__all__ = [
    "add_function_bodies",
    "create_gelu_test_model",
    "create_session",
    "export",
    "generate",
    "library_path",
    "optimize",
    "register_custom_ops",
    "run_inference",
    "translation_table",
]

if TYPE_CHECKING:
    from ort_bridge.exporting import add_function_bodies, export, translation_table
    from ort_bridge.rewriting.optimizing import optimize
else:

    def __getattr__(name: str) -> object:
        if name not in (*_EXPORTING, "optimize"):
            raise AttributeError(f"module 'ort_bridge' has no attribute {name!r}")
        for package in (*["torch"] * (name in _EXPORTING), "onnx", "onnxscript"):
            require(package, f"ort_bridge.{name}")
        module = "exporting" if name in _EXPORTING else "rewriting.optimizing"
        return getattr(importlib.import_module(f"ort_bridge.{module}"), name)
