"""Times our ops and PyTorch's on a part of the GPU: beside a kernel that holds SMs, and in a
green context."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.harness.case import CUDNN, DTYPE
from benchmarks.harness.held_sms import held_sms
from benchmarks.ops import attention, family, layers
from torch_kernels.benchmark import workloads
from torch_kernels.benchmark._race import Replay, input_set_count, race
from torch_kernels.benchmark.workloads import Function

_Case = tuple[str, Function, Function, Any]


def cases() -> Iterator[_Case]:
    """Each has a label, our function, PyTorch's, and a function that makes their inputs."""
    for shape in (16384, 768, 768), (16384, 3072, 768), (4096, 4096, 4096), (8192, 4096, 14336):
        work = workloads.linear(shape)
        yield (
            f"linear, {work.label}",
            work.ours,
            work.pytorch,
            partial(work.make_inputs, DTYPE, "cuda"),
        )
    for name, case in [
        ("attention, fwd+bwd", attention.dense((4, 16, 4096, 128), backward=True)[1]),
        ("GELU MLP, fwd+bwd", layers.gelu_mlp((16384, 768, 3072))),
        ("SwiGLU MLP, fwd+bwd", layers.swiglu_mlp((8192, 2048, 8192))),
        ("RMSNorm, fwd+bwd", layers.norm("rms_norm", (16384, 4096), backward=True)),
        ("convolution", family.conv((128, 128, 28, 128, 3, 1))),
    ]:
        peer = case.peers.get(CUDNN, case.pytorch)
        yield name, case.step(case.ours), case.step(peer), partial(case.make_inputs, "cuda")


def _captured(case: _Case, stream: torch.cuda.Stream | None = None) -> dict[str, Replay]:
    _, ours, pytorch, make = case
    input_sets = [make()]
    input_sets += [make() for _ in range(1, input_set_count(sum(x.nbytes for x in input_sets[0])))]
    functions = {"ours": ours, "pytorch": pytorch}
    return {name: Replay(each, input_sets, stream=stream) for name, each in functions.items()}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shared_gpu", description=__doc__)
    parser.add_argument("--held", type=int, default=16, help="SMs that the other kernel holds")
    parser.add_argument("--green", type=int, default=96, help="SMs of the green context")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    torch.zeros((), device="cuda")
    green = torch.cuda.GreenContext.create(arguments.green)
    green_stream = green.Stream()
    print(torch.cuda.get_device_name(), "us, ours / PyTorch's", sep=": ")
    print("Work", "Alone", f"{arguments.held} SMs held", f"On {arguments.green} SMs", sep=" | ")
    for case in cases():
        graphs = _captured(case)
        times = [race(graphs, rounds=5)]
        with held_sms(arguments.held):
            times.append(race(graphs, rounds=5))
        with torch.cuda.stream(green_stream):
            times.append(race(_captured(case, green_stream), rounds=5))
        print(case[0], *(f"{t['ours']:.0f} / {t['pytorch']:.0f}" for t in times), sep=" | ")
    return 0


if __name__ == "__main__":
    sys.exit(main())
