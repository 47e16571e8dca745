"""Times a workload, and checks the output of the very calls that it times."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels import _native
from torch_kernels.benchmark._check import WrongResultError, make_check
from torch_kernels.benchmark._config import BenchmarkConfig, load_benchmark_config
from torch_kernels.benchmark._entry import BASELINE, OURS, BenchmarkEntry
from torch_kernels.benchmark._environment import cpu_name
from torch_kernels.benchmark._race import Loop, Replay, input_set_count, race, race_on_host
from torch_kernels.benchmark.workloads import Function, Workload, as_tuple

_MAX_OUTPUT_BYTES = 2**31
_GRAPH_FLOPS = 4e11
_MAX_GRAPH_CALLS = 64


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def hardware_name(device: str) -> str:
    return torch.cuda.get_device_name() if device == "cuda" else cpu_name()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def make_input_sets(
    workload: Workload, dtype: torch.dtype, device: str | None = None
) -> list[list[Tensor]]:
    """On a GPU, enough to overflow the L2 cache, as far as their outputs fit. On the CPU, one."""
    device = device or default_device()
    if device not in ("cuda", "cpu"):
        raise ValueError(f"device is {device!r}, but must be 'cuda' (the current GPU) or 'cpu'")
    first = workload.make_inputs(dtype, device)
    if device == "cpu":
        return [first]
    output_bytes = max(1, workload.output_elements * dtype.itemsize)
    count = min(
        input_set_count(sum(x.nbytes for x in first)), max(2, _MAX_OUTPUT_BYTES // output_bytes)
    )
    return [first, *(workload.make_inputs(dtype, device) for _ in range(count - 1))]


def calls_per_graph(workload: Workload) -> int:
    """Enough for half a millisecond, which hides the gap between two replays."""
    return min(_MAX_GRAPH_CALLS, math.ceil(_GRAPH_FLOPS / (workload.flops or _GRAPH_FLOPS / 8)))


def make_runner(
    function: Function, workload: Workload, input_sets: Sequence[Sequence[Tensor]]
) -> Replay | Loop:
    if input_sets[0][0].is_cuda:
        return Replay(function, input_sets, min_calls=calls_per_graph(workload))
    return Loop(function, input_sets)


def measure(
    workload: Workload,
    dtype: torch.dtype,
    device: str | None = None,
    *,
    backends: Sequence[str] = (),
    config: BenchmarkConfig | None = None,
) -> list[BenchmarkEntry]:
    """Races a workload against its peer, and returns an entry a variant, the peer's last.

    Args:
        workload: What to race.
        dtype: Of its inputs.
        device: "cuda" for the current GPU, or "cpu". By default the GPU, if there is one.
        backends: Which of `workload.backends` to race. By default, `workload.ours` runs instead.
        config: The number and length of the turns.

    Raises:
        WrongResultError: A variant's timed output is wrong.
    """
    device, config = device or default_device(), config or load_benchmark_config()
    if unknown := [name for name in backends if name not in workload.backends]:
        raise ValueError(
            f"{workload.name} has the backends {list(workload.backends)}, not {unknown}"
        )
    variants = {name: workload.backends[name] for name in backends} or {OURS: workload.ours}
    input_sets = make_input_sets(workload, dtype, device)

    runners, kernels = {}, {}
    for name, function in variants.items():
        runners[name] = make_runner(function, workload, input_sets)
        kernels[name] = _native.last_kernel() if device == "cuda" else ""
        # Only a timed call can put the result back.
        for output in as_tuple(runners[name].outputs[-1]):
            output.fill_(math.nan)
    runners[BASELINE] = make_runner(workload.peer or workload.pytorch, workload, input_sets)
    times = race(runners, rounds=config.rounds, round_ms=config.round_ms)

    check = make_check(workload, input_sets[-1])
    for name in variants:
        try:
            check(runners[name].outputs[-1])
        except WrongResultError as error:
            raise WrongResultError(f"{name} is wrong in {dtype_name(dtype)} on {error}") from None

    entry = functools.partial(_entry, workload.name, workload.label, device, dtype, times)
    work = {"flops": workload.flops, "bytes_moved": workload.bytes_moved(dtype)}
    return [entry(name, kernel=kernels.get(name, ""), **work) for name in times]


def measure_host_time(dtype: torch.dtype) -> list[BenchmarkEntry]:
    """The host's time for a small `linear` on the GPU, against `F.linear`, in each grad mode."""
    x, weight, bias = (
        torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)
        for shape in [(128, 256), (256, 256), (256,)]
    )
    modes: dict[str, Callable[[], Any]] = {
        "inference_mode": torch.inference_mode,
        "no_grad": torch.no_grad,
        "with grad": torch.enable_grad,
    }
    variants = {
        OURS: lambda: torch.ops.Kernels.linear(x, weight, bias),
        BASELINE: lambda: F.linear(x, weight, bias),
    }
    entries = []
    for label, mode in modes.items():
        with mode():
            times = race_on_host(variants)
        entries.append(
            _entry("host", label, "cuda", dtype, times, OURS, kernel=_native.last_kernel())
        )
    return entries


def _entry(
    name: str,
    label: str,
    device: str,
    dtype: torch.dtype,
    times_us: dict[str, float],
    variant: str,
    **details: Any,
) -> BenchmarkEntry:
    latency_ms, baseline_ms = (round(times_us[key] / 1000, 5) for key in (variant, BASELINE))
    return BenchmarkEntry(
        name,
        label,
        hardware_name(device),
        latency_ms,
        variant=variant,
        dtype=dtype_name(dtype),
        baseline_ms=baseline_ms,
        **details,
    )
