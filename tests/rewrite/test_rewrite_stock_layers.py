"""torch.nn's own attention and transformer layers, whose work Dynamo sees as one call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.accuracy import assert_accurate
from tests.support.rewriting import (
    Case,
    check_compiled,
    check_exported,
    check_on_kernels,
    compiled,
    make_inputs,
    outputs_and_gradients,
    summary,
)

X, MEMORY = (10, 2, 64), (14, 2, 64)
WEIGHTS = (192, 64), (192,), (64, 64), (64,)
PADDING = torch.arange(10) >= torch.tensor([[10], [7]])
ABOVE = torch.ones(10, 10, dtype=torch.bool).triu(1)
PROJECTIONS = ["linear: bias"] * 2


def attend(x, w_in, b_in, w_out, b_out, memory=None, dropout=0.0, **options):
    keys = x if memory is None else memory
    options = {"need_weights": False} | options
    return F.multi_head_attention_forward(
        x, keys, keys, 64, 4, w_in, b_in, None, None, False, dropout, w_out, b_out, **options
    )


def output(*args, **options):
    return attend(*args, **options)[0]


def added_in_place(x, *weights):
    out = output(x, *weights)
    kept = out.transpose(0, 1)
    out += x
    return kept


def case(function, detail, *more, others=PROJECTIONS):
    attention = f"attention: {detail}".removesuffix(": ")
    return Case(function, (X, *WEIGHTS, *more), [attention, *others])


CASES = {
    "self-attention": case(output, ""),
    "padded": case(lambda *args: output(*args[:5], key_padding_mask=args[5]), "mask", PADDING),
    "causal": case(
        lambda *args: output(*args[:5], attn_mask=args[5], is_causal=True), "causal", ABOVE
    ),
    "cross-attention": case(output, "", MEMORY, others=["linear: bias"] * 3),
    "unused weights": case(
        lambda *args: output(*args[:5], attn_mask=args[5], need_weights=True), "mask", ABOVE
    ),
    "added in place": case(added_in_place, ""),
    "checkpointed": case(lambda *args: checkpoint(output, *args, use_reentrant=False), ""),
}
NEAR_MISSES = {
    "used weights": Case(
        lambda *args: attend(*args, need_weights=True), (X, *WEIGHTS), PROJECTIONS, "used elsewhere"
    ),
    "dropout": Case(
        lambda *args: output(*args, dropout=0.5),
        (X, *WEIGHTS),
        [*PROJECTIONS, "attention: dropout"],
    ),
}


@pytest.mark.parametrize("name", CASES | NEAR_MISSES)
def test_values_gradients_and_counts(name):
    check_compiled((CASES | NEAR_MISSES)[name])


def test_an_exported_graph_gets_the_same_ops():
    assert summary(check_exported(CASES["padded"])) == sorted(CASES["padded"].replaced)


@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_on_the_kernels(name):
    check_on_kernels(CASES[name])


@pytest.mark.parametrize("need_weights", [False, True])
def test_one_graph_serves_every_size(need_weights):
    layer = nn.MultiheadAttention(64, 4, batch_first=True).double()

    def run(x, padding):
        return layer(x, x, x, padding, need_weights)[0]

    function, backend = compiled(run, dynamic=True)
    for batch, length in (2, 9), (3, 12), (5, 70):
        inputs = make_inputs([(batch, length, 64), torch.arange(length).expand(batch, -1) > 6])
        torch.testing.assert_close(*(outputs_and_gradients(f, inputs) for f in (function, run)))
    assert list(map(summary, backend.graphs)) == [["attention: mask", *PROJECTIONS]]


def test_an_autocast_region_within_the_graph():
    def run(*args):
        with torch.autocast("cpu", torch.bfloat16):
            return output(*args)

    inputs = make_inputs((X, *WEIGHTS), torch.float32)
    function, backend = compiled(run, compiler="aot_eager")
    ours, theirs = (outputs_and_gradients(each, inputs) for each in (function, run))
    exact = outputs_and_gradients(output, [x.double() for x in inputs])
    assert_accurate(ours, theirs, exact)
    assert summary(backend.graphs[0]) == ["attention", *PROJECTIONS]


@pytest.mark.slow
def test_a_transformer_trains(device):
    model = nn.Transformer(128, 2, 1, 1, 256, 0, "gelu", batch_first=True).to(device).bfloat16()
    inputs = make_inputs([(3, 90, 128), (3, 70, 128)], torch.bfloat16, device)
    function, backend = compiled(model, compiler="inductor" if device == "cuda" else "aot_eager")
    ours, theirs = (outputs_and_gradients(each, inputs) for each in (function, model))
    exact = outputs_and_gradients(model.double(), [x.double() for x in inputs])
    assert_accurate(ours, theirs, exact)
    assert summary(backend.graphs[0]).count("attention") == 3
