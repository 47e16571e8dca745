"""Splits a graph where DDP's buckets end, so that their all-reduces overlap the backward pass.

Dynamo would do that before the pass, which could then not follow a token through the whole model.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from torch_kernels._torch_compat import DDPOptimizer, active_ddp_module, dynamo_config
from torch_kernels.rewrite.graph._nodes import value

Compiler = Callable[[fx.GraphModule, list[Any]], Callable[..., Any]]


class _Deferred(str):
    """To Dynamo it says not to split. We can tell it from a user's own choice of that."""

    __slots__ = ()


_DEFERRED = _Deferred("no_optimization")


def deferred_split() -> Any:
    """The value of Dynamo's `optimize_ddp` that leaves its default split to `compile_by_bucket`."""
    chosen = dynamo_config.optimize_ddp
    return _DEFERRED if chosen in (True, "ddp_optimizer") else chosen


def compile_by_bucket(
    module: fx.GraphModule, inputs: list[Any], compiler: Compiler
) -> Callable[..., Any]:
    ddp = active_ddp_module() if dynamo_config.optimize_ddp is _DEFERRED else None
    if ddp is None:
        return compiler(module, inputs)
    for node in module.graph.nodes:  # By these, the split finds the sizes that each part needs.
        if value(node) is not None:
            node.meta["example_value"] = value(node)
    split: Callable[..., Any] = DDPOptimizer(ddp.bucket_bytes_cap, compiler).compile_fn(
        module, inputs
    )
    return split
