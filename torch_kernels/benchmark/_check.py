"""Whether a timed call's result is right."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_kernels.benchmark.workloads import Outputs, Workload, as_tuple


class WrongResultError(ArithmeticError):
    """A variant's output is wrong, so its time means nothing."""


def make_check(workload: Workload, inputs: Sequence[Tensor]) -> Callable[[Outputs], None]:
    """Returns a test that outputs have at most twice PyTorch's error, plus one last place.

    Only the workload's sample is computed in float64. The rest is compared with PyTorch's result.
    """
    expected = as_tuple(workload.pytorch(*inputs))
    count = workload.sampled_inputs
    sampled = [*map(workload.sample, inputs[:count]), *inputs[count:]]
    exact = as_tuple((workload.oracle or workload.pytorch)(*(x.double() for x in sampled)))

    def check(outputs: Outputs) -> None:
        for index, triple in enumerate(zip(as_tuple(outputs), expected, exact, strict=True)):
            if fault := _fault(*triple, workload.sample):
                which = f"output {index}" if len(expected) > 1 else "the output"
                raise WrongResultError(f"{workload.name} {workload.label}: {which} {fault}")

    return check


def _largest(x: Tensor) -> float:
    return x.abs().max().item()


def _fault(
    output: Tensor, expected: Tensor, exact: Tensor, sample: Callable[[Tensor], Tensor]
) -> str | None:
    if (output.shape, output.dtype) != (expected.shape, expected.dtype):
        return (
            f"is {output.dtype} {list(output.shape)}, "
            f"but PyTorch's is {expected.dtype} {list(expected.shape)}"
        )
    limits = torch.finfo(expected.dtype)
    magnitude = max(_largest(exact), limits.smallest_normal)
    last_place = limits.eps * 2 ** math.floor(math.log2(magnitude))
    allowed = 2 * _largest(sample(expected) - exact) + last_place
    # Comparisons are written so that a NaN fails them.
    if not (error := _largest(sample(output) - exact)) <= allowed:
        return f"is {error:.3g} from float64, past the {allowed:.3g} allowed"

    # PyTorch may be as far off on the other side, and values outside the sample may be larger.
    allowed *= 2 * max(1.0, _largest(expected) / magnitude)
    if not (error := _largest(output - expected)) <= allowed:
        return f"is {error:.3g} from PyTorch's, past the {allowed:.3g} allowed"
    return None
