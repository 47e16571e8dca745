"""The product of two FP8 matrices, scaled back to the range of what they were quantised from."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients, differentiate_reference
from torch_kernels.ops._core._batching import (
    batch_first,
    broadcastable,
    is_any_mapped,
    map_reference,
    sample_rank,
)
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import broadcast_labels, row_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule


def scaled_gemm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(a @ b) * scale_a * scale_b + bias`, computed in float32 and rounded once.

    Args:
        a: `(..., M, K)`, float8_e4m3fn.
        b: `(K, N)`, float8_e4m3fn. A transposed `(N, K)` weight is read in place.
        scale_a: float32, with one element or the shape `(..., M, 1)`.
        scale_b: float32, with one element or the shape `(1, N)` or `(N,)`.
        bias: `(N,)`, of any floating dtype.
        out_dtype: Any floating dtype.
    """
    out: Tensor = _scaled_gemm.op(a, b, scale_a, scale_b, bias, out_dtype)
    return out


def _refuse_gradients(needs_a: bool, needs_b: bool) -> None:
    if needs_a or needs_b:
        raise RuntimeError(
            f"scaled_gemm: {'a' if needs_a else 'b'} requires a gradient, which would be rounded "
            "to FP8 without a scale. Detach it, or call the op under torch.no_grad()"
        )


def _reference(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if torch.is_grad_enabled():
        _refuse_gradients(a.requires_grad, b.requires_grad)
    out = (a.float() @ b.float()) * scale_a * scale_b
    if bias is not None:
        out = out + bias.float()
    return out.to(out_dtype or torch.bfloat16).contiguous()


def _forward(
    ctx: Any,
    keyset: DispatchKeySet,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    _refuse_gradients(*ctx.needs_input_grad[1:3])
    ctx.save_for_backward(a, b, scale_a, scale_b, bias)
    ctx.out_dtype = out_dtype
    return _scaled_gemm.redispatch(keyset, a, b, scale_a, scale_b, bias, out_dtype)


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    return differentiate_reference(_reference, (*ctx.saved_tensors, ctx.out_dtype), needs, grad)


def _vmap(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    a, b, scale_a, *rest = args
    rank = sample_rank(a, dims[0])
    if is_any_mapped((dims[1], *dims[3:])) or rank < 2:
        return map_reference(_scaled_gemm, info, dims, *args)
    a = batch_first(a, dims[0], info.batch_size)
    scale_a = broadcastable(scale_a, dims[2], rank).expand(*a.shape[:-1], 1)
    return _scaled_gemm.op(a, b, scale_a, *rest), 0


_scaled_gemm = NativeRow("scaled_gemm", _reference, is_opaque=True)
register(
    _scaled_gemm,
    derivative=Derivative(_forward, _backward),
    # A rule that casts nothing keeps autocast out of the reference's float32 product.
    autocast=lambda cast, *args: args,
    vmap=_vmap,
)


@sharding_rule("scaled_gemm")
def _scaled_gemm_rule(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *rest: Any) -> Rule:
    rows = row_labels(a)
    scales = broadcast_labels(scale_a, (*rows, None)), broadcast_labels(scale_b, ("n",))
    return Rule(
        [(*rows, "k"), ("k", "n"), *scales, ("n",)],
        [(*rows, "n")],
        ways=["n", "k", *rows],
        summed=["k"],
        addends=[4],
    )
