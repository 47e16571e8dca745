"""The patterns of attention and of its masks, and their near misses."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.rewriting import (
    Case,
    check_compiled,
    check_exported,
    check_on_kernels,
    compiled,
    make_inputs,
    summary,
)
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.graph._nodes import arguments, shape

sdpa = F.scaled_dot_product_attention

Q, SHARED, LONG = (2, 4, 10, 16), (2, 2, 10, 16), (2, 4, 14, 16)
PADDING = torch.arange(10) >= torch.tensor([[0], [3]])  # On the left, so some rows are empty.
SPARSE = torch.rand(10, 10, generator=torch.Generator().manual_seed(0)) < 0.5
SPARSE[:, 0] = True
BIAS = torch.randn(4, 10, 10)


def positions(q, k, offset=0):
    rows = torch.arange(q.shape[-2], device=q.device) + offset
    return rows[None, None, :, None], torch.arange(k.shape[-2], device=q.device)[None, None, None]


def masked(visible, offset=0):
    def attend(q, k, v):
        mask = visible(*positions(q, k, offset)).expand(q.shape[0], 1, q.shape[2], k.shape[2])
        return sdpa(q, k, v, mask)

    return attend


def causal_and_padded(q, k, padding):
    rows, columns = positions(q, k)
    return (columns <= rows) & padding[:, None, None, :]


def repeat(x):
    batch, heads, keys, head_size = x.shape
    return (
        x[:, :, None]
        .expand(batch, heads, 2, keys, head_size)
        .reshape(batch, 2 * heads, keys, head_size)
    )


def spelled(q, k, v, hide=lambda scores: scores, dim=-1):
    return hide(q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).softmax(dim) @ v


def filled(fill):
    return lambda q, k, v, m: spelled(q, k, v, lambda scores: scores.masked_fill(m == 0, fill))


def triangle(q, k, v):
    hidden = torch.ones(10, 10, dtype=torch.bool, device=q.device).triu(1)
    return spelled(q, k, v, lambda scores: scores.masked_fill_(hidden, -math.inf))


def with_einsum(q, k, v):
    weights = torch.einsum("bhid,bhjd->bhij", q * 0.25, k).softmax(dim=-1)
    return torch.einsum("b h i j, b h j d -> b h i d", weights, v)


def shifted_windows(q, k, v, bias, masks):
    def hide(scores):
        return ((scores + bias).view(-1, 2, 4, 10, 10) + masks[None, :, None]).view(-1, 4, 10, 10)

    return spelled(q, k, v, hide)


def viewed_afterwards(q, k, v):
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return spelled(*heads).view(-1, 16)


def additive_causal(q, k, v, make=torch.tensor):
    rows, columns = positions(q, k)
    zero = make(0.0, dtype=q.dtype, device=q.device)
    mask = torch.where(columns <= rows, zero, torch.finfo(q.dtype).min)
    return spelled(q, k, v, lambda scores: scores + mask)


def packed(q, k, v, step):
    """How transformers looks for several sequences in one row."""
    ids = torch.arange(0, step * q.shape[2], step, device=q.device).expand(q.shape[0], -1)
    sequence = (torch.diff(ids, prepend=ids[:, :1] - 1) != 1).cumsum(-1)
    rows, columns = positions(q, k)
    batch = torch.arange(q.shape[0], device=q.device)[:, None, None, None]
    return sdpa(q, k, v, (columns <= rows) & (sequence[batch, rows] == sequence[batch, columns]))


def edited_mask(q, k, v):
    mask = torch.ones(10, 10, dtype=torch.bool, device=q.device).tril()
    mask[:, 5] = True
    return sdpa(q, k, v, mask)


def with_sinks(q, k, v, sinks):
    logits = torch.cat([q @ k.mT, sinks.expand(*q.shape[:3], 1)], -1)
    return (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def keeps_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def merged(q, k, v, hide, regroup=(2, 4)):
    """With the heads in the batch, except while the scores are masked."""
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = hide(torch.bmm(q, k.mT).view(-1, 4, q.shape[1], k.shape[1]))
    return torch.bmm(scores.softmax(-1).view(*regroup, -1, k.shape[1]).flatten(0, 1), v)


def with_slopes(q, k, v, bias, padding, beta=0.5):
    """As Bloom computes it."""
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = bias.baddbmm(q, k.mT, beta=beta, alpha=0.25).view(2, 4, 10, 10)
    weights = (scores + torch.where(padding, 0, -1e4).to(q)[:, None, None]).softmax(-1)
    return torch.bmm(weights.view(8, 10, 10), v)


def case(function, detail, *more, keys=Q):
    return Case(function, (Q, keys, keys, *more), [f"attention: {detail}".removesuffix(": ")])


CASES = {
    "sdpa": case(lambda *qkv: sdpa(*qkv, is_causal=True, scale=0.3), "causal"),
    "given mask": case(sdpa, "mask", SPARSE),
    "all true": case(masked(lambda rows, columns: rows >= 0), ""),
    "causal": case(masked(lambda rows, columns: columns <= rows), "causal"),
    "after a cache": case(masked(lambda rows, columns: rows >= columns, 4), "causal", keys=LONG),
    "window": case(masked(lambda r, c: (c <= r) & (c > r - 3)), "causal + window"),
    "window after a cache": case(
        masked(lambda r, c: (c <= r) & (r - c < 3), 4), "causal + window", keys=LONG
    ),
    "one sequence": case(lambda *qkv: packed(*qkv, 1), "causal"),
    "padded": case(
        lambda q, k, v, p: sdpa(q, k, v, causal_and_padded(q, k, p)), "causal + mask", PADDING
    ),
    "mask from outside a checkpoint": case(
        lambda q, k, v, p: checkpoint(
            sdpa, q, k, v, causal_and_padded(q, k, p), use_reentrant=False
        ),
        "causal + mask",
        PADDING,
    ),
    "repeated heads": case(lambda q, k, v: sdpa(q, repeat(k), repeat(v)), "grouped", keys=SHARED),
    "interleaved heads": case(
        lambda q, k, v: spelled(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)),
        "grouped",
        keys=SHARED,
    ),
    "spelled": case(spelled, ""),
    "einsum": case(with_einsum, ""),
    "rank 3": Case(
        filled(-math.inf), (*[Q[1:]] * 3, SPARSE.expand(4, -1, -1)), ["attention: mask"]
    ),
    "triangle": case(triangle, "causal"),
    "additive causal": case(additive_causal, "causal"),
    "additive causal from zeros": case(
        lambda *qkv: additive_causal(*qkv, lambda _, **kind: torch.zeros((), **kind)), "causal"
    ),
    "bias then scale": case(
        lambda q, k, v, b: spelled(q, k, v, lambda scores: (scores + b.mT) * 0.5), "mask", BIAS
    ),
    "bias and mask": case(
        lambda q, k, v, b, m: spelled(q, k, v, lambda s: torch.where(m, s + b, -math.inf)),
        "mask",
        BIAS,
        SPARSE,
    ),
    "finite fill with empty rows": case(filled(-1e9), "mask", SPARSE.tril(-1)),
    "lowest fill with empty rows": case(
        lambda q, k, v, m: filled(torch.finfo(q.dtype).min)(q, k, v, m), "mask", SPARSE.tril(-1)
    ),
    "mild fill": case(filled(-5.0), "mask", SPARSE),
    "mild fill of keys": case(filled(-2.0), "mask", PADDING[:, None, None]),
    "mild fill of queries": case(filled(-2.0), "mask", PADDING[:, None, :, None]),
    "merged heads": case(lambda *qkv: merged(*qkv, lambda s: s), ""),
    "merged heads with a bias by head": case(
        lambda q, k, v, b: merged(q, k, v, lambda s: s + b), "mask", BIAS
    ),
    "merged heads with empty rows": case(
        lambda q, k, v, m: merged(q, k, v, lambda s: s.masked_fill(~m, -1e9)),
        "mask",
        SPARSE.tril(-1) & PADDING[:, None, None],
    ),
    "baddbmm": case(with_slopes, "mask", torch.randn(8, 1, 10), PADDING),
    "baddbmm with a shared bias": case(with_slopes, "mask", BIAS[:1], PADDING),
    "baddbmm with an unread bias": case(
        lambda *args: with_slopes(*args, beta=0), "mask", torch.full((8, 1, 10), math.nan), PADDING
    ),
    "viewed afterwards": case(viewed_afterwards, ""),
    "soft cap": Case(
        lambda *qkv: spelled(*qkv, lambda x: (x / 3).tanh() * 3), (Q, Q, Q), ["attention: softcap"]
    ),
    "sinks": Case(with_sinks, (Q, Q, Q, (1, 4, 1, 1)), ["attention: sinks"]),
    "shifted windows": Case(
        shifted_windows, (*[(6, 4, 10, 16)] * 3, (4, 10, 10), (2, 10, 10)), ["attention: mask"]
    ),
    "trained bias": Case(sdpa, (Q, Q, Q, (4, 10, 10)), ["attention: mask"]),
}

NEAR_MISSES = {
    "strictly causal": case(masked(lambda rows, columns: columns < rows), "mask"),
    "anticausal": case(masked(lambda rows, columns: columns >= rows), "window"),
    "another offset": case(masked(lambda rows, columns: columns <= rows, 2), "mask", keys=LONG),
    "nearly all true": case(masked(lambda rows, columns: columns >= 1), "mask"),
    "several sequences": case(lambda *qkv: packed(*qkv, 2), "causal + mask"),
    "edited mask": case(edited_mask, "mask"),
    "tiled heads": case(
        lambda q, k, v: sdpa(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)), "", keys=SHARED
    ),
    "softmax over queries": Case(lambda *qkv: spelled(*qkv, dim=-2), (Q, Q, Q), []),
    "two groupings": Case(lambda *qkv: merged(*qkv, lambda s: s, regroup=(4, 2)), (Q, Q, Q), []),
    "softmax over two rows": Case(
        lambda *qkv: merged(*qkv, lambda s: s.view(2, 4, 5, 20)), (Q, Q, Q), []
    ),
    "two caps": Case(lambda *qkv: spelled(*qkv, lambda x: x.tanh().tanh()), (Q, Q, Q), []),
    "sinks of each query": Case(with_sinks, (Q, Q, Q, (1, 4, 10, 1)), []),
    "kept weights": Case(keeps_weights, (Q, Q, Q), [], "used elsewhere"),
}


@pytest.mark.parametrize("name", CASES | NEAR_MISSES)
def test_values_gradients_and_counts(name):
    own = (CASES | NEAR_MISSES)[name]
    later = ["documents: offsets in the place of a mask"] * (name == "several sequences")
    check_compiled(own._replace(replaced=own.replaced + later))


@pytest.mark.parametrize("name", CASES)
def test_exported_graphs_get_the_same_ops(name):
    assert summary(check_exported(CASES[name])) == sorted(CASES[name].replaced)


@pytest.mark.parametrize(
    "name", ["causal", "window", "one sequence", "repeated heads", "merged heads"]
)
@pytest.mark.parametrize("target", [Target.ANY_DTYPE, Target.DEVICE])
def test_one_graph_serves_every_length(name, target):
    function, backend = compiled(CASES[name].function, target)
    for length in (9, 12, 200):
        qkv = [torch.randn(*shape[:2], length, 16) for shape in CASES[name].inputs]
        for x in qkv:
            torch._dynamo.mark_dynamic(x, 2)
        torch.testing.assert_close(function(*qkv), CASES[name].function(*qkv))
    replaced = [] if target is Target.DEVICE else CASES[name].replaced
    assert list(map(summary, backend.graphs)) == [replaced]


@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_on_the_kernels(name):
    check_on_kernels(CASES[name])


@pytest.mark.parametrize(
    ("name", "mask_shape", "is_causal"),
    [("all true", None, False), ("causal", None, True), ("nearly all true", (1, 1, 1, 10), False)],
)
def test_sdpa_gets_the_smaller_mask_where_it_stays(name, mask_shape, is_causal):
    seen = []

    def note_sdpa(module, inputs):
        target = torch.ops.aten.scaled_dot_product_attention.default
        seen.extend(map(arguments, module.graph.find_nodes(op="call_function", target=target)))
        return module

    attend, inputs = (CASES | NEAR_MISSES)[name].function, make_inputs((Q, Q, Q))
    function, _ = compiled(attend, Target.DEVICE, note_sdpa)
    torch.testing.assert_close(function(*inputs), attend(*inputs))
    (given,) = seen
    assert (given["attn_mask"] and shape(given["attn_mask"])) == mask_shape
    assert given["is_causal"] == is_causal


@pytest.mark.parametrize(("head_size", "reason"), [(80, None), (256, None), (264, "up to 256")])
def test_only_heads_that_no_kernel_takes_stay_on_sdpa(head_size, reason):
    function, backend = compiled(lambda x: sdpa(x, x, x), Target.HOPPER)
    function(*make_inputs([(1, 2, 49, head_size)], torch.bfloat16))
    ((finding,),) = backend.graphs
    assert reason in finding.reason if reason else finding.reason is None


def test_spelled_out_dropout_keeps_its_rate():
    def attend(q, k, v):
        return torch.nn.functional.dropout((q @ k.mT).softmax(-1), 0.25) @ v

    function, backend = compiled(attend)
    zeros, eye = torch.zeros(2, 4, 64, 64), torch.eye(64).repeat(2, 4, 1, 1)
    weights = function(zeros, zeros.clone(), eye)
    assert summary(backend.graphs[0]) == ["attention: dropout"]
    assert abs((weights == 0).float().mean() - 0.25) < 0.02
    torch.testing.assert_close(weights.max(), torch.tensor(1 / 64 / 0.75))
