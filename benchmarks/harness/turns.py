"""Whole steps that take turns. Each variant has a process of its own, and all compile at once."""

import contextlib
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key", bound=Hashable)
# Makes a step, which returns a sample of its results.
Maker = Callable[[], Callable[[], list[Tensor]]]

_ROUNDS, _ROUND_SECONDS, _SAMPLE_SIZE = 7, 0.15, 16384
_steps: list[Callable[[], list[Tensor]]] = []  # In a worker, its own.


class Outcome(NamedTuple):
    """`peak_bytes` is what a step takes beside the weights."""

    milliseconds: float
    peak_bytes: int
    first_call_seconds: float
    samples: list[Tensor]

    def error_against(self, other: "Outcome") -> float:
        pairs = zip(self.samples, other.samples, strict=True)
        return max(float((own - theirs).norm() / theirs.norm()) for own, theirs in pairs)


def _prepare(make: Maker) -> float:
    torch.manual_seed(0)
    _steps.append(make())
    torch.cuda.synchronize()
    start = time.perf_counter()
    _steps[0]()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    torch.cuda.empty_cache()
    return seconds


def _sample() -> tuple[int, list[list[float]]]:
    torch.cuda.reset_peak_memory_stats()
    before, results = torch.cuda.memory_allocated(), _steps[0]()
    peak = torch.cuda.max_memory_allocated() - before
    return peak, [each.flatten()[:_SAMPLE_SIZE].tolist() for each in results]


def _milliseconds() -> float:
    def timed(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            _steps[0]()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    return 1000 * timed(max(round(_ROUND_SECONDS / timed(1)), 2))


@contextlib.contextmanager
def prepared(makers: Mapping[Key, Maker]) -> Iterator[Callable[[], dict[Key, Outcome]]]:
    """Gives the function that times them, in random order and by the median of their turns."""
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {key: stack.enter_context(ProcessPoolExecutor(1, context)) for key in makers}
        jobs = {key: worker.submit(_prepare, makers[key]) for key, worker in workers.items()}
        first_calls = {key: job.result() for key, job in jobs.items()}

        def race() -> dict[Key, Outcome]:
            samples = {key: worker.submit(_sample).result() for key, worker in workers.items()}
            times: dict[Key, list[float]] = {key: [] for key in workers}
            for _ in range(_ROUNDS):
                for key in random.sample(list(workers), len(workers)):
                    times[key].append(workers[key].submit(_milliseconds).result())
            return {
                key: Outcome(
                    statistics.median(times[key]),
                    peak,
                    first_calls[key],
                    [*map(torch.tensor, sample)],
                )
                for key, (peak, sample) in samples.items()
            }

        yield race
