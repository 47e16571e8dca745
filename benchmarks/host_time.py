"""Times work that waits for the host: an eager `linear`, and the training of a small ResNet."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import torch_kernels
from benchmarks.harness.turns import Maker, Outcome, prepared
from torch_kernels.benchmark import race_on_host

EAGER, OURS = "eager", "ours"
_VARIANTS: dict[str, Callable[[Any], Any]] = {
    EAGER: lambda model: model,
    "Inductor": torch.compile,
    OURS: torch_kernels.optimize,
}


def make_step(variant: str) -> Callable[[], list[Tensor]]:
    with torch.device("cuda"):
        model: Any = transformers.ResNetModel(transformers.ResNetConfig(depths=[1, 1, 2, 1]))
        pixels = torch.randn(64, 224, 224, 3, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    forward = _VARIANTS[variant](model.to(torch.bfloat16, memory_format=torch.channels_last))

    def step() -> list[Tensor]:
        model.zero_grad()
        out = forward(pixel_values=pixels).pooler_output
        out.backward(out.detach())
        return [out.detach()]

    return step


def makers() -> dict[str, Maker]:
    return {variant: functools.partial(make_step, variant) for variant in _VARIANTS}


def report(outcomes: dict[str, Outcome]) -> None:
    assert outcomes[OURS].error_against(outcomes[EAGER]) < 0.05, "our result is not eager's"
    for name, outcome in outcomes.items():
        ratio = outcome.milliseconds / outcomes[OURS].milliseconds
        print(f"| ResNet, {name} | {outcome.milliseconds:.2f} ms | {ratio:.2f}x of ours |")
    args = [
        torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        for shape in [(128, 256), (256, 256), (256,)]
    ]
    functions = {EAGER: F.linear, OURS: torch.ops.Kernels.linear}
    calls = {name: functools.partial(function, *args) for name, function in functions.items()}
    for mode in torch.inference_mode, torch.no_grad, torch.enable_grad:
        with mode():
            times = race_on_host(calls, rounds=31, calls=150)
        ours, ratio = times[OURS], times[OURS] / times[EAGER]
        print(f"| linear, {mode.__name__} | {ours:.1f} us | {ratio:.2f}x of F.linear's |")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    with prepared(makers()) as race:
        report(race())
    print(torch.cuda.get_device_name())
    return 0


if __name__ == "__main__":
    sys.exit(main())
