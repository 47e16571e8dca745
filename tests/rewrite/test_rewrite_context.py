"""What surrounds a computation: the choice of SDPA's kernel, streams and events."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support.rewriting import compiled, make_inputs, outputs_and_gradients, summary
from torch_kernels.rewrite._backend import backend
from torch_kernels.rewrite._target import Target

Q, X, W = (2, 4, 10, 16), (3, 10, 64), (64, 64)
CHOSEN = "sdpa_kernel has chosen one of PyTorch's kernels"


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


def reasons(graph):
    return [each.reason for each in graph]


@pytest.mark.parametrize("kernel", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_sdpa_kernel_inside_a_graph_holds_for_its_block(kernel):
    def twice(q):
        with sdpa_kernel(kernel):
            q = attend(q)
        return attend(q)

    (function, found), inputs = compiled(twice), make_inputs([Q])
    torch.testing.assert_close(function(*inputs), twice(*inputs))
    assert reasons(found.graphs[0]) == [CHOSEN, None]


def test_sdpa_kernel_around_a_graph_holds_for_each_call():
    (function, found), (q,) = compiled(attend), make_inputs([Q])
    for _ in range(2):
        function(q)
        with sdpa_kernel(SDPBackend.MATH):
            assert torch.equal(function(q), attend(q))
    assert list(map(reasons, found.graphs)) == [[None], [CHOSEN]]


def test_sdpa_kernel_compiles_no_graph_without_attention_again():
    (function, found), inputs = compiled(lambda x, w: x @ w), make_inputs((X, W))
    function(*inputs)
    with sdpa_kernel(SDPBackend.MATH):
        function(*inputs)
    assert len(found.graphs) == 1


def test_sdpa_kernel_reaches_into_multihead_attention():
    layer = torch.nn.MultiheadAttention(64, 4)

    def with_math(x):
        with sdpa_kernel(SDPBackend.MATH):
            return layer(x, x, x, need_weights=False)[0]

    (function, found), x = compiled(with_math, compiler="aot_eager"), torch.randn(10, 1, 64)
    torch.testing.assert_close(function(x), with_math(x))
    assert CHOSEN in reasons(found.graphs[0])


def test_turning_off_cudnn_attention_keeps_ours():
    function, found = compiled(attend)
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        function(*make_inputs([Q]))
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)
    assert reasons(found.graphs[0]) == [None]


@pytest.mark.hopper
@pytest.mark.slow
def test_sdpa_kernel_chooses_the_kernels_under_inductor():
    torch.compiler.reset()
    function = torch.compile(attend, backend=backend)
    q = torch.randn(2, 4, 256, 64, dtype=torch.bfloat16, device="cuda")
    for choice in (None, SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, None):
        with sdpa_kernel(choice) if choice is not None else contextlib.nullcontext():
            function(q)
            with torch.profiler.profile() as profile:
                function(q)
        names = " ".join(event.name for event in profile.events())
        assert ("Kernels::attention" in names) == (choice is None)
        assert ("efficient_attention" in names) == (choice == SDPBackend.EFFICIENT_ATTENTION)


def test_nothing_is_fused_across_a_stream_block():
    side = torch.Stream("cpu")

    def branches(x, first, second):
        hidden = F.linear(x, first)
        with side:
            return F.linear(x, second).relu(), F.linear(x, second), F.relu(hidden)

    (function, found), inputs = compiled(branches), make_inputs((X, W, W))
    torch.testing.assert_close(function(*inputs), branches(*inputs))
    assert summary(found.graphs[0]) == ["linear", "linear", "linear: relu"]


def delayed_ones(stream, x):
    """Fills `x`, so late that only a reader that waits for `stream` sees it."""
    torch.cuda.synchronize()
    x.zero_()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(400_000_000)
        x.fill_(1)


def on_the_stream(x, weight, side, event):
    with torch.cuda.stream(side):
        out = F.linear(x, weight).relu()
    torch.cuda.current_stream().wait_stream(side)
    return out


def after_the_stream(x, weight, side, event):
    early = F.linear(x, weight)
    torch.cuda.current_stream().wait_stream(side)
    return F.linear(x, weight) + early * 0


def after_an_event(x, weight, side, event):
    early = F.linear(x, weight)
    event.record(side)
    event.wait()
    return F.linear(x, weight) + early * 0


def on_a_new_stream(x, weight, side, event):
    own = torch.cuda.Stream()
    own.wait_event(side.record_event())
    with torch.cuda.stream(own):
        out = F.linear(x, weight)
    torch.cuda.current_stream().wait_stream(own)
    return out


@pytest.mark.hopper
@pytest.mark.parametrize(
    "function", [on_the_stream, after_the_stream, after_an_event, on_a_new_stream]
)
def test_streams_and_waits_order_the_work(function):
    x, weight = torch.ones(2, *W, dtype=torch.bfloat16, device="cuda")
    side, event = torch.cuda.Stream(), torch.cuda.Event()
    ours, found = compiled(function, Target.DEVICE, "inductor")
    for _ in range(2):
        delayed_ones(side, x)
        assert (ours(x, weight, side, event) == 64).all()
    assert summary(found.graphs[0])
    assert "multi_linear: 2 layers" not in summary(found.graphs[0])


@pytest.mark.hopper
def test_gradients_pass_through_a_stream_block():
    side = torch.cuda.Stream()

    def layers(x, weight):
        side.wait_stream(torch.cuda.current_stream())
        return on_the_stream(x, weight, side, None)

    inputs = make_inputs((X, W), torch.bfloat16, "cuda")
    ours = compiled(layers, Target.DEVICE, "inductor")[0]
    torch.testing.assert_close(*(outputs_and_gradients(f, inputs) for f in (ours, layers)))
