"""Timing one function by the wall clock."""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TimingResult:
    """The time of one call, over `iterations` calls. `std_ms` is the sample deviation."""

    mean_ms: float
    std_ms: float
    min_ms: float
    max_ms: float
    iterations: int
    median_ms: float | None = None

    @classmethod
    def from_samples(cls, samples_ms: Sequence[float]) -> "TimingResult":
        return cls(
            statistics.mean(samples_ms),
            statistics.stdev(samples_ms) if len(samples_ms) > 1 else 0.0,
            min(samples_ms),
            max(samples_ms),
            len(samples_ms),
            statistics.median(samples_ms),
        )


def check_iterations(warmup_iters: int, bench_iters: int) -> None:
    if warmup_iters < 0:
        raise ValueError(f"warmup_iters is {warmup_iters}, but must be at least 0")
    if bench_iters < 1:
        raise ValueError(f"bench_iters is {bench_iters}, but must be at least 1")


def benchmark_function(
    func: Callable[[], object],
    warmup_iters: int = 10,
    bench_iters: int = 100,
    sync_cuda: bool = True,
) -> TimingResult:
    """Times each of `bench_iters` calls of `func` by the wall clock.

    With `sync_cuda`, a call's time includes waiting for the work that it queued on the current GPU.
    """
    check_iterations(warmup_iters, bench_iters)

    def wait() -> None:
        # A process that has not used CUDA has nothing to wait for, and should get no context.
        torch = sys.modules.get("torch")
        if sync_cuda and torch is not None and torch.cuda.is_initialized():
            torch.cuda.synchronize()

    for _ in range(warmup_iters):
        func()
    wait()
    samples_ms = []
    for _ in range(bench_iters):
        start = time.perf_counter()
        func()
        wait()
        samples_ms.append(1000 * (time.perf_counter() - start))
    return TimingResult.from_samples(samples_ms)
