"""The time and the memory of a model's call on a GPU."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_kernels.benchmark._race import Loop, race
from torch_kernels.rewrite._explain_values import copied
from torch_kernels.rewrite._report import Change


class _Calls(Loop):
    """Each call gets new inputs, because it may extend a cache. Making them is not timed."""

    def __init__(
        self, call: Callable[[Any], Any], inputs: Any, gpus: Sequence[torch.device]
    ) -> None:
        self._call, self._inputs, self._gpus = call, inputs, gpus
        self._seconds()

    def run_for(self, milliseconds: float) -> float:
        end = time.perf_counter() + milliseconds / 1000
        seconds = [self._seconds()]
        while time.perf_counter() < end:
            seconds.append(self._seconds())
        return 1e6 * sum(seconds) / len(seconds)

    def peak_bytes(self) -> int:
        inputs = copied(self._inputs)
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        before = sum(map(torch.cuda.memory_allocated, self._gpus))
        self._call(inputs)
        return sum(map(torch.cuda.max_memory_allocated, self._gpus)) - before

    def _seconds(self) -> float:
        inputs = copied(self._inputs)
        start = self._when_idle()
        self._call(inputs)
        return self._when_idle() - start

    def _when_idle(self) -> float:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()


def measure(
    stock: Callable[[Any], Any],
    ours: Callable[[Any], Any],
    inputs: Any,
    gpus: Sequence[torch.device],
) -> tuple[Change, Change]:
    """The milliseconds and the peak bytes of both functions of `inputs`."""
    before, after = _Calls(stock, inputs, gpus), _Calls(ours, inputs, gpus)
    times_us = race({"before": before, "after": after})
    return (
        Change(times_us["before"] / 1000, times_us["after"] / 1000),
        Change(before.peak_bytes(), after.peak_bytes()),
    )
