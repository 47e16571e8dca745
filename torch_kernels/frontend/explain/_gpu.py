"""The time and the memory of a model's call on a GPU."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from torch_kernels.benchmark._race import Loop, race
from torch_kernels.frontend.explain._report import Change
from torch_kernels.frontend.explain._values import copied

# While it is entered, the model is in one form, and this function of the inputs calls it.
Variant = Callable[[], AbstractContextManager[Callable[[Any], Any]]]


class _Calls(Loop):
    """Each call gets new inputs, because it may extend a cache. Making them is not timed."""

    def __init__(self, variant: Variant, inputs: Any, gpus: Sequence[torch.device]) -> None:
        self._variant, self._inputs, self._gpus = variant, inputs, gpus
        self.run_for(0)

    def run_for(self, milliseconds: float) -> float:
        with self._variant() as call:
            end = time.perf_counter() + milliseconds / 1000
            seconds = [self._seconds(call)]
            while time.perf_counter() < end:
                seconds.append(self._seconds(call))
        return 1e6 * sum(seconds) / len(seconds)

    def peak_bytes(self) -> int:
        inputs = copied(self._inputs)
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        before = sum(map(torch.cuda.memory_allocated, self._gpus))
        with self._variant() as call:
            call(inputs)
        return sum(map(torch.cuda.max_memory_allocated, self._gpus)) - before

    def _seconds(self, call: Callable[[Any], Any]) -> float:
        inputs = copied(self._inputs)
        start = self._when_idle()
        call(inputs)
        return self._when_idle() - start

    def _when_idle(self) -> float:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)
        return time.perf_counter()


def measure(
    stock: Variant, ours: Variant, inputs: Any, gpus: Sequence[torch.device]
) -> tuple[Change, Change]:
    """The milliseconds and the peak bytes of both variants' calls with `inputs`."""
    before, after = _Calls(stock, inputs, gpus), _Calls(ours, inputs, gpus)
    times_us = race({"before": before, "after": after})
    return (
        Change(times_us["before"] / 1000, times_us["after"] / 1000),
        Change(before.peak_bytes(), after.peak_bytes()),
    )
