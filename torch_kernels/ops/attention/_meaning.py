"""What attention means: its arguments, the layout of its results, and its references."""

import functools
import math
from typing import NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import without_autocast
from torch_kernels.ops.attention._dropout import is_kept

UNLIMITED = -1

_FLOATING_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INDEX_DTYPES = (torch.int32, torch.int64)
_LOG2_E = math.log2(math.e)


class Call(NamedTuple):
    """The arguments of the op `attention`."""

    q: Tensor
    k: Tensor
    v: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    key_lengths: Tensor | None = None
    window_left: int = UNLIMITED
    window_right: int = UNLIMITED
    lower_right: bool = False
    offsets: Tensor | None = None
    key_offsets: Tensor | None = None
    softcap: float = 0.0
    sinks: Tensor | None = None
    seed: Tensor | None = None

    @property
    def lacks_seed(self) -> bool:
        return self.dropout_p != 0 and self.seed is None

    @property
    def has_window(self) -> bool:
        return self.window_left != UNLIMITED or self.window_right != UNLIMITED

    @property
    def bias(self) -> Tensor | None:
        """The mask, if it is added to the scores."""
        mask = self.attn_mask
        return None if mask is None or mask.dtype == torch.bool else mask

    @property
    def may_lack_keys(self) -> bool:
        """Whether a query may see no key, although there are some."""
        return (
            self.attn_mask is not None
            or self.key_lengths is not None
            or self.offsets is not None
            or self.has_window
            or (self.is_causal and self.lower_right)
        )


def check_attention(op_name: str, call: Call) -> None:
    """Raises on bad arguments, where the core cannot be asked."""
    q, k, v, mask, lengths = call.q, call.k, call.v, call.attn_mask, call.key_lengths

    def reject(problem: str) -> NoReturn:
        raise RuntimeError(f"{op_name}: {problem}")

    def reject_shape(name: str, tensor: Tensor, need: str) -> NoReturn:
        reject(f"{name} has shape {list(tensor.shape)}, but needs {need}")

    if q.dtype not in _FLOATING_DTYPES:
        reject(f"q has dtype {q.dtype}, but needs a floating one")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 4:
            reject_shape(name, tensor, "(batch, heads, seq, head_dim)")
        if tensor.dtype != q.dtype:
            reject(f"{name} has dtype {tensor.dtype}, but needs q's {q.dtype}")
    for name, other in call._asdict().items():
        if isinstance(other, Tensor) and other.device != q.device:
            reject(f"{name} is on device {other.device}, but q is on {q.device}")
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3]:
        reject_shape("k", k, f"the batch and head size of q's {list(q.shape)}")
    heads, key_heads = q.shape[1], k.shape[1]
    if key_heads != heads and key_heads != 1:
        if not call.enable_gqa:
            reject(f"k has {key_heads} heads, but needs 1 or q's {heads} without enable_gqa")
        if key_heads == 0 or heads % key_heads != 0:
            reject(f"k has {key_heads} heads, but needs a number that divides q's {heads}")
    if v.shape[:3] != k.shape[:3]:
        reject_shape("v", v, f"the first three sizes of k's {list(k.shape)}")

    if mask is not None:
        if mask.dtype not in (torch.bool, torch.float32, q.dtype):
            reject(f"attn_mask has dtype {mask.dtype}, but needs bool, float32 or q's {q.dtype}")
        scores = [*q.shape[:3], k.shape[2]]
        sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
        # Not `or`, which would make a constant of a dynamic size that is traced at 1.
        if mask.dim() > 4 or not all((size == needed) | (size == 1) for size, needed in sizes):
            reject_shape("attn_mask", mask, f"to broadcast to {scores}")
    for name in ("key_lengths", "offsets", "key_offsets"):
        if (given := getattr(call, name)) is not None and given.dtype not in _INDEX_DTYPES:
            reject(f"{name} has dtype {given.dtype}, but needs int32 or int64")
    if lengths is not None and lengths.shape != q.shape[:1]:
        reject_shape("key_lengths", lengths, f"[{q.shape[0]}]")
    if problem := _packing_problem(call):
        reject(problem)
    if not 0 <= call.dropout_p <= 1:
        reject(f"dropout_p is {call.dropout_p}, but needs to be from 0 to 1")
    if (seed := call.seed) is not None and (seed.dtype != torch.int64 or seed.dim() != 0):
        reject(f"seed is {seed.dtype} of shape {list(seed.shape)}, but needs to be an int64 scalar")
    if not 0 <= call.softcap < math.inf:
        reject(f"softcap is {call.softcap}, but needs to be positive and finite, or 0 for none")
    if call.sinks is not None and call.sinks.dtype not in (torch.float32, q.dtype):
        reject(f"sinks has dtype {call.sinks.dtype}, but needs float32 or q's {q.dtype}")
    if call.sinks is not None and call.sinks.shape != (heads,):
        reject_shape("sinks", call.sinks, f"[{heads}], q's heads")
    for name, reach in (("window_left", call.window_left), ("window_right", call.window_right)):
        if reach < UNLIMITED:
            reject(f"{name} is {reach}, but needs to be at least 0, or -1 for no limit")


def _packing_problem(call: Call) -> str | None:
    offsets, of_keys, mask = call.offsets, call.key_offsets, call.attn_mask
    if offsets is None:
        return None if of_keys is None else "key_offsets needs offsets"
    q, k = list(call.q.shape), list(call.k.shape)
    if call.key_lengths is not None:
        return "key_lengths cannot be given with offsets"
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        return f"offsets has shape {list(offsets.shape)}, but needs (sequences + 1,)"
    if of_keys is not None and of_keys.shape != offsets.shape:
        return (
            f"key_offsets has shape {list(of_keys.shape)}, but needs offsets' {list(offsets.shape)}"
        )
    if q[0] != 1:
        return f"q has shape {q}, but needs a batch of 1 with offsets"
    if of_keys is None and k[2] != q[2]:
        return f"k has shape {k}, but needs the rows of q's {q} without key_offsets"
    if mask is not None and (mask.dtype != torch.bool or math.prod(mask.shape[:-1]) != 1):
        given = f"{mask.dtype} of shape {list(mask.shape)}"
        return f"attn_mask is {given}, but needs bool and [1, 1, 1, {k[2]}] with offsets"
    return None


def empty_heads(like: Tensor, head_size: int) -> Tensor:
    """A dense tensor with the heads inside the rows if `like` has them there, as SDPA gives."""
    batches, heads, rows, _ = like.shape
    if _has_heads_inside(like):
        strides = rows * heads * head_size, head_size, heads * head_size, 1
        return like.new_empty_strided((batches, heads, rows, head_size), strides)
    return like.new_empty((batches, heads, rows, head_size))


def laid_out(values: Tensor, like: Tensor) -> Tensor:
    """`values` in the layout of `empty_heads`."""
    if _has_heads_inside(like):
        return values.transpose(1, 2).contiguous().transpose(1, 2)
    return values.contiguous()


def _has_heads_inside(tensor: Tensor) -> bool:
    _, heads, rows, _ = tensor.shape
    return bool(heads > 1 and rows > 1 and tensor.stride(1) < tensor.stride(2))


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    if tensor.shape[1] == heads:
        return tensor
    return tensor.unsqueeze(2).expand(-1, -1, heads // tensor.shape[1], -1, -1).flatten(1, 2)


def default_scale(q: Tensor) -> float:
    """It is symbolic if the head size is."""
    scale: float = 1.0 if q.shape[3] == 0 else q.shape[3] ** -0.5
    return scale


def visible_keys(call: Call) -> Tensor | None:
    """All that hides keys but an additive mask, as a boolean mask; None if nothing does."""
    queries, keys = call.q.shape[2], call.k.shape[2]
    conditions = [] if call.attn_mask is None or call.bias is not None else [call.attn_mask]
    is_banded = call.is_causal or call.has_window
    if is_banded or call.key_lengths is not None:
        columns = torch.arange(keys, device=call.q.device)
        lengths: Tensor | int = keys
        if call.key_lengths is not None:
            given = call.key_lengths.long()[:, None, None, None]
            conditions.append(columns < given)
            lengths = given.clamp(min=0).clamp(max=keys)
    if call.offsets is not None:
        own = of_keys = _sequence_numbers(call.offsets, queries)
        if call.key_offsets is not None:
            of_keys = _sequence_numbers(call.key_offsets, keys)
        conditions.append((own == of_keys.T) & (own > 0) & (own < call.offsets.shape[0]))
    if is_banded:
        positions = torch.arange(queries, device=call.q.device).unsqueeze(1)
        if call.key_offsets is not None:
            # From where a sequence's queries start to where its keys do, or else between the ends.
            before = (own + int(call.lower_right) > x.T for x in (of_keys, own))
            keys_before, queries_before = (x.long().sum(1, keepdim=True) for x in before)
            positions = positions + (keys_before - queries_before)
        elif call.lower_right:
            positions = positions + (lengths - queries)
        # No size comes near this, and a sum with it cannot overflow.
        left, right = (min(reach, 2**62) for reach in (call.window_left, call.window_right))
        if left != UNLIMITED:
            conditions.append(columns >= positions - left)
        if call.is_causal or right != UNLIMITED:
            conditions.append(columns <= (positions if call.is_causal else positions + right))
    return functools.reduce(torch.logical_and, conditions) if conditions else None


def _sequence_numbers(offsets: Tensor, rows: int) -> Tensor:
    """A column of how many offsets each row has passed, up to the first that it has not."""
    is_ahead = offsets.long() > torch.arange(rows, device=offsets.device).unsqueeze(1)
    return (is_ahead.long().cumsum(1) == 0).long().sum(1, keepdim=True)


def with_clean_padding(call: Call) -> Call:
    """Zeroes the keys and values past `key_lengths`: a weight of zero would not hide a NaN."""
    if call.key_lengths is None:
        return call
    positions = torch.arange(call.k.shape[2], device=call.k.device).unsqueeze(1)
    is_used = positions < call.key_lengths.long()[:, None, None, None]
    return call._replace(k=torch.where(is_used, call.k, 0.0), v=torch.where(is_used, call.v, 0.0))


def attend(call: Call) -> Tensor:
    """Attention in plain PyTorch, with derivatives of any order. It holds the scores."""
    call = with_clean_padding(call)
    q, v = call.q, repeat_heads(call.v, call.q.shape[1])
    with without_autocast():
        scores, has_keys = _scores(call), None
        if call.may_lack_keys:
            bias, has_keys = _whole_bias(call, scores.dtype)
            scores = scores + bias
        else:
            scores = _hide(scores, call)
        if call.sinks is None:
            weights = scores.softmax(-1)
        else:
            sinks = call.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
            weights = torch.cat([sinks, scores], -1).softmax(-1)[..., 1:]
        weights = dropped(weights, call)
        out = weights @ v.to(weights.dtype)
        out = out if has_keys is None else torch.where(has_keys, out, 0.0)
        return laid_out(out.to(q.dtype), q)


def row_statistics(call: Call) -> Tensor:
    """Per query, a reference and a log sum: a weight is `exp2((score - reference) * c - log_sum)`.

    Here the reference is the largest score. The kernel's may lie a little below that.
    """
    with without_autocast():
        scores, c = _kernel_scores(call)
        largest = F.pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True)
        has_keys = largest != -math.inf
        reference = torch.where(has_keys, largest, 0.0)
        total = ((scores - reference) * c).exp2().sum(-1, keepdim=True)
        if call.sinks is not None:
            total = total + _sink_exponents(call, reference).exp2()
        log_sum = torch.where(has_keys, total, math.inf).log2()
        return torch.cat([reference, log_sum], -1).contiguous()


def gradients(grad: Tensor, out: Tensor, statistics: Tensor, call: Call) -> list[Tensor]:
    """Those of q, k, v and the scores, from what the forward pass saved."""
    heads, key_heads = call.q.shape[1], call.k.shape[1]
    with without_autocast():
        scores, c = _kernel_scores(call)
        q, k, v = (repeat_heads(x, heads).to(scores.dtype) for x in with_clean_padding(call)[:3])
        grad, out = grad.to(scores.dtype), out.to(scores.dtype)
        weights = ((scores - statistics[..., :1]) * c - statistics[..., 1:]).exp2()
        deltas = (grad * out).sum(-1, keepdim=True)
        grad_scores = weights * (dropped(grad @ v.mT, call) - deltas)
        slopes = 1 - (_scores(call) / call.softcap).square() if call.softcap else 1
        grad_products = grad_scores * slopes * _scale(call)
        grad_q, grad_k = grad_products @ k, grad_products.mT @ q
        grad_v = dropped(weights, call).mT @ grad
        if key_heads != heads:
            groups = key_heads, heads // key_heads
            grad_k, grad_v = (x.unflatten(1, groups).sum(2) for x in (grad_k, grad_v))
    pairs = zip((grad_q, grad_k, grad_v), call[:3], strict=True)
    return [*(laid_out(gradient.to(x.dtype), x) for gradient, x in pairs), grad_scores]


def sink_gradient(grad: Tensor, out: Tensor, statistics: Tensor, call: Call) -> Tensor:
    """For a call that the kernels serve."""
    reference, log_sum = statistics.split(1, -1)
    # Beside a mask of -1e9, one rounding of the exponent would overflow.
    exponents = (_sink_exponents(call, reference) - log_sum).clamp(max=0)
    weights = exponents.exp2().where(log_sum != math.inf, 0.0)
    deltas = (grad.to(weights.dtype) * out).sum(-1, keepdim=True)
    return -torch.sum(weights * deltas, (0, 2, 3))


def _sink_exponents(call: Call, reference: Tensor) -> Tensor:
    assert call.sinks is not None
    sinks = call.sinks.to(reference.dtype)[:, None, None]
    return sinks * _LOG2_E - reference * _exponent_scale(call)


def dropped(weights: Tensor, call: Call) -> Tensor:
    if call.dropout_p == 0:
        return weights
    if call.seed is None:
        return F.dropout(weights, call.dropout_p)
    batch, head, query, key = (
        torch.arange(size, device=weights.device).view(-1, *[1] * (3 - dim))
        for dim, size in enumerate(weights.shape)
    )
    if call.offsets is not None:
        # Positions count from their sequence's start, and its first key stands for the batch.
        of_keys = call.offsets if call.key_offsets is None else call.key_offsets
        numbers = (_sequence_numbers(call.offsets, len(query)) - 1).clamp(min=0)
        first, batch = (
            x.long().clamp(min=0).cummax(0).values[numbers] for x in (call.offsets, of_keys)
        )
        query, key = query - first, key - batch
    gain = 0 if call.dropout_p == 1 else 1 / (1 - call.dropout_p)
    return weights * is_kept(call.seed, call.dropout_p, batch, head, query, key) * gain


def _scale(call: Call) -> float:
    return default_scale(call.q) if call.scale is None else call.scale


def _products(call: Call) -> Tensor:
    wide = torch.promote_types(call.q.dtype, torch.float32)
    return call.q.to(wide) @ repeat_heads(call.k, call.q.shape[1]).to(wide).mT


def _scores(call: Call) -> Tensor:
    scores = _products(call) * _scale(call)
    return (scores / call.softcap).tanh() * call.softcap if call.softcap else scores


def _hide(scores: Tensor, call: Call) -> Tensor:
    if call.bias is not None:
        scores = scores + call.bias.to(scores.dtype)
    visible = visible_keys(call)
    return scores if visible is None else torch.where(visible, scores, -math.inf)


def _whole_bias(call: Call, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """All that a call that may lack keys adds to its scores, and which queries see any key.

    The other queries get zeros. All this is done on the masks, which are mostly far smaller than
    the scores.
    """
    visible = visible_keys(call)
    bias = call.q.new_zeros((), dtype=dtype) if call.bias is None else call.bias.to(dtype)
    bias = torch.atleast_1d(bias if visible is None else torch.where(visible, bias, -math.inf))
    has_keys = (bias != -math.inf).any(-1, keepdim=True)
    return torch.where(has_keys, bias, 0.0), has_keys


def _kernel_scores(call: Call) -> tuple[Tensor, float]:
    """Scores in the units of the statistics, and the factor that makes them powers of two."""
    scores = _products(call) if _scales_late(call) else _scores(call)
    return _hide(scores, call), _exponent_scale(call)


def _scales_late(call: Call) -> bool:
    return call.bias is None and not call.softcap and _scale(call) > 0


def _exponent_scale(call: Call) -> float:
    return _LOG2_E * (_scale(call) if _scales_late(call) else 1)
