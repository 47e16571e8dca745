"""Times a workload, and checks the output of the very calls that it times."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads import Workload
from torch_kernels import _native
from torch_kernels.benchmark import Replay, input_set_count, race, race_on_host

_CHECKED_ROWS = 256
_MAX_OUTPUT_BYTES = 2**31
_GRAPH_FLOPS = 4e11
_MAX_GRAPH_CALLS = 64


def make_input_sets(workload: Workload, dtype: torch.dtype) -> list[list[Tensor]]:
    first = workload.make_inputs(dtype)
    count = min(
        input_set_count(sum(x.nbytes for x in first)),
        max(2, _MAX_OUTPUT_BYTES // workload.ours(*first).nbytes),
    )
    return [first, *(workload.make_inputs(dtype) for _ in range(count - 1))]


def calls_per_graph(workload: Workload) -> int:
    """Enough for half a millisecond, which hides the gap between two replays."""
    return min(_MAX_GRAPH_CALLS, math.ceil(_GRAPH_FLOPS / (workload.flops or _GRAPH_FLOPS / 8)))


def make_check(workload: Workload, inputs: list[Tensor]) -> Callable[[Tensor], None]:
    """Returns a test that an output has at most twice PyTorch's error, plus one last place."""
    expected = workload.pytorch(*inputs)
    rows = torch.linspace(0, len(expected) - 1, _CHECKED_ROWS, device="cuda").long()
    sampled = [x[rows] if index < workload.row_inputs else x for index, x in enumerate(inputs)]
    exact = workload.pytorch(*(x.double() for x in sampled))
    last_place = torch.finfo(expected.dtype).eps * 2 ** exact.abs().max().log2().floor().item()
    allowed = 2 * (expected[rows] - exact).abs().max().item() + last_place

    def check(output: Tensor) -> None:
        # The other rows are compared with PyTorch's, which may be as far off on the other side.
        errors = (output[rows] - exact).abs().max().item(), (output - expected).abs().max().item()
        if not (errors[0] <= allowed and errors[1] <= 2 * allowed):
            raise AssertionError(f"{workload.label}: the errors {errors} are past {allowed}")

    return check


def measure(workload: Workload, dtype: torch.dtype) -> dict[str, Any]:
    input_sets = make_input_sets(workload, dtype)
    min_calls = calls_per_graph(workload)
    ours = Replay(workload.ours, input_sets, min_calls=min_calls)
    kernel = _native.last_kernel()
    peer = Replay(workload.peer or workload.pytorch, input_sets, min_calls=min_calls)
    ours.outputs[-1].fill_(math.nan)
    times = race({"ours": ours, "peer": peer})
    make_check(workload, input_sets[-1])(ours.outputs[-1])
    row = _row(workload.group, workload.label, dtype, kernel, times)
    return row | {"flops": workload.flops, "bytes": workload.bytes_moved}


def measure_host_time(dtype: torch.dtype) -> list[dict[str, Any]]:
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
        "ours": lambda: torch.ops.Kernels.linear(x, weight, bias),
        "peer": lambda: F.linear(x, weight, bias),
    }
    rows = []
    for label, mode in modes.items():
        with mode():
            times = race_on_host(variants)
        rows.append(_row("host", label, dtype, _native.last_kernel(), times))
    return rows


def _row(
    group: str, label: str, dtype: torch.dtype, kernel: str, times: dict[str, float]
) -> dict[str, Any]:
    return {
        "group": group,
        "label": label,
        "dtype": str(dtype).removeprefix("torch."),
        "kernel": kernel,
        "ours_us": round(times["ours"], 2),
        "peer_us": round(times["peer"], 2),
    }
