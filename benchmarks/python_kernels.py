"""Races the example kernels that are written as Python loops against their peers."""

import argparse
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import tvm
from torch import Tensor

from examples import python_kernels as examples
from torch_kernels.benchmark import (
    BenchmarkEntry,
    BenchmarkReport,
    Loop,
    Replay,
    WrongResultError,
    race,
)
from torch_kernels_common.files import check_writable
from tvm_bridge import Kernel, optimize_hint

AUTOMATIC = "automatic"
STREAM = "a plain stream"

Hints = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Case:
    """
    Attributes:
        arguments: The kernel's, of which the last is its output.
        expected: What the output is to be, where `inside` indexes it.
        peers: Calls without arguments. The fastest counts.
        sweep: The hints that `--sweep` tries.
    """

    name: str
    kernel: Kernel
    arguments: tuple[Any, ...]
    expected: Tensor
    peers: Mapping[str, Callable[[], Any]]
    sweep: Sequence[Hints]
    inside: tuple[slice, ...] = ()

    @property
    def bytes_moved(self) -> int:
        inputs = [x.nbytes for x in self.arguments[:-1] if isinstance(x, Tensor)]
        return sum(inputs) + self.expected.nbytes


def _stream(case: Case) -> Case:
    """The same case, against the toolkit's stream over as many bytes."""
    buffer = case.expected.new_ones(case.bytes_moved // (2 * case.expected.itemsize))
    return dataclasses.replace(case, peers={STREAM: buffer.neg_})


def chain(length: int, device: str) -> Case:
    x, residual, out = (torch.randn(length, device=device) for _ in range(3))
    expected = F.relu(F.silu(x) * 0.5 + residual)
    sweep = [{"per_thread": (8,)}, {"tile": (512,)}]
    arguments = x, residual, 0.5, out
    return _stream(Case("fused chain", examples.scaled_silu_add, arguments, expected, {}, sweep))


def stencil(side: int, device: str) -> Case:
    u, out = (torch.randn(side, side, side, device=device) for _ in range(2))
    tilings = [
        ((4, 4, 128), (4, 2, 1)),
        ((4, 8, 128), (4, 4, 1)),
        ((8, 4, 64), (8, 1, 1)),
        ((2, 8, 128), (2, 4, 1)),
        ((4, 4, 256), (4, 4, 1)),
        ((4, 2, 128), (4, 2, 1)),
    ]
    sweep = [{"tile": tile, "per_thread": per_thread} for tile, per_thread in tilings]
    expected, inside = examples.stencil_by_slices(u, -6.0, 1.0), (slice(1, -1),) * 3
    return _stream(
        Case("stencil", examples.stencil, (u, -6.0, 1.0, out), expected, {}, sweep, inside)
    )


def stencil_against_numpy(side: int) -> Case:
    case = stencil(side, "cpu")
    u, out = case.arguments[0].numpy(), case.arguments[-1].numpy().copy()

    def by_slices() -> None:
        out[case.inside] = examples.stencil_by_slices(u, -6.0, 1.0)

    return dataclasses.replace(case, peers={"NumPy slices": by_slices}, sweep=())


def depthwise(shape: Sequence[int], device: str) -> Case:
    image, out = (torch.randn(*shape, device=device) for _ in range(2))
    weight = torch.randn(shape[1], 3, 3, device=device)
    peer = functools.partial(examples.depthwise_by_conv2d, image, weight)
    sweep = [{"per_thread": (4, 1)}, {"per_thread": (14, 1)}, {"per_thread": (4, 2)}]
    arguments, peers = (image, weight, out), {"F.conv2d": peer}
    return Case("depthwise 3x3", examples.depthwise_forward, arguments, peer(), peers, sweep)


def kernels_of(case: Case, *, sweep: bool) -> dict[str, Kernel]:
    hinted = {str(hints): optimize_hint(hints)(case.kernel) for hints in case.sweep if sweep}
    return {AUTOMATIC: case.kernel, **hinted}


def measure(case: Case, kernels: Mapping[str, Kernel], round_ms: float) -> list[BenchmarkEntry]:
    out = case.arguments[-1]
    runner = Replay if out.is_cuda else Loop
    runners = {name: runner(kernel, [case.arguments] * 2) for name, kernel in kernels.items()}
    runners |= {name: runner(peer, [()] * 2) for name, peer in case.peers.items()}
    times = race(runners, round_ms=round_ms)
    for name in kernels:
        out.fill_(math.nan)
        runners[name].run_for(0)
        if not torch.allclose(out[case.inside], case.expected, rtol=1e-4, atol=1e-4):
            raise WrongResultError(f"{case.name}, {name}: the result is not the peer's")
    peer = min(case.peers, key=times.__getitem__)
    return [
        BenchmarkEntry(
            case.name,
            "x".join(map(str, out.shape)),
            torch.cuda.get_device_name() if out.is_cuda else "CPU",
            times[name] / 1000,
            variant=name,
            dtype="float32",
            baseline_ms=times[peer] / 1000,
            bytes_moved=case.bytes_moved,
        )
        for name in (*kernels, peer)
    ]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.python_kernels", description=__doc__
    )
    parser.add_argument("--output", type=Path, help="a JSON report to write")
    parser.add_argument("--sweep", action="store_true", help="also race other tilings")
    parser.add_argument("--cpu-only", action="store_true", help="leave out the GPU's cases")
    parser.add_argument("--tiny", action="store_true", help="every case, small and on the CPU")
    options = parser.parse_args(argv)
    if options.output:
        check_writable(options.output)

    torch.manual_seed(0)
    cases = []
    if options.tiny:
        cases = [chain(1000, "cpu"), stencil(12, "cpu"), depthwise((2, 3, 20, 20), "cpu")]
    elif torch.cuda.is_available() and not options.cpu_only:
        cases = [chain(2**26, "cuda"), stencil(512, "cuda"), depthwise((32, 128, 112, 112), "cuda")]
    cases.append(stencil_against_numpy(12 if options.tiny else 128))
    entrants = [(case, kernels_of(case, sweep=options.sweep)) for case in cases]
    # First calls compile, which for a GPU is mostly a wait for nvcc.
    on_gpu = [(case, kernels) for case, kernels in entrants if case.expected.is_cuda]
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(x, *case.arguments) for case, each in on_gpu for x in each.values()]
        for call in calls:
            call.result()

    report = BenchmarkReport()
    report.environment |= {"TVM": tvm.__version__, "TVM threads": str(tvm.runtime.num_threads())}
    print(", ".join(f"{key}: {value}" for key, value in report.environment.items()), end="\n\n")
    print("| Work | Variant | us | GB/s | Speed-up |\n| --- | --- | --- | --- | --- |")
    for case, kernels in entrants:
        for entry in measure(case, kernels, round_ms=1 if options.tiny else 20):
            report.add_entry(entry)
            bandwidth = entry.bytes_moved / entry.latency_ms / 1e6
            print(
                f"| {entry.module_name}, {entry.test_name}, {entry.hardware} | {entry.variant} | "
                f"{1000 * entry.latency_ms:.1f} | {bandwidth:.0f} | {entry.speedup:.2f}x |",
                flush=True,
            )
        if options.output:
            report.save_json(options.output)
    return 0


if __name__ == "__main__":
    sys.exit(main())
