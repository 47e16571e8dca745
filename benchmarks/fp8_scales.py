"""Compares ways to scale FP8, by a pretrained decoder's predictions and gradients. Needs no GPU."""

import argparse
import functools
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

from torch_kernels.ops.fp8._blocks import dequantize_blocks, quantize_blocks

# Takes a matrix whose rows run along K, and whether it is a product's right operand.
Rounding = Callable[[Tensor, bool], Tensor]

_MODEL, _TOPICS = "HuggingFaceTB/SmolLM2-135M-Instruct", ("objects", "execmodel")
_WINDOWS, _LENGTH = 4, 256


def _by_peaks(x: Tensor, peaks: Tensor) -> Tensor:
    scales = peaks.clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def _by_blocks(x: Tensor, is_right: bool) -> Tensor:
    return dequantize_blocks(quantize_blocks([x], is_weight=is_right)[0], is_right)[
        : len(x), : x.shape[1]
    ]


ROUNDINGS: dict[str, Rounding] = {
    "none": lambda x, _: x,
    "tensor": lambda x, _: _by_peaks(x, x.abs().max()),
    "row": lambda x, _: _by_peaks(x, x.abs().amax(1, keepdim=True)),
    "block": _by_blocks,
}


def _product(rounded: Rounding, a: Tensor, b: Tensor) -> Tensor:
    return rounded(a.contiguous(), False) @ rounded(b.contiguous(), True).T


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rounded: Rounding, weight: Tensor, x: Tensor) -> Tensor:
        ctx.product = functools.partial(_product, rounded)
        ctx.save_for_backward(weight, rows := x.flatten(0, 1))
        return _product(rounded, rows, weight).view(*x.shape[:2], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        (weight, x), rows = ctx.saved_tensors, grad.flatten(0, 1)
        return None, ctx.product(rows.T, x.T), ctx.product(rows, weight.T).view(*grad.shape[:2], -1)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_scales", description=__doc__)
    parser.parse_args(argv)
    text = " ".join(word for topic in _TOPICS for word in topics[topic].split())
    tokens = transformers.AutoTokenizer.from_pretrained(_MODEL)(text)["input_ids"]
    windows = torch.tensor(tokens[: _WINDOWS * _LENGTH]).view(_WINDOWS, -1)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32)
    layers = [each for each in model.model.modules() if isinstance(each, torch.nn.Linear)]

    def step(rounded: Rounding) -> tuple[Tensor, Tensor]:
        for layer in layers:
            vars(layer)["forward"] = functools.partial(_Layer.apply, rounded, layer.weight)
        out = model(windows, labels=windows)
        gradients = torch.autograd.grad(out.loss, [layer.weight for layer in layers])
        return out.logits.detach().log_softmax(-1), torch.cat([x.flatten() for x in gradients])

    exact, exact_gradient = step(ROUNDINGS["none"])
    for name in list(ROUNDINGS)[1:]:
        found, gradient = step(ROUNDINGS[name])
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        error = ((gradient - exact_gradient).square().sum() / exact_gradient.square().sum()).sqrt()
        print(f"| {name} | {divergence:.3f} | {error:.0%} |", flush=True)


if __name__ == "__main__":
    main()
