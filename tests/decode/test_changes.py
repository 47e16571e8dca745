"""A model that changes, is shared or is deleted between calls of `generate`."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers

import torch_kernels
from tests.support.decoders import make_decoder, optimized, paths, prompts


def logits_of(model, lengths=(6, 3), **options):
    given = prompts(model, lengths) | {"return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(**given, max_new_tokens=5, **options).logits)


def assert_same(model, stock):
    torch.testing.assert_close(logits_of(model), logits_of(stock), rtol=1e-4, atol=1e-4)


def test_new_weights_take_effect_without_a_trace(device):
    def negate_in_place(model):
        model.model.layers[0].mlp.up_proj.weight.data.neg_()

    def move(model):
        for weight in model.parameters():
            weight.data = weight.data * 1.1

    def assign(model):
        model.load_state_dict({k: v.flip(0) for k, v in model.state_dict().items()}, assign=True)

    stock = make_decoder("llama", device)
    model = optimized(stock)
    assert_same(model, stock)
    for change in (negate_in_place, move, assign):
        change(stock), change(model)
        assert_same(model, stock)
    assert paths(model) == {"our loop": 4}
    assert torch_kernels.explain(model).graphs == 1


def test_adapters_switch(device):
    def adapted():
        options = {"target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
        model = peft.get_peft_model(make_decoder("llama", device), peft.LoraConfig(**options))
        model.add_adapter("other", peft.LoraConfig(r=16, **options))
        return model.eval()

    stock, model = adapted(), torch_kernels.optimize(adapted())
    assert_same(model, stock)
    with stock.disable_adapter(), model.disable_adapter():
        assert_same(model, stock)
    for name in ("other", "default"):
        stock.set_adapter(name), model.set_adapter(name)
        assert_same(model, stock)
    assert paths(model) == {"our loop": 4}


def test_a_change_to_a_nested_configuration_is_traced():
    model = optimized(make_decoder("llama", num_hidden_layers=1))
    model.model.own_config = transformers.PreTrainedConfig(factor=1)
    logits_of(model)
    model.model.own_config.factor = 2
    logits_of(model)
    causes = [each.cause for each in torch_kernels.explain(model).compilations]
    assert causes == ["the first call", "a change to the model"]
    assert gc.isenabled()


def test_a_hook_runs_at_every_step():
    stock = make_decoder("llama")
    model = optimized(stock)
    assert_same(model, stock)
    calls = []
    hook = model.model.norm.register_forward_hook(lambda *args: calls.append(1))
    assert_same(model, stock)
    assert len(calls) == 5
    hook.remove()
    assert_same(model, stock)
    assert paths(model) == {
        "our loop": 2,
        "transformers' loop: a LlamaRMSNorm has a forward hook": 1,
    }


UNUSUAL = {
    "frequencies that depend on the length": lambda: make_decoder(
        "llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ),
    "positions from the mask": lambda: transformers.BloomForCausalLM(
        transformers.BloomConfig(vocab_size=96, hidden_size=16, n_layer=1, n_head=2)
    ).eval(),
    "chunked attention": lambda: make_decoder(
        "llama4_text", attention_chunk_size=4, intermediate_size_mlp=32, moe_layers=[]
    ),
    "a recurrent state": lambda: transformers.MambaForCausalLM(
        transformers.MambaConfig(vocab_size=96, hidden_size=16, num_hidden_layers=1)
    ).eval(),
}


@pytest.mark.parametrize("make", UNUSUAL.values(), ids=UNUSUAL)
def test_a_decoder_that_cannot_be_traced_still_generates(make):
    stock = make()
    model = optimized(stock)
    assert_same(model, stock)
    (path,) = paths(model)
    assert path.startswith("transformers' loop: ")


def test_threads_share_a_model(device):
    def run(model, seed):
        given = prompts(model, (3 + seed,) * (1 + seed % 3), seed)
        return model.generate(**given, max_new_tokens=20, do_sample=True, top_k=1).tolist()

    stock = make_decoder("llama", device)
    model = optimized(stock)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, [model] * 9, range(9)))
    assert results == [run(stock, seed) for seed in range(9)]
    assert paths(model) == {"our loop": 9}


def test_grad_modes_mix(device):
    model = optimized(make_decoder("llama", device))
    with torch.inference_mode():
        first = logits_of(model)
    assert torch.equal(logits_of(model), first)


def test_a_failed_call_leaves_nothing_behind(device):
    def fail(sequences, scores):
        if sequences.shape[1] == 8:
            raise KeyError("the user's")
        return scores

    stock = make_decoder("llama", device)
    model = optimized(stock)
    with pytest.raises(KeyError, match="the user's"):
        logits_of(model, logits_processor=[fail])
    assert_same(model, stock)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_generates_with_its_own_weights(duplicate):
    model = optimized(make_decoder("llama"))
    before = logits_of(model)
    twin = duplicate(model)
    twin.lm_head.weight.data.neg_()
    torch.testing.assert_close(logits_of(twin)[0], -before[0])
    assert torch.equal(logits_of(model), before)
    assert paths(twin) == {"our loop": 1}


def test_del_frees_the_weights_and_the_cache_at_once(device):
    model = optimized(make_decoder("llama", device))
    model.names = {model.lm_head.weight: "head"}
    gc.disable()
    try:
        logits_of(model)
        held = model.lm_head.weight, model.generate.planner._idle[0].cache._pairs[0]
        held = [weakref.ref(each) for each in held]
        del model
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()
