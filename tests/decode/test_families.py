"""Each kind of decoder runs on our loop, and gives its own logits."""

import copy

import pytest
import torch

import torch_kernels
from tests.support import c_api
from tests.support.accuracy import assert_accurate
from tests.support.decoders import (
    FAMILIES,
    WINDOW,
    WITH_LOGITS,
    Forced,
    assert_same_logits,
    make_decoder,
    optimized,
    paths,
    prompts,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_trace_serves_every_size(family):
    stock = make_decoder(family)
    model = optimized(stock)
    batches = [(9,), (WINDOW - 1,), (WINDOW, WINDOW + 1, 2), (1,), (3,) * 9]
    for lengths in batches:
        given = prompts(stock, lengths) | WITH_LOGITS | {"max_new_tokens": 7}
        assert_same_logits(model.generate(**given), stock.generate(**given))
    history = torch_kernels.explain(model)
    assert history.generations == {"our loop": len(batches)}
    assert history.graphs == 1
    assert history.replaced["decode_linear"] > 0


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3"])
def test_a_layer_is_five_kernels(family):
    model = optimized(make_decoder(family))
    model.generate(**prompts(model), max_new_tokens=1)
    with torch.profiler.profile() as profile:
        model.generate(**prompts(model), max_new_tokens=2)
    assert {"Kernels::decode_linear", "Kernels::decode_attention_", "Kernels::sample"} <= {
        event.name for event in profile.events()
    }
    assert torch_kernels.explain(model).replaced == {"decode_linear": 9, "decode_attention": 2}


@pytest.mark.parametrize("family", ["gemma3_text", "t5"])
def test_the_cache_grows_with_the_text(family, device):
    stock = make_decoder(family, device)
    model = optimized(stock)
    given = prompts(stock, (5, 3)) | WITH_LOGITS | {"max_new_tokens": 270}
    assert_same_logits(model.generate(**given), stock.generate(**given))
    cache = model.generate.planner._idle[0].cache
    rows = {cache.layout.rows_for(site) for site in cache.sites if not site.is_cross}
    assert rows == ({512} if family == "t5" else {WINDOW, 512})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_step_is_accurate_on_a_gpu(family, dtype, on_hopper):
    # With every expert chosen, no rounding changes the choice.
    changes = {"num_experts_per_tok": 4} if family == "mixtral" else {}
    stock = make_decoder(family, "cuda", dtype, **changes)
    exact = copy.deepcopy(stock).double()
    exact.set_experts_implementation("eager")
    model = optimized(stock)
    for lengths in [(6,), (9, 4, 6), tuple(range(2, 22))]:
        given = prompts(stock, lengths) | WITH_LOGITS | {"max_new_tokens": 24}
        expected = stock.generate(**given)
        given["logits_processor"] = [Forced(expected.sequences)]
        in_float64 = {k: v.double() for k, v in given.items() if k == "input_features"}
        runs = model.generate(**given), expected, exact.generate(**given | in_float64)
        ours, theirs, truth = (torch.stack(run.logits) for run in runs)
        assert_accurate(ours.to(dtype), theirs.to(dtype), truth.double())
    if on_hopper or family != "mixtral":
        assert paths(model) == {"our loop": 3}
        assert model.generate.planner._idle[0]._graph is not None, "the step has no CUDA graph"
        assert c_api.last_kernel().startswith("sample")
