"""An optimised model's copies run their own weights, and it is freed as a stock model is."""

import copy
import gc
import io
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_kernels
from tests.support.optimize_models import (
    CountingBackend,
    batch,
    mlp,
    rows,
    stock_and_optimized,
    tiny,
    transformers,
)
from torch_kernels.frontend.optimize._optimize import optimize_with

pytestmark = pytest.mark.filterwarnings("error:.*torch_kernels.optimize")


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_optimised_and_uses_its_own_weights(duplicate):
    stock, model, _ = stock_and_optimized(nn.Sequential(mlp()))
    x = rows()
    model(x)
    twin = duplicate(model)
    nn.init.zeros_(model[0][2].weight)
    assert_close((twin(x), twin[0](x)), (stock(x), stock(x)))
    assert_close(model(x), model[0][2].bias.expand_as(x))
    assert torch_kernels.explain(twin).replaced == {"mlp": 2}


def replicated(module):
    """As by nn.DataParallel."""
    return module._replicate_for_data_parallel()


@pytest.mark.parametrize("duplicate", [copy.copy, replicated])
@pytest.mark.parametrize("is_a_layer", [False, True])
def test_a_shallow_copy_runs_its_own_parameters(duplicate, is_a_layer):
    linear, x = nn.Linear(16, 16).double(), rows()
    model = optimize_with(nn.Sequential(linear) if is_a_layer else linear, CountingBackend())
    twin = duplicate(linear)
    twin._parameters = {name: nn.Parameter(-p) for name, p in linear.named_parameters()}
    assert_close(twin(x), -linear(x))
    assert torch_kernels.explain(model).calls == {"Linear": (2, 0)}


def test_a_model_that_was_saved_with_only_its_forward_optimised_loads():
    model = torch.load(
        Path(__file__).parents[1] / "fixtures/optimize/forward_only.pt", weights_only=False
    )
    stock, x = mlp(), rows()
    stock.load_state_dict(model.state_dict())
    assert_close(model(x), stock(x))
    assert torch_kernels.explain(model).replaced == {"mlp": 1}


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


def references_to(model):
    return [weakref.ref(each) for each in (*model.modules(), *model.parameters())]


def generate_over_a_static_cache(model):
    config = transformers.CompileConfig(mode="default")
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config}
    model.eval().generate(batch()["input_ids"], max_new_tokens=2, **options)


USES = {
    "nothing": lambda model: None,
    "a step": lambda model: model(**batch()).loss.backward(),
    "a layer": lambda model: model.model(batch()["input_ids"])[0].sum().backward(),
    "generate": lambda model: model.eval().generate(batch()["input_ids"], max_new_tokens=2),
    "a static cache": generate_over_a_static_cache,
    "explain": lambda model: torch_kernels.explain(model, **batch()),
    "a copy": copy.copy,
}


@pytest.mark.slow
@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("use", USES)
def test_del_frees_the_model_at_once(use):
    model = optimize_with(tiny("llama"), CountingBackend(), fused_loss=True)
    USES[use](model)
    references = references_to(model)
    del model
    assert [each() for each in references if each() is not None] == []


@pytest.mark.usefixtures("_no_collector")
def test_del_frees_a_model_whose_graph_breaks():
    model = optimize_with(nn.Sequential(mlp(), mlp()), CountingBackend("aot_eager"))
    model[0].register_forward_hook(torch.compiler.disable(lambda *_: None))
    model(rows()).sum().backward()
    references = references_to(model)
    del model
    assert [each() for each in references if each() is not None] == []


@pytest.mark.usefixtures("_no_collector")
def test_forward_keeps_the_weights_for_as_long_as_it_is_kept():
    stock, model, backend = stock_and_optimized(mlp().append(nn.Dropout()))
    forward, references, x = model.forward, references_to(model), rows()
    assert forward.__self__ is model
    model.eval()
    del model
    assert_close(forward(x), stock.eval()(x))
    assert backend.mlps == [1]
    del forward
    assert [each() for each in references if each() is not None] == []
