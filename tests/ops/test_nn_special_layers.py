"""Layers that compute more than their parameters say: each gives its value, or a TypeError."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint
from torchao import quantization
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

from torch_kernels import nn

X = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))


def with_adapters(model, names):
    config = peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model)


def as_subclass(layer):
    stock = type(layer)
    layer.__class__ = type("Own", (stock,), {"forward": lambda *args: 2 * stock.forward(*args)})


def with_forward(layer):
    stock = layer.forward
    layer.forward = lambda x: 2 * stock(x)


CHANGES = {
    "subclass": as_subclass,
    "instance forward": with_forward,
    "hook": lambda layer: layer.register_forward_hook(lambda _, inputs, out: 2 * out),
    "pre-hook": lambda layer: layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
    "backward hook": lambda x: x.register_full_backward_hook(lambda _, grads, out: (2 * grads[0],)),
    "parametrization": lambda x: parametrize.register_parametrization(x, "weight", torch.nn.Tanh()),
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}
CONSTRUCTORS = {
    "Linear": (nn.Linear.from_torch, lambda: torch.nn.Linear(4, 4)),
    "LinearCrossEntropy": (nn.LinearCrossEntropy.from_torch, lambda: torch.nn.Linear(4, 4)),
    "GroupedLinear": (lambda x: nn.GroupedLinear.from_torch([x]), lambda: torch.nn.Linear(4, 4)),
    "Conv2d": (nn.Conv2d.from_torch, lambda: torch.nn.Conv2d(4, 4, 1)),
    "BatchNorm2d": (nn.BatchNorm2d.from_torch, lambda: torch.nn.BatchNorm2d(4)),
    "LayerNorm": (nn.LayerNorm.from_torch, lambda: torch.nn.LayerNorm(4)),
    "RMSNorm": (nn.RMSNorm.from_torch, lambda: torch.nn.RMSNorm(4)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_from_torch_refuses_what_it_would_lose(name, change):
    from_torch, make = CONSTRUCTORS[name]
    layer = make()
    from_torch(layer)
    CHANGES[change](layer)
    with pytest.raises(TypeError, match=f"^{name}: "):
        from_torch(layer)


@pytest.mark.parametrize(
    ("from_torch", "layer"),
    [
        (nn.Linear.from_torch, with_adapters(torch.nn.Sequential(nn.Linear(4, 4)), ["0"])[0]),
        (nn.Linear.from_torch, nn.Linear(4, 4, activation="relu")),
        (nn.Linear.from_torch, nn.Linear(4, 4, precision="fp8")),
        (nn.Conv2d.from_torch, torch.nn.ConvTranspose2d(4, 4, 1)),
        (nn.Conv2d.from_torch, nn.Conv2d(4, 4, 1, activation="relu")),
        (nn.BatchNorm2d.from_torch, torch.nn.SyncBatchNorm(4)),
        (nn.BatchNorm2d.from_torch, torch.nn.InstanceNorm2d(4)),
        (nn.LayerNorm.from_torch, torch.nn.RMSNorm(4)),
        (nn.RMSNorm.from_torch, torch.nn.LayerNorm(4)),
    ],
)
def test_from_torch_refuses_another_kind_of_layer(from_torch, layer):
    with pytest.raises(TypeError, match="computes more than"):
        from_torch(layer)


def test_from_torch_takes_our_own_layers():
    linear = nn.Linear(32, 4, activation="relu")
    assert torch.equal(nn.Linear.from_torch(linear, activation="relu")(X), linear(X))
    for kind in (nn.LayerNorm, nn.RMSNorm):
        norm = kind(32, weight_offset=1.0)
        assert torch.equal(kind.from_torch(norm)(X), norm(X))


# Each with its last child, and its computation spelled out.
GROUPS = {
    "MLP": (lambda: nn.MLP(32, 64), "fc2", lambda m, x: m.fc2(F.gelu(m.fc1(x)))),
    "GatedMLP": (
        lambda: nn.GatedMLP(32, 64),
        "down_proj",
        lambda m, x: m.down_proj(F.silu(m.gate_proj(x)) * m.up_proj(x)),
    ),
    "MultiLinear": (
        lambda: nn.MultiLinear(32, {"q": 8, "k": 8}),
        "k",
        lambda m, x: [m.q(x), m.k(x)],
    ),
}


def value_and_gradient(function):
    x = X.clone().requires_grad_()
    out = function(x)
    return out, torch.autograd.grad(out[-1].sum(), x)


@pytest.mark.parametrize("change", [*CHANGES, "adapter"])
@pytest.mark.parametrize("name", GROUPS)
def test_a_child_that_changes_later_gives_its_own_value(name, change):
    make, child, spelled = GROUPS[name]
    module = make()
    if change == "adapter":
        with_adapters(module, [child])
    else:
        CHANGES[change](getattr(module, child))
    torch.testing.assert_close(*map(value_and_gradient, (module, lambda x: spelled(module, x))))


@pytest.mark.parametrize("name", GROUPS)
def test_plain_children_are_one_op_in_one_graph(name):
    program = torch.export.export(GROUPS[name][0](), (X,), strict=True)
    assert program.graph_module.code.count("torch.ops.") == 1


@pytest.mark.parametrize(
    "config",
    [
        quantization.Int8WeightOnlyConfig(version=2),
        quantization.Int8DynamicActivationInt8WeightConfig(version=2),
        quantization.Float8WeightOnlyConfig(),
        quantization.IntxWeightOnlyConfig(),
    ],
    ids=lambda config: type(config).__name__,
)
@torch.no_grad()
def test_quantised_modules_give_torchaos_result(config, device):
    x = X.repeat(4, 1).to(device)
    for make, _, spelled in GROUPS.values():
        module = make().to(device)
        quantization.quantize_(module, config)
        torch.testing.assert_close(module(x), spelled(module, x), rtol=0, atol=0)

    stock = torch.nn.Linear(32, 32, device=device)
    ours = nn.Linear.from_torch(copy.deepcopy(stock), activation="relu")
    quantization.quantize_(torch.nn.ModuleList([stock, ours]), config)
    torch.compiler.reset()
    traced = torch.compile(ours, backend="eager", fullgraph=True)
    for layer in (ours, traced, nn.Linear.from_torch(stock, activation="relu")):
        assert torch.equal(layer(x, x), stock(x).relu() + x)

    target = torch.arange(len(x), device=device)
    loss = nn.LinearCrossEntropy.from_torch(stock, reduction="none")(x[None], target[None])
    assert torch.equal(loss[0], F.cross_entropy(stock(x), target, reduction="none"))
    with pytest.raises(TypeError, match="quantised weight"):
        nn.GroupedLinear.from_torch([stock])


@torch.no_grad()
def test_a_quantised_convolution_gives_torchaos_result():
    stock, x = torch.nn.Conv2d(8, 8, 3, padding=1), torch.randn(2, 8, 5, 5)
    config = quantization.IntxWeightOnlyConfig()
    quantization.quantize_(stock, config, lambda *_: True)
    ours = nn.Conv2d.from_torch(stock, activation="relu", residual_first=True)
    assert torch.equal(ours(x, x), (stock(x) + x).relu())


def test_a_swap_that_would_lose_an_activation_is_refused():
    config = QATConfig(weight_config=IntxFakeQuantizeConfig(torch.int8, group_size=32))
    quantization.quantize_(torch.nn.Sequential(nn.Linear(32, 4)), config)
    model = torch.nn.Sequential(fused := nn.Linear(32, 4, activation="relu"))
    with pytest.raises(TypeError, match="would lose its activation"):
        quantization.quantize_(model, config)
    assert model[0] is fused


def test_a_sync_batch_norm_keeps_the_fused_activation():
    convert, norm = (
        torch.nn.SyncBatchNorm.convert_sync_batchnorm,
        nn.BatchNorm1d(32, activation="gelu"),
    )
    synced = convert(convert(copy.deepcopy(norm)))
    assert isinstance(synced, torch.nn.SyncBatchNorm)
    assert synced.state_dict().keys() == torch.nn.BatchNorm1d(32).state_dict().keys()
    for each in (synced, pickle.loads(pickle.dumps(synced))):
        torch.testing.assert_close(each(X), norm(X))


def test_both_passes_of_a_reentrant_checkpoint_agree_under_fp8():
    layer, x = nn.Linear(32, 32, precision="fp8"), X.clone().requires_grad_()
    assert torch.equal(checkpoint(layer, x, use_reentrant=True), layer(x))
    with torch.no_grad():
        quantised = layer(x)
    with torch.inference_mode():
        assert torch.equal(layer(X), quantised)
    assert not torch.equal(quantised, layer(x))
