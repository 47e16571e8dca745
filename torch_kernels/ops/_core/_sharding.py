"""Where DTensors leave an op's usual path. A build of PyTorch may have no torch.distributed.

An op's file gives its rule with `sharding_rule`. A rule sees global shapes, before the op has
checked them, and must leave a bad call bad. Integers label the dimensions that count rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_kernels.ops._core._row import JitRow, Row
from torch_kernels.ops._core._sharding_plan import Labels, Rule

# Per op's name, the function that maps its arguments to their rule. An op without one gathers them.
RULES: dict[str, Callable[..., Rule]] = {}

_DTENSOR: tuple[type, ...] = ()
if torch.distributed.is_available():
    from torch.distributed.tensor import DTensor

    from torch_kernels.ops._core._sharding_call import run_on_shards

    _DTENSOR = (DTensor,)


def has_dtensor(args: Sequence[Any]) -> bool:
    return any(isinstance(arg, _DTENSOR) for arg in args)


def run_sharded(row: Row, args: Sequence[Any]) -> Any:
    def make_rule(*args: Any) -> Rule:
        if isinstance(row, JitRow) and row.native_twin is not None:
            # The twin takes the tensors in the same positions.
            return RULES[row.native_twin.name](*row.twin_arguments(*args))
        return RULES[row.name](*args) if row.name in RULES else Rule()

    return run_on_shards(row.op, make_rule, args)


def register_for_dtensors(op: Any, run: Callable[..., Any], library: torch.library.Library) -> None:
    """Covers `inference_mode`, which skips the kernel on the Autograd key."""

    def dispatch(cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return run(*args)

    for subclass in _DTENSOR:
        torch.library.register_torch_dispatch(op, subclass, dispatch, lib=library)


_MakeRule = Callable[..., Rule]


def sharding_rule(*names: str) -> Callable[[_MakeRule], _MakeRule]:
    def record(make_rule: _MakeRule) -> _MakeRule:
        RULES.update(dict.fromkeys(names, make_rule))
        return make_rule

    return record


def row_labels(x: Tensor, features: int = 1) -> Labels:
    return tuple(range(x.dim() - max(features, 0)))


def broadcast_labels(tensor: Tensor | None, labels: Labels) -> Labels:
    """The labels of a tensor that broadcasts to `labels`. Every rank needs a size of 1 whole."""
    pairs = zip(reversed(() if tensor is None else tensor.shape), reversed(labels), strict=False)
    return tuple(None if size == 1 else label for size, label in pairs)[::-1]


def map_shards(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """A pointwise `function` of DTensors that broadcast to x. Partial sums are added up first."""
    dims = row_labels(x, 0)
    rule = Rule([dims, *(broadcast_labels(other, dims) for other in others)], [dims], dims)
    out: Tensor = run_on_shards(function, lambda *args: rule, (x, *others))
    return out


def pointwise_rule(x: Tensor, *options: Any) -> Rule:
    dims = row_labels(x, 0)
    return Rule([dims], [dims], dims, layouts=[x])
