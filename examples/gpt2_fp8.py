"""Measures what `optimize(model, precision="fp8")` does to GPT-2's perplexity.

The text is the prose of the Python language reference, which every Python has as `pydoc_data`.
The CPU rounds to FP8 as a Hopper GPU does. Needs `pip install transformers`.

    python examples/gpt2_fp8.py
    python examples/gpt2_fp8.py --text book.txt --dtype bfloat16
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_kernels

TOPICS = "objects", "execmodel", "calls", "import", "try"


def reference_text() -> str:
    return " ".join(word for topic in TOPICS for word in topics[topic].split())


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    """Each window is scored on its own, from its second token on."""
    losses = []
    for window in windows:
        logits = model(window[None], use_cache=False).logits[0]
        losses.append(F.cross_entropy(logits[:-1].float(), window[1:]))
    return math.exp(torch.stack(losses).mean().item())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512, help="tokens per window")
    options = parser.parse_args(argv)
    if options.windows < 1 or options.length < 2:
        parser.error("it takes at least one window of two tokens")

    text = options.text.read_text(encoding="utf-8") if options.text else reference_text()
    tokens = AutoTokenizer.from_pretrained(options.model)(text, verbose=False)["input_ids"]
    if len(tokens) < (count := options.windows * options.length):
        parser.error(f"the text has {len(tokens)} tokens, but the windows need {count}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    windows = torch.tensor(tokens[:count], device=device).view(options.windows, -1)
    dtype = getattr(torch, options.dtype)
    model: nn.Module = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)

    stock = perplexity(model.to(device), windows)
    print(f"{options.dtype}: {stock:.2f}", flush=True)
    rounded = perplexity(torch_kernels.optimize(model, precision="fp8"), windows)
    print(f"{options.dtype} and fp8: {rounded:.2f} ({rounded / stock - 1:+.1%})")


if __name__ == "__main__":
    main()
