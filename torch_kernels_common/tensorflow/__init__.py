"""Each public op of the table as a TensorFlow function. Importing it loads the binding."""

from collections.abc import Callable
from typing import Any

from torch_kernels_common import c_api
from torch_kernels_common.tensorflow import _gradients, _ops  # noqa: F401 (it registers them)

__all__ = [name for name in c_api.rows() if not name.startswith("_")]


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in __all__:
        raise AttributeError(f"torch_kernels has no TensorFlow op {name!r}")
    return _ops.function(name)


def __dir__() -> list[str]:
    return __all__
