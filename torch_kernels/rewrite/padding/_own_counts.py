"""For a graph that has no host code beside it, and so counts its tokens itself.

Only `prefix` has a size that depends on data. Each bridge translates it.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic

from torch_kernels._torch_compat import ConstantSource
from torch_kernels.ops.padding import unpad_indices
from torch_kernels.rewrite.padding._builder import Builder

# A prime, so that it is neither another size nor a product of some.
_TRACED_SIZE = 7919
_serial_numbers = itertools.count()


def _describe(x: Any, count: Tensor) -> Tensor:
    """The size is traced as an input's would be. Many ops cannot be at one that has no value."""
    env, source = x.fake_mode.shape_env, ConstantSource(f"count_{next(_serial_numbers)}")
    symbol = env.create_symbol(_TRACED_SIZE, source, DimDynamic.DYNAMIC)
    out: Tensor = x.new_empty(env.create_symintnode(symbol, hint=_TRACED_SIZE, source=source))
    return out


_library = torch.library.Library("torch_kernels", "FRAGMENT")
_library.define("prefix(Tensor x, Tensor count) -> Tensor")
_library.impl("prefix", lambda x, count: x[: int(count)].clone(), "CompositeExplicitAutograd")
torch.library.register_fake("torch_kernels::prefix", _describe, lib=_library)
# The first `count` elements of a vector: at least one. `count` has the shape (1,). In a CUDA graph
# it gives them all.
prefix = torch.ops.torch_kernels.prefix.default


class OwnCounts:
    """What `Counts` is to a compiled graph."""

    is_coarse = True

    def choose_rows(self, builder: Builder, needed: Node, least: float, flops: int | None) -> Any:
        return builder.at_top(_choose_rows, needed)


def _choose_rows(needed: Tensor) -> tuple[Tensor, ...]:
    """Any longer prefix of the tokens would do too: the others lie past the last offset."""
    tokens, slots, offsets = unpad_indices(needed)
    return prefix(tokens, offsets[-1:].clamp(min=1)), slots, offsets
