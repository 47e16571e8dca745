"""The ATen operators that are imported. Any other is decomposed to these, or refused.

Each is a function of the emitter, the traced result and all the operator's arguments. The caller
casts what it returns to the traced dtype. A test holds each to PyTorch on its OpInfo samples.
"""

from collections.abc import Callable
from typing import Any

from tvm_bridge.importing.primitives import (
    _indexing,
    _log_sums,
    _movement,
    _ordering,
    _pointwise,
    _pooling,
    _products,
    _reductions,
)

_MODULES = _indexing, _log_sums, _movement, _ordering, _pointwise, _pooling, _products, _reductions

# By overload, or by packet where the overloads differ only in which operands are tensors.
PRIMITIVES: dict[Any, Callable[..., Any]] = {
    op: function for module in _MODULES for op, function in module.PRIMITIVES.items()
}


def primitive_for(op: Any) -> Callable[..., Any] | None:
    return PRIMITIVES.get(op) or PRIMITIVES.get(getattr(op, "overloadpacket", None))
