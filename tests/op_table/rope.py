"""Rotary embedding."""

import torch

from tests.op_table.base import Op
from tests.op_table.norms import pytorch_rms_norm


def _rotate(x, interleaved):
    half = x.shape[-1] // 2
    dim = -1 if interleaved else -2
    first, second = x.unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(dim)
    return torch.stack((-second, first), dim).flatten(-2)


def _on_both(formula, q, k, cos, sin):
    if (cos.dim(), q.dim()) == (3, 4):
        cos, sin = cos[:, None], sin[:, None]
    width = cos.shape[-1]
    return tuple(
        torch.cat((formula(x[..., :width], cos, sin).to(x.dtype), x[..., width:]), -1)
        for x in (q, k)
    )


def pytorch_rope(q, k, cos, sin, interleaved=False):
    return _on_both(lambda x, cos, sin: x * cos + _rotate(x, interleaved) * sin, q, k, cos, sin)


def pytorch_rope_backward(q, k, cos, sin, interleaved=False):
    return _on_both(lambda x, cos, sin: x * cos - _rotate(x * sin, interleaved), q, k, cos, sin)


def pytorch_rms_norm_rope(
    q, k, cos, sin, interleaved=False, q_weight=None, k_weight=None, eps=1e-6, offset=0.0
):
    pair = (
        pytorch_rms_norm(x, weight, 1, eps, offset) for x, weight in ((q, q_weight), (k, k_weight))
    )
    return pytorch_rope(*pair, cos, sin, interleaved)


def projected(t, batch, heads, key_heads, seq, width):
    """q and k as attention layers have them: transposed views of projections."""
    return tuple(t(batch, seq, count, width).transpose(1, 2) for count in (heads, key_heads))


def tables(t, *shape, dtype=None):
    """Random, so that a kernel that assumes equal halves fails."""
    return t(*shape, dtype=dtype), t(*shape, dtype=dtype)


def _packed(t):
    q, k, _ = t(2, 5, 9, 32).transpose(1, 2).split((5, 2, 2), 1)
    return q, k, *tables(t, 1, 5, 16), True


ROPE_SAMPLES = {
    "llama": lambda t: (*projected(t, 2, 6, 2, 7, 32), *tables(t, 2, 7, 32)),
    "contiguous": lambda t: (t(2, 9, 19, 16), t(2, 1, 19, 16), *tables(t, 19, 16)),
    "wide_tables": lambda t: (*projected(t, 2, 4, 2, 5, 40), *tables(t, 5, 16, dtype=t.wide)),
    "packed_interleaved": _packed,
    "heads_inside": lambda t: (t(2, 5, 3, 26), t(2, 5, 1, 26), *tables(t, 1, 5, 1, 20)),
    "table_per_head": lambda t: (t(5, 3, 8), t(5, 3, 8), *tables(t, 5, 3, 4), True),
    "odd": lambda t: (t(2, 3, 5, 10)[..., 1:], t(2, 2, 9, 5).mT, *tables(t, 5, 6), True),
    "stride_0": lambda t: (
        t().expand(2, 3, 5, 16),
        t(2, 5, 1, 16).expand(2, 5, 2, 16).transpose(1, 2),
        t(16, 5).T,
        t(16).expand(5, 16),
    ),
    "no_query_heads": lambda t: (*projected(t, 2, 0, 2, 5, 16), *tables(t, 5, 16)),
    "empty": lambda t: (*projected(t, 2, 4, 2, 0, 16), *tables(t, 0, 16)),
}

NORM_ROPE_SAMPLES = {
    "qwen": lambda t: (*projected(t, 2, 6, 2, 7, 32), *tables(t, 2, 7, 32), False, t(32), t(32)),
    "partial_one_plus_weight": lambda t: (
        *(*projected(t, 1, 5, 1, 9, 256), *tables(t, 9, 64, dtype=t.wide), False),
        *(t(256, dtype=t.wide), t(256, dtype=t.wide), 1e-3, 1.0),
    ),
    "packed_interleaved": lambda t: (*_packed(t), None, t(32)),
    "unaligned": lambda t: (
        t(3, 2, 17)[..., 1:],
        t(3, 16, 1).mT,
        *tables(t, 3, 1, 16),
        True,
        t(32)[::2],
    ),
    "odd_size": lambda t: (*projected(t, 2, 2, 1, 3, 24), *tables(t, 3, 24)),
    "empty": lambda t: (*projected(t, 2, 4, 2, 0, 16), *tables(t, 0, 16), False, t(16)),
}

OPS = (
    Op(
        "rms_norm_rope",
        pytorch_rms_norm_rope,
        "rope",
        NORM_ROPE_SAMPLES,
        ("qwen",),
        unserved=("odd_size",),
        mapped_in_one_call=(),
    ),
    Op("rope", pytorch_rope, "rope", ROPE_SAMPLES, ("llama",)),
    Op(
        "_rope_backward",
        pytorch_rope_backward,
        "rope",
        {name: ROPE_SAMPLES[name] for name in ("wide_tables", "packed_interleaved")},
        (),
    ),
)
