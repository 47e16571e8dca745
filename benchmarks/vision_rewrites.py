"""Races the compile backend against Inductor on image ops between elementwise neighbours.

The cases lie at the limits by which the pass takes an op or leaves it.
"""

import argparse
import functools
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.case import DTYPE, as_tuple, forward_and_backward
from benchmarks.vision import LAYOUTS, check_near, rotation_grid
from torch_kernels.benchmark import Replay, race
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target

OPS: dict[str, Callable[..., Tensor]] = {
    "max pool": lambda x, grid: F.max_pool2d(x, 3, 2, 1),
    "adaptive pool": lambda x, grid: F.adaptive_avg_pool2d(x, 7),
    "nearest": lambda x, grid: F.interpolate(x, scale_factor=2.0),
    "bilinear": lambda x, grid: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    "antialiased": lambda x, grid: F.interpolate(x, 12, mode="bilinear", antialias=True),
    "grid_sample": lambda x, grid: F.grid_sample(x, grid, align_corners=False),
}


class Case(NamedTuple):
    op: str
    shape: tuple[int, ...]
    layout: str
    trains: bool

    def function(self, x: Tensor, grid: Tensor) -> Tensor:
        return 2 * OPS[self.op](F.relu(x), grid)

    def inputs(self) -> list[Tensor]:
        x = torch.randn(self.shape, device="cuda", dtype=DTYPE)
        inputs = [x.contiguous(memory_format=LAYOUTS[self.layout]), rotation_grid(self.shape)]
        return [*inputs, torch.randn_like(self.function(*inputs))] if self.trains else inputs

    def step(self, forward: Callable[..., Tensor]) -> Callable[..., Any]:
        return functools.partial(forward_and_backward, forward, (0,), 1) if self.trains else forward

    def steps(self) -> tuple[dict[str, Callable[..., Any]], bool]:
        """Compiled, and whether the pass took the op."""
        torch.compiler.reset()
        backend, steps = Backend(Target.DEVICE, "inductor"), {}
        for name, compiler in ("ours", backend), ("Inductor", "inductor"):
            steps[name] = self.step(torch.compile(self.function, backend=compiler, dynamic=False))
            steps[name](*self.inputs())
        return steps, any(not finding.reason for finding in backend.graphs[0])


# The smallest that are taken have 2^20 elements in their input or their result.
_SMALLEST, _DOUBLED = (16, 64, 32, 32), (16, 64, 16, 16)
CASES = [
    Case(op, shape, layout, trains)
    for op, shape, trains in (
        ("max pool", _SMALLEST, True),
        ("adaptive pool", _SMALLEST, True),
        ("nearest", _DOUBLED, True),
        ("bilinear", _DOUBLED, True),
        ("antialiased", _SMALLEST, False),
        ("grid_sample", (8, 8, 128, 128), True),
        ("grid_sample", (8, 8, 128, 128), False),
        ("grid_sample", (16, 8, 128, 128), False),
        ("grid_sample", _SMALLEST, False),
    )
    for layout in LAYOUTS
]


def _fill_cache(case: Case) -> None:
    case.steps()


def report() -> None:
    print("| Op | Input | Gradient | Taken | us | Of Inductor |", "|" + " --- |" * 6, sep="\n")
    for case in CASES:
        (steps, is_taken), sets = case.steps(), [case.inputs() for _ in range(2)]
        runners = {name: Replay(step, sets, min_calls=8) for name, step in steps.items()}
        ours, peer = race(runners, rounds=5, round_ms=5).values()
        wide = [each.float() for each in sets[0]]
        if is_taken:
            exact = case.step(case.function)(*wide)
            check_near(as_tuple(runners["ours"].outputs[0]), as_tuple(exact))
        cells = case.op, f"{case.shape}, {case.layout}", case.trains, is_taken, f"{ours:.0f}"
        print("|", " | ".join(map(str, cells)), f"| {peer / ours:.2f}x |", flush=True)
    print(torch.cuda.get_device_name())


def compile_cases() -> None:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_fill_cache, CASES))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.vision_rewrites", description=__doc__
    )
    parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    compile_cases()
    report()
    return 0


if __name__ == "__main__":
    sys.exit(main())
