"""What is raced against several peers. It is sent to other processes, so it holds no closures."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from torch_kernels.benchmark._entry import OURS
from torch_kernels.benchmark.workloads import Function, as_tuple

DTYPE = torch.bfloat16

# Variants beside `OURS` and eager PyTorch. The first two are no peers.
DETERMINISTIC, STREAM = "deterministic", "stream"
INDUCTOR, INDUCTOR_UPCAST, CUDNN = "inductor", "inductor_upcast", "cudnn"


def _whole(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Case:
    """Each function but `oracle` is a forward pass.

    Attributes:
        label: Its name within its group.
        make_inputs: Given a device, makes the functions' arguments, then the outputs' gradients.
        ours: Our op.
        pytorch: What sets the bar for errors. If None, the fastest peer does.
        peers: What is raced eagerly, by variant. With none, only memory is measured.
        output_elements: How many elements one call returns.
        compiled: What is raced under `torch.compile`, by variant.
        compiler: The backend of `torch.compile`.
        oracle: The whole step in float64, if that is not `pytorch`'s.
        trained: The arguments whose gradients are computed too.
        gradient_count: How many outputs then take a gradient. A loss takes none.
        sample: As in `Workload`.
        sampled_inputs: As in `Workload`.
        also_deterministic: Whether our deterministic mode is measured too.
        stream: For each kernel of a plain stream, how many tensors it reads, and their elements.
            It writes one.
        memory: Which figure of `memory.py` to report.
        flops: The matrix arithmetic of one call.
        bytes_moved: What one call must move, for work that is bound by memory.
        most_input_sets: A limit for calls so long that more would only lengthen the turns.
        round_ms: The length of a turn, if it is not the usual one.
    """

    label: str
    make_inputs: Callable[[str], list[Tensor]]
    ours: Function
    pytorch: Function | None
    peers: Mapping[str, Function]
    output_elements: int
    compiled: Mapping[str, Function] = field(default_factory=dict)
    compiler: str = "inductor"
    oracle: Function | None = None
    trained: tuple[int, ...] = ()
    gradient_count: int = 1
    sample: Callable[[Tensor], Tensor] = _whole
    sampled_inputs: int = 1
    also_deterministic: bool = False
    stream: tuple[tuple[int, int], ...] = ()
    memory: Literal["saved", "peak", "extra"] | None = None
    flops: int = 0
    bytes_moved: int = 0
    most_input_sets: int | None = None
    round_ms: float | None = None

    def step(self, forward: Function) -> Function:
        """What is timed. It returns the outputs, then any gradients."""
        if not self.trained:
            return forward
        return partial(forward_and_backward, forward, self.trained, self.gradient_count)

    def our_steps(self) -> dict[str, Function]:
        steps = {OURS: self.step(self.ours)}
        if self.also_deterministic:
            steps[DETERMINISTIC] = partial(deterministically, steps[OURS])
        return steps


def forward_and_backward(
    forward: Function, trained: tuple[int, ...], gradient_count: int, *inputs: Tensor
) -> tuple[Tensor, ...]:
    args = list(inputs[: len(inputs) - gradient_count])
    # New ones for each call, because autograd ties a leaf to the stream that first used it.
    for index in trained:
        args[index] = args[index].detach().requires_grad_()
    # On this thread, so that last_kernel() sees the launches.
    with torch.autograd.set_multithreading_enabled(False):
        outputs = as_tuple(forward(*args))
        leaves = [args[index] for index in trained]
        gradients = torch.autograd.grad(outputs, leaves, inputs[len(args) :] or None)
    return *(out.detach() for out in outputs), *gradients


def deterministically(step: Function, *inputs: Tensor) -> object:
    settings = torch.utils.deterministic
    was_on = torch.are_deterministic_algorithms_enabled()
    filled = settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    # PyTorch would also fill every new tensor, which no kernel needs.
    settings.fill_uninitialized_memory = False
    try:
        return step(*inputs)
    finally:
        torch.use_deterministic_algorithms(was_on)
        settings.fill_uninitialized_memory = filled
