"""Races pooling, resampling, deformable convolution and CTC against PyTorch and torchvision."""

import argparse
import functools
import math
import multiprocessing
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

import torch_kernels as tk
from benchmarks.harness.case import DTYPE, deterministically, forward_and_backward
from torch_kernels.benchmark import Replay, race, race_on_host

_IMAGES = 32, 64, 128, 128
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
_MOST_DIFFERENCE = 0.01


def _normal(*shape: int, dtype: torch.dtype = DTYPE, layout: str = "contiguous") -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype).contiguous(memory_format=LAYOUTS[layout])


def rotation_grid(shape: Sequence[int]) -> Tensor:
    cos, sin = math.cos(math.pi / 6), math.sin(math.pi / 6)
    theta = torch.tensor([[cos, -sin, 0], [sin, cos, 0]], device="cuda").expand(shape[0], 2, 3)
    return F.affine_grid(theta, list(shape), align_corners=False).to(DTYPE)


def _rotation(layout: str) -> list[Tensor]:
    return [_normal(*_IMAGES, layout=layout), rotation_grid(_IMAGES)]


class Work(NamedTuple):
    """`call` takes the module that has the function, and then the inputs."""

    call: Callable[..., Tensor]
    inputs: Callable[[str], list[Tensor]] = lambda layout: [_normal(*_IMAGES, layout=layout)]

    def step(self, function: Callable[..., Tensor], count: int) -> Callable[..., Any]:
        return functools.partial(forward_and_backward, function, tuple(range(count)), 1)

    def with_gradient(self, layout: str) -> list[Tensor]:
        inputs = self.inputs(layout)
        return [*inputs, torch.randn_like(self.call(tk, *inputs))]


def _doubling(mode: str) -> Work:
    return Work(lambda ops, x: ops.interpolate(x, scale_factor=2.0, mode=mode))


RESAMPLING = {
    "max pool 3, stride 2": Work(lambda ops, x: ops.max_pool2d(x, 3, 2, 1)),
    "average pool 2": Work(lambda ops, x: ops.avg_pool2d(x, 2)),
    **{f"{mode} x2": _doubling(mode) for mode in ("nearest", "bilinear", "bicubic")},
}
WORKS = RESAMPLING | {
    "adaptive pool to 7": Work(lambda ops, x: ops.adaptive_avg_pool2d(x, 7)),
    "antialiased bilinear to 48": Work(
        lambda ops, x: ops.interpolate(x, 48, mode="bilinear", antialias=True)
    ),
    "grid_sample, a rotation": Work(
        lambda ops, x, grid: ops.grid_sample(x, grid, align_corners=False), _rotation
    ),
}


def check_near(ours: Sequence[Tensor], exact: Sequence[Tensor]) -> None:
    for own, wanted in zip(ours, exact, strict=True):
        assert (own - wanted).norm() < _MOST_DIFFERENCE * wanted.norm(), "our result is wrong"


def _compiled(name: str, layout: str) -> Callable[..., Any]:
    work, inputs = WORKS[name], WORKS[name].with_gradient(layout)
    torch.compiler.reset()
    function = torch.compile(lambda *args: work.call(F, *args), fullgraph=True, dynamic=False)
    step = work.step(function, len(inputs) - 1)
    step(*inputs)
    return step


def _fill_cache(name: str, layout: str) -> None:
    _compiled(name, layout)


def compile_peers() -> None:
    jobs = [(name, layout) for name in WORKS for layout in LAYOUTS]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_fill_cache, *zip(*jobs, strict=True)))


def measure_images(name: str, layout: str) -> float:
    """Prints a row, and returns our speedup. The stream reads and writes as many bytes."""
    torch.cuda.empty_cache()
    work = WORKS[name]
    sets = [work.with_gradient(layout) for _ in range(3)]
    ours, eager = (work.step(functools.partial(work.call, x), len(sets[0]) - 1) for x in (tk, F))
    steps = {"ours": ours, "eager": eager, "Inductor": _compiled(name, layout)}
    runners = {key: Replay(step, sets) for key, step in steps.items()}
    runners["stream"] = Replay(lambda *inputs: [-inputs[0], -inputs[-1]], sets)
    times = race(runners, rounds=5, rivals=("eager", "Inductor"))
    check_near(runners["ours"].outputs[0], eager(*(each.float() for each in sets[0])))
    peer = min("eager", "Inductor", key=times.__getitem__)
    ratios = f"{times[peer] / times['ours']:.2f}x {peer} | {times['stream'] / times['ours']:.2f}x"
    print(f"| {name}, {layout} | {times['ours']:.0f} | {ratios} |", flush=True)
    return times[peer] / times["ours"]


def _race_eagerly(name: str, steps: Sequence[Callable[..., Any]], inputs: list[Tensor]) -> None:
    """Without a CUDA graph: torchvision's kernels escape its capture, and PyTorch's CTC waits."""

    def calls(step: Callable[..., Any]) -> None:
        for _ in range(10):
            step(*inputs)
        torch.cuda.synchronize()

    steps = *steps, functools.partial(deterministically, steps[0])
    variants = {str(i): functools.partial(calls, step) for i, step in enumerate(steps)}
    ours, *peers, ordered = (x / 10 for x in race_on_host(variants, rounds=7, calls=1).values())
    ratios = f"{min(peers) / ours:.2f}x | deterministic: {ordered:.0f} us"
    print(f"| {name} | {ours:.0f} | {ratios} |", flush=True)


def measure_deformable(layout: str) -> None:
    sizes = (16, 256, 64, 64), (16, 18, 64, 64), (256, 256, 3, 3), (16, 256, 64, 64)
    inputs = [_normal(*each, dtype=torch.float16, layout=layout) for each in sizes]
    inputs[2] /= 48
    functions = [functools.partial(x.deform_conv2d, padding=1) for x in (tk, torchvision.ops)]
    steps = [functools.partial(forward_and_backward, each, (0, 1, 2), 1) for each in functions]
    check_near(steps[0](*inputs), steps[1](*(each.float() for each in inputs)))
    _race_eagerly(f"deformable convolution, fwd, {layout}", functions, inputs[:3])
    _race_eagerly(f"deformable convolution, {layout}", steps, inputs)


def measure_ctc(classes: int) -> None:
    frames, batch, letters = 800, 32, 150
    targets = torch.randint(1, classes, (batch, letters), device="cuda")
    lengths = [torch.full((batch,), each, device="cuda") for each in (frames, letters)]
    for_cudnn = targets.flatten().int().cpu(), *(each.tolist() for each in lengths)
    functions = [
        lambda logits: tk.ctc_loss(logits, targets, *lengths, from_logits=True),
        lambda logits: F.ctc_loss(logits.log_softmax(2), targets, *lengths),
        lambda logits: F.ctc_loss(logits.log_softmax(2), targets, *for_cudnn[1:]),
        lambda logits: F.ctc_loss(logits.log_softmax(2), *for_cudnn),
    ]
    steps = [functools.partial(forward_and_backward, each, (0,), 0) for each in functions]
    logits = _normal(frames, batch, classes, dtype=torch.float32)
    check_near(steps[0](logits), steps[1](logits.double()))
    _race_eagerly(f"CTC, {classes} classes", steps, [logits])


def report() -> None:
    print(
        "| Work, fwd+bwd | us | Of the faster peer | Of the stream |", "|" + " --- |" * 4, sep="\n"
    )
    for layout in LAYOUTS:
        speedups = {name: measure_images(name, layout) for name in WORKS}
        geomean = statistics.geometric_mean(speedups[name] for name in RESAMPLING)
        print(f"| geomean of the first {len(RESAMPLING)}, {layout} | | {geomean:.2f}x | |")
        measure_deformable(layout)
    for classes in 32, 1024:
        measure_ctc(classes)
    print(torch.cuda.get_device_name())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.vision", description=__doc__)
    parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    compile_peers()
    report()
    return 0


if __name__ == "__main__":
    sys.exit(main())
