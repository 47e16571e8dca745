"""Rotary position embedding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet, check_size, without_autocast
from torch_kernels.ops._core._autograd import Derivative, Gradients, differentiate_reference
from torch_kernels.ops._core._batching import batch_first, broadcastable, sample_rank
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import broadcast_labels, row_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Label, Labels, Rule

_Formula = Callable[[Tensor, Tensor, Tensor, bool], Tensor]


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate(x) * sin` for `x` in `q` and `k`, over the first `cos.shape[-1]` features.

    Args:
        q: `(batch, heads, seq, features)`, with any strides.
        k: The same, with any number of heads.
        cos: `(seq, rotated)`, `(batch or 1, seq, rotated)`, or of `q`'s rank and broadcasting.
        sin: As `cos`.
        interleaved: Pairs feature `2i` with `2i + 1`, rather than `i` with `i + rotated / 2`.

    Returns:
        The new `q` and `k`, each with its input's dtype and order of dimensions in memory.
    """
    out: tuple[Tensor, Tensor] = rope_row.op(q, k, cos, sin, interleaved)
    return out


def _rotate(x: Tensor, interleaved: bool) -> Tensor:
    """Turns each pair `(a, b)` into `(-b, a)`."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).reshape(x.shape)
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return x * cos + _rotate(x, interleaved) * sin


def _transposed_embedding(grad: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return grad * cos - _rotate(grad * sin, interleaved)


def _implies_heads(table_rank: int, rank: int) -> bool:
    return (table_rank, rank) == (3, 4)


def _apply(formula: _Formula, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`formula` of the rotated features, then the others, in the dtype and the layout of `x`."""
    if _implies_heads(cos.dim(), x.dim()):
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    rotated = cos.shape[-1]
    # The CPU's autocast refuses to concatenate tensors of the other half dtype.
    with without_autocast():
        if rotated == x.shape[-1]:
            out = formula(x, cos, sin, interleaved).to(x.dtype)
        else:
            out = formula(x[..., :rotated], cos, sin, interleaved).to(x.dtype)
            out = torch.cat((out, x[..., rotated:]), -1)
    return in_layout_of(x, out)


def in_layout_of(x: Tensor, out: Tensor) -> Tensor:
    if x.is_contiguous():
        return out.contiguous()
    order = x.dim_order()
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])


def _check_shapes(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """The core's checks, for tensors that do not reach it. Broadcasting would hide these faults."""

    def message() -> str:
        return (
            f"rope: cos and sin have shapes {list(cos.shape)} and {list(sin.shape)}, but need one "
            f"shape, an even width, and to fit q and k, of which one has shape {list(x.shape)}"
        )

    check_size(1 <= cos.dim() == sin.dim() <= x.dim(), message)
    for cos_size, sin_size in zip(cos.shape, sin.shape, strict=True):
        check_size(cos_size == sin_size, message)
    *rows, rotated = cos.shape
    check_size(rotated % 2 == 0, message)
    check_size(rotated <= x.shape[-1], message)
    if _implies_heads(cos.dim(), x.dim()):
        rows.insert(1, 1)
    for size, wanted in zip(reversed(rows), reversed(x.shape[:-1]), strict=False):
        check_size((size == 1) | (size == wanted), message)


def _reference(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    _check_shapes(q, cos, sin)
    _check_shapes(k, cos, sin)
    return (
        _apply(_embedding, q, cos, sin, interleaved),
        _apply(_embedding, k, cos, sin, interleaved),
    )


def _backward_reference(
    grad: Tensor, other_grad: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    first = _apply(_transposed_embedding, grad, cos, sin, interleaved)
    if other_grad is None:
        return first, grad.new_empty(0)
    return first, _apply(_transposed_embedding, other_grad, cos, sin, interleaved)


def describe_rotated(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    _check_shapes(q, cos, sin)
    if k is None:
        return torch.empty_like(q), q.new_empty(0)
    _check_shapes(k, cos, sin)
    return torch.empty_like(q), torch.empty_like(k)


def _forward(
    ctx: Any,
    keyset: DispatchKeySet,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
) -> Any:
    outputs = rope_row.redispatch(keyset, q, k, cos, sin, interleaved)
    _, needs_q, needs_k, needs_cos, needs_sin, *_ = ctx.needs_input_grad
    if needs_cos or needs_sin:
        ctx.save_for_backward(cos, sin, q, k)
    else:
        ctx.save_for_backward(cos, sin)
        if needs_q != needs_k:
            ctx.mark_non_differentiable(outputs[1 if needs_q else 0])
    ctx.set_materialize_grads(False)
    ctx.interleaved = interleaved
    return outputs


def _backward(ctx: Any, needs: Sequence[bool], *grads: Tensor | None) -> Gradients:
    cos, sin, *inputs = ctx.saved_tensors
    gradients: list[Tensor | None] = [None] * 4
    if wanted := [i for i, grad in enumerate(grads) if needs[i] and grad is not None]:
        other_grad = grads[1] if len(wanted) == 2 else None
        results = rope_backward.op(grads[wanted[0]], other_grad, cos, sin, ctx.interleaved)
        for i, result in zip(wanted, results, strict=False):
            gradients[i] = result
    if inputs and (used := [(x, g) for x, g in zip(inputs, grads, strict=True) if g is not None]):

        def embed(cos: Tensor, sin: Tensor, *tensors: Tensor) -> list[Tensor]:
            return [_apply(_embedding, x, cos, sin, ctx.interleaved) for x in tensors]

        tensors, incoming = zip(*used, strict=True)
        table_needs = (*needs[2:4], *[False] * len(used))
        found = differentiate_reference(embed, (cos, sin, *tensors), table_needs, *incoming)
        gradients[2:] = found[:2]
    return tuple(gradients)


def _vmap_rule(row: NativeRow) -> Callable[..., Any]:
    def rule(
        info: Any,
        dims: Sequence[int | None],
        q: Tensor,
        k: Tensor | None,
        cos: Tensor,
        sin: Tensor,
        interleaved: bool = False,
    ) -> tuple[tuple[Tensor, Tensor], tuple[int, int | None]]:
        rank = sample_rank(q, dims[0])

        def batch_of_tables(table: Tensor, dim: int | None) -> Tensor:
            table = batch_first(table, dim, info.batch_size)
            if _implies_heads(table.dim() - 1, rank):
                return table.unsqueeze(2)
            return broadcastable(table, 0, rank)

        outputs = row.op(
            batch_first(q, dims[0], info.batch_size),
            None if k is None else batch_first(k, dims[1], info.batch_size),
            batch_of_tables(cos, dims[2]),
            batch_of_tables(sin, dims[3]),
            interleaved,
        )
        return outputs, (0, None if k is None else 0)

    return rule


rope_row = NativeRow("rope", _reference)
register(
    rope_row,
    derivative=Derivative(_forward, _backward),
    vmap=_vmap_rule(rope_row),
    fake=describe_rotated,
)

rope_backward = NativeRow("_rope_backward", _backward_reference)
register(rope_backward, vmap=_vmap_rule(rope_backward), fake=describe_rotated)


@sharding_rule("rope", "_rope_backward", "rms_norm_rope")
def _rope_rule(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *options: Any) -> Rule:
    table = broadcast_labels(cos, (*row_labels(cos), None))

    def labels(name: str, x: Tensor) -> Labels:
        """Where the table broadcasts, q and k may differ in size, and are split independently."""
        shared = (table[0], None, *table[1:]) if (cos.dim(), x.dim()) == (3, 4) else table
        shared = (None,) * x.dim() + shared
        own = range(-x.dim(), -1)
        return *(f"{name}{dim}" if shared[dim] is None else shared[dim] for dim in own), None

    inputs = [labels("q", q), () if k is None else labels("k", k), table, table]
    rank = max(map(len, inputs))
    ways: list[Label] = [(f"q{dim}", f"k{dim}") for dim in range(-rank, -1)]
    ways += [label for label in table if label is not None]
    return Rule(inputs, [inputs[0], None if k is None else inputs[1]], ways, layouts=[q, k])
