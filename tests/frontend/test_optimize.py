"""`optimize` on plain modules: what stays as it was, and the ways in which it could do nothing."""

import copy
import inspect
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_kernels
from tests.support.optimize_models import (
    CountingBackend,
    mlp,
    optimized_with,
    rows,
    stock_and_optimized,
)
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._target import Target

pytestmark = pytest.mark.filterwarnings("error:.*torch_kernels.optimize")


class BreaksItsGraph(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block()])

    def forward(self, x):
        for block in self.blocks:
            torch._dynamo.graph_break()
            x = block(x)
        return x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp()

    def forward(self, x, scale=1):
        return self.mlp(x) * scale


def test_a_bare_sequential_is_compiled_and_otherwise_as_it_was():
    model, x, calls = mlp(), rows(), []
    model.register_forward_hook(lambda *_: calls.append(None))
    parameters, signature = list(model.parameters()), inspect.signature(model.forward)
    stock, same, backend = stock_and_optimized(model)
    assert_close(model(x), stock(x))
    assert backend.mlps == [1]
    assert same is model
    assert type(model) is nn.Sequential
    assert len(calls) == 2
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert inspect.signature(model.forward) == signature
    assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_a_single_linear_reaches_the_backend():
    stock, model, backend = stock_and_optimized(nn.Linear(16, 32).double())
    x = rows()
    assert_close(model(x), stock(x))
    assert [[found.pattern for found in graph] for graph in backend.graphs] == [["linear"]]


def test_an_encoder_layer_does_not_hide_in_its_fast_path():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    stock, model, backend = stock_and_optimized(layer.double().eval())
    x = rows()
    with torch.no_grad():
        assert_close(model(x), stock(x))
    assert backend.mlps == [1]
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_called_directly", [False, True])
def test_an_encoder_clears_the_padding_where_its_fast_path_would(is_called_directly):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(16))
            nn.init.normal_(self.encoder.norm.bias)

        def forward(self, x, src_key_padding_mask):
            return self.encoder(x, None, src_key_padding_mask)

    stock, model, backend = stock_and_optimized(Model().double().eval())
    calls = [each.encoder if is_called_directly else each for each in (model, stock)]
    x, padding = rows(), torch.arange(5) >= torch.tensor([[3], [5]])
    for needs_grad, mask in (False, padding), (False, padding.flip(1)), (True, padding):
        with torch.set_grad_enabled(needs_grad):
            assert_close(*(call(x, src_key_padding_mask=mask) for call in calls))
    assert backend.mlps == [1, 1]


def test_another_model_of_the_class_is_unchanged():
    stock, _, backend = stock_and_optimized(mlp())
    stock(rows())
    assert "forward" not in vars(stock)
    assert backend.graphs == []


def test_models_share_neither_a_recompile_limit_nor_dynamic_sizes(monkeypatch):
    monkeypatch.setattr("torch_kernels.frontend.optimize._tracing._RECOMPILE_LIMIT", 1)
    with torch._dynamo.config.patch(recompile_limit=1):
        for length in (3, 4, 5):
            _, model, backend = stock_and_optimized(mlp())
            model(rows(length))
            assert backend.mlps == [1]
    model = optimize_with(mlp(), backend := CountingBackend())
    model(rows(6)), model(rows(7))
    assert backend.mlps == [1, 1], "the first graph should have had static sizes"


def test_a_model_may_have_more_graphs_than_dynamo_allows_by_default():
    _, model, backend = stock_and_optimized(Block(), dynamic=False)
    for length in range(2, 12):
        model(rows(length))
    assert backend.mlps == [1] * 10


@pytest.mark.parametrize(("dynamic", "graphs"), [(None, 2), (True, 1)])
def test_lengths_do_not_each_recompile(dynamic, graphs):
    stock, model, backend = stock_and_optimized(mlp(), dynamic=dynamic)
    for x in map(rows, range(3, 9)):
        assert_close(model(x), stock(x))
    assert backend.mlps == [1] * graphs


@pytest.mark.parametrize("make", [mlp, BreaksItsGraph])
def test_hooks_that_come_and_go_after_the_first_call_are_honoured(make):
    stock, model, backend = stock_and_optimized(make())
    x, last = rows(), list(model.modules())[-1]
    for _ in range(2):
        assert_close(model(x), stock(x))
        with last.register_forward_hook(lambda module, args, out: 2 * out):
            assert_close(model(x), 2 * stock(x))
    assert backend.mlps == [1, 1, 1]


def test_after_a_graph_break_a_layer_with_a_hook_does_not_use_the_graph_of_one_without():
    model = BreaksItsGraph()
    model.blocks.append(Block())
    model.blocks[1].mlp[2].register_forward_hook(lambda module, args, out: 2 * out)
    stock, model, _ = stock_and_optimized(model)
    x = rows()
    with torch.no_grad():
        assert_close(model(x), stock(x))


def test_a_global_hook_after_the_first_call_is_honoured():
    stock, model, _ = stock_and_optimized(mlp())
    x = rows()
    for _ in range(2):
        assert_close(model(x), stock(x))
        with nn.modules.module.register_module_forward_hook(lambda module, args, out: 2 * out):
            assert_close(model(x), stock(x))


def test_a_hook_outside_the_forward_does_not_recompile():
    stock, model, backend = stock_and_optimized(mlp())
    model(rows())
    stock[0].register_forward_hook(lambda *_: None)
    model.register_forward_hook(lambda *_: None)
    model(rows()).register_hook(lambda _: None)
    model(rows())
    assert backend.mlps == [1]


def test_the_second_optimize_replaces_the_first():
    stock, model, first = stock_and_optimized(mlp())
    x = rows()
    model(x)
    optimize_with(model, second := CountingBackend())
    assert_close(model(x), stock(x))
    assert first.mlps == second.mlps == [1]


def test_an_optimised_part_joins_the_graph_of_an_optimised_whole():
    _, part, inner = stock_and_optimized(mlp())
    _, whole, outer = stock_and_optimized(nn.Sequential(part, mlp()))
    whole(rows())
    assert (inner.mlps, outer.mlps) == ([], [2])


def test_a_forward_that_the_instance_already_had_is_kept():
    model, other, x = mlp(), mlp(), rows()
    model.forward = other.forward
    optimize_with(model, backend := CountingBackend())
    assert_close(model(x), other(x))
    assert backend.mlps == [1]


@pytest.mark.parametrize("is_optimised", [False, True])
def test_optimized_with_undoes_everything(is_optimised):
    model = optimize_with(mlp(), CountingBackend()) if is_optimised else mlp()
    before, backend = dict(vars(model)), CountingBackend()
    with optimized_with(model, backend):
        model(rows())
    with pytest.raises(KeyError), optimized_with(model, backend):
        raise KeyError
    assert vars(model) == before
    assert backend.mlps == [1]


def test_torch_compile_takes_over_and_says_so():
    stock, model, ours = stock_and_optimized(mlp())
    x, theirs = rows(), CountingBackend()
    with pytest.warns(UserWarning, match="take the place of those of torch_kernels.optimize"):
        assert_close(torch.compile(model, backend=theirs, fullgraph=True)(x), stock(x))
    assert (ours.mlps, theirs.mlps) == ([], [1])


@pytest.mark.parametrize("strict", [False, True])
def test_export_sees_the_stock_model(strict):
    stock, model, backend = stock_and_optimized(mlp())
    sizes = {"input": {1: torch.export.Dim("length")}}
    program = torch.export.export(model, (rows(),), dynamic_shapes=sizes, strict=strict)
    x = rows(9)
    assert_close(program.module()(x), stock(x))
    assert backend.graphs == []


def test_dynamo_settings_are_restored_after_errors_and_overlapping_calls():
    first_is_in, second_is_in = threading.Event(), threading.Event()

    class Waits(nn.Module):
        @torch.compiler.disable
        def forward(self, arrived, may_leave):
            arrived.set()
            assert may_leave.wait(60)
            raise KeyError

    before, first_is_out = torch._dynamo.config.get_config_copy(), threading.Event()
    model = optimize_with(Waits(), CountingBackend())
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(model, first_is_in, second_is_in)
        assert first_is_in.wait(60)
        second = pool.submit(model, second_is_in, first_is_out)
        assert isinstance(first.exception(), KeyError)
        first_is_out.set()
        assert isinstance(second.exception(), KeyError)
    assert torch._dynamo.config.get_config_copy() == before


def test_replacing_nothing_warns_once_with_the_reason():
    backend = CountingBackend(target=Target.DEVICE)
    model = optimize_with(mlp(), backend)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model(rows()), model(rows(6))
    [message] = [str(each.message) for each in caught if "replaced nothing" in str(each.message)]
    assert backend.graphs[0][0].reason in message
    assert "On the CPU that is expected" in message


@pytest.mark.parametrize(
    ("model", "why"), [(nn.Identity(), "captured no graph"), (nn.Tanh(), "no computation")]
)
def test_a_model_with_nothing_to_replace_warns(model, why):
    with pytest.warns(UserWarning, match=why):
        optimize_with(model, CountingBackend())(rows())


@pytest.mark.slow
def test_the_one_line_runs_through_inductor():
    stock, x = mlp(), rows()
    model = torch_kernels.optimize(copy.deepcopy(stock), fullgraph=True)
    with torch.no_grad(), pytest.warns(UserWarning, match="replaced nothing in Sequential"):
        assert_close(model(x), stock(x))
    assert torch_kernels.explain(model).graphs == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "eager"}, TypeError, "'backend' is not an option"),
        ({"mode": "fast"}, ValueError, "mode is 'fast'.*'reduce-overhead'"),
        ({"mode": "default", "options": {}}, ValueError, "cannot both"),
        ({"options": {"quick": True}}, ValueError, "'quick', which is not an option of Inductor"),
        ({"options": "max_autotune"}, TypeError, "must be a dict"),
        ({"fused_loss": True}, ValueError, "needs a transformers language model.*Sequential"),
    ],
)
def test_bad_options_are_refused_before_anything_changes(options, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        torch_kernels.optimize(model, **options)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.relu, TypeError, "must be an nn.Module"),
        (lambda: nn.ModuleList([nn.Module()]), TypeError, "ModuleList has no forward"),
        (lambda: nn.DataParallel(mlp()), TypeError, "use DistributedDataParallel"),
        (lambda: torch.compile(mlp(), backend="eager"), ValueError, "already compiled"),
    ],
)
def test_models_that_would_not_be_optimised_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        torch_kernels.optimize(make())
