"""Pretrained BERT, ViT and T5 keep their results when optimised, on real and padded inputs.

The ops run their references here. test_pretrained_twins.py runs the kernels.
"""

import pytest
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image

from tests.support.pattern_counts import CHECKPOINTED, INFERENCE, TRAINING
from tests.support.whole_models import (
    IGNORED,
    SIDES,
    Comparison,
    check_generation,
    load,
    load_tokenizer,
    on_references,
    tokenize,
)

pytestmark = pytest.mark.slow

BERT, VIT, T5 = "google-bert/bert-base-uncased", "google/vit-base-patch16-224", "google-t5/t5-small"
ENGLISH = [
    "translate English to German: The house is wonderful.",
    "translate English to German: We walked along the river until the sun went down.",
]
GERMAN = ["Das Haus ist wunderbar.", "Wir gingen am Fluss entlang, bis die Sonne unterging."]


@pytest.fixture(scope="module")
def bert():
    model, tokenizer = load(transformers.BertForMaskedLM, BERT), load_tokenizer(BERT)
    sentences = [
        "The capital of France is [MASK].",
        "She poured a cup of [MASK] and sat down by the window to read.",
    ]
    answers = torch.tensor(tokenizer.convert_tokens_to_ids(["paris", "coffee"]))
    batches = [tokenize(tokenizer, sentences, side) for side in SIDES]
    for batch in batches:
        is_masked = batch["input_ids"] == tokenizer.mask_token_id
        batch["labels"] = answers[:, None].where(is_masked, IGNORED)
    return Comparison(model, batches)


@pytest.mark.parametrize("mode", [TRAINING, CHECKPOINTED])
def test_bert_trains(bert, mode):
    bert.check(mode, on_references("aot_eager" if mode == TRAINING else "eager"))


def test_bert_fills_the_masks(bert):
    model, batch = bert.check(INFERENCE, on_references()), bert.batches[SIDES.index("right")]
    with torch.no_grad():
        guesses = model(**batch).logits.argmax(-1)
    is_masked = batch["labels"] != IGNORED
    assert guesses[is_masked].tolist() == batch["labels"][is_masked].tolist()


@pytest.fixture(scope="module")
def vit():
    model = load(transformers.ViTForImageClassification, VIT)
    processor = transformers.AutoImageProcessor.from_pretrained(VIT)
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as photograph:
        batch = dict(processor(photograph, return_tensors="pt"))
    batch["labels"] = torch.tensor([model.config.label2id["military uniform"]])
    return Comparison(model, [batch])


def test_vit_trains(vit):
    vit.check(TRAINING, on_references())


def test_vit_classifies_the_photograph(vit):
    model, (batch,) = vit.check(INFERENCE, on_references()), vit.batches
    with torch.no_grad():
        assert model(**batch).logits.argmax(-1).equal(batch["labels"])


@pytest.fixture(scope="module")
def t5():
    model, tokenizer = load(transformers.T5ForConditionalGeneration, T5), load_tokenizer(T5)
    german = tokenize(tokenizer, GERMAN, "right")
    labels = german["input_ids"].where(german["attention_mask"].bool(), IGNORED)
    batches = [tokenize(tokenizer, ENGLISH, side) | {"labels": labels} for side in SIDES]
    return Comparison(model, batches)


@pytest.mark.parametrize("mode", [TRAINING, CHECKPOINTED])
def test_t5_trains(t5, mode):
    t5.check(mode, on_references())


def test_t5_translates(t5):
    tokenizer = load_tokenizer(T5)
    batches = [tokenize(tokenizer, ENGLISH, side) for side in SIDES]
    for tokens in check_generation(t5.model, batches, on_references()):
        assert tokenizer.decode(tokens[0], skip_special_tokens=True).startswith(GERMAN[0])
