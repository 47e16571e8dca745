"""Races the examples of reductions, scans and scatters against PyTorch and torchvision."""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torchvision
import tvm
from torch import Tensor

from benchmarks.harness.case import deterministically
from examples import python_kernels as examples
from torch_kernels.benchmark import Loop, Replay, WrongResultError, race

Step = Callable[[], Tensor]
_TURNS_OF_REST = 12


class Case(NamedTuple):
    """If either step `waits` for the GPU, neither is captured in a CUDA graph."""

    name: str
    ours: Step
    peer: Step
    waits: bool = False


class _Alone(Loop):
    """After a call, a pool's threads spin for a while, and would take cores from the other pool."""

    def run_for(self, milliseconds: float) -> float:
        time.sleep(_TURNS_OF_REST * milliseconds / 1000)
        super().run_for(0)
        return super().run_for(milliseconds)


def _into(out: Tensor, function: Callable[..., object], *inputs: Tensor) -> Tensor:
    function(*inputs, out)
    return out


def _reductions(scale: int, device: str) -> Iterator[Case]:
    x = torch.rand(2**26 // scale, device=device)
    yield Case(f"sum of {len(x)}", lambda: _into(x.new_zeros(1), examples.total, x)[0], x.sum)
    rows, outs = x.view(-1, 4096), [torch.empty_like(x).view(-1, 4096) for _ in range(2)]
    ours = functools.partial(_into, outs[0], examples.softmax, rows)
    yield Case(f"softmax of {len(rows)} x 4096", ours, lambda: torch.softmax(rows, 1, out=outs[1]))


def _others(scale: int, device: str) -> Iterator[Case]:
    x, where = torch.randn(2**26 // scale, device=device), torch.tensor([0], device=device)
    yield Case(f"argmax of {len(x)}", lambda: _into(where, examples.argmax, x)[0], x.argmax)
    rows = x.view(-1, 16384)
    ours = functools.partial(_into, torch.empty_like(rows), examples.prefix_sums, rows)
    yield Case(f"prefix sums of {len(rows)} x 16384", ours, functools.partial(rows.cumsum, 1))

    values = torch.randint(256, x.shape, device=device)
    yield Case(
        f"histogram of {len(x)} into 256",
        lambda: _into(values.new_zeros(256), examples.histogram, values),
        values.bincount,
        waits=True,
    )
    terms = torch.randn(2**20 // scale, 128, device=device)
    for count in 2**8, 2**12, 2**16, 2**20:
        segments = torch.randint(count, [len(terms)], device=device)
        outs = terms.new_zeros(2, count, 128)
        ours = functools.partial(_into, outs[0], examples.segment_sums, terms, segments)
        peer = functools.partial(outs[1].index_add_, 0, segments, terms)
        name = f"scatter-add of {len(terms)} rows of 128 into {count}"
        yield Case(name, ours, peer, waits=True)
        if count == 2**16:
            outs.zero_()
            steps = (functools.partial(deterministically, each) for each in (ours, peer))
            yield Case("the same in deterministic mode", *steps, waits=True)  # type: ignore[arg-type]

    corners = 1000 * torch.rand(max(10_000 // scale, 100), 2, device=device)
    boxes = torch.cat([corners, corners + 20 + 100 * torch.rand_like(corners)], 1)
    inputs = boxes, torch.rand(len(boxes), device=device), 0.5
    steps = (functools.partial(each, *inputs) for each in (examples.nms, torchvision.ops.nms))
    yield Case(f"NMS of {len(boxes)} boxes", *steps, waits=True)  # type: ignore[arg-type]


def _finished(step: Step) -> None:
    if step().is_cuda:
        torch.cuda.synchronize()


def measure(case: Case, round_ms: float) -> None:
    found, expected = case.ours(), case.peer()
    scale = float(expected.abs().max())
    is_near = functools.partial(torch.allclose, rtol=0, atol=1e-4 * scale)
    is_right = is_near if expected.is_floating_point() else torch.equal
    if not is_right(found, expected):
        raise WrongResultError(f"{case.name}: the result is not the peer's")
    is_captured = expected.is_cuda and not case.waits
    loop = Loop if expected.is_cuda else _Alone
    runners = {
        name: Replay(step, [()] * 2) if is_captured else loop(_finished, [[step]])
        for name, step in (("ours", case.ours), ("peer", case.peer))
    }
    ours, peer = race(runners, round_ms=round_ms).values()
    machine = torch.cuda.get_device_name() if expected.is_cuda else "CPU"
    print(f"| {case.name} | {machine} | {ours:.0f} | {peer / ours:.2f}x |", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.python_reductions", description=__doc__
    )
    parser.add_argument("--tiny", action="store_true", help="every case, small and on the CPU")
    is_tiny = parser.parse_args(argv).tiny
    torch.manual_seed(0)
    torch.set_num_threads(tvm.runtime.num_threads())
    print(f"The CPU's cases have {torch.get_num_threads()} threads.\n")
    print("| Work | Machine | us | Speed-up |\n| --- | --- | --- | --- |")
    scale, round_ms = (2**12, 1) if is_tiny else (1, 20)
    groups = [_reductions(scale, "cpu"), *[_others(scale, "cpu")] * is_tiny]
    if torch.cuda.is_available() and not is_tiny:
        groups += [_reductions(scale, "cuda"), _others(scale, "cuda")]
    for case in (each for group in groups for each in group):
        measure(case, round_ms)
    return 0


if __name__ == "__main__":
    sys.exit(main())
