"""Races one fused layer against eager PyTorch, Inductor and a plain stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from benchmarks.ops.layers import INDUCTOR, PEERS, STREAM, LayerCase
from torch_kernels import _native
from torch_kernels.benchmark import (
    BenchmarkEntry,
    Workload,
    load_benchmark_config,
    make_check,
    make_input_sets,
    race,
)
from torch_kernels.benchmark._entry import BASELINE, OURS
from torch_kernels.benchmark._measure import default_device, dtype_name, hardware_name, make_runner
from torch_kernels.benchmark.workloads import Function, as_tuple

DTYPE = torch.bfloat16

# PyTorch's cheapest kernels, by how many tensors they read.
_STREAMS: dict[int, Function] = {1: torch.neg, 2: torch.add, 3: torch.addcmul}


@dataclass(frozen=True)
class _LayerWorkload(Workload):
    case: LayerCase = field(kw_only=True)

    def make_inputs(self, dtype: torch.dtype, device: torch.device | str) -> list[Tensor]:
        """The layer's inputs, then the gradient of each output that is not a loss."""
        inputs = [spec.make(dtype, device) for spec in self.case.inputs]
        graded = [shape for shape in self.case.outputs if shape and self.case.backward]
        return inputs + [torch.randn(shape, dtype=dtype, device=device) for shape in graded]


def _leaves(case: LayerCase, inputs: Sequence[Tensor]) -> list[Tensor]:
    # New ones for each call, because autograd ties a leaf to the stream that first used it.
    return [
        x.detach().requires_grad_(not spec.classes)
        for x, spec in zip(inputs, case.inputs, strict=False)
    ]


def _step(case: LayerCase, forward: Function) -> Function:
    """What is timed. It returns the outputs, then any gradients."""

    def forward_and_backward(*inputs: Tensor) -> tuple[Tensor, ...]:
        leaves = _leaves(case, inputs)
        # On this thread, so that last_kernel() sees the launches.
        with torch.autograd.set_multithreading_enabled(False):
            outputs = as_tuple(forward(*leaves))
            trained = [leaf for leaf in leaves if leaf.requires_grad]
            gradients = torch.autograd.grad(outputs, trained, inputs[len(leaves) :] or None)
        return *(out.detach() for out in outputs), *gradients

    return forward_and_backward if case.backward else forward


def _workload(group: str, case: LayerCase) -> Workload:
    shapes = [spec.shape for spec in case.inputs]
    return _LayerWorkload(
        group,
        case.label,
        shapes,
        _step(case, case.ours),
        _step(case, case.pytorch),
        # A weight's gradient depends on every row, so all of each output is checked.
        sample=lambda x: x,
        flops=case.flops,
        output_elements=sum(map(math.prod, case.outputs + (shapes if case.backward else []))),
        case=case,
    )


def _compiled_peers(case: LayerCase) -> dict[str, Function]:
    torch.compiler.reset()
    return {
        name: torch.compile(function, backend=case.compiler, fullgraph=True, dynamic=False)
        for name, function in {INDUCTOR: case.pytorch, **case.also_compiled}.items()
    }


def compile_peers(case: LayerCase) -> None:
    """Fills the compiler's caches."""
    inputs = _workload("", case).make_inputs(DTYPE, default_device())
    for function in _compiled_peers(case).values():
        _step(case, function)(*inputs)


def _saved_bytes(case: LayerCase, forward: Function, inputs: Sequence[Tensor]) -> int:
    """What the forward pass keeps for backward, less the weights: all inputs but the first."""
    sizes = {}

    def record(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward(*_leaves(case, inputs))
    weights = {weight.untyped_storage().data_ptr() for weight in inputs[1:]}
    return sum(size for address, size in sizes.items() if address not in weights)


def _peak_bytes(case: LayerCase, forward: Function, inputs: Sequence[Tensor]) -> int:
    """A loss's peak beyond its inputs, their gradients and a float32 gradient of the weight."""
    x, weight, _ = inputs
    step = _step(case, forward)
    step(*inputs)  # cuBLAS takes a workspace at its first call on a stream.
    torch.cuda.reset_peak_memory_stats()
    allowance = torch.cuda.memory_allocated() + x.nbytes + weight.nbytes + 4 * weight.numel()
    step(*inputs)
    return max(0, torch.cuda.max_memory_allocated() - allowance)


def _memory_mb(case: LayerCase, forward: Function, inputs: Sequence[Tensor]) -> float | None:
    if case.memory == "saved":
        return _saved_bytes(case, forward, inputs) / 1e6
    if case.memory == "peak" and inputs[0].is_cuda:
        return _peak_bytes(case, forward, inputs) / 1e6
    return None


def _stream(case: LayerCase, sets: int, device: str) -> tuple[Function, list[list[Tensor]]]:
    def run(*buffers: Tensor) -> list[Tensor]:
        return [_STREAMS[len(buffer)](*buffer) for buffer in buffers]

    return run, [
        [torch.randn(shape, dtype=DTYPE, device=device) for shape in case.stream]
        for _ in range(sets)
    ]


def measure_layer(group: str, case: LayerCase) -> list[BenchmarkEntry]:
    """An entry for each variant, ours first. The baseline is the fastest of the peers."""
    device, config, workload = default_device(), load_benchmark_config(), _workload(group, case)
    torch.manual_seed(0)
    input_sets = make_input_sets(workload, DTYPE, device)
    forwards = {OURS: case.ours, BASELINE: case.pytorch, **_compiled_peers(case)}
    runners = {
        name: make_runner(_step(case, forward), workload, input_sets)
        for name, forward in forwards.items()
    }
    kernel = _native.last_kernel() if device == "cuda" else ""
    if case.stream:
        stream, buffers = _stream(case, len(input_sets), device)
        runners[STREAM] = make_runner(stream, workload, buffers)
    # Only a timed call can put the result back.
    for output in as_tuple(runners[OURS].outputs[-1]):
        output.fill_(math.nan)
    times = race(runners, rounds=config.rounds, round_ms=config.round_ms)

    outputs = runners[OURS].outputs[-1]
    # The graphs' memory makes room for the oracle.
    runners.clear()
    torch.cuda.empty_cache()
    make_check(workload, input_sets[-1])(outputs)
    memory = {name: _memory_mb(case, f, input_sets[0]) for name, f in forwards.items()}
    times_ms = {name: round(time / 1000, 5) for name, time in times.items()}
    return [
        BenchmarkEntry(
            group,
            case.label,
            hardware_name(device),
            time,
            memory_mb=memory.get(name),
            variant=name,
            dtype=dtype_name(DTYPE),
            kernel=kernel if name == OURS else "",
            baseline_ms=min(times_ms[peer] for peer in PEERS if peer in times_ms),
            flops=case.flops,
            bytes_moved=DTYPE.itemsize * sum((reads + 1) * size for reads, size in case.stream),
        )
        for name, time in times_ms.items()
    ]
