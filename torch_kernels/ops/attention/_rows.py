"""The op `attention`, and the two private ops that train it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_kernels import _gpu, _log
from torch_kernels._torch_compat import DispatchKeySet, FunctionalTensorMode
from torch_kernels.ops._core import _support
from torch_kernels.ops._core._autograd import (
    Derivative,
    Gradients,
    differentiate_reference,
    has_tracing_keys,
    is_differentiating,
    is_transformed,
)
from torch_kernels.ops._core._batching import batch_first, broadcastable, map_reference
from torch_kernels.ops._core._operands import is_real
from torch_kernels.ops._core._registration import ROWS, Cast, register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import broadcast_labels, has_dtensor, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.attention._dropout import new_seed
from torch_kernels.ops.attention._fallback import attend_fused
from torch_kernels.ops.attention._meaning import (
    Call,
    attend,
    check_attention,
    empty_heads,
    gradients,
    row_statistics,
    sink_gradient,
)

_TENSORS = "q", "k", "v", "attn_mask", "key_lengths", "offsets", "key_offsets", "sinks", "seed"
_MASK, _SINKS = map(Call._fields.index, ("attn_mask", "sinks"))
# The results of `_attention_backward` are the gradients of this many arguments.
_GRADIENTS = _MASK + 1


def why_unserved(call: Call) -> str | None:
    """Why the kernels cannot train `call`, which may be traced."""
    if call.attn_mask is not None and call.attn_mask.requires_grad:
        if call.softcap:
            return "the kernels give a mask no gradient under a softcap"
        if call.attn_mask.dtype != call.q.dtype:
            return "the kernels' gradient of a mask has only the precision of q"
    if call.lacks_seed:
        call = call._replace(seed=_support.Operand(torch.int64, ()))  # type: ignore[arg-type]
    if reason := _support.why_no_gpu(call.q.device):
        return reason
    try:
        return _support.for_call(row.name, call, _gpu.describe(call.q.device).arch).reason
    except ValueError as error:  # The path that the call then takes raises it.
        return str(error)


def _reference(*args: Any) -> Tensor:
    if is_transformed():
        # Such a call comes here directly, and the products would broadcast what we refuse.
        check_attention("attention", Call(*args))
    return attend(Call(*args))


def _fallback(*args: Any) -> Tensor:
    return attend_fused(Call(*args))


def _divert(keyset: DispatchKeySet, *args: Any) -> Tensor | None:
    """Gives SDPA and its derivative the calls that we could only train by running it twice.

    Dropout goes there too, or else gets a seed: a compiler takes our ops for pure ones.
    """
    call = Call(*args)
    if not call.lacks_seed:
        if not is_differentiating(*args):
            return None
        if has_tracing_keys(keyset) and is_real(call.q):  # A dispatch mode sees our ops whole.
            return None
    reason = why_unserved(call)
    if reason is None:
        return row.op(*call._replace(seed=new_seed(call.q.device))) if call.lacks_seed else None
    check_attention("attention", call)
    if _log.ENABLED:
        _log.log_call(row.op, args, f"PyTorch ({reason})")
    return attend_fused(call)


def _functionalize(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Keeps dropout visible in graphs traced under `inference_mode`, which skips `_divert`."""
    call = Call(*args, **kwargs)
    if not call.lacks_seed or has_dtensor(call):
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        return attend_fused(call)


def _forward(ctx: Any, keyset: DispatchKeySet, *args: Any) -> Any:
    call = Call(*args)
    inputs = [getattr(call, name) for name in _TENSORS]
    without_tensors: dict[str, Any] = dict.fromkeys(_TENSORS)
    ctx.options = call._replace(**without_tensors)
    if why_unserved(call) is not None:
        ctx.save_for_backward(*inputs)
        return row.redispatch(keyset, *args)
    out, statistics = _forward_row.redispatch(keyset, *args)
    ctx.save_for_backward(*inputs, out, statistics)
    return out


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    saved = ctx.saved_tensors
    call = ctx.options._replace(**dict(zip(_TENSORS, saved, strict=False)))
    results = saved[len(_TENSORS) :]
    needs_history = torch.is_grad_enabled()
    if results and not needs_history:
        return _kernel_gradients(grad, results[0], results[1], needs, call)

    def recompute(*args: Any) -> Tensor:
        return (attend if needs_history else attend_fused)(Call(*args))

    return differentiate_reference(recompute, call, needs, grad)


def _kernel_gradients(
    grad: Tensor, out: Tensor, statistics: Tensor, needs: Sequence[bool], call: Call
) -> Gradients:
    found: list[Tensor | None] = [None] * len(call)
    if needs[_SINKS]:
        found[_SINKS] = sink_gradient(grad, out, statistics, call)
    is_ordered = torch.are_deterministic_algorithms_enabled()
    if needs[_MASK] and is_ordered and call.attn_mask is not None:
        # Each score then has its own gradient, and autograd adds them up.
        call = call._replace(attn_mask=call.attn_mask.expand(*call.q.shape[:3], call.k.shape[2]))
    if bits := sum(need << index for index, need in enumerate(needs[:_GRADIENTS])):
        results = _backward_row.op(grad, out, statistics, bits, is_ordered, *call)
        found[:_GRADIENTS] = (x if need else None for x, need in zip(results, needs, strict=False))
    return tuple(found)


def _are_needed(bits: int) -> list[bool]:
    return [bool(bits >> index & 1) for index in range(_GRADIENTS)]


def _forward_reference(*args: Any) -> tuple[Tensor, Tensor]:
    return attend(Call(*args)), row_statistics(Call(*args))


def _backward_reference(
    grad: Tensor, out: Tensor, statistics: Tensor, needs: int, is_ordered: bool, *args: Any
) -> tuple[Tensor, ...]:
    call = Call(*args)
    found = gradients(grad, out, statistics, call)
    if call.attn_mask is not None:
        found[_MASK] = found[_MASK].sum_to_size(call.attn_mask.shape).contiguous()
    pairs = zip(found, _are_needed(needs), strict=True)
    return tuple(x if need else x.new_empty(0) for x, need in pairs)


def _fake(*args: Any) -> Tensor:
    call = Call(*args)
    check_attention("attention", call)
    return empty_heads(call.q, call.v.shape[3])


def _fake_forward(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return _fake(q, *rest), q.new_empty((*q.shape[:3], 2), dtype=wide)


def _fake_backward(
    grad: Tensor, out: Tensor, statistics: Tensor, needs: int, is_ordered: bool, *args: Any
) -> tuple[Tensor, ...]:
    *of_operands, of_mask = _are_needed(needs)
    pairs = zip(args, of_operands, strict=False)
    found = (empty_heads(x, x.shape[3]) if need else x.new_empty(0) for x, need in pairs)
    return *found, statistics.new_empty(args[_MASK].shape if of_mask else 0)


def _autocast(cast: Cast, *args: Any) -> tuple[Any, ...]:
    return *map(cast, args[:4]), *args[4:]


def _no_cast(cast: Cast, *args: Any) -> tuple[Any, ...]:
    return args


def mapped_into_batch(op: Any) -> Callable[..., tuple[Any, Any]]:
    """The vmap rule of an op whose tensors have the batch first, but for a mask that broadcasts."""
    names = [argument.name for argument in op._schema.arguments]

    def rule(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        given = dict(zip(names, args, strict=False))
        # The reference follows vmap's `randomness`. Packed sequences have no batch to join.
        # Nor have sinks, or the sums of a mask's gradient.
        is_whole = given.get("offsets") is not None or given.get("sinks") is not None
        has_mask = given.get("attn_mask") is not None
        trains_mask = has_mask and _are_needed(given.get("needs", 0))[_MASK]
        if given.get("dropout_p") or is_whole or trains_mask:
            return map_reference(ROWS[op], info, dims, *args)
        batches = batch_first(args[0], dims[0], info.batch_size).shape[:2]

        def fold(name: str, arg: Any, dim: int | None) -> Any:
            if not isinstance(arg, Tensor):
                return arg
            if name != "attn_mask":
                return batch_first(arg, dim, info.batch_size).flatten(0, 1)
            mask = broadcastable(arg, dim, 4)
            if dim is None and (mask.dim() < 4 or mask.shape[0] == 1):
                return mask
            return mask.expand(*batches, -1, -1, -1).flatten(0, 1)

        outputs = op(*map(fold, names, args, dims))
        if isinstance(outputs, Tensor):
            return outputs.unflatten(0, batches), 0
        # A gradient that was not wanted has no batch.
        unfolded = tuple(x.unflatten(0, batches) if x.dim() > 1 else x for x in outputs)
        return unfolded, tuple(0 if x.dim() > 1 else None for x in outputs)

    return rule


row = NativeRow("attention", _reference, _fallback)
_forward_row = NativeRow("_attention_forward", _forward_reference)
_backward_row = NativeRow("_attention_backward", _backward_reference)

register(
    row,
    derivative=Derivative(_forward, _backward),
    autocast=_autocast,
    vmap=mapped_into_batch(row.op),
    fake=_fake,
    divert=_divert,
)
register(
    _forward_row, autocast=_no_cast, vmap=mapped_into_batch(_forward_row.op), fake=_fake_forward
)
register(
    _backward_row, autocast=_no_cast, vmap=mapped_into_batch(_backward_row.op), fake=_fake_backward
)
torch.library.register_torch_dispatch(row.op, FunctionalTensorMode, _functionalize)


@sharding_rule("attention", "_attention_forward")
def _attention_rule(*args: Any) -> Rule:
    call = Call(*args)
    heads, key_heads = (x.shape[1] if x.dim() == 4 else 0 for x in (call.q, call.k))
    key_label, grouped = "heads", []
    if key_heads == 1 and heads != 1:
        key_label = "shared"  # Which is no way.
    elif call.enable_gqa and 0 < key_heads < heads and heads % key_heads == 0:
        # A rank's queries must find their keys on that rank.
        key_label, grouped = "key_heads", ["heads", "key_heads"]
    queries, keys = ("batch", "heads", "queries", None), ("batch", key_label, None, None)
    mask = broadcast_labels(call.attn_mask, queries)
    # A shard of the queries would count its positions from 0.
    has_positions = call.is_causal or call.has_window
    rows = ["batch", *["queries"] * (not has_positions)] if call.offsets is None else []
    return Rule(
        [queries, keys, keys, mask, *[()] * 4, ("batch",), *[()] * 6, ("heads",)],
        [queries, queries],
        # A shard would count the positions of its draws from 0 too.
        ways=[("heads", "key_heads"), *rows] if call.seed is None else [],
        grouped=grouped,
        layouts=[call.q, None],
        random="batch" if call.lacks_seed else None,
    )


@sharding_rule("_attention_backward")
def _attention_backward_rule(grad: Tensor, out: Tensor, statistics: Tensor, *args: Any) -> Rule:
    needs, call = _are_needed(args[0]), args[2:]
    rule = _attention_rule(*call)
    queries = rule.inputs[0]
    return rule._replace(
        inputs=[queries, queries, queries, (), (), *rule.inputs],
        outputs=[x if need else None for x, need in zip(rule.inputs, needs, strict=False)],
        summed=["batch", "heads", "queries"],
        layouts=[*call[:3], None],
    )
