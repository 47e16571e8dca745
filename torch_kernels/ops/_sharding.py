"""Where DTensors leave an op's usual path. A build of PyTorch may have no torch.distributed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_kernels.ops._row import JitRow, Row
from torch_kernels.ops._sharding_plan import Rule

# Per op's name, the function that maps its arguments to their rule.
RULES: dict[str, Callable[..., Rule]] = {}

_DTENSOR: tuple[type, ...] = ()
if torch.distributed.is_available():
    from torch.distributed.tensor import DTensor

    from torch_kernels.ops._sharding_call import run_on_shards

    _DTENSOR = (DTensor,)


def has_dtensor(args: Sequence[Any]) -> bool:
    return any(isinstance(arg, _DTENSOR) for arg in args)


def run_sharded(row: Row, args: Sequence[Any]) -> Any:
    def make_rule(*args: Any) -> Rule:
        if isinstance(row, JitRow) and row.native_twin is not None:
            # The twin takes the tensors in the same positions.
            return RULES[row.native_twin.name](*row.twin_arguments(*args))
        return RULES[row.name](*args)

    return run_on_shards(row.op, make_rule, args)


def register_sharding(row: Row, library: torch.library.Library) -> None:
    """Covers `inference_mode`, which skips the kernel on the Autograd key."""

    def dispatch(cls: type, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return run_sharded(row, args)

    for subclass in _DTENSOR:
        torch.library.register_torch_dispatch(row.op, subclass, dispatch, lib=library)
