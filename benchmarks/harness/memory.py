"""The figures of memory that a case may ask for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.harness.case import Case
from torch_kernels.benchmark.workloads import Function, as_tuple


def memory_mb(case: Case, step: Function, inputs: Sequence[Tensor]) -> float | None:
    if case.memory is None or (case.memory != "saved" and not inputs[0].is_cuda):
        return None
    return {"saved": _saved, "peak": _peak, "extra": _extra}[case.memory](step, inputs) / 1e6


def _saved(step: Function, inputs: Sequence[Tensor]) -> int:
    """What the forward pass keeps for backward, less the weights: all inputs but the first."""
    sizes = {}

    def record(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        step(*inputs)
    weights = {weight.untyped_storage().data_ptr() for weight in inputs[1:]}
    return sum(size for address, size in sizes.items() if address not in weights)


def _peak(step: Function, inputs: Sequence[Tensor]) -> int:
    """A loss's peak beyond its inputs, their gradients and a float32 gradient of the weight."""
    x, weight, _ = inputs
    step(*inputs)  # cuBLAS takes a workspace at its first call on a stream.
    torch.cuda.reset_peak_memory_stats()
    allowance = torch.cuda.memory_allocated() + x.nbytes + weight.nbytes + 4 * weight.numel()
    step(*inputs)
    return max(0, torch.cuda.max_memory_allocated() - allowance)


def _extra(step: Function, inputs: Sequence[Tensor]) -> int:
    """The most that one call holds beyond its inputs and outputs."""
    torch.cuda.reset_peak_memory_stats()
    # What is asked for, because the allocator may hand out a larger block.
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    outputs = as_tuple(step(*inputs))
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    torch.cuda.synchronize()
    return int(peak - before - sum(output.nbytes for output in outputs))
