"""The options of `generate` mean on our loop what they mean on transformers'."""

import copy
import functools

import pytest
import scipy.stats
import torch
import transformers

import torch_kernels
from tests.support.decoders import (
    VOCABULARY,
    cache_name,
    make_decoder,
    optimized,
    paths,
    prompts,
)


@functools.cache
def pair(family, device):
    stock = make_decoder(family, device)
    return stock, optimized(stock)


def on_our_loop(model, **given):
    before = paths(model).get("our loop", 0)
    output = model.generate(**given)
    assert paths(model).get("our loop", 0) == before + 1, paths(model)
    return output


class Recorder:
    """A streamer, a logits processor and a stopping criterion, which notes its calls."""

    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append((tokens.device.type, tokens.tolist()))

    def end(self):
        self.calls.append("end")

    def process(self, sequences, scores):
        self.calls.append((scores.dtype, sequences.tolist()))
        return scores.roll(1, 1)

    def stop(self, sequences, scores, **_):
        self.calls.append(sequences.tolist())
        return sequences[:, -1] % 5 == 0


ENDS = list(range(3, VOCABULARY, 4))
OPTIONS = {
    "one token": {"max_new_tokens": 1},
    "max_length": {"max_new_tokens": None, "max_length": 11},
    "end tokens": {"eos_token_id": ENDS, "max_new_tokens": 100_000},
    "min_new_tokens": {"eos_token_id": ENDS, "min_new_tokens": 5},
    "min_length": {"eos_token_id": ENDS, "min_length": 11, "repetition_penalty": 1.5},
    "an end past the vocabulary": {"eos_token_id": [3, 1000], "min_new_tokens": 5},
    "repetition_penalty": {"repetition_penalty": 3.0},
    "n-grams": {"no_repeat_ngram_size": 2, "suppress_tokens": ENDS},
    "top_k": {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    "top_p": {"do_sample": True, "top_p": 1e-3, "temperature": 0.5},
    "min_p": {"do_sample": True, "min_p": 1.0, "eos_token_id": ENDS},
    "static cache": {"cache_implementation": "static"},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_tokens_and_streams_are_stock(options, device):
    stock, model = pair("llama", device)
    given = prompts(stock, (6, 2, 4)) | {"max_new_tokens": 12} | options
    ours, theirs = Recorder(), Recorder()
    sequences = on_our_loop(model, **given, streamer=ours)
    assert torch.equal(sequences, stock.generate(**given, streamer=theirs))
    assert ours.calls == theirs.calls
    assert not sequences.is_inference()


@pytest.mark.parametrize("ends", [None, [3]])
def test_a_users_functions_get_the_same_calls(ends, device):
    def run(generate):
        recorder = Recorder()
        functions = {"logits_processor": [recorder.process], "stopping_criteria": [recorder.stop]}
        sequences = generate(**given, **functions)
        return sequences.tolist(), recorder.calls

    stock, model = pair("llama", device)
    given = prompts(stock, (6, 2, 4)) | {"max_new_tokens": 30, "eos_token_id": ends}
    assert run(functools.partial(on_our_loop, model)) == run(stock.generate)


def test_scores_are_those_after_the_filters(device):
    stock, model = pair("llama", device)
    given = prompts(stock, (6, 2)) | {"do_sample": True, "top_k": 1, "temperature": 0.3}
    given |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_scores": True}
    ours, theirs = on_our_loop(model, **given), stock.generate(**given)
    assert type(ours) is type(theirs)
    assert ours.keys() == theirs.keys()
    torch.testing.assert_close(ours.scores, theirs.scores, rtol=1e-4, atol=1e-4)


def layers_of(cache):
    halves = (getattr(cache, f"{name}_attention_cache", cache) for name in ("self", "cross"))
    return [(x.keys, x.values, x.get_seq_length()) for half in halves for x in half.layers]


@pytest.mark.parametrize("own_cache", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_returned_cache_continues(family, own_cache, device):
    def chat(generate):
        given = prompts(stock, (7, 5))
        if own_cache:
            given[name] = transformers.DynamicCache()
        first = generate(**given, max_new_tokens=6, **options)
        text = torch.cat([first.sequences, prompts(stock, (3, 3))["input_ids"]], 1)
        mask = torch.nn.functional.pad(given["attention_mask"], (0, 9), value=1)
        kept = copy.deepcopy(first[name])
        generate(**prompts(stock, (2, 2), seed=1), max_new_tokens=3)
        torch.testing.assert_close(layers_of(first[name]), layers_of(kept), rtol=0, atol=0)
        given = {"input_ids": text, "attention_mask": mask, name: first[name]}
        second = generate(**given, max_new_tokens=2, **options)
        # What the padding holds is never read.
        rows = [(k[:, :, -3:], v[:, :, -3:], k.shape, n) for k, v, n in layers_of(second[name])]
        return second.sequences, second.logits, rows

    stock, model = pair(family, device)
    options = {"return_dict_in_generate": True, "output_logits": True}
    name = cache_name(stock.generate(**prompts(stock), max_new_tokens=1, **options))
    ours = chat(functools.partial(on_our_loop, model))
    torch.testing.assert_close(ours, chat(stock.generate), rtol=1e-4, atol=1e-4)


def test_an_encoder_decoder_returns_both_caches(device):
    stock, model = pair("t5", device)
    given = prompts(stock, (7, 5)) | {"max_new_tokens": 4, "return_dict_in_generate": True}
    ours, theirs = on_our_loop(model, **given), stock.generate(**given)
    assert type(ours) is type(theirs)
    caches = (layers_of(each[cache_name(each)]) for each in (ours, theirs))
    torch.testing.assert_close(*caches, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 0},
        {"temperature": 0.5, "top_k": 20, "top_p": 0.8},
        {"top_k": 0, "min_p": 0.3, "repetition_penalty": 2.0},
    ],
    ids=str,
)
def test_sampled_tokens_follow_the_stock_distribution(filters, device):
    stock, model = pair("llama", device)
    given = prompts(stock) | filters | {"do_sample": True, "max_new_tokens": 1}
    (scores,) = stock.generate(**given, return_dict_in_generate=True, output_scores=True).scores
    expected = scores[0].double().softmax(0).cpu() * 4000
    torch.manual_seed(0)
    tokens = on_our_loop(model, **given, num_return_sequences=4000)[:, -1]
    counts = tokens.bincount(minlength=VOCABULARY).cpu()
    assert not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_a_seed_repeats(device):
    def run(seed):
        torch.manual_seed(seed)
        return on_our_loop(model, **prompts(model, (4, 4)), do_sample=True, max_new_tokens=140)

    _, model = pair("llama", device)
    assert torch.equal(run(0), run(0))
    assert not torch.equal(run(0), run(1))


def test_sampling_from_nan_is_an_error():
    _, model = pair("llama", "cpu")
    spoil = [lambda sequences, scores: scores * torch.nan]
    with pytest.raises(RuntimeError, match="have a NaN"):
        model.generate(**prompts(model), do_sample=True, logits_processor=spoil, max_new_tokens=2)


@pytest.mark.parametrize("family", ["gemma3_text", "t5"])
def test_beam_search_runs_on_our_step(family, device):
    stock, model = pair(family, device)
    given = prompts(stock, (6, 3)) | {"num_beams": 3, "num_return_sequences": 2}
    given |= {"max_new_tokens": 9, "return_dict_in_generate": True, "output_scores": True}
    ours, theirs = model.generate(**given), stock.generate(**given)
    assert paths(model)["our step, in transformers' beam search"] == 1
    assert torch.equal(ours.sequences, theirs.sequences)
    results = (
        (each.sequences_scores, [keys[:, :, -3:] for keys, *_ in layers_of(each[cache_name(each)])])
        for each in (ours, theirs)
    )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


OTHER_CALLS = {
    "assisted decoding": {"prompt_lookup_num_tokens": 2},
    "it uses no cache of keys and values": {"use_cache": False},
    "it is given output_hidden_states": {"output_hidden_states": True},
    "its attention mask has gaps": {"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1]])},
    "its prompts are padded on the right": {"attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0]])},
    "it is given inputs_embeds": {"inputs_embeds": torch.ones(1, 6, 32)},
}


@pytest.mark.parametrize("reason", OTHER_CALLS)
def test_other_calls_keep_transformers_loop(reason):
    stock, model = pair("llama", "cpu")
    given = prompts(stock) | OTHER_CALLS[reason] | {"max_new_tokens": 4}
    assert torch.equal(model.generate(**given), stock.generate(**given))
    assert paths(model)[f"transformers' loop: {reason}"] == 1


def test_explain_names_the_path_of_a_call():
    stock, model = pair("llama", "cpu")
    before = paths(model)
    for owner in (stock, model):
        report = torch_kernels.explain(owner.generate, **prompts(stock), max_new_tokens=3)
        assert report.generations == {"our loop": 1}
        assert report.difference.value == 0
        assert "our loop" in repr(report)
    assert paths(model) == before
    assert "generate" not in vars(stock)
