"""Races attention's other head sizes, short sequences, dropout and ordered sums against SDPA."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_kernels
from benchmarks.harness.case import DTYPE, deterministically, forward_and_backward
from benchmarks.ops.attention import SDPA_BACKENDS, sdpa_on
from torch_kernels.benchmark import Replay, race
from torch_kernels.ops.attention._meaning import Call

_OURS, _INPUT_SETS, _MOST_DIFFERENCE = "ours", 3, 0.01


class Work(NamedTuple):
    """`shape` is batch, heads, sequence and head size."""

    shape: tuple[int, int, int, int]
    is_causal: bool = False
    dropout_p: float = 0.0
    is_deterministic: bool = False  # Only ours is.

    def __str__(self) -> str:
        dropout = f", dropout {self.dropout_p}" * bool(self.dropout_p)
        flags = ", causal" * self.is_causal + ", deterministic" * self.is_deterministic
        return " x ".join(map(str, self.shape)) + flags + dropout


WORKS = [
    Work((2, 8, 4096, 256), is_causal=True),
    Work((256, 12, 256, 32)),
    Work((32, 16, 729, 72)),
    Work((4, 32, 4096, 96), is_causal=True),
    Work((128, 12, 197, 64)),
    Work((512, 8, 49, 32)),
    Work((32, 12, 512, 64), dropout_p=0.1),
    *(
        Work(shape, is_causal, is_deterministic=True)
        for shape in ((32, 12, 512, 64), (4, 32, 4096, 64), (4, 16, 4096, 128))
        for is_causal in (False, True)
    ),
]


def _step(attend: Callable[..., Tensor], backward: bool, *inputs: Tensor) -> Sequence[Tensor]:
    if backward:
        return forward_and_backward(attend, (0, 1, 2), 1, *inputs)
    return [attend(*inputs[:3])]


def _check(work: Work, backward: bool, inputs: list[Tensor]) -> None:
    """On the first sequence, against the float32 reference, which drops the same weights."""
    seed = torch.tensor(1, device="cuda") if work.dropout_p else None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        call = Call(q, k, v, is_causal=work.is_causal, dropout_p=work.dropout_p, seed=seed)
        return torch.ops.Kernels.attention(*call)

    exact = _step(attend, backward, *(x[:1].float() for x in inputs))
    for ours, wanted in zip(_step(attend, backward, *inputs), exact, strict=True):
        assert (ours[:1] - wanted).norm() < _MOST_DIFFERENCE * wanted.norm(), f"{work} is wrong"


def measure(work: Work, backward: bool) -> str:
    input_sets = [
        [*torch.randn(4, *work.shape, device="cuda", dtype=DTYPE)] for _ in range(_INPUT_SETS)
    ]
    _check(work, backward, input_sets[0])
    options = {"is_causal": work.is_causal, "dropout_p": work.dropout_p}
    functions = {name: functools.partial(sdpa_on, name, **options) for name in SDPA_BACKENDS}
    functions[_OURS] = functools.partial(torch_kernels.attention, **options)
    steps = {name: functools.partial(_step, each, backward) for name, each in functions.items()}
    if work.is_deterministic:
        steps[_OURS] = functools.partial(deterministically, steps[_OURS])
    times = race(
        {name: Replay(step, input_sets, min_calls=3) for name, step in steps.items()},
        rivals=SDPA_BACKENDS,
    )
    peer = min(SDPA_BACKENDS, key=times.__getitem__)
    return f"{times[_OURS]:.0f} us, {times[peer] / times[_OURS]:.2f}x {peer}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.attention_variants", description=__doc__
    )
    parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    print("| Work | fwd | fwd+bwd |\n| --- | --- | --- |")
    for work in WORKS:
        forward = "" if work.is_deterministic else measure(work, False)
        print(f"| {work} | {forward} | {measure(work, True)} |", flush=True)
    print(torch.cuda.get_device_name())
    return 0


if __name__ == "__main__":
    sys.exit(main())
