"""Matrix products over groups of rows, as the experts of a mixture need."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients, always, differentiate_reference
from torch_kernels.ops._core._batching import is_any_mapped, map_reference, sample_rank
from torch_kernels.ops._core._registration import Cast, register, register_backward
from torch_kernels.ops._core._row import NativeRow, Row
from torch_kernels.ops._core._sharding import sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.activation import (
    NONE,
    RELU,
    Activation,
    activate,
    activation_backward,
    activation_code,
)
from torch_kernels.ops.gemm._layer import is_transposed
from torch_kernels.ops.gemm.linear import linear
from torch_kernels.ops.moe import _groups

# The narrowest half-precision matrix whose rows TMA reads in place.
_ALIGNED_WIDTH = 8


@overload
def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor: ...
@overload
def grouped_gemm(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    offsets: None = None,
    bias: Sequence[Tensor | None] | None = None,
    activation: Activation | None = None,
) -> list[Tensor]: ...
def grouped_gemm(
    a: Any, b: Any, offsets: Any = None, bias: Any = None, activation: Activation | None = None
) -> Tensor | list[Tensor]:
    """`activation(a[rows] @ b[group] + bias[group])` for the rows of each group.

    Args:
        a: `(tokens, K)`, with the rows of each group together. Or a list of matrices.
        b: `(groups, K, N)`, of a's dtype. Or as many matrices, of any sizes that match a's.
        offsets: The end row of each group: `(groups,)`, int32 or int64, on a's device. An end
            that falls makes its group empty, and one past the last row is cut there. Rows past the
            last end give zeros. Lists take none.
        bias: `(groups, N)` or `(N,)`, of a's dtype. With lists, a vector or None for each pair.
        activation: One of those of `linear`.
    """
    code = activation_code("grouped_gemm", activation)
    if isinstance(a, Tensor) != isinstance(b, Tensor):
        raise TypeError("grouped_gemm: a and b need to be two tensors, or two lists of matrices")
    if not isinstance(a, Tensor):
        if offsets is not None:
            raise TypeError("grouped_gemm: offsets is given, but lists of matrices take none")
        return _each_pair(a, b, bias, activation)
    if not isinstance(offsets, Tensor):
        raise TypeError(
            f"grouped_gemm: offsets is {offsets!r}, but needs to be a tensor of each group's end"
        )
    out: Tensor = grouped_row.op(a, b, offsets, bias, code)
    return out


def _each_pair(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    bias: Sequence[Tensor | None] | None,
    activation: Activation | None,
) -> list[Tensor]:
    if isinstance(bias, Tensor):
        raise TypeError("grouped_gemm: bias is a tensor, but needs to be a list as a and b are")
    bias = [None] * len(a) if bias is None else bias
    for name, entries in (("b", b), ("bias", bias)):
        if len(entries) != len(a):
            raise RuntimeError(
                f"grouped_gemm: {name} has {len(entries)} entries, but needs a's {len(a)}"
            )
    for index, (left, right) in enumerate(zip(a, b, strict=True)):
        if left.dim() != 2 or right.dim() != 2 or left.shape[1] != right.shape[0]:
            raise RuntimeError(
                f"grouped_gemm: a[{index}] and b[{index}] have shapes {list(left.shape)} and "
                f"{list(right.shape)}, but need (M, K) and (K, N)"
            )
    return [
        linear(left, right.T, addend, activation=activation)
        for left, right, addend in zip(a, b, bias, strict=True)
    ]


def _activated(
    product: Callable[..., Tensor],
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: int = NONE,
) -> Tensor:
    return activate(product(a, b, offsets, bias), activation).contiguous()


def _with_preactivation(
    product: Callable[..., Tensor],
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: int = NONE,
) -> tuple[Tensor, Tensor]:
    preactivation = product(a, b, offsets, bias).contiguous()
    out = activate(preactivation, activation)
    # An op's outputs may not alias each other.
    return out.clone() if out is preactivation else out, preactivation


def _weight_gradient(
    products: Callable[..., Tensor], a: Tensor, grad: Tensor, offsets: Tensor, transposed: bool
) -> Tensor:
    if transposed:
        return products(grad, a, offsets).contiguous().mT
    return products(a, grad, offsets).contiguous()


# On symbolic sizes, the tiling would take seconds to tell these shapes.
def _fake_product(a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    _groups.check_shapes(a, b, offsets, bias)
    return a.new_empty(a.shape[0], b.shape[2])


def _fake_outer_products(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return left.new_empty(offsets.shape[0], left.shape[1], right.shape[1])


def make_row(
    name: str,
    function: Any,
    tiled: Any = _groups.tiled_product,
    looped: Any = _groups.looped_product,
) -> NativeRow:
    """`function` takes one of the two forms of a product, and then the op's arguments."""

    def reference(*args: Any) -> Any:
        return function(tiled, *args)

    def fallback(*args: Any) -> Any:
        # On any other device the loop would wait for the offsets.
        return function(looped if args[0].is_cpu else tiled, *args)

    return NativeRow(name, reference, fallback, is_opaque=True)


def _forward(
    ctx: Any,
    keyset: DispatchKeySet,
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    activation: int = NONE,
) -> Any:
    needs_a, needs_b = ctx.needs_input_grad[1:3]
    ctx.problem = is_transposed(b.stride()[1:]), activation
    if activation == NONE:
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None, offsets, None, None)
        return grouped_row.redispatch(keyset, a, b, offsets, bias)

    if activation == RELU:
        # ReLU's output tells its derivative as well as its input does.
        out = preactivation = grouped_row.redispatch(keyset, a, b, offsets, bias, RELU)
    else:
        out, preactivation = _grouped_forward.redispatch(keyset, a, b, offsets, bias, activation)
    ctx.save_for_backward(a, b, offsets, bias, preactivation)
    return out


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    needs_a, needs_b, _, needs_bias, _ = needs
    a, b, offsets, bias, preactivation = ctx.saved_tensors
    transposed, activation = ctx.problem
    if activation != NONE:
        if torch.is_grad_enabled():
            args = a, b, offsets, bias, activation
            return differentiate_reference(grouped_row.reference, args, needs, grad)
        grad = activation_backward.op(grad, preactivation, activation)

    grad_a = grouped_row.op(grad, b.mT, offsets) if needs_a else None
    grad_b = outer_products.op(a, grad, offsets, transposed) if needs_b else None
    return grad_a, grad_b, None, group_sums(grad, offsets) if needs_bias else None


def group_sums(rows: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Tensor:
    """`weights` is a column."""
    factors = rows.new_ones(1, 1) if weights is None else weights.to(rows.dtype)
    factors = factors.expand(rows.shape[0], _ALIGNED_WIDTH).contiguous()
    out: Tensor = outer_products.op(factors, rows, offsets, False)[:, 0]
    return out


def _autocast(
    cast: Cast, a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None = None, *rest: Any
) -> tuple[Any, ...]:
    return cast(a), cast(b), offsets, cast(bias), *rest


def _vmap(
    row: Row,
    info: Any,
    dims: Sequence[int | None],
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    *rest: Any,
) -> tuple[Any, Any]:
    if dims[0] is None or is_any_mapped(dims[1:]) or sample_rank(a, dims[0]) != 2:
        return map_reference(row, info, dims, a, b, offsets, *rest)
    # With a token's samples next to each other, the groups stay together.
    a = a.movedim(dims[0], 1)
    offsets = offsets.to(torch.promote_types(offsets.dtype, torch.int64)).clamp(0, a.shape[0])
    outputs = row.op(a.flatten(0, 1), b, offsets * info.batch_size, *rest)
    if isinstance(outputs, Tensor):
        return outputs.unflatten(0, a.shape[:2]), 1
    return tuple(out.unflatten(0, a.shape[:2]) for out in outputs), 1


grouped_row = make_row("grouped_gemm", _activated)
register(
    grouped_row,
    # Under PyTorch's autograd the reference would save two copies of b.
    derivative=Derivative(_forward, _backward, always),
    autocast=_autocast,
    vmap=functools.partial(_vmap, grouped_row),
    fake=functools.partial(_activated, _fake_product),
)

_grouped_forward = make_row("_grouped_gemm_forward", _with_preactivation)
register(
    _grouped_forward,
    autocast=_autocast,
    vmap=functools.partial(_vmap, _grouped_forward),
    fake=functools.partial(_with_preactivation, _fake_product),
)

outer_products = make_row(
    "_grouped_gemm_weight_backward",
    _weight_gradient,
    _groups.tiled_outer_products,
    _groups.looped_outer_products,
)
register_backward(outer_products, functools.partial(_weight_gradient, _fake_outer_products))


@sharding_rule("grouped_gemm", "_grouped_gemm_forward")
def _grouped_gemm_rule(
    a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None = None, activation: int = NONE
) -> Rule:
    # The offsets count all the rows and all the groups, so neither is split.
    return Rule(
        [(None, "k"), ("k", "n"), (), ("n",)],
        [("n",), ("n",)],
        ways=["n", *["k"] * (activation == NONE)],
        summed=["k"],
        addends=[3],
    )


@sharding_rule("_grouped_gemm_weight_backward")
def _grouped_weight_backward_rule(
    a: Tensor, grad: Tensor, offsets: Tensor, transposed: bool
) -> Rule:
    return Rule([("k",), ("n",)], [("k", "n")], ["n", "k"])
