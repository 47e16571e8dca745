"""Which tokens a graph computes, and that no result shows the others missing."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.padded import BATCH, LENGTH, MASKS, ProductRows, reasons
from tests.support.rewriting import compiled, make_inputs, outputs_and_gradients, summary
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.padding._counts import _rounded

WIDTH, HEADS = 16, 2
ALL = BATCH * LENGTH


def heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def attend(x, w, mask, source=None, **options):
    q = heads(x @ w[0])
    k, v = (heads(F.linear(x if source is None else source, each)) for each in w[1:3])
    return F.scaled_dot_product_attention(q, k, v, mask, **options).transpose(1, 2).flatten(2)


def layer(x, w, mask, **options):
    x = x + attend(F.layer_norm(x, (WIDTH,)), w, mask, **options)
    return x + F.gelu(F.linear(x.reshape(-1, WIDTH), w[3])).view(x.shape)


def keys(mask):
    return mask.bool()[:, None, None, :]


def causal(mask, window=None):
    index = torch.arange(mask.shape[1], device=mask.device)
    visible = keys(mask) & (index[None, :] <= index[:, None])
    return visible if window is None else visible & (index[None, :] > index[:, None] - window)


def encoder(x, w, mask):
    return layer(layer(x, w, keys(mask)), w, keys(mask))


def mean(h, mask):
    return (h * mask.unsqueeze(-1).expand(h.shape).to(h.dtype)).sum(1)


def shifted_loss(h, w, mask):
    """Over left padding, the first token's label belongs to a padded position."""
    labels = torch.where(mask.bool(), mask.cumsum(1) % WIDTH, -100)
    return F.cross_entropy(F.linear(h, w[3])[:, :-1].reshape(-1, WIDTH), labels[:, 1:].flatten())


def last_token(x, w, mask):
    last = (mask * torch.arange(mask.shape[1])).argmax(1)
    return layer(x, w, causal(mask))[torch.arange(len(x)), last]


def gathered_token(x, w, mask):
    index = (mask.sum(1) - 1).clamp(min=0).view(-1, 1, 1).expand(-1, 1, WIDTH)
    return encoder(x, w, mask).gather(1, index)


def convolved(h, w):
    return F.conv1d(h.mT, w[0][:, None, :3], padding=1, groups=WIDTH).mT


def additive(mask, like):
    return torch.zeros_like(keys(mask), dtype=like.dtype).masked_fill(~keys(mask), -3e38)


def two_sequences(x, w, mask):
    """The decoder's tokens are as many as the encoder's, but have their own padding."""
    own = mask.flip(0)
    h = layer(x.flip(2), w, causal(own))
    return mean(h + attend(h, w, keys(mask), encoder(x, w, mask)), own)


def checkpointed(x, w, mask):
    visible = causal(mask, 5)
    for _ in range(2):
        x = checkpoint(layer, x, w, visible, use_reentrant=False)
    return shifted_loss(x, w, mask)


def by_position(x, w, mask):
    """With terms for each position, and for each sequence."""
    x = F.linear(x, w[0]) + w[1].repeat(3, 1)[: x.shape[1]] + F.linear(x[:, :1], w[2])
    return mean(layer(x, w, keys(mask)), mask)


def sequence_first(x, w, mask):
    h = encoder(x, w, mask).transpose(0, 1).contiguous()
    h = F.linear(h.view(-1, WIDTH), w[0]).view(LENGTH, BATCH, WIDTH)
    return (h * mask.T.unsqueeze(-1)).sum(0)


SKIPPING = {
    "first token": lambda x, w, mask: encoder(x, w, mask)[:, 0].tanh(),
    "last position": lambda x, w, mask: layer(x, w, causal(mask))[:, -1:],
    "last token": last_token,
    "gathered token": gathered_token,
    "mean": lambda x, w, mask: mean(encoder(x, w, mask), mask),
    "max": lambda x, w, m: encoder(x, w, m).masked_fill(m[..., None] == 0, -1e9).amax(1),
    "zeros by where": lambda x, w, m: torch.where(m[..., None] > 0, encoder(x, w, m), 0.0),
    "loss": lambda x, w, mask: shifted_loss(layer(x, w, causal(mask)), w, mask),
    "window": lambda x, w, mask: shifted_loss(layer(x, w, causal(mask, 5)), w, mask),
    "additive mask": lambda x, w, mask: mean(layer(x, w, additive(mask, x)), mask),
    "masked convolution": lambda x, w, m: mean(
        encoder(convolved(encoder(x, w, m) * m[..., None], w), w, m), m
    ),
    "two sequences": two_sequences,
    "checkpointed": checkpointed,
    "by position": by_position,
    "sequence first": sequence_first,
}

# Each with a part of the reason.
COMPUTING = {
    "returned": (encoder, "returns values"),
    "plain mean": (lambda x, w, mask: encoder(x, w, mask).mean(1), "mean"),
    "shifted": (lambda x, w, mask: mean(encoder(x, w, mask).roll(1, 1), mask), "roll"),
    "convolution": (lambda x, w, m: mean(convolved(encoder(x, w, m), w), m), "conv1d"),
    "softmax": (lambda x, w, mask: mean(encoder(x, w, mask).softmax(1), mask), "softmax"),
    "across the batch": (lambda x, w, m: mean(encoder(x, w, m).cumsum(0), m), "cumsum"),
    "regrouped": (lambda x, w, m: encoder(x, w, m).view(BATCH, -1, 2 * WIDTH)[:, 0], "view"),
    "learnt weights": (lambda x, w, m: (encoder(x, w, m) * x[..., :1]).sum(1), "sum"),
}


def inputs_with(mask):
    x, *w = make_inputs([(*mask.shape, WIDTH), *[(WIDTH, WIDTH)] * 4])
    return x, mask, *w


def spread_out(function):
    return lambda x, mask, *w: function(x, w, mask)


def assert_alike(ours, function, mask):
    inputs = inputs_with(mask)
    found = [outputs_and_gradients(each, inputs) for each in (ours, function)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("function", SKIPPING.values(), ids=SKIPPING)
def test_one_graph_skips_any_padding(function):
    function = spread_out(function)
    ours, backend = compiled(function)
    for mask in MASKS.values():
        assert_alike(ours, function, mask)
    assert len(backend.graphs) == 1
    assert set(reasons(backend)) == {None}
    with ProductRows() as products:
        ours(*inputs_with(MASKS["right"]))
    assert 64 in products.rows  # 61 are real.
    assert sorted(products.rows)[-2] <= 64


@pytest.mark.parametrize(("function", "reason"), COMPUTING.values(), ids=COMPUTING)
def test_padding_that_a_result_depends_on_is_computed(function, reason):
    ours, backend = compiled(spread_out(function))
    assert_alike(ours, spread_out(function), MASKS["holes"])
    assert reason in reasons(backend)[0]


def test_labels_that_count_at_padded_positions_are_computed():
    def function(x, mask, *w):
        labels = torch.arange(ALL) % WIDTH
        return F.cross_entropy(F.linear(layer(x, w, causal(mask)), w[0]).view(-1, WIDTH), labels)

    ours, backend = compiled(function)
    for mask in MASKS.values():
        assert_alike(ours, function, mask)
    assert reasons(backend) == [None]


def test_the_rows_that_round_up_the_count_see_keys():
    def function(x, mask, *w):
        h = attend(x, w, keys(mask))
        return mean(F.linear(h / h.norm(dim=-1, keepdim=True), w[3]), mask)

    ours, backend = compiled(function)
    for name in "right", "left", "holes":
        assert_alike(ours, function, MASKS[name])
    assert reasons(backend) == [None]


def test_other_sizes_share_a_graph():
    function = spread_out(SKIPPING["loss"])
    ours, backend = compiled(function)
    for batch, length in (4, 40), (3, 33), (2, 21), (4, 9):
        assert_alike(ours, function, MASKS["right"][:batch, :length].clone())
    assert reasons(backend) == [None, None]
    assert backend.padding.padded > 100


def test_a_single_sequence():
    function = spread_out(SKIPPING["mean"])
    ours, backend = compiled(function)
    assert_alike(ours, function, MASKS["holes"][:1])
    assert (backend.padding.tokens, backend.padding.padded) == (40, 32)


def test_a_guard_on_the_count_is_kept():
    def backend_with_guard(module, inputs):
        assert inputs[-1] > 100
        return module

    torch._dynamo.register_backend(backend_with_guard, "needs_many_rows")
    function = spread_out(SKIPPING["mean"])
    ours, _ = compiled(function, compiler="needs_many_rows")
    with ProductRows() as products:
        ours(*inputs_with(MASKS["right"]))
    assert set(products.rows) == {128}


def test_a_guard_on_one_count_leaves_the_other():
    def backend_with_guard(module, inputs):
        assert inputs[-1] > 20  # The rows after the last attention.
        return module

    torch._dynamo.register_backend(backend_with_guard, "needs_a_long_tail")
    function = spread_out(SKIPPING["first token"])
    ours, _ = compiled(function, compiler="needs_a_long_tail")
    assert_alike(ours, function, MASKS["right"])
    with ProductRows() as products:
        ours(*inputs_with(MASKS["right"]))
    assert set(products.rows) == {32, 64}


def test_a_small_call_does_not_count_its_tokens():
    ours, backend = compiled(spread_out(SKIPPING["mean"]), Target.DEVICE)
    ours(*inputs_with(MASKS["right"]))
    assert "too small" in reasons(backend)[0]


@pytest.mark.parametrize("name", ["mean", "first token", "last position", "additive mask"])
def test_on_the_cpu_long_sequences_attend_apart(name, monkeypatch):
    for limit in "_LEAST_FLOPS_ON_CPU", "_LEAST_FLOPS_APART":
        monkeypatch.setattr(f"torch_kernels.rewrite.padding._worth.{limit}", 1)
    function = spread_out(SKIPPING[name])
    ours, backend = compiled(function, Target.DEVICE)
    with torch.no_grad():
        for inputs in map(inputs_with, MASKS.values()):
            torch.testing.assert_close(ours(*inputs), function(*inputs))
        with ProductRows(["attention"]) as attentions:
            ours(*inputs_with(MASKS["right"]))
    assert reasons(backend) == [None]
    assert set(attentions.rows) == ({HEADS * 64} if name in ("mean", "first token") else set())


def test_cuda_graphs_get_few_sizes():
    sizes = {_rounded(count, 8192, is_coarse=True) for count in range(8193)}
    assert len(sizes) == 17
    assert all(count <= _rounded(count, 8192, True) < 1.22 * count for count in range(512, 8193))


def frozen(x, w):
    with torch.no_grad():
        term = w[0][0] * 2
    return x + term


def written(x, w):
    y = x * 2
    y[:, :, 0] = y[:, 0, :1]
    return y


# From `(batch, length, WIDTH)` to the same, by token or not.
STEPS = [
    lambda x, w: x @ w[0],
    lambda x, w: torch.cat(x.chunk(2, -1)[::-1], -1).sigmoid(),
    lambda x, w: torch.stack(x.unflatten(2, (2, -1)).unbind(2), 3).flatten(2),
    lambda x, w: F.pad(x[..., 3:], (1, 2)) + x.topk(2).values.sum(-1, keepdim=True),
    lambda x, w: (
        heads(x).flatten(0, 1).softmax(-1).view(len(x), HEADS, -1, 8).permute(0, 2, 1, 3).flatten(2)
    ),
    lambda x, w: torch.addmm(w[1][0], x.flatten(0, 1), w[2]).view_as(x),
    lambda x, w: x.mT.contiguous().cumsum(1).mT * 0.3,
    lambda x, w: x * x[:, :1] + x[:1],
    lambda x, w: x.amax(-1, keepdim=True).expand_as(x) - x.detach(),
    lambda x, w: x.reshape(x.shape[1], len(x), -1).tanh().transpose(0, 1),
    lambda x, w: x + x.transpose(0, 1).reshape(x.shape),
    lambda x, w: x.reshape(len(x), WIDTH, -1).softmax(-1).reshape(x.shape),
    lambda x, w: x @ x[0].T @ x[-1] * 0.01,
    lambda x, w: F.layer_norm(x, x.shape[1:]),
    lambda x, w: F.linear(x, x[0, :1].expand(WIDTH, -1)),
    lambda x, w: torch.cat([x[:, 1:], x[:, :1]], 1),
    frozen,
    written,
]
ENDS = [
    mean,
    lambda h, mask: h[:, 1],
    lambda h, mask: h[1],
    lambda h, mask: h.flatten(0, 1)[mask.sum(1)],
    lambda h, mask: h[:, mask.sum(1) // 2, :2],
    lambda h, mask: h.masked_fill(mask.bool()[..., None], 3.0),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed):
    """Some of the batch, the length and the width are equal, so that sizes prove nothing."""
    rng = random.Random(seed)
    before, after = (rng.choices(STEPS, [3] * 7 + [1] * 11, k=rng.randint(1, 3)) for _ in range(2))
    visible, end = rng.choice([keys, causal]), rng.choice(ENDS)

    def function(x, mask, *w):
        for step in [*before, lambda x, w: layer(x, w, visible(mask)), *after]:
            x = step(x, w)
        return end(x, mask)

    batch, length = rng.choice([(16, 16), (8, 16), (4, 32)])
    mask = (torch.rand(batch, length) < 0.4).long()
    ours, _ = compiled(function, dynamic=rng.random() < 0.2 or None)
    assert_alike(ours, function, mask)


def documents(x, positions, *w, window=None):
    numbers = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
    row, index = torch.arange(len(x))[:, None, None, None], torch.arange(x.shape[1])
    queries, keys = index[None, None, :, None], index[None, None, None, :]
    mask = positions[row, keys] <= positions[row, queries]
    if window is not None:
        mask = mask & (positions[row, keys] > positions[row, queries] - window)
    return layer(x, w, mask & (numbers[row, queries] == numbers[row, keys]))


@pytest.mark.parametrize(("batch", "window"), [(1, None), (3, 4)])
def test_restarting_positions_become_offsets(batch, window):
    def function(*args):
        return documents(*args, window=window)

    ours, backend = compiled(function)
    index = torch.arange(batch * LENGTH).view(batch, LENGTH)
    for positions in index % LENGTH, index % 17, index * 0:
        assert_alike(ours, function, positions)
    assert len(backend.graphs) == 1
    assert "documents: offsets in the place of a mask" in summary(backend.graphs[0])
