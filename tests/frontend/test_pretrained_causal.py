"""Pretrained GPT-2 and SmolLM2 keep their results when optimised, on real and padded inputs."""

import pytest
import torch
import transformers

from tests.support.pattern_counts import CHECKPOINTED, TRAINING
from tests.support.whole_models import (
    SIDES,
    Comparison,
    check_generation,
    load,
    load_tokenizer,
    on_references,
    tokenize,
    with_own_labels,
)

pytestmark = pytest.mark.slow

# Llama's norms run in float32 whatever its dtype, so float64 would not make it exact.
MODELS = {
    "openai-community/gpt2": (transformers.GPT2LMHeadModel, torch.float64),
    "HuggingFaceTB/SmolLM2-135M": (transformers.LlamaForCausalLM, torch.float32),
}
SENTENCES = [
    "Monday, Tuesday, Wednesday,",
    "The ship left the harbour at dawn, and by noon the coast was out of",
]


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def comparison(name):
    model_class, dtype = MODELS[name]
    model, tokenizer = load(model_class, name, dtype), load_tokenizer(name)
    batches = [with_own_labels(tokenize(tokenizer, SENTENCES, side)) for side in SIDES]
    return Comparison(model, batches)


@pytest.mark.parametrize("mode", [TRAINING, CHECKPOINTED])
def test_training(comparison, mode):
    comparison.check(mode, on_references())


def test_greedy_generation(name, comparison):
    tokenizer = load_tokenizer(name)
    batch = tokenize(tokenizer, SENTENCES, "left")
    (tokens,) = check_generation(comparison.model, [batch], on_references())
    assert tokenizer.decode(tokens[0], skip_special_tokens=True).startswith(
        f"{SENTENCES[0]} Thursday"
    )
