"""A model that runs without Inductor runs with it, too."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._inductor.graph import GraphLowering
from torch.utils.checkpoint import checkpoint

from tests.support.rewriting import compiled, make_inputs, outputs_and_gradients, summary
from torch_kernels.rewrite._backend import backend
from torch_kernels.rewrite._target import Target

X, W = (3, 10, 64), (64, 64)


@pytest.fixture(autouse=True)
def _no_caches():
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def fail(monkeypatch, when=lambda graph: True):
    """Makes Inductor fail at its last step, after it has edited the graph."""
    stock = GraphLowering.compile_to_module

    def compile_to_module(graph):
        if when(graph):
            raise AssertionError("a fault of Inductor's")
        return stock(graph)

    monkeypatch.setattr(GraphLowering, "compile_to_module", compile_to_module)


def layers(x, up, down):
    return F.linear(F.gelu(F.linear(x, up)), down)


def our_warnings(caught):
    return [str(each.message) for each in caught if "torch_kernels" in str(each.message)]


@pytest.mark.slow
@pytest.mark.parametrize("only_backward", [False, True])
def test_a_graph_on_which_inductor_fails_runs_on_our_ops(only_backward, monkeypatch, recwarn):
    fail(monkeypatch, lambda graph: graph.is_backward or not only_backward)
    function, found = compiled(layers, compiler="inductor")
    for rows in (3, 4, 5):
        inputs = make_inputs(((rows, 10, 64), W, W))
        with torch.profiler.profile() as profile:
            ours = outputs_and_gradients(function, inputs)
        torch.testing.assert_close(ours, outputs_and_gradients(layers, inputs))
    assert any(event.name.startswith("Kernels::_mlp") for event in profile.events())
    (warning,) = our_warnings(recwarn)
    assert "a fault of Inductor's" in warning
    assert len(found.graphs) == 2
    for graph in found.graphs:
        assert summary(graph) == ["mlp: gelu"]
        assert graph[-1].reason == "Inductor failed: AssertionError: a fault of Inductor's"


def test_the_registered_backend_warns_once_and_keeps_writes_and_checkpoints(monkeypatch, recwarn):
    def step(x, up, down, count):
        count.add_(1)
        torch._dynamo.graph_break()
        return checkpoint(layers, x, up, down, use_reentrant=False)

    def joint_pass(graph):
        raise KeyError("before the lowering")

    torch.compiler.reset()
    inputs, count = make_inputs((X, W, W)), torch.zeros(())
    function = torch.compile(step, backend=backend, options={"joint_custom_pre_pass": joint_pass})
    ours = outputs_and_gradients(lambda *args: function(*args, count), inputs)
    torch.testing.assert_close(ours, outputs_and_gradients(layers, inputs))
    assert count == 1
    assert len(our_warnings(recwarn)) == 1


def test_the_models_own_error_is_raised_without_a_warning():
    @torch.library.custom_op("rewrite_test::no_backward", mutates_args=())
    def no_backward(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    no_backward.register_fake(torch.empty_like)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch_kernels")
        with pytest.raises(RuntimeError, match="no autograd formula"):
            compiled(lambda x: 2 * no_backward(x), compiler="inductor")[0](*make_inputs([X]))


def test_dynamo_can_still_be_told_to_trace_again(monkeypatch, recwarn):
    attempts = []

    def compile_fx(module, *_):
        attempts.append(module)
        if len(attempts) == 1:
            raise TensorifyScalarRestartAnalysis
        return module

    monkeypatch.setattr("torch_kernels.rewrite._inductor.compile_fx", compile_fx)
    compiled(layers, compiler="inductor")[0](*make_inputs((X, W, W)))
    assert len(attempts) == 2
    assert not our_warnings(recwarn)


def causal_and_padded(x, padding):
    """As transformers builds its mask."""
    batches, keys = torch.arange(len(x))[:, None, None], torch.arange(x.shape[1])
    return torch.where((keys <= keys[:, None]) & padding.bool()[batches, keys], x, -1.0)


@pytest.mark.slow
def test_inductor_compiles_a_padding_mask_of_any_length():
    function, found = compiled(causal_and_padded, Target.DEVICE, "inductor")
    for length in (38, 45):
        x, padding = torch.randn(2, length, 1), torch.randint(2, (2, length))
        torch._dynamo.mark_dynamic(x, 1)
        torch._dynamo.mark_dynamic(padding, 1)
        assert torch.equal(function(x, padding), causal_and_padded(x, padding))
    assert found.graphs == [[]]


def test_a_range_past_the_end_is_still_an_error():
    function, _ = compiled(causal_and_padded, Target.DEVICE, dynamic=True)
    function(torch.randn(2, 5, 1), torch.ones(2, 6))
    with pytest.raises(IndexError, match="out of bounds"):
        function(torch.randn(2, 7, 1), torch.ones(2, 6))
