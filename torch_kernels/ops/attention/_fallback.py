"""Attention on SDPA's fused kernels, which hold no scores but have first derivatives only."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_kernels.ops._core._operands import aligned, can_read
from torch_kernels.ops.attention._meaning import (
    Call,
    attend,
    default_scale,
    laid_out,
    repeat_heads,
    visible_keys,
    with_clean_padding,
)

_FUSED_HEAD_SIZE_STEP = 8
_FLASH_HEAD_SIZE_ON_ANY_GPU = 128
_FEW_SCORES = 2**18


def attend_fused(call: Call) -> Tensor:
    """Runs `call` under PyTorch's autograd, with what SDPA cannot express turned into a mask."""
    if any(tensor.numel() == 0 for tensor in call[:3]) or _trains_only_the_bias(call):
        return attend(call)
    has_seed = call.dropout_p != 0 and call.seed is not None
    if call.offsets is not None and can_read(call.offsets) and not has_seed:
        return _attend_apart(call, call.offsets)
    if call.softcap or call.sinks is not None or has_seed:  # SDPA has none of these.
        return attend(call)

    (q, k, v), bias = with_clean_padding(call)[:3], call.bias
    scale = float(default_scale(q)) if call.scale is None else call.scale
    if scale <= 0:  # The kernels would scale a masked score's minus infinity too.
        q, scale = (-q, -scale) if scale < 0 else (q * 0, 1.0)
    if bias is not None and bias.dtype != q.dtype and q.is_cuda and q.element_size() == 2:
        # There the bias must have the operands' dtype, and rounding it would change the result.
        q, k, v = q.float(), k.float(), v.float()

    fused = _without_idle_bounds(call._replace(q=q, k=k, v=v, scale=scale))
    has_plain_bounds = all(x is None for x in (fused.attn_mask, fused.key_lengths, fused.offsets))
    if has_plain_bounds and not fused.has_window and not _has_queries_before_the_keys(fused):
        out = _sdpa(fused)
    else:
        mask, has_keys = _one_mask(fused)
        out = torch.where(has_keys, _sdpa(Call(q, k, v, mask, call.dropout_p, False, scale)), 0)
    return laid_out(out.to(call.q.dtype), call.q)


class _Run(NamedTuple):
    """Packed sequences of equal sizes. The rows before and after all sequences see no key."""

    queries: int
    keys: int
    sequences: int
    is_outside: bool


def _attend_apart(call: Call, offsets: Tensor) -> Tensor:
    """One call for each run."""
    keys, plain = call.k.shape[2], call._replace(offsets=None, key_offsets=None)
    query_sizes = _sizes(offsets, call.q.shape[2])
    key_sizes = query_sizes if call.key_offsets is None else _sizes(call.key_offsets, keys)
    first, *inner, last = zip(query_sizes, key_sizes, strict=True)
    runs = [_Run(*sizes, len(list(same)), False) for sizes, same in itertools.groupby(inner)]
    runs = [_Run(*first, 1, True), *runs, _Run(*last, 1, True)]
    runs = [run for run in runs if run.queries or run.keys]

    def batches(x: Tensor, side: int) -> Iterator[Tensor]:
        parts = x.split([run.sequences * run[side] for run in runs], 2)
        for part, run in zip(parts, runs, strict=True):
            if run.is_outside and side:
                yield part[:, :, :0]
            elif run.sequences == 1:
                yield part
            else:
                yield torch.unflatten(part[0], 1, (run.sequences, run[side])).transpose(0, 1)

    masks: Iterable[Tensor | None] = [None] * len(runs)
    if call.attn_mask is not None:
        shown = call.attn_mask.reshape(-1).expand(keys)
        if not shown[first[1] : keys - last[1]].all():
            masks = (x.mT for x in batches(shown[None, None, :, None], 1))
    parts = zip(batches(call.q, 0), batches(call.k, 1), batches(call.v, 1), masks, strict=True)
    results = [
        attend_fused(plain._replace(q=q, k=k, v=v, attn_mask=mask)).transpose(1, 2).flatten(0, 1)
        for q, k, v, mask in parts
        if q.shape[2] > 0
    ]
    rows = torch.cat(results) if len(results) > 1 else results[0]
    return laid_out(rows.unsqueeze(0).transpose(1, 2), call.q)


def _sizes(offsets: Tensor, rows: int) -> list[int]:
    """Of the rows before the first offset, of each sequence, and of the rows that are left."""
    ends = itertools.accumulate([0, *offsets.clamp(max=rows).tolist(), rows], max)
    return [end - start for start, end in itertools.pairwise(ends)]


def _trains_only_the_bias(call: Call) -> bool:
    """SDPA's kernel for the GPU then saves too little for its own backward pass."""
    is_trained = call.bias is not None and call.bias.requires_grad and torch.is_grad_enabled()
    return is_trained and call.q.is_cuda and not any(x.requires_grad for x in call[:3])


def _without_idle_bounds(call: Call) -> Call:
    if not call.lower_right or call.offsets is not None:
        return call
    queries, keys = call.q.shape[2], call.k.shape[2]
    if statically_known_true(queries == 1):
        call = call._replace(is_causal=False)
    is_square = call.key_lengths is None and statically_known_true(queries == keys)
    return call._replace(lower_right=not is_square and (call.is_causal or call.has_window))


def _has_queries_before_the_keys(call: Call) -> bool:
    return call.lower_right and bool(call.q.shape[2] > call.k.shape[2])


def _one_mask(call: Call) -> tuple[Tensor, Tensor]:
    """A new, aligned mask for all that hides keys, and which of its rows have any.

    The other rows show every key, because the kernels differ in what they make of an empty one.
    """
    if call.attn_mask is not None:
        call = call._replace(attn_mask=_compact(call.attn_mask))
    visible, bias = visible_keys(call), call.bias
    if bias is None:
        assert visible is not None
        has_keys = visible.any(-1, keepdim=True)
        mask = visible | ~has_keys
    else:
        bias = bias.to(torch.promote_types(bias.dtype, call.q.dtype))
        bias = bias if visible is None else torch.where(visible, bias, -math.inf)
        has_keys = (bias != -math.inf).any(-1, keepdim=True)
        mask = torch.where(has_keys, bias, 0.0)
    mask = mask[(None,) * (4 - mask.dim())]
    return mask.expand(-1, -1, -1, call.k.shape[2]).contiguous(), has_keys


def _compact(mask: Tensor) -> Tensor:
    """A view of rank 4, in which what was expanded has a size of 1 again."""
    mask = mask[(None,) * (4 - mask.dim())]
    if mask.requires_grad:
        return mask
    return mask[tuple(slice(1) if step == 0 else slice(None) for step in mask.stride())]


def _sdpa(call: Call) -> Tensor:
    """For a call with a mask, or a causal bound of either alignment, or neither."""
    q, k, v = call[:3]
    v_head_size, scores = v.shape[3], math.prod((*q.shape[:3], k.shape[2]))
    if isinstance(scores, torch.SymInt) or scores > _FEW_SCORES or call.lower_right:
        # SDPA silently holds all the scores where no fused kernel takes these heads.
        head_size = max(q.shape[3], v_head_size)
        head_size += -head_size % _FUSED_HEAD_SIZE_STEP
        q, k, v = (
            x if x.shape[3] == head_size else F.pad(x, (0, head_size - x.shape[3]))
            for x in (q, k, v)
        )
        if q.is_cuda and not _flash_takes_groups(call, head_size):
            k, v = repeat_heads(k, q.shape[1]), repeat_heads(v, q.shape[1])
    q, k, v = map(_readable, (q, k, v))
    call = call._replace(q=q, k=k, v=v, enable_gqa=bool(k.shape[1] != q.shape[1]))
    out = _lower_right(call) if call.lower_right else _call_sdpa(call)
    return out if out.shape[3] == v_head_size else out[..., :v_head_size]


def _flash_takes_groups(call: Call, head_size: int) -> bool:
    if (
        call.q.element_size() != 2
        or call.attn_mask is not None
        or head_size > _FLASH_HEAD_SIZE_ON_ANY_GPU
    ):
        return False
    is_square = statically_known_true(call.q.shape[2] == call.k.shape[2])
    return not call.is_causal or call.lower_right or is_square


def _readable(tensor: Tensor) -> Tensor:
    """SDPA's fused kernels decline a strided row, and on the GPU fault on a misaligned one."""
    if tensor.is_cuda:
        return aligned(tensor)
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _call_sdpa(call: Call) -> Tensor:
    return F.scaled_dot_product_attention(*call[:6], scale=call.scale, enable_gqa=call.enable_gqa)


def _lower_right(call: Call) -> Tensor:
    """The GPU's flash kernel has this alignment, but SDPA offers it only to eager calls."""
    q, k, v = call[:3]
    if q.is_cuda:
        problem = SDPAParams(q, k, v, None, call.dropout_p, False, call.enable_gqa)
        if can_use_flash_attention(problem):
            out: Tensor = torch.ops.aten._scaled_dot_product_flash_attention(
                q, k, v, call.dropout_p, is_causal=True, scale=call.scale
            )[0]
            return out
    missing = k.shape[2] - q.shape[2]
    if missing <= q.shape[2]:
        # A square has both alignments, and its triangle is no more work than a mask.
        return _call_sdpa(call._replace(q=F.pad(q, (0, 0, missing, 0))))[:, :, missing:]
    return _call_sdpa(call._replace(attn_mask=visible_keys(call), is_causal=False))
