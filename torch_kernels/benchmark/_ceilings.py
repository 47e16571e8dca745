"""Measures a device's roofline."""

import torch

from torch_kernels.benchmark import workloads
from torch_kernels.benchmark._config import BenchmarkConfig, load_benchmark_config
from torch_kernels.benchmark._measure import default_device, make_input_sets, make_runner
from torch_kernels.benchmark._race import race
from torch_kernels.benchmark._roofline import Roofline

_MATRIX_SIZE = {"cuda": 8192, "cpu": 512}
_STREAM_BYTES = {"cuda": 2**28, "cpu": 2**26}


def measure_roofline(
    dtype: torch.dtype, device: str | None = None, *, config: BenchmarkConfig | None = None
) -> Roofline:
    """The rates of a large square product and of a plain stream, as they are in a race.

    They are what the device sustains, which under a power limit is well below its data sheet.
    """
    device, config = device or default_device(), config or load_benchmark_config()

    def least_seconds(workload: workloads.Workload, *functions: workloads.Function) -> float:
        input_sets = make_input_sets(workload, dtype, device)
        runners = {
            str(index): make_runner(function, workload, input_sets)
            for index, function in enumerate(functions)
        }
        return min(race(runners, rounds=config.rounds, round_ms=config.round_ms).values()) / 1e6

    product = workloads.gemm((_MATRIX_SIZE[device],) * 3)
    elements = _STREAM_BYTES[device] // dtype.itemsize
    # In place, because on the CPU a new output's page faults take longer than the stream.
    stream = workloads.Workload(
        "stream", "", [(elements,)], torch.neg_, torch.neg_, output_elements=elements
    )
    return Roofline(
        product.flops / least_seconds(product, product.ours, product.pytorch),
        stream.bytes_moved(dtype) / least_seconds(stream, stream.pytorch),
    )
