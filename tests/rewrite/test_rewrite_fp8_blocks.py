"""Large layers under `precision="fp8"`. Here the sizes from which FP8 gains are lowered."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_kernels
from tests.support.decoders import make_decoder
from tests.support.rewriting import make_inputs, outputs_and_gradients, summary
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.patterns import fp8_blocks

# One rounding to e4m3 is off by 2.7% in the Euclidean norm, and a gradient has passed several.
_LARGEST_ERROR = 0.1
WIDE, TOKENS = 264, (3, 67)
ON_BOTH = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])


@pytest.fixture(autouse=True)
def _small_layers_gain(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(fp8_blocks, "_BREAK_EVEN", 30)
    monkeypatch.setattr(fp8_blocks, "_BREAK_EVEN_OF_EXPERTS", 10)


class Calls(TorchDispatchMode, list):
    """The rows on blocks that ran, with their arguments."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name().startswith("Kernels::_fp8_"):
            self.append((op.name().removeprefix("Kernels::_fp8_"), args))
        return op(*args, **kwargs or {})

    def names(self):
        return [name for name, _ in self]


def recording(calls):
    """A compiler whose graphs note their calls."""

    def compile_pass(module, inputs):
        def run(args):
            with calls:
                return module(*args)

        run._boxed_call = True
        return run

    return aot_autograd(fw_compiler=compile_pass, partition_fn=min_cut_rematerialization_partition)


def in_fp8(function, calls=None, **options):
    backend = Backend(Target.HOPPER, "aot_eager" if calls is None else recording(calls), "fp8")
    return torch.compile(function, backend=backend, fullgraph=True, **options), backend


def assert_near(ours, exact):
    for index, (found, expected) in enumerate(zip(ours, exact, strict=True)):
        error = (found.double() - expected).norm() / expected.norm()
        assert error < _LARGEST_ERROR, f"result {index} is off by {error:.1%}"


def one_layer(*args):
    return F.linear(*args)


def gated(x, norm, gate, up, down):
    normalized = F.rms_norm(x, (WIDE,), norm)
    return x + F.linear(F.silu(F.linear(normalized, gate)) * F.linear(normalized, up), down)


def after_a_sum(x, y, norm, shift, q, k, bias):
    normalized = F.layer_norm(total := x + y, (WIDE,), norm, shift)
    return total, F.linear(normalized, q, bias), F.linear(normalized, k).mul_(2)


def experts(x, weights, *parameters):
    chosen = (torch.arange(2 * len(x), device=x.device) ** 2 % 7).view(-1, 2)
    return torch_kernels.moe(x, chosen, weights, *parameters)


X = (*TOKENS, WIDE)
CASES = {
    "a layer": (
        lambda x, w, b, y: F.gelu(F.linear(x, w, b)) + y,
        (X, (136, WIDE), (136,), (*TOKENS, 136)),
        ["linear: bias + gelu + residual + fp8"],
    ),
    "a transposed weight": (lambda x, w: x @ w, (X, (WIDE, 200)), ["linear: fp8"]),
    "an MLP": (
        lambda x, w1, b1, w2, b2: F.linear(F.gelu(F.linear(x, w1, b1)), w2, b2),
        (X, (392, WIDE), (392,), (136, 392), (136,)),
        ["mlp: gelu + fp8"],
    ),
    "a gated MLP after its norm": (
        gated,
        (X, (WIDE,), (392, WIDE), (392, WIDE), (WIDE, 392)),
        ["gated_mlp: silu + residual + fp8", "rms_norm"],
    ),
    "projections after a sum and its norm": (
        after_a_sum,
        (X, X, (WIDE,), (WIDE,), (200, WIDE), (136, WIDE), (200,)),
        ["add_layer_norm", "multi_linear: 2 layers + fp8"],
    ),
    "experts": (
        experts,
        (
            *((301, WIDE), (301, 2)),
            *(torch.randn(4, *x).div(16).requires_grad_() for x in ((400, WIDE), (136, 200))),
            *((4, 400), (4, 136)),
        ),
        ["moe: bias + silu + fp8"],
    ),
}


@ON_BOTH
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, dtype, dynamic, device):
    function, shapes, replaced = CASES[name]
    inputs = [x.detach().requires_grad_() for x in make_inputs(shapes, dtype, device)]
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(inputs[0], 0)
    ours, backend = in_fp8(function, calls := Calls(), dynamic=dynamic)
    found = outputs_and_gradients(ours, inputs)
    exact = outputs_and_gradients(function, [x.double() for x in inputs])
    assert {each.dtype for each in found} == {dtype}
    assert_near(found, exact)
    assert summary(backend.graphs[0]) == replaced
    products = calls.names().count("gemm") + calls.names().count("hidden")
    assert products >= 3
    with torch.no_grad():
        assert torch.utils._pytree.tree_leaves(ours(*inputs))[-1].equal(
            found[len(found) - len(inputs) - 1]
        )


@ON_BOTH
def test_a_weight_is_rounded_once_a_step_and_is_never_stale(device):
    inputs = make_inputs(CASES["a gated MLP after its norm"][1], torch.bfloat16, device)
    ours, _ = in_fp8(gated, calls := Calls())
    for _ in range(2):
        calls.clear()
        assert_near(*(outputs_and_gradients(f, inputs)[:1] for f in (ours, gated)))
        inputs[3].data.neg_()
    forward = ["normalize", "quantize", "hidden", "quantize", "gemm"]
    backward = ["quantize", "gemm", "hidden_backward", *["gemm"] * 4]
    assert sorted(calls.names()) == sorted(forward + backward)


@ON_BOTH
@pytest.mark.filterwarnings("error:.*Inductor failed")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("stream", [torch.bfloat16, torch.float32])
def test_a_norm_rounds_its_gradient_for_the_layer_before_it(stream, dynamic, device):
    @torch.autocast(device, torch.bfloat16)
    def two(x, norm, gate, up, down):
        for _ in range(2):
            if dynamic:
                h = torch_kernels.layer_norm(x, (WIDE,), norm, up[0] * 8)
            else:
                h = torch_kernels.rms_norm(x, (WIDE,), norm, 1e-6)
            x = x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)
        return x

    inputs = make_inputs(CASES["a gated MLP after its norm"][1], stream, device)
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(inputs[0], 0)
    ours = torch.compile(two, backend=Backend(Target.HOPPER, "inductor", "fp8"), dynamic=dynamic)
    outputs_and_gradients(ours, inputs)
    with torch.profiler.profile() as profile:
        found = outputs_and_gradients(ours, inputs)
    assert_near(found, outputs_and_gradients(two, inputs))
    names = {event.name for event in profile.events()}
    assert "Kernels::_fp8_norm_backward" in names
    assert "Kernels::_fp8_transpose" not in names


def test_a_layer_trains_after_a_norm_under_no_grad():
    def function(x, norm, weight):
        with torch.no_grad():
            x = F.rms_norm(x, (WIDE,), norm)
        return F.linear(x, weight)

    x, norm, weight = make_inputs((X, (WIDE,), (WIDE, WIDE)), torch.bfloat16)
    inputs = x.detach(), norm.detach(), weight
    assert_near(*(outputs_and_gradients(f, inputs) for f in (in_fp8(function)[0], function)))


def test_only_fp8_is_saved_beside_the_norms_input():
    inputs, saved = make_inputs(CASES["a gated MLP after its norm"][1], torch.bfloat16), []
    ours, _ = in_fp8(gated)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours(*inputs)
    wide = {x.data_ptr() for x in saved if x.dtype != torch.uint8}
    assert wide == {inputs[0].data_ptr(), inputs[1].data_ptr()}


@ON_BOTH
@pytest.mark.parametrize("trained", range(5))
def test_frozen_parameters(trained, device):
    inputs = make_inputs(CASES["a gated MLP after its norm"][1], torch.bfloat16, device)
    inputs = [x.detach().requires_grad_(i == trained) for i, x in enumerate(inputs)]
    ours, _ = in_fp8(gated, calls := Calls())
    assert_near(*(outputs_and_gradients(f, inputs) for f in (ours, gated)))
    assert calls.names().count("gemm") == 3


@ON_BOTH
def test_autocast_reads_float32_weights_and_gives_their_gradients_so(device):
    inputs = make_inputs(CASES["a gated MLP after its norm"][1], torch.float32, device)
    ours, _ = in_fp8(torch.autocast(device, torch.bfloat16)(gated), calls := Calls())
    found = outputs_and_gradients(ours, inputs)
    assert_near(found, outputs_and_gradients(gated, inputs))
    assert {args[0].dtype for name, args in calls if name == "quantize" and args[4]} == {
        torch.float
    }
    assert not found[-1].equal(found[-1].bfloat16().float())


@ON_BOTH
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_value_that_is_not_finite_shows_in_its_own_token_and_in_the_gradients(bad, device):
    x, weight = make_inputs((X, (136, WIDE)), torch.float16, device)
    x.data[1, 5, 200] = bad
    out, _, of_weight = outputs_and_gradients(in_fp8(one_layer)[0], [x, weight])
    assert out.isfinite().any(-1).logical_not().nonzero().tolist() == [[1, 5]]
    assert out.isfinite().sum() == out.numel() - 136
    assert not of_weight[:, 200].isfinite().any()


@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        ((X, (16, WIDE)), "too small"),
        (((8, WIDE), (WIDE, WIDE)), "too few tokens"),
        ((X, (261, WIDE)), "multiples of 8"),
        ((X, (20_000, WIDE)), "head"),
    ],
)
def test_layers_that_stay(shapes, reason):
    ours, backend = in_fp8(one_layer, calls := Calls())
    outputs_and_gradients(ours, make_inputs(shapes, torch.bfloat16))
    assert not calls
    assert any(reason in (each.reason or "") for each in backend.graphs[0])


def test_a_small_head_stays():
    ours, _ = in_fp8(lambda x, w: F.linear(x, w).mul(2).log_softmax(-1), calls := Calls())
    outputs_and_gradients(ours, make_inputs((X, (WIDE, WIDE)), torch.bfloat16))
    assert not calls


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_changes_no_bit(is_reentrant):
    def layers(x, adapter, *rest):
        return gated(x, *rest) * F.linear(x, adapter)[..., :1]

    x, *rest = make_inputs(CASES["a gated MLP after its norm"][1], torch.bfloat16)
    inputs, (ours, _) = [x, *make_inputs([(8, WIDE)], torch.bfloat16), *rest], in_fp8(layers)
    expected = outputs_and_gradients(ours, inputs)
    outside = lambda *args: checkpoint(ours, *args, use_reentrant=is_reentrant)  # noqa: E731
    inside, _ = in_fp8(lambda *args: checkpoint(layers, *args, use_reentrant=False))
    keeping = lambda: create_selective_checkpoint_contexts([torch.ops.aten.mm.default])  # noqa: E731
    selective, _ = in_fp8(
        lambda *args: checkpoint(layers, *args, use_reentrant=False, context_fn=keeping)
    )
    for function in outside, inside, selective:
        torch.testing.assert_close(
            outputs_and_gradients(function, inputs), expected, rtol=0, atol=0
        )


def _step(model, inputs):
    model.zero_grad()
    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.dtype == torch.float32):
        loss = model(**inputs).loss
    loss.backward()
    return loss, torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])


@pytest.mark.slow
@ON_BOTH
@pytest.mark.parametrize(
    "kind", ["llama", "autocast", "padded", "checkpointed", "lora", "qwen3_moe", "gpt2"]
)
def test_stock_models_train(kind, device):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 2, "head_dim": 64}
    sizes |= {"moe_intermediate_size": 256} if "moe" in kind else {}
    family = kind if kind in ("qwen3_moe", "gpt2") else "llama"
    dtype = torch.float32 if kind == "autocast" else torch.bfloat16
    stock = make_decoder(family, dtype=dtype, **sizes).to(device)
    stock.config.use_cache = False
    for matrix in (each for each in stock.parameters() if each.dim() > 1):
        matrix.data *= 0.3  # Sharp attention would amplify the rounding.
    if kind == "lora":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        stock = peft.get_peft_model(stock, config, autocast_adapter_dtype=False)
    if kind == "checkpointed":
        stock.train().gradient_checkpointing_enable()
    tokens = torch.randint(90, (4, 60), device=device)
    inputs = {"input_ids": tokens, "labels": tokens.clone()}
    if kind == "padded":
        inputs["attention_mask"] = torch.ones_like(tokens).triu(0).flip(1)
        inputs["labels"][inputs["attention_mask"] == 0] = -100
    compiler = "inductor" if device == "cuda" else recording(calls := Calls())
    backend = Backend(Target.HOPPER, compiler, "fp8", skips_padding=kind == "padded" or None)
    model = optimize_with(copy.deepcopy(stock), backend, fused_loss=True)
    (loss, found), (expected_loss, expected) = (_step(each, inputs) for each in (model, stock))
    torch.testing.assert_close(loss, expected_loss, rtol=0.01, atol=0)
    assert F.cosine_similarity(found.double(), expected.double(), 0) > 0.97
    assert model.state_dict().keys() == stock.state_dict().keys()
    layers = [each for each in summary(backend.graphs[0]) if each.endswith("fp8")]
    assert len(layers) >= 6
    if device == "cpu":
        assert ("normalize" in calls.names()) == (kind not in ("lora", "qwen3_moe"))
        assert calls.names().count("gemm") >= 2 * len(layers)
        assert any(args[4] is not None for name, args in calls if name == "gemm") == ("moe" in kind)


def test_the_cpu_rounds_too():
    model, x = nn.Sequential(nn.Linear(WIDE, WIDE), nn.ReLU()), torch.randn(X)
    expected = model(x)
    optimize_with(model, Backend(Target.DEVICE, recording(calls := Calls()), "fp8"))
    assert_near([out := model(x)], [expected])
    out.sum().backward()
    assert calls.names().count("gemm") == 2


@pytest.mark.slow
def test_lora_under_the_trainer(tmp_path):
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    stock = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora)
    backend = Backend(Target.HOPPER, recording(calls := Calls()), "fp8")
    ours = optimize_with(copy.deepcopy(stock), backend)
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(64, (4, 32))]
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=8, learning_rate=5e-3, bf16=True, use_cpu=True, save_strategy="no"
    )
    found, expected = (
        transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss
        for model in (ours, stock)
    )
    assert "gemm" in calls.names()
    assert expected < 4  # It starts above log(64).
    assert found == pytest.approx(expected, rel=0.02)
