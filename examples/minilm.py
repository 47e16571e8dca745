"""Swaps torch_kernels' modules into a BERT sentence encoder and compares it with the original.

Both models embed a few sentences, then take the same fine-tuning steps. On a GPU they run under
bfloat16 autocast. Needs `pip install transformers`.

    python examples/minilm.py                    # sentence-transformers/all-MiniLM-L6-v2
    python examples/minilm.py --model FOLDER     # any BERT checkpoint, by name or path
    python examples/minilm.py --random-bert-base # downloads nothing
"""

import argparse
import copy
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel

import torch_kernels

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

# Each question is followed by its answer.
SENTENCES = [
    "How do I bake bread?",
    "Knead the dough, let it rise, then put it in a hot oven.",
    "Why is the sky blue?",
    "Air scatters short wavelengths of sunlight more than long ones.",
    "What does a GPU do well?",
    "Graphics processors multiply large matrices in parallel.",
    "Where do penguins live?",
    "Most of these flightless birds are found around Antarctica.",
]

Batch = dict[str, Tensor]


class Result(NamedTuple):
    embeddings: Tensor
    losses: Tensor


def swap_modules(model: nn.Module) -> int:
    """Replaces every Linear in place, fusing BERT's GELU into the one before it.

    Returns how many were replaced. Parameters and state-dict keys stay as they were.
    """
    if model.config.model_type != "bert" or model.config.hidden_act != "gelu":
        raise ValueError(
            f"expected a BERT model with GELU, but got {model.config.model_type} with "
            f"{getattr(model.config, 'hidden_act', 'another activation')}"
        )
    count = 0
    for parent in list(model.modules()):
        activation = None
        if hasattr(parent, "intermediate_act_fn"):
            parent.intermediate_act_fn, activation = nn.Identity(), "gelu"
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                fused = torch_kernels.nn.Linear.from_torch(child, activation=activation)
                setattr(parent, name, fused)
                count += 1
    return count


def load_pretrained(name: str) -> tuple[nn.Module, Batch]:
    tokens = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    return AutoModel.from_pretrained(name, dtype=torch.float32), dict(tokens)


def make_random_bert_base(device: str) -> tuple[nn.Module, Batch]:
    """Seeded weights, and each sentence's bytes as its tokens."""
    torch.manual_seed(0)
    with torch.device(device):
        model = BertModel(BertConfig())
    rows = [torch.tensor(list(sentence.encode())) for sentence in SENTENCES]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return model, {"input_ids": ids, "attention_mask": (ids != 0).long()}


def pool(states: Tensor, attention_mask: Tensor) -> Tensor:
    """The normalised mean of each sentence's token states."""
    return F.normalize((states * attention_mask.unsqueeze(-1)).sum(1))


def embed(model: nn.Module, batch: Batch, autocast: bool) -> Tensor:
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        states = model(**batch).last_hidden_state
    return pool(states, batch["attention_mask"])


class SentenceEncoder(nn.Module):
    """`embed` as a module to export, with float32 embeddings whatever the model's dtype."""

    def __init__(self, bert: nn.Module) -> None:
        super().__init__()
        self.bert = bert
        self.eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.bert(input_ids, attention_mask).last_hidden_state
        return pool(states.float(), attention_mask)


def embed_and_fine_tune(model: nn.Module, batch: Batch, steps: int, autocast: bool) -> Result:
    """Embeds the sentences, then trains each question to pick its answer from the batch."""
    model.eval()  # No dropout, so that two models can be compared.
    with torch.no_grad():
        embeddings = embed(model, batch, autocast)

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(steps):
        vectors = embed(model, batch, autocast)
        scores = 5 * vectors[0::2] @ vectors[1::2].T
        loss = F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return Result(embeddings, torch.stack(losses))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default=DEFAULT_MODEL, help="a model's name or folder")
    source.add_argument("--random-bert-base", action="store_true", help="use seeded random weights")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=5, help="fine-tuning steps (default: 5)")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    if options.random_bert_base:
        original, batch = make_random_bert_base(options.device)
    else:
        original, batch = load_pretrained(options.model)
    original.to(options.device)
    batch = {name: tensor.to(options.device) for name, tensor in batch.items()}
    swapped = copy.deepcopy(original)
    print(f"Swapped {swap_modules(swapped)} Linear layers; running on {original.device}.\n")

    autocast = original.device.type == "cuda"
    theirs = embed_and_fine_tune(original, batch, options.steps, autocast)
    ours = embed_and_fine_tune(swapped, batch, options.steps, autocast)

    if not options.random_bert_base:
        nearest = (ours.embeddings[0::2] @ ours.embeddings[1::2].T).argmax(1).tolist()
        for question, index in zip(SENTENCES[0::2], nearest, strict=True):
            print(f"{question:<26} -> {SENTENCES[1::2][index]}")
        print()
    print("step   PyTorch   torch_kernels")
    for step, (expected, actual) in enumerate(zip(theirs.losses, ours.losses, strict=True)):
        print(f"{step:4}{expected:10.5f}{actual:16.5f}")

    embedding_error = (ours.embeddings - theirs.embeddings).norm(dim=1).max().item()
    loss_error = (ours.losses / theirs.losses - 1).abs().max().item()
    limit = 3e-2 if autocast else 1e-4
    matches = embedding_error <= limit and loss_error <= limit
    print(
        f"\n{'OK' if matches else 'FAILED'}: embeddings differ by {embedding_error:.1e} and "
        f"losses by {loss_error:.1e}, relative to PyTorch's (limit {limit:.0e})."
    )
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
