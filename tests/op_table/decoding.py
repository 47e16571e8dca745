"""The ops of a decoding step."""

import torch
import torch.nn.functional as F

from tests.op_table.base import ACTIVATIONS, GELU, NONE, SILU, Op
from tests.op_table.quantized import pytorch_dequantize, stored

RMS, LAYER = 1, 2


def _rms_norm(x, weight, eps, offset):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scaled = F.rms_norm(wide, x.shape[-1:], eps=eps).to(x.dtype)
    return scaled if weight is None else scaled * (weight + offset)


def pytorch_decode_linear(
    x, w0, w1, w2, b0, b1, b2, residual, gain, shift, norm, eps, offset, activation, gated, _, *rest
):
    if rest:
        w0, w1, w2 = (
            None if w is None else pytorch_dequantize(w, rest[i], rest[3 + i], rest[6], x.dtype)
            for i, w in enumerate((w0, w1, w2))
        )
    if norm == RMS:
        x = _rms_norm(x, gain, eps, offset)
    if norm == LAYER:
        x = F.layer_norm(x, x.shape[-1:], None if gain is None else gain + offset, shift, eps)
    layers = [F.linear(x, w, b) for w, b in ((w0, b0), (w1, b1), (w2, b2)) if w is not None]
    function = ACTIVATIONS[activation]
    out = function(layers[0]) * layers[1] if gated else function(torch.cat(layers, -1))
    return out if residual is None else out + residual


def linear_args(t, x, widths, *, bias=False, residual=False, norm=0, offset=0.0, **options):
    depth, gated = x.shape[-1], options.get("gated", False)
    absent = [None] * (3 - len(widths))
    return (
        x,
        *(t.weight(width, depth) for width in widths),
        *absent,
        *(t(width) if bias else None for width in widths),
        *absent,
        t(*x.shape[:-1], widths[0] if gated else sum(widths)) if residual else None,
        t(depth) if norm else None,
        t(depth) if norm == LAYER else None,
        norm,
        1e-5,
        offset,
        options.get("activation", NONE),
        gated,
        False,
    )


def with_stored_weights(t, args, form, group_size=128):
    x, *weights = args[:4]
    parts = [
        [None] * 3 if w is None else stored(t, form, *w.shape, group_size)[:3] for w in weights
    ]
    values, scales, zero_points = zip(*parts, strict=True)
    return x, *values, *args[4:], *scales, *zero_points, group_size


def _with_transposed_weight(t):
    x, weight, *others = linear_args(t, t(2, 16), [24])
    return x, weight.T.contiguous().T, *others


LINEAR_SAMPLES = {
    "qkv": lambda t: linear_args(t, t(3, 1, 72), [40, 9, 9], bias=True, norm=RMS),
    "gate": lambda t: linear_args(
        t, t(1, 584), [300, 300], norm=RMS, offset=1.0, activation=SILU, gated=True
    ),
    "everything": lambda t: linear_args(
        t, t(19, 40), [33], bias=True, residual=True, norm=LAYER, activation=GELU
    ),
    "strided": lambda t: linear_args(t, t(2, 25, 3).mT[..., 1:], [16], residual=True),
    "int4": lambda t: with_stored_weights(
        t, linear_args(t, t(2, 96), [20, 20], norm=RMS, activation=SILU, gated=True), "int4", 32
    ),
    "transposed": _with_transposed_weight,
    "prompt_qkv": lambda t: linear_args(t, t(5, 13, 72), [40, 9, 9], bias=True, norm=RMS),
    "prompt_layers": lambda t: linear_args(
        t, t(65, 40), [33, 8], bias=True, residual=True, norm=LAYER, activation=GELU
    ),
    "prompt_int4": lambda t: with_stored_weights(
        t, linear_args(t, t(70, 96), [20, 20], norm=RMS, activation=SILU, gated=True), "int4", 32
    ),
    "prompt_gate_residual": lambda t: linear_args(t, t(65, 16), [8, 8], gated=True, residual=True),
    "empty": lambda t: linear_args(t, t(0, 16), [8], norm=RMS),
}


def _prepared(x, gain, cos, sin, eps, offset):
    x = x if gain is None else _rms_norm(x, gain, eps, offset)
    if cos is None:
        return x
    first, second, rest = x.tensor_split([cos.shape[-1] // 2, cos.shape[-1]], -1)
    own, turned = torch.cat([first, second], -1), torch.cat([-second, first], -1)
    return torch.cat([own * cos[:, None] + turned * sin[:, None], rest], -1)


def pytorch_decode_attention(
    q, keys, values, ends, starts, k, v, cos, sin, q_gain, k_gain, bias, scale, softcap, eps, offset
):
    def prepared(x, gain):
        return _prepared(x, gain, cos, sin, eps, offset)

    capacity, group = keys.shape[2], q.shape[1] // keys.shape[1]
    ends = ends.long().view(-1, 1, 1, 1)
    age = (ends - 1 - torch.arange(capacity, device=q.device)) % capacity
    is_seen = age < ends - (0 if starts is None else starts.view(-1, 1, 1, 1))
    if k is not None:
        keys = torch.where(age.mT == 0, prepared(k, k_gain), keys)
        values = torch.where(age.mT == 0, v, values)
    seen = (x.masked_fill(~is_seen.mT, 0).repeat_interleave(group, 1) for x in (keys, values))
    scores = prepared(q, q_gain) @ next(seen).mT * (scale or q.shape[-1] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = (scores if bias is None else scores + bias).masked_fill(~is_seen, -torch.inf)
    weights = scores.softmax(-1).masked_fill(~is_seen, 0)
    return keys.clone(), values.clone(), weights @ next(seen)


def attention_args(t, heads, key_heads, size, capacity, ends, starts=None, **options):
    batch, rotated = len(ends), options.get("rotated", 0)
    ends, starts = (x and torch.tensor(x, device=t.device) for x in (ends, starts))
    q, k, v = (
        t(batch, 1, heads + 2 * key_heads, size)
        .transpose(1, 2)
        .tensor_split([heads, heads + key_heads], 1)
    )
    angles = t(batch, 1, rotated)
    return (
        q,
        t(batch, key_heads, capacity, size),
        t(batch, key_heads, capacity, size),
        ends,
        starts,
        *((None, None) if options.get("reads_only") else (k, v)),
        *((angles.cos(), angles.sin()) if rotated else (None, None)),
        *((t(size), t(size)) if options.get("norm") else (None, None)),
        t(1, heads, 1, capacity) if options.get("bias") else None,
        options.get("scale"),
        options.get("softcap", 0.0),
        1e-6,
        options.get("offset", 0.0),
    )


def _with_strided_caches(t):
    q, keys, _, ends, *others = attention_args(t, 2, 1, 8, 5, [3, 5])
    return q, keys.mT.contiguous().mT, t(2, 1, 5, 9)[..., 1:], ends.int(), *others


ATTENTION_SAMPLES = {
    "step": lambda t: attention_args(t, 4, 2, 16, 9, [9, 4, 1], [2, 0, 0], rotated=16, norm=True),
    "ring": lambda t: attention_args(
        t, 10, 1, 72, 7, [2**33, 8], rotated=24, norm=True, offset=1.0, softcap=2.0, scale=0.2
    ),
    "cross": lambda t: attention_args(t, 2, 2, 8, 20, [20, 3], [5, 3], reads_only=True, bias=True),
    "long": lambda t: attention_args(t, 2, 1, 16, 600, [590, 2], [70, 0]),
    "strided": _with_strided_caches,
    "odd_size": lambda t: attention_args(t, 2, 1, 6, 5, [3]),
}


def pytorch_cached_attention(qkv, keys, values, spans, mask, cos, sin, q_gain, k_gain, *options):
    bias, scale, softcap, eps, offset, window = options
    (batch, count, _), (_, key_heads, past, size) = qkv.shape, keys.shape
    capacity = past if mask is None else max(past, mask.shape[1])
    q, k, v = (
        qkv.unflatten(2, (-1, size)).transpose(1, 2).tensor_split([-2 * key_heads, -key_heads], 1)
    )
    q, k = (_prepared(x, gain, cos, sin, eps, offset) for x, gain in ((q, q_gain), (k, k_gain)))
    first, end = spans.T[:, :, None, None, None]
    rows = torch.arange(capacity, device=qkv.device)[:, None]
    token = (rows - end + count).clamp(0, count - 1).expand(batch, key_heads, capacity, size)
    keys, values = (
        torch.where(
            (rows >= first) & (rows < end),
            new.gather(2, token),
            F.pad(old, (0, 0, 0, capacity - past)),
        )
        for old, new in ((keys, k), (values, v))
    )
    age = end - count + torch.arange(count, device=qkv.device)[:, None] - rows.T
    is_seen = (age >= 0) & (age < (window or capacity))
    used = (
        x.masked_fill(rows >= end, 0).repeat_interleave(q.shape[1] // key_heads, 1)
        for x in (keys, values)
    )
    scores = q @ next(used).mT * (scale or size**-0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = (scores if bias is None else scores + bias).masked_fill(~is_seen, -torch.inf)
    weights = scores.masked_fill(age[..., :1] < 0, 0).softmax(-1).masked_fill(~is_seen, 0)
    return keys, values, (weights @ next(used)).transpose(1, 2).flatten(2)


def cached_args(t, heads, key_heads, size, count, past, spans, length=None, **options):
    batch, rotated = len(spans), options.get("rotated", 0)
    angles, spans = t(batch, count, rotated), torch.tensor(spans, device=t.device)
    return (
        t(batch, count, (heads + 2 * key_heads) * size),
        t(batch, key_heads, past, size),
        t(batch, key_heads, past, size),
        spans,
        length and spans.new_ones(batch, length),
        *((angles.cos(), angles.sin()) if rotated else (None, None)),
        *((t(size), t(size)) if options.get("norm") else (None, None)),
        t(1, heads, count, max(past, length or 0)) if options.get("bias") else None,
        options.get("scale"),
        options.get("softcap", 0.0),
        1e-6,
        options.get("offset", 0.0),
        options.get("window", 0),
    )


CACHED_SAMPLES = {
    "prompt": lambda t: cached_args(
        t, 4, 2, 16, 5, 9, [[0, 5], [0, 2], [4, 7]], rotated=16, norm=True, offset=1.0
    ),
    "step": lambda t: cached_args(t, 4, 1, 72, 1, 9, [[8, 9], [0, 1]], 4, rotated=24, window=3),
    "growing_step": lambda t: cached_args(t, 2, 2, 8, 1, 6, [[6, 7], [2, 3]], 7, bias=True),
    "first_prompt": lambda t: cached_args(
        t, 2, 1, 16, 70, 0, [[0, 70], [0, 33]], 70, window=20, softcap=2.0, scale=0.2
    ),
    "biased_prompt": lambda t: cached_args(t, 2, 2, 8, 3, 4, [[4, 7]], 7, bias=True),
    "odd_size": lambda t: cached_args(t, 2, 1, 6, 2, 5, [[1, 3]]),
}


def pytorch_place_tokens(ids, mask, cache):
    (batch, count), length = ids.shape, mask.shape[1]
    is_real, steps = mask != 0, torch.arange(count, device=ids.device)
    end = length
    if length == cache.shape[2]:
        end = (length - is_real.any(0).flip(0).int().argmax()).mul(is_real.any()).clamp(min=count)
    new = is_real[:, end - count + steps].long()
    order, added = new.argsort(dim=1, stable=True), new.sum(1, keepdim=True)
    first = is_real.sum(1, keepdim=True) - added
    positions = first + (new.gather(1, order).cumsum(1) - 1).clamp(min=0)
    places = order.argsort(1) + count * torch.arange(batch, device=ids.device)[:, None]
    spans = torch.cat([first, positions[:, -1:] + 1], 1)
    return (ids * new).gather(1, order), positions, spans, places


def place_args(t, mask, count, capacity):
    mask = torch.as_tensor(mask, device=t.device).long()
    return t.targets(50, len(mask), count, ignored=7), mask, t(len(mask), 1, capacity, 1)


PLACE_SAMPLES = {
    "ragged": lambda t: place_args(t, [[1, 0, 1, 1, 0], [0, 0, 0, 1, 1], [1, 1, 0, 0, 0]], 3, 2),
    "unused_columns": lambda t: place_args(t, [[1, 0, 1, 0, 0], [1, 1, 0, 0, 0]], 1, 5),
    "padded_prompt": lambda t: place_args(t, [[1, 1, 0, 0, 0], [1, 0, 0, 0, 0]], 3, 5),
    "long": lambda t: place_args(t, (t(900, 300) > -1).T, 600, 900),
    "empty": lambda t: place_args(t, torch.ones(0, 4), 2, 4),
}


def pytorch_sample(logits, uniform, finished, end_tokens, pad_token, temperature, k, p, min_p):
    scores = logits.double() / temperature
    if uniform is None:
        tokens = scores.argmax(1)
    else:
        if 0 < k < scores.shape[1]:
            scores = scores.masked_fill(scores < scores.topk(k).values[:, -1:], -torch.inf)
        rising, order = scores.sort(stable=True)
        is_dropped = rising.softmax(1).cumsum(1) <= 1 - p
        is_dropped = torch.cat([is_dropped[:, :-1], torch.zeros_like(is_dropped[:, :1])], 1)
        chances = scores.masked_fill(is_dropped.scatter(1, order, is_dropped), -torch.inf).softmax(
            1
        )
        sums = chances.masked_fill(chances < min_p * chances.amax(1, True), 0).cumsum(1)
        tokens = (sums <= uniform[:, None] * sums[:, -1:]).sum(1)
    finished = torch.zeros_like(tokens).bool() if finished is None else finished
    tokens = tokens.masked_fill(finished, pad_token)
    is_end = False if end_tokens is None else (tokens[:, None] == end_tokens).any(1)
    return tokens, finished | is_end


def sample_args(t, logits, temperature=1.0, k=0, p=1.0, min_p=0.0, *, greedy=False):
    uniform = None if greedy else t(len(logits), dtype=torch.float32).sigmoid()
    finished = torch.arange(len(logits), device=t.device) % 4 == 1
    ends = torch.arange(0, logits.shape[1], 2, device=t.device)
    return logits, uniform, finished, ends, 1, temperature, k, p, min_p


SAMPLE_SAMPLES = {
    "greedy": lambda t: sample_args(t, t(5, 40), greedy=True),
    "filters": lambda t: sample_args(t, t(9, 64, scale=3), 0.7, 20, 0.9, 0.01),
    "ties": lambda t: sample_args(t, t(9, 33).round(), 1.5, 0, 0.45),
    "strided": lambda t: sample_args(t, t(31, 6).T, k=3),
    "empty": lambda t: sample_args(t, t(0, 8)),
}

OPS = (
    Op(
        "decode_linear",
        pytorch_decode_linear,
        ("gemv", "gemm_sm90", "cublaslt"),
        LINEAR_SAMPLES,
        ("qkv",),
        unserved=("transposed", "prompt_gate_residual"),
        mapped_in_one_call=(),
    ),
    Op(
        "decode_attention",
        pytorch_decode_attention,
        "decode_attention",
        ATTENTION_SAMPLES,
        ("step",),
        unserved=("odd_size",),
        mapped_in_one_call=(),
    ),
    Op(
        "cached_attention",
        pytorch_cached_attention,
        ("decode_attention", "attention_sm90", "cublaslt"),
        CACHED_SAMPLES,
        ("prompt",),
        unserved=("odd_size",),
        mapped_in_one_call=(),
    ),
    Op(
        "place_tokens",
        pytorch_place_tokens,
        "place_tokens",
        PLACE_SAMPLES,
        ("ragged",),
        mapped_in_one_call=(),
        differentiable=False,
    ),
    Op(
        "sample",
        pytorch_sample,
        "sample",
        SAMPLE_SAMPLES,
        ("filters",),
        mapped_in_one_call=(),
        differentiable=False,
    ),
)
