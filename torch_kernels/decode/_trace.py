"""A decoder as one graph for every batch size and length, with attention left to the cache."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.overrides import TorchFunctionMode

from torch_kernels._torch_compat import FakeTensorMode, grouped_mm
from torch_kernels.ops.moe.grouped_gemm import grouped_gemm
from torch_kernels.rewrite._finding import Declined


class Inputs(NamedTuple):
    """Of the graph, after the weights. A decoder uses those that it needs."""

    tokens: Tensor  # (batch, count)
    positions: Tensor  # (batch, count)
    offset: Tensor  # (), the slot of the first token
    slots: Tensor  # (capacity,); only its size counts
    source: Tensor  # (batch, length, features), from an encoder


class Site(NamedTuple):
    """One use of attention."""

    layer: int
    is_cross: bool
    is_padded: bool  # Whether it skips the padding of its keys.
    window: int | None
    scale: float | None
    softcap: float
    key_heads: int
    head_size: int
    dtype: torch.dtype


_library = torch.library.Library("torch_kernels", "FRAGMENT")
_library.define("attend(Tensor q, Tensor k, Tensor v, Tensor? bias, int site) -> Tensor")
torch.library.register_fake(
    "torch_kernels::attend",
    lambda q, *args: q.new_empty(q.transpose(1, 2).shape).transpose(1, 2),
    lib=_library,
)
# Stands in the graph for attention at a site. `k` and `v` are those of the new tokens.
attend = torch.ops.torch_kernels.attend.default

# Any will do that differ from each other, and from 0 and 1.
_EXAMPLE_SIZES = {"batch": 3, "count": 5, "capacity": 11, "length": 7}


def stand_in(inputs: Inputs, *shape: int, dtype: torch.dtype = torch.bool) -> Tensor:
    """A tensor for the decoder to pass on, whose values it must not use."""
    return inputs.slots.new_empty(shape, dtype=dtype)


class OurExperts(TorchFunctionMode):
    """PyTorch's grouped product runs in any dtype, but can be traced only in bfloat16."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = {name: value for name, value in (kwargs or {}).items() if value is not None}
        is_grouped = function is grouped_mm or str(function) == "transformers.grouped_mm_fallback"
        if is_grouped and len(args) == 2 and given.keys() == {"offs"} and args[1].dim() == 3:
            return grouped_gemm(args[0], args[1], given["offs"])
        return function(*args, **(kwargs or {}))


class Trace(NamedTuple):
    module: fx.GraphModule
    # Whether the decoder takes the traced path at these sizes.
    holds_at: Callable[..., bool]


def trace(
    decoder: Callable[[Sequence[Tensor], Inputs], Tensor],
    weights: Sequence[Tensor],
    source: Tensor | None,
    device: torch.device,
) -> Trace:
    """The graph takes the weights as inputs, so it neither copies them nor keeps them alive."""
    shapes = ShapeEnv()
    mode = FakeTensorMode(shape_env=shapes)
    example = torch.empty(*_EXAMPLE_SIZES.values(), device="meta")
    context: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC] * example.dim())
    sizes: Any = mode.from_tensor(example, symbolic_context=context).shape
    batch, count, capacity, length = sizes
    with mode:
        fake_weights = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
            for x in weights
        ]
        indices = (batch, count), (batch, count), (), (capacity,)
        inputs = [torch.empty(shape, dtype=torch.int64, device=device) for shape in indices]
        features, dtype = (1, None) if source is None else (source.shape[-1], source.dtype)
        inputs.append(torch.empty(batch, length, features, dtype=dtype, device=device))

    def flat(*args: Tensor) -> Tensor:
        with OurExperts():
            return decoder(args[: len(weights)], Inputs(*args[len(weights) :]))

    module = make_fx(flat, tracing_mode="symbolic", pre_dispatch=True)(*fake_weights, *inputs)
    if shapes.unbacked_symint_counter or any(not size.node.expr.is_Symbol for size in sizes):
        raise Declined("its step has sizes that depend on data, or that are fixed")
    symbols = [size.node.expr for size in sizes]
    guards = [guard.expr for guard in shapes.guards]

    def holds_at(*actual: Any) -> bool:
        # Tracing assumes that no size is 1, which only changes what may be a view.
        values = dict(zip(symbols, (max(size, 2) for size in actual), strict=True))
        return all(guard.subs(values) for guard in guards)

    return Trace(module, holds_at)
