"""Perplexity of pretrained models over quantised weights, ours beside torchao's, on the CPU."""

import argparse
import copy
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import torch_kernels
from torch_kernels.frontend.weights._slots import slots_of
from torch_kernels.nn import QuantizedWeight

# With the group size that divides their layers.
MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": 64, "openai-community/gpt2": 128}
_WINDOW = 512


def by_torchao(weight: torch.Tensor, form: str, group_size: int) -> torch.Tensor:
    """The same format: int4 has integer zero points, and the others a scale for each row."""
    import torchao.quantization as ao

    configs = {
        "int4": ao.IntxWeightOnlyConfig(
            torch.int4, ao.PerGroup(group_size), ao.MappingType.ASYMMETRIC
        ),
        "int8": ao.Int8WeightOnlyConfig(),
        "fp8": ao.Float8WeightOnlyConfig(),
    }
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.copy_(weight)
    ao.quantize_(layer, configs[form])
    return layer.weight.dequantize()


def scores(stock: Any, models: Sequence[Any], windows: torch.Tensor) -> torch.Tensor:
    """Each model's perplexity, and its mean KL divergence from `stock`."""
    totals = torch.zeros(len(models), 2)
    for window in windows:
        exact = stock(window[None]).logits[0, :-1].log_softmax(-1)
        for total, model in zip(totals, models, strict=True):
            found = exact if model is stock else model(window[None]).logits[0, :-1].log_softmax(-1)
            total[0] -= found.gather(1, window[1:, None]).mean() / len(windows)
            total[1] += (exact.exp() * (exact - found)).sum(-1).mean() / len(windows)
    totals[:, 0].exp_()
    return totals


@torch.no_grad()
def report(name: str, text: str, count: int) -> None:
    import transformers

    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    windows = tokens.unfold(0, _WINDOW, _WINDOW)
    windows = windows[:: max(len(windows) // count, 1)][:count]
    models = {"float32": stock}
    for form in ("int4", "int8", "fp8"):
        ours, theirs = copy.deepcopy(stock), copy.deepcopy(stock)
        torch_kernels.quantize_weights(ours, form, group_size=MODELS[name], progress=False)
        for own, slot in zip(slots_of(ours), slots_of(theirs), strict=True):
            if isinstance(own.weight, QuantizedWeight):
                slot.matrices.copy_(by_torchao(slot.matrices, form, MODELS[name]))
        models |= {f"{form}, ours": ours, f"{form}, torchao": theirs}
    found = scores(stock, list(models.values()), windows).tolist()
    for label, (perplexity, divergence) in zip(models, found, strict=True):
        print(f"{name} | {label} | {perplexity:.3f} | {divergence:.5f}", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own manual)")
    parser.add_argument("--windows", type=int, default=16, help="of 512 tokens (default: 16)")
    options = parser.parse_args(argv)
    text = options.text.read_text("utf-8") if options.text else "\n".join(topics.values())
    print("Model | Weights | Perplexity | KL divergence")
    for name in MODELS:
        report(name, text, options.windows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
