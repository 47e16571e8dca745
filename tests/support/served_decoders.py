"""Checks of a decoder in either runtime. `generate` is the bridge's, with its model bound."""

import copy

import numpy as np
import torch

from tests.support.decoders import make_decoder, prompts

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def decoder_for(family, dtype=torch.float32):
    return make_decoder(family, dtype=dtype, **EXPERTS if family == "qwen3_moe" else {})


def as_arrays(inputs):
    return [(x.float() if x.is_floating_point() else x).cpu().numpy() for x in inputs.values()]


@torch.no_grad()
def assert_greedy(generate, model, lengths=(6, 3), new_tokens=8):
    """Each token is the most likely in float32, or as likely as rounding allows."""
    inputs, exact = prompts(model, lengths), copy.deepcopy(model).float()
    text = torch.from_numpy(generate(*as_arrays(inputs), max_new_tokens=new_tokens))
    if model.config.is_encoder_decoder:
        given = {x: y.float() if y.is_floating_point() else y for x, y in inputs.items()}
        logits = exact(**given, decoder_input_ids=text[:, :-1], use_cache=False).logits
    else:
        assert torch.equal(text[:, :-new_tokens], inputs["input_ids"])
        rows = (row[-length - new_tokens : -1] for row, length in zip(text, lengths, strict=True))
        logits = torch.cat([exact(row[None]).logits[:, -new_tokens:] for row in rows])
    regret = logits.amax(2) - logits.gather(2, text[:, -new_tokens:, None])[..., 0]
    assert regret.max() <= 16 * torch.finfo(model.dtype).eps * logits.abs().max()


def assert_serves_any_call(generate, model):
    """Nothing of an earlier call shows, and a text may outgrow its first cache."""
    for lengths, new_tokens in ((70, 9, 30), 4), ((1,), 3), ((5, 2), 8), ((2, 4), 8), ((4,), 300):
        assert_greedy(generate, model, lengths, new_tokens)


def assert_steps_from_an_empty_cache(run, model):
    """As a client with its own loop calls it. `run` takes and gives arrays by name."""
    tokens, mask = as_arrays(prompts(model, (7, 4)))
    mask[:, 5] = 0
    config, halves = model.config, ("key", "value")
    names = [f"{i}.{half}" for i in range(config.num_hidden_layers) for half in halves]
    empty = np.zeros((2, config.num_key_value_heads, 0, config.head_dim), np.float32)
    out, logits = {f"present.{name}": empty for name in names}, []
    for start, end in (0, 4), (4, 6), (6, 7):
        past = {f"past_key_values.{name}": out[f"present.{name}"] for name in names}
        given = {"input_ids": tokens[:, start:end], "attention_mask": mask[:, :end]}
        out = run({name: np.ascontiguousarray(x) for name, x in given.items()} | past)
        assert out["present.0.key"].shape[2] == end
        logits.append(out["logits"])
    for row, is_real, found in zip(tokens, mask > 0, np.concatenate(logits, 1), strict=True):
        expected = model(torch.from_numpy(row[is_real])[None]).logits[0].detach()
        np.testing.assert_allclose(found[is_real], expected, rtol=1e-4, atol=1e-4)


def graph_launches(function):
    """How many CUDA graphs it replays, and the names of its kernels."""
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        function()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    return sum("GraphLaunch" in name for name in names), " ".join(names)
