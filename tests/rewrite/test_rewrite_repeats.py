"""What keeps a first call short: blocks compiled once, dynamic sizes, and no needless Inductor."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

from tests.support.decoders import make_decoder
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target

LAYERS = 16


@pytest.fixture(autouse=True)
def _reset():
    torch.compiler.reset()


def optimized(model, compiler=None, **options):
    spy = mock.Mock(wraps=aot_eager)
    backend = Backend(Target.ANY_DTYPE, compiler or (lambda *args: spy(*args)))  # noqa: PLW0108
    return optimize_with(copy.deepcopy(model), backend, **options), backend, spy


def step(model, inputs):
    model.zero_grad()
    torch.manual_seed(0)
    (loss := model(**inputs).loss).backward()
    assert torch.is_grad_enabled()
    return loss, {name: x.grad for name, x in model.named_parameters()}


def batch(size, length, *, is_padded=False):
    tokens = torch.randint(3, 90, (size, length))
    mask = torch.ones_like(tokens).triu().flip(1)
    labels = tokens.where(mask > 0, -100)
    return {"input_ids": tokens, "labels": labels} | ({"attention_mask": mask} if is_padded else {})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "padded", "checkpointed", "half frozen", "experts"])
def test_a_deep_model_compiles_its_block_once(kind):
    family, changes = (
        ("qwen3_moe", {"output_router_logits": True}) if kind == "experts" else ("llama", {})
    )
    stock = make_decoder(family, num_hidden_layers=LAYERS, use_cache=False, **changes).train()
    if kind == "checkpointed":
        stock.gradient_checkpointing_enable()
    if kind == "half frozen":
        for frozen in stock.model.layers[4:12]:
            frozen.requires_grad_(False)
    model, backend, spy = optimized(stock)
    for sizes in [(3, 9), (4, 12)][: 1 + (kind == "padded")]:
        inputs = batch(*sizes, is_padded=kind == "padded")
        torch.testing.assert_close(step(model, inputs), step(stock, inputs), rtol=1e-3, atol=1e-4)
    assert len(backend.graphs) == 1 + (kind == "experts")  # It first installs hooks.
    assert 2 <= spy.call_count <= (6 if kind in ("half frozen", "experts") else 4)


class Deep(nn.Module):
    """Each layer's result is returned, as a view, and the last is changed in place."""

    def __init__(self, context):
        super().__init__()
        self.layers, self.context = nn.ModuleList(nn.Linear(8, 8) for _ in range(LAYERS)), context

    def forward(self, x):
        states = []
        with self.context():
            for layer in self.layers:
                x = F.gelu(layer(x)).sin() + x
                states.append(x[:, 1:])
        x.mul_(2)
        return torch.stack(states), x


@pytest.mark.parametrize(
    ("context", "parts"),
    [(torch.enable_grad, 2), (lambda: torch.autocast("cpu"), 2), (torch.no_grad, 1)],
)
def test_modes_and_aliases_outlast_the_split(context, parts):
    stock, x = Deep(context), torch.randn(5, 8)
    model, _, spy = optimized(stock)
    torch.testing.assert_close(model(x), stock(x), rtol=0.02, atol=0.05)
    assert min(spy.call_count, 2) == parts
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.slow
def test_inductor_takes_the_blocks(device):
    stock = make_decoder("llama", device, num_hidden_layers=LAYERS, use_cache=False)
    model, backend, _ = optimized(stock, "inductor", fused_loss=True)
    inputs = {name: x.to(device) for name, x in batch(2, 8).items()}
    torch.testing.assert_close(step(model, inputs), step(stock, inputs), rtol=1e-3, atol=1e-4)
    assert not any(each.pattern == "graph" for each in backend.graphs[0])


@pytest.mark.slow
@torch.no_grad()
def test_batches_with_a_mask_share_the_first_graph():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    stock = transformers.BertModel(transformers.BertConfig(intermediate_size=32, **sizes)).eval()
    model, backend, _ = optimized(stock)
    for sizes in (6, 6), (6, 11), (3, 20):
        inputs = batch(*sizes, is_padded=True)
        inputs["token_type_ids"] = inputs.pop("labels") * 0
        torch.testing.assert_close(model(**inputs)[1], stock(**inputs)[1])
        assert not vars(inputs["input_ids"])
    assert len(backend.graphs) == 1


@torch.no_grad()
def test_a_graph_of_our_ops_alone_skips_inductor():
    stock, x = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)), torch.randn(5, 8)
    model, _, _ = optimized(stock, "inductor")
    with mock.patch("torch_kernels.rewrite._inductor.compile_fx") as inductor:
        torch.testing.assert_close(model(x), stock(x))
    inductor.assert_not_called()
