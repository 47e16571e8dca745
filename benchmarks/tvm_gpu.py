"""Races a stack of MLP blocks in TVM on the GPU: on our kernels, and on TVM's default schedules."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence

import torch
import tvm
from torch import Tensor

import tvm_bridge
from benchmarks.runtimes.mlp_stack import BLOCKS, HIDDEN, INPUT_SHAPE, WIDTH, Stack
from torch_kernels.benchmark import Loop, WrongResultError, format_environment_info, race

OURS = "our ops in TVM"
PLAIN = "the plain model on TVM's default schedules"
IN_PYTORCH = "our ops in PyTorch"


def _request(model: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """One call, and a wait for its end."""
    out = model(x)
    torch.cuda.synchronize()
    return out


def _check(outputs: dict[str, Tensor], exact: Tensor) -> None:
    errors = {name: (out[-1] - exact).abs().max().item() for name, out in outputs.items()}
    # The second bound keeps a broken peer from excusing us.
    if not (errors[OURS] <= 2 * errors[PLAIN] and errors[PLAIN] <= 0.01 * exact.abs().max()):
        raise WrongResultError(f"the errors against float64 are {errors}")
    if not torch.equal(outputs[OURS], outputs[IN_PYTORCH]):
        raise WrongResultError("our kernels gave other bits in TVM than in PyTorch")


@torch.no_grad()
def time_stack() -> dict[str, float]:
    """Each variant's microseconds per request, in float16."""
    torch.manual_seed(0)
    model = Stack(BLOCKS, WIDTH, HIDDEN).to("cuda", torch.float16)
    x = torch.randn(INPUT_SHAPE, device="cuda", dtype=torch.float16)
    exact = model.double()(x[-1].double())
    model.half()

    variants: dict[str, Callable[[Tensor], Tensor]] = {
        PLAIN: tvm_bridge.compile(model, x, "cuda", optimize=False)
    }
    model.uses_our_ops = True
    variants |= {OURS: tvm_bridge.compile(model, x, "cuda"), IN_PYTORCH: model}
    loops = {name: Loop(functools.partial(_request, run), [(x,)]) for name, run in variants.items()}
    times = race(loops, rounds=15, round_ms=50)
    _check({name: loop.outputs[0] for name, loop in loops.items()}, exact)
    return times


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tvm_gpu", description=__doc__)
    parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    environment = format_environment_info() | {"TVM": tvm.__version__}
    print(", ".join(f"{key}: {value}" for key, value in environment.items()), end="\n\n")
    print(f"| Variant | ms | Speed-up of {OURS} |\n| --- | --- | --- |")
    times = time_stack()
    for name, time in times.items():
        ratio = "" if name == OURS else f"{time / times[OURS]:.2f}x"
        print(f"| {name} | {time / 1000:.2f} | {ratio} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
