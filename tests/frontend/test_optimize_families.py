"""Models with sinks, soft caps and experts, through the trainers and adapters that people use."""

import copy

import pytest
import torch

from tests.support.accuracy import assert_accurate
from tests.support.optimize_models import (
    CountingBackend,
    batch,
    loss_and_gradients,
    tiny,
    transformers,
    trl_trainer,
    with_lora,
)
from torch_kernels.frontend.optimize._optimize import optimize_with

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:.*torch_kernels.optimize")]


def variants(name, device):
    """Ours, the stock model, and that in float32. Each token takes all experts, so no tie flips."""
    settings = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
    exact = tiny(name, use_cache=False, initializer_range=0.2, num_experts_per_tok=4, **settings)
    if name == "gemma2":
        exact.set_attn_implementation("eager")  # SDPA would leave the cap out.
    stock = exact.to(device, torch.bfloat16)
    return copy.deepcopy(stock), copy.deepcopy(stock), copy.deepcopy(stock).float()


def ops_in(profile):
    names = {event.name.partition("Kernels::")[2] for event in profile.events()}
    return {name.removeprefix("_").removesuffix("_forward") for name in names}


def profiled():
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])


@pytest.mark.parametrize(
    ("name", "has_adapters", "ops"),
    [
        ("gpt_oss", True, {"moe"}),
        ("qwen3_moe", False, {"moe", "rms_norm_rope"}),
        ("gemma2", True, {"gated_mlp"}),
    ],
)
def test_padded_batches_of_any_length(name, has_adapters, ops, device):
    models = [with_lora(each) if has_adapters else each for each in variants(name, device)]
    backend = CountingBackend("aot_eager")
    optimize_with(models[0], backend, fused_loss=True, dynamic=True)

    def gradients(model, inputs):
        return torch.cat([x.flatten() for x in loss_and_gradients(model, inputs)[1]]).double()

    for length in (7, 40):
        inputs = {key: x.to(device) for key, x in batch(length=length).items()}
        with profiled() as profile:
            ours = gradients(models[0], inputs).bfloat16()
        assert_accurate(ours, gradients(models[1], inputs).bfloat16(), gradients(models[2], inputs))
    assert backend.fused_losses == [1]
    assert ops <= ops_in(profile)
    assert "attention" in {x.pattern for x in backend.graphs[0] if x.reason is None}


@pytest.mark.parametrize(("name", "method"), [("gpt_oss", "SFT"), ("qwen3_moe", "DPO")])
def test_trl_takes_the_same_steps(name, method, tmp_path):
    models, backend = variants(name, "cpu"), CountingBackend("aot_eager")
    start = torch.nn.utils.parameters_to_vector(models[2].parameters()).detach()
    optimize_with(models[0], backend, fused_loss=True)
    changes = []
    for model in reversed(models):
        with profiled() as profile:
            trl_trainer(method, model, tmp_path, use_cpu=True, bf16=False, max_steps=1).train()
        changes.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start)
    exact, stock, ours = changes
    assert (ours - exact).norm() <= 2 * (stock - exact).norm() < exact.norm()
    assert {"moe", "attention"} <= ops_in(profile)


# By default, a compiled checkpoint on a GPU draws from generators of its own.
@torch._functorch.config.patch(graphsafe_rng_functionalization=False)
def test_trainer_repeats_a_step_with_attention_dropout(device, on_hopper, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    start, inputs = tiny("llama", attention_dropout=0.5).bfloat16(), batch(length=70)
    samples = [{key: x[row] for key, x in inputs.items()} for row in range(2)]

    def weights_after(**settings):
        model = optimize_with(copy.deepcopy(start), CountingBackend("aot_eager"))
        settings |= {"optim": "sgd", "learning_rate": 1.0, "use_cpu": device == "cpu"}
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=1, save_strategy="no", disable_tqdm=True, **settings
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # or it would use nn.DataParallel
        try:
            transformers.Trainer(model, arguments, train_dataset=samples).train()
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        return model.model.layers[0].self_attn.v_proj.weight.detach().float()

    with profiled() as profile:
        first = weights_after(seed=1)
    assert device == "cpu" or not on_hopper or "attention_backward" in ops_in(profile)
    recomputed, other = weights_after(seed=1, gradient_checkpointing=True), weights_after(seed=2)
    assert (recomputed - first).norm() < (other - first).norm() / 8
