"""Callers that go around an optimised model's `forward` get compiled layers."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.optimize_models import CountingBackend, mlp, rows, stock_and_optimized
from torch_kernels import explain
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._target import Target

pytestmark = pytest.mark.filterwarnings("error:.*torch_kernels.optimize")


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.mlp, self.dropout = mlp(), nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.mlp(x)) + x


class Network(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(dropout) for _ in range(3)))
        self.head = nn.Linear(16, 4).double()

    def forward(self, x):
        return self.head(self.features(x))

    def features(self, x):
        return self.blocks(x)

    def checkpointed(self, x, reentrant):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x


class CheckpointsEagerly(Network):
    forward = torch.compiler.disable(Network.checkpointed)


def gradients(model, call):
    torch.manual_seed(1)
    return torch.autograd.grad(call(model).square().sum(), [*model.blocks.parameters()])


@torch.no_grad()
def test_repeated_layers_share_one_graph_and_the_forward_stays_one_graph():
    stock, model, backend = stock_and_optimized(Network())
    x = rows()
    assert_close(model.features(x), stock.features(x))
    assert_close(model.head(x), stock.head(x))
    assert_close(model(x), stock(x))
    assert backend.mlps == [1, 0, 3]
    assert explain(model).calls == {"Block": (3, 0), "Linear": (1, 0), "Network": (1, 0)}


def test_a_module_without_a_forward_is_optimised_in_its_layers():
    stock, model, backend = stock_and_optimized(nn.ModuleDict({"actor": mlp(), "critic": mlp(8)}))
    x = rows()
    for name in model:
        assert_close(model[name](x), stock[name](x))
    assert backend.mlps == [1, 1]


@torch.no_grad()
def test_layers_that_share_a_graph_keep_their_own_hooks():
    stock, model, _ = stock_and_optimized(Network())
    x = rows()
    for path in "blocks.1.mlp.2", "blocks.2":
        assert_close(model.features(x), stock.features(x))
        for each in stock, model:
            each.get_submodule(path).register_forward_hook(lambda module, args, out: 2 * out)
    assert_close(model.features(x), stock.features(x))
    assert_close(model(x), stock(x))


@torch.no_grad()
def test_a_layers_own_hooks_run_outside_its_graph():
    _, model, backend = stock_and_optimized(Network())
    seen = []
    for block in model.blocks:
        block.register_forward_hook(lambda module, args, out: seen.append(module))
    model.features(rows())
    assert seen == [*model.blocks]
    assert backend.mlps == [1]
    assert not any("forward" in vars(block) for block in model.blocks)


@torch.no_grad()
def test_blocks_of_stock_layers_are_compiled_after_a_graph_break():
    stock, model, backend = stock_and_optimized(nn.Sequential(mlp(), mlp()))
    model[0].register_forward_hook(torch.compiler.disable(lambda *_: None))
    x = rows()
    assert_close(model(x), stock(x))
    assert backend.mlps == [1]


def test_layers_record_no_cuda_graph_and_may_break_their_graph():
    _, model, backend = stock_and_optimized(Network(), mode="reduce-overhead", fullgraph=True)
    model.blocks[0].dropout.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))
    model.blocks[0](rows())
    assert (backend.mlps, backend.modes) == ([1, 0], [None, None])


@pytest.mark.parametrize("make", [Network, CheckpointsEagerly])
def test_an_eager_checkpoint_recomputes_by_the_graph_that_it_ran(make):
    """The second length brings a dynamic graph, which saves other tensors than the first."""
    stock, model, backend = stock_and_optimized(make(), "aot_eager")
    inputs = [rows(length).requires_grad_() for length in (5, 7)]

    def call(each):
        run = each.checkpointed if make is Network else each
        return sum(run(x, reentrant=False).sum() for x in inputs)

    assert_close(gradients(model, call), gradients(stock, call))
    assert backend.mlps == [1, 1]


@pytest.mark.slow
def test_a_reentrant_checkpoint_drops_the_same_units_when_it_recomputes():
    stock = CheckpointsEagerly(dropout=0.5)
    model = optimize_with(copy.deepcopy(stock), CountingBackend("inductor"), False)
    x = rows().requires_grad_()
    for each in stock, model:
        torch.manual_seed(1)
        each(x, reentrant=True).sum().backward()
    assert_close(*([p.grad for p in each.blocks.parameters()] for each in (model, stock)))
    assert explain(model).calls["Block"] == (3, 0)


def test_what_the_user_disabled_stays_eager():
    class Disabled(Network):
        features = torch.compiler.disable(Network.features)

    _, model, backend = stock_and_optimized(Disabled())
    model(rows())
    assert backend.mlps == [0]


@torch.no_grad()
def test_past_the_recompile_limit_the_layers_are_compiled(monkeypatch):
    class Named(Network):
        def forward(self, x, name):
            return self.features(x) * len(name)

    monkeypatch.setattr("torch_kernels.frontend.optimize._tracing._RECOMPILE_LIMIT", 1)
    stock, model, backend = stock_and_optimized(Named())
    x = rows()
    with torch._dynamo.config.patch(recompile_limit=1):
        for name in "a", "bb", "ccc":
            assert_close(model(x, name), stock(x, name))
    assert backend.mlps == [3, 1]
    assert explain(model).calls["Block"] == (6, 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace",
    [
        lambda module, x: torch.fx.symbolic_trace(module),
        functools.partial(torch.jit.trace, check_trace=False),
        lambda module, x: torch.jit.script(module),
        lambda module, x: torch.export.export(module, (x,)).module(),
        lambda module, x: torch.compile(module, backend="eager", fullgraph=True),
    ],
    ids=["fx", "jit.trace", "jit.script", "export", "compile"],
)
def test_other_tracers_see_stock_layers(trace):
    stock, model, backend = stock_and_optimized(Network())
    x = rows()
    traced = trace(model.blocks, x)
    assert backend.graphs == []
    assert_close(traced(x), stock.blocks(x))


def test_a_layer_under_vmap_has_its_stock_value():
    stock, model, _ = stock_and_optimized(Network())
    x = rows()
    assert_close(torch.vmap(model.head)(x), stock.head(x))


def test_layers_with_nothing_to_replace_warn():
    model = optimize_with(Network(), CountingBackend(target=Target.DEVICE))
    model.head(rows())
    with pytest.warns(UserWarning, match="replaced nothing in Linear"):
        model.head(rows())


def test_a_pipeline_is_optimised_in_each_module_and_may_keep_their_outputs():
    class Pipeline:
        def __init__(self):
            self.first, self.second, self.steps = mlp(), mlp(8), 2

        def __call__(self, x):
            return self.second(torch.cat([self.first(x * step) for step in range(self.steps)]))

    class ReusesItsOutputs(CountingBackend):
        """As a CUDA graph does."""

        def __call__(self, *args, **settings):
            graph, outputs = super().__call__(*args, **settings), {}

            def replay(*inputs):
                return [outputs.setdefault(i, y).copy_(y) for i, y in enumerate(graph(*inputs))]

            return replay

    pipeline, backend, x = Pipeline(), ReusesItsOutputs(), rows()
    stock = copy.deepcopy(pipeline)
    assert optimize_with(pipeline, backend, mode="reduce-overhead") is pipeline
    with torch.no_grad():
        assert_close(pipeline(x), stock(x))
    assert backend.modes == ["reduce-overhead"] * 2
    assert explain(pipeline).calls == {"Sequential": (3, 0)}
    assert explain(pipeline, x).difference.value < 1e-12
