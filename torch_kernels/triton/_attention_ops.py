"""The ops `flash_attention` and `flash_attention_triton`, and two private ops that train them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_kernels import _gpu
from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops import backends
from torch_kernels.ops._core._autograd import (
    Derivative,
    Gradients,
    differentiate_reference,
    is_transformed,
)
from torch_kernels.ops._core._operands import typical
from torch_kernels.ops._core._registration import Cast, register
from torch_kernels.ops._core._row import JitRow
from torch_kernels.ops.attention import _rows as native
from torch_kernels.ops.attention._fallback import attend_fused
from torch_kernels.ops.attention._meaning import (
    Call,
    attend,
    check_attention,
    empty_heads,
)
from torch_kernels.triton._attention_tiles import AttentionConfigs, choose_configs
from torch_kernels.triton._define import triton_op

if backends.HAS_TRITON:
    from torch_kernels.triton._attention import (
        Attention,
        launch_forward,
        launch_key_value_gradients,
        launch_query_gradient,
    )

_MAX_HEAD_SIZE = 256
_MAX_ROWS = 2**31 - 4096
# The native kernels work on 128 keys by 64 features at a time, but only they split a long cache.
_FEW_KEYS = 128
_NARROW_HEAD = 32
_DECODING_QUERIES = 64


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    *,
    causal: bool = False,
    backend: str = "auto",
) -> Tensor:
    """`softmax(q @ k.mT * softmax_scale) @ v`, in memory linear in the sequence length.

    Args:
        q: `(batch, heads, queries, head_dim)`, with `head_dim` at most 256.
        k: `(batch, key_heads, keys, head_dim)`, where `key_heads` divides `heads`.
        v: `(batch, key_heads, keys, value_dim)`, with `value_dim` at most 256.
        softmax_scale: By default `head_dim ** -0.5`.
        causal: Query i sees keys 0 to i, as in `scaled_dot_product_attention`.
        backend: "auto" runs `attention`'s kernels where they are the faster, and otherwise those
            written in Triton. "triton" runs only the latter.
    """
    if backend not in ("auto", "triton"):
        raise ValueError(f"flash_attention: backend is {backend!r}, but must be 'auto' or 'triton'")
    if backend == "triton":
        backends.require("flash_attention", backend, q.device)
    op = _auto_op if backend == "auto" else _triton_op
    out: Tensor = op(q, k, v, softmax_scale, causal)
    return out


def _as_call(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False
) -> Call:
    return Call(q, k, v, is_causal=causal, scale=softmax_scale, enable_gqa=True)


def _check(op_name: str, call: Call) -> None:
    check_attention(op_name, call)
    for name, tensor in (("q", call.q), ("v", call.v)):
        if not 1 <= tensor.shape[3] <= _MAX_HEAD_SIZE:
            raise RuntimeError(
                f"{op_name}: {name} has a head size of {tensor.shape[3]}, "
                f"but needs 1 to {_MAX_HEAD_SIZE}"
            )


def _reference(op_name: str, *args: Any) -> Tensor:
    if not is_transformed():
        return attend_fused(_as_call(*args))
    # Such a call comes here directly, and the products would broadcast what we refuse.
    _check(op_name, _as_call(*args))
    return attend(_as_call(*args))


def _suits_small_tiles(call: Call) -> bool:
    """Whether Triton's kernels beat the native ones. A dynamic length is taken to be large."""
    if statically_known_true(call.k.shape[2] <= _FEW_KEYS):
        return True
    is_narrow = all(x.shape[3] <= _NARROW_HEAD for x in (call.q, call.v))
    return is_narrow and not statically_known_true(call.q.shape[2] <= _DECODING_QUERIES)


def _on_native_kernels(keyset: DispatchKeySet | None, *args: Any) -> Tensor | None:
    call = _as_call(*args)
    if native.why_unserved(call) is not None:
        return None
    if _suits_small_tiles(call) and _why_unserved("flash_attention", *args) is None:
        return None
    _check("flash_attention", call)
    out: Tensor = native.row.op(*call)
    return out


def _why_unserved(op_name: str, *args: Any) -> str | None:
    call = _as_call(*args)
    _check(op_name, call)
    q, k, softmax_scale = call.q, call.k, call.scale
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
    scale = int(q.shape[3]) ** -0.5 if softmax_scale is None else softmax_scale
    head_size = max(int(q.shape[3]), int(v.shape[3]))
    configs = choose_configs(head_size, typical(k.shape[2]), _gpu.describe(q.device))
    return Attention(_dense_rows(q), _dense_rows(k), _dense_rows(v), scale, causal), configs


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _run_forward(args: Sequence[Any], out: Tensor, log_sums: Tensor | None) -> None:
    problem, configs = _describe(*args)
    launch_forward(problem, out, log_sums, configs.forward)
    _triton_row.report(f"flash_attention {configs.forward}", *args)


def _on_triton_kernels(row: JitRow, *args: Any) -> Tensor:
    if not row.check(*args):
        expected: Tensor = row.run_reference(*args)
        return expected
    out = empty_heads(args[0], args[2].shape[3])
    _run_forward(args, out, None)
    return out


@triton_op("flash_attention")
def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False
) -> Tensor:
    args = q, k, v, softmax_scale, causal
    # The Autograd kernel has asked already, unless `inference_mode` skipped it.
    out = _on_native_kernels(None, *args)
    return _on_triton_kernels(_auto_row, *args) if out is None else out


@triton_op("flash_attention_triton")
def _flash_attention_triton(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False
) -> Tensor:
    return _on_triton_kernels(_triton_row, q, k, v, softmax_scale, causal)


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
    row: JitRow,
    ctx: Any,
    keyset: DispatchKeySet,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Any:
    ctx.options = softmax_scale, causal
    if row.why_unserved(q, k, v, *ctx.options) is not None:
        ctx.save_for_backward(q, k, v)
        return row.redispatch(keyset, q, k, v, *ctx.options)
    out, log_sums = _forward_op(q, k, v, *ctx.options)
    ctx.save_for_backward(q, k, v, out, log_sums)
    return out


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    saved, needs, needs_history = ctx.saved_tensors, needs[:3], torch.is_grad_enabled()
    if len(saved) > 3 and not needs_history:
        return _spread(_backward_op(*saved, grad, *ctx.options, needs), needs)

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        call = _as_call(q, k, v, *ctx.options)
        return attend(call) if needs_history else attend_fused(call)

    return differentiate_reference(reference, saved[:3], needs, grad)


def _autocast(cast: Cast, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Any, ...]:
    return cast(q), cast(k), cast(v), *options


def _fake(op_name: str, *args: Any) -> Tensor:
    call = _as_call(*args)
    _check(op_name, call)
    return empty_heads(call.q, call.v.shape[3])


def _register(name: str, **options: Any) -> JitRow:
    reference, fake = functools.partial(_reference, name), functools.partial(_fake, name)
    why_unserved = functools.partial(_why_unserved, name)
    row = JitRow(name, reference, why_unserved, native.row, _as_call)
    derivative = Derivative(functools.partial(_forward, row), _backward)
    vmap = native.mapped_into_batch(row.op)
    register(row, derivative=derivative, autocast=_autocast, vmap=vmap, fake=fake, **options)
    return row


_auto_row = _register("flash_attention", divert=_on_native_kernels)
_triton_row = _register("flash_attention_triton")
_auto_op, _triton_op = _auto_row.op, _triton_row.op
_forward_op.register_fake(_empty_outputs)
_backward_op.register_fake(_empty_gradients)
_backward_op.register_vmap(native.mapped_into_batch(_backward_op._opoverload))
