"""The op `flash_attention`, and the two private ops that train it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKeySet

from torch_kernels import _gpu
from torch_kernels.ops import backends
from torch_kernels.ops._attention import attend, check_attention, default_scale, empty_heads
from torch_kernels.ops._autograd import (
    Derivative,
    Gradients,
    differentiate_reference,
    is_transformed,
)
from torch_kernels.ops._batching import batch_first
from torch_kernels.ops._operands import typical
from torch_kernels.ops._registration import Cast, register
from torch_kernels.ops._row import JitRow, PlannedTwin
from torch_kernels.triton._attention_tiles import AttentionConfigs, choose_configs
from torch_kernels.triton._define import triton_op

if backends.HAS_TRITON:
    from torch_kernels.triton._attention import (
        Attention,
        launch_forward,
        launch_key_value_gradients,
        launch_query_gradient,
    )

_MAX_ROWS = 2**31 - 4096


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, *, causal: bool = False
) -> Tensor:
    """`softmax(q @ k.mT * softmax_scale) @ v`, in memory linear in the sequence length.

    Args:
        q: `(batch, heads, queries, head_dim)`, with `head_dim` at most 256.
        k: `(batch, key_heads, keys, head_dim)`, where `key_heads` divides `heads`.
        v: `(batch, key_heads, keys, value_dim)`, with `value_dim` at most 256.
        softmax_scale: By default `head_dim ** -0.5`.
        causal: Query i sees keys 0 to i, as in `scaled_dot_product_attention`.
    """
    out: Tensor = _row.op(q, k, v, softmax_scale, causal)
    return out


def _reference(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False
) -> Tensor:
    if is_transformed():
        # Such a call comes here directly, and SDPA would broadcast what we refuse.
        check_attention("flash_attention", q, k, v)
    return attend(q, k, v, softmax_scale, causal, fused=not is_transformed())


def _why_unserved(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False
) -> str | None:
    check_attention("flash_attention", q, k, v)
    if q.element_size() != 2:
        return "the kernels need float16 or bfloat16"
    if softmax_scale is not None and not 1e-30 < softmax_scale < 1e30:
        return "the kernels need a positive scale well within float32"
    if q.numel() == 0 or k.numel() == 0:
        return "there are no queries or no keys"
    if any(math.prod(tensor.shape[:3]) > _MAX_ROWS for tensor in (q, k)):
        return "there are more than 2^31 rows"
    return backends.why_unavailable("triton", q.dtype, q.device)


def _describe(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None, causal: bool
) -> tuple["Attention", AttentionConfigs]:
    scale = default_scale(q) if softmax_scale is None else softmax_scale
    head_size = max(int(q.shape[3]), int(v.shape[3]))
    configs = choose_configs(head_size, typical(k.shape[2]), _gpu.describe(q.device))
    return Attention(_dense_rows(q), _dense_rows(k), _dense_rows(v), scale, causal), configs


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _run_forward(args: Sequence[Any], out: Tensor, log_sums: Tensor | None) -> None:
    problem, configs = _describe(*args)
    launch_forward(problem, out, log_sums, configs.forward)
    _row.report(f"flash_attention {configs.forward}", *args)


@triton_op("flash_attention")
def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False
) -> Tensor:
    args = q, k, v, softmax_scale, causal
    if not _row.check(*args):
        expected: Tensor = _row.run_reference(*args)
        return expected
    out = empty_heads(q, v.shape[3])
    _run_forward(args, out, None)
    return out


def _empty_outputs(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return empty_heads(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


@triton_op("_flash_attention_forward")
def _forward_op(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None, causal: bool
) -> tuple[Tensor, Tensor]:
    out, log_sums = _empty_outputs(q, k, v)
    _run_forward((q, k, v, softmax_scale, causal), out, log_sums)
    return out, log_sums


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    """Those that the last argument asks for."""
    return [empty_heads(x, x.shape[3]) for x, need in zip((q, k, v), rest[-1], strict=True) if need]


@triton_op("_flash_attention_backward")
def _backward_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    grad: Tensor,
    softmax_scale: float | None,
    causal: bool,
    needs: Sequence[bool],
) -> list[Tensor]:
    gradients = _empty_gradients(q, k, v, needs)
    grad_q, grad_k, grad_v = _spread(gradients, needs)
    problem, configs = _describe(q, k, v, softmax_scale, causal)
    out, grad, log_sums = _dense_rows(out), _dense_rows(grad), log_sums.contiguous()
    statistics = log_sums, torch.empty_like(log_sums)
    launch_query_gradient(problem, out, grad, grad_q, statistics, configs.query_gradient)
    if needs[1] or needs[2]:
        config = configs.key_value_gradients
        launch_key_value_gradients(problem, grad, grad_k, grad_v, statistics, config)
    return gradients


def _spread(gradients: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
    remaining = iter(gradients)
    return tuple(next(remaining) if need else None for need in needs)


def _forward(
    ctx: Any,
    keyset: DispatchKeySet,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Any:
    ctx.options = softmax_scale, causal
    if _why_unserved(q, k, v, *ctx.options) is not None:
        ctx.save_for_backward(q, k, v)
        return _row.redispatch(keyset, q, k, v, *ctx.options)
    out, log_sums = _forward_op(q, k, v, *ctx.options)
    ctx.save_for_backward(q, k, v, out, log_sums)
    return out


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    saved, needs, needs_history = ctx.saved_tensors, needs[:3], torch.is_grad_enabled()
    if len(saved) > 3 and not needs_history:
        return _spread(_backward_op(*saved, grad, *ctx.options, needs), needs)

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        softmax_scale, causal = ctx.options
        return attend(q, k, v, softmax_scale, causal, fused=not needs_history)

    return differentiate_reference(reference, saved[:3], needs, grad)


def _autocast(cast: Cast, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Any, ...]:
    return cast(q), cast(k), cast(v), *options


def _mapped_into_batch(op: Callable[..., Any]) -> Callable[..., tuple[Any, int]]:
    """The vmap rule of an op whose tensors all have the batch first."""

    def rule(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, int]:
        stacked = [
            batch_first(arg, dim, info.batch_size) if isinstance(arg, Tensor) else arg
            for arg, dim in zip(args, dims, strict=False)
        ]
        outputs = op(*(arg.flatten(0, 1) if isinstance(arg, Tensor) else arg for arg in stacked))
        if isinstance(outputs, Tensor):
            return outputs.unflatten(0, stacked[0].shape[:2]), 0
        return [output.unflatten(0, stacked[0].shape[:2]) for output in outputs], 0

    return rule


def _fake(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    check_attention("flash_attention", q, k, v)
    return empty_heads(q, v.shape[3])


def _twin_reference(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor:
    # default_scale would fix a symbolic head size.
    return attend(q, k, v, q.shape[3] ** -0.5 if scale is None else scale, is_causal, fused=False)


def _twin_arguments(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None, causal: bool
) -> tuple[Any, ...]:
    return q, k, v, causal, softmax_scale, k.shape[1] != q.shape[1]


_twin = PlannedTwin(
    "attention(Tensor q, Tensor k, Tensor v, bool is_causal=False, float? scale=None, "
    "bool enable_gqa=False) -> Tensor",
    _twin_reference,
    _twin_arguments,
)
_row = JitRow("flash_attention", _reference, _why_unserved, _twin)
register(
    _row,
    derivative=Derivative(_forward, _backward),
    autocast=_autocast,
    vmap=_mapped_into_batch(_row.op),
    fake=_fake,
)
_forward_op.register_fake(_empty_outputs)
_backward_op.register_fake(_empty_gradients)
_backward_op.register_vmap(_mapped_into_batch(_backward_op))
