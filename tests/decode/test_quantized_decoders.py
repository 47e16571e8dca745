"""Our loop over quantised weights."""

import copy

import pytest
import torch

import torch_kernels
from tests.support.accuracy import assert_accurate
from tests.support.decoders import WITH_LOGITS, Forced, assert_same_logits, paths, prompts
from tests.support.gpus import why_no_hopper
from tests.support.quantized_models import FORMATS, quantized_decoder

CASES = [("llama", form) for form in FORMATS] + [
    (family, "int4") for family in ("qwen2", "phi3", "gpt2", "mixtral", "t5")
]


@pytest.mark.parametrize(("family", "form"), CASES)
def test_the_logits_are_those_of_the_dequantised_model(family, form):
    model, plain = quantized_decoder(family, form, head=form == "int8")
    torch_kernels.optimize(model)
    for lengths in (6,), (3, 2) * 33:
        given = prompts(plain, lengths) | WITH_LOGITS | {"max_new_tokens": 3}
        assert_same_logits(model.generate(**given), plain.generate(**given))
    assert paths(model) == {"our loop": 2}
    if family == "llama":
        replaced = torch_kernels.explain(model).replaced
        assert replaced == {"decode_linear": 9, "decode_attention": 2}


def test_a_model_that_is_quantised_after_a_call():
    expected, plain = quantized_decoder("llama", "int8")
    given = prompts(plain) | WITH_LOGITS | {"max_new_tokens": 3}
    model = torch_kernels.optimize(copy.deepcopy(plain))
    model.generate(**given)
    for each in model, plain:
        torch_kernels.quantize_weights(each, "int4", progress=False)
    assert_same_logits(model.generate(**given), plain.generate(**given))
    assert not torch.equal(expected.generate(**given).logits[0], model.generate(**given).logits[0])
    assert paths(model) == {"our loop": 3}


@pytest.mark.parametrize("form", ["fp8", "int4", None])
def test_fp8_precision_serves_long_prompts_alone(form, device):
    quantized, plain = quantized_decoder("llama", form or "fp8", device, torch.bfloat16)
    model = torch_kernels.optimize(quantized if form else copy.deepcopy(plain), precision="fp8")
    model.generate(**prompts(plain), max_new_tokens=1)  # or the profile would show the tracing
    has_fp8 = device == "cpu" or not why_no_hopper()
    for lengths, products in ((8,) * 32, 0), ((8,) * 33, 15 * has_fp8):
        given = prompts(plain, lengths) | WITH_LOGITS | {"max_new_tokens": 2}
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found = model.generate(**given).logits[0]
        outer = (event for event in profile.events() if event.cpu_parent is None)
        assert sum(event.name == "Kernels::scaled_gemm" for event in outer) == products
        expected = plain.generate(**given).logits[0]
        assert (found - expected).norm() < 0.2 * expected.norm()
    assert paths(model) == {"our loop": 3}


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "form"), CASES)
def test_each_step_is_accurate_on_a_gpu(family, form):
    # With every expert chosen, no rounding changes the choice.
    changes = {"num_experts_per_tok": 4} if family == "mixtral" else {}
    model, plain = quantized_decoder(family, form, "cuda", torch.bfloat16, changes)
    exact = copy.deepcopy(plain).double()
    exact.set_experts_implementation("eager")
    torch_kernels.optimize(model)
    for lengths in (6,), tuple(range(2, 22)):
        given = prompts(plain, lengths) | WITH_LOGITS | {"max_new_tokens": 12}
        ours = model.generate(**given)
        given["logits_processor"] = [Forced(ours.sequences)]
        results = ours, plain.generate(**given), exact.generate(**given)
        found, expected, oracle = (torch.stack(each.logits) for each in results)
        assert_accurate(found.bfloat16(), expected.bfloat16(), oracle.double())
    assert paths(model) == {"our loop": 2}
