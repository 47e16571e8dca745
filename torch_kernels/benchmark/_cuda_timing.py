"""Timing by the GPU's own clock."""

from collections.abc import Callable

import torch

from torch_kernels.benchmark._timing import TimingResult, check_iterations


class CUDATimer:
    """Times what a `with` block queues on the current stream. Leaving the block does not wait."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError(
                "CUDA events need a GPU, and PyTorch finds none. "
                "Use benchmark_function to time by the wall clock."
            )
        self._start, self._end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._has_ended = False

    def __enter__(self) -> "CUDATimer":
        self._has_ended = False
        self._stream = torch.cuda.current_stream()
        self._start.record(self._stream)
        return self

    def __exit__(self, *exception: object) -> None:
        self._end.record(self._stream)
        self._has_ended = True

    def elapsed_ms(self) -> float:
        """Waits for the block's work, and returns its time."""
        if not self._has_ended:
            raise RuntimeError("elapsed_ms() has no time until the timer's `with` block has ended")
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end))


def benchmark_cuda_function(
    func: Callable[[], object], warmup_iters: int = 10, bench_iters: int = 100
) -> TimingResult:
    """Times each of `bench_iters` calls of `func` between two events on the current stream.

    A kernel shorter than its launch reads as the launch's time. `Replay` avoids that.
    """
    check_iterations(warmup_iters, bench_iters)
    timers = [CUDATimer() for _ in range(bench_iters)]
    for _ in range(warmup_iters):
        func()
    # Nothing waits until the end, so that the host can stay ahead of the GPU.
    for timer in timers:
        with timer:
            func()
    return TimingResult.from_samples([timer.elapsed_ms() for timer in timers])
