"""Interleaved races.

A GPU at its power limit favours whichever variant runs first, and short bursts. So the variants
take turns in random order, and each one's time is the median of its turns.
"""

import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

# A cache hint can keep part of the inputs in L2 for good, so they overflow it many times.
_CACHE_OVERFLOW = 16
_MAX_INPUT_SETS = 128
# A rival this far behind after these rounds cannot win: the order of turns is worth about 10%.
_HOPELESS_RATIO = 1.3
_QUALIFYING_ROUNDS = 2


def input_set_count(input_bytes: int) -> int:
    """How many copies of a call's inputs it takes for none to be found in the L2 cache."""
    cache_bytes: int = torch.cuda.get_device_properties().L2_cache_size
    return max(2, min(_MAX_INPUT_SETS, math.ceil(_CACHE_OVERFLOW * cache_bytes / input_bytes)))


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Replay:
    """A CUDA graph of `function(*inputs)` for each of `input_sets`.

    The sets repeat until the graph has `min_calls` calls. Raise that for short kernels, so that
    the gap between two replays does not count as their time. Graphs that never run at once may
    share their memory, and then overwrite each other's outputs. A graph keeps the SMs of the
    `stream` that it is captured on.

    Attributes:
        outputs: What the timed calls return, one per input set. Check these.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        input_sets: Sequence[Sequence[Any]],
        *,
        min_calls: int = 1,
        share_memory_with: "Replay | None" = None,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        self._input_sets = input_sets
        passes = math.ceil(min_calls / len(input_sets))
        self._calls = passes * len(input_sets)
        self._graph = torch.cuda.CUDAGraph()
        pool = share_memory_with._graph.pool() if share_memory_with else None
        stream = stream or _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function(*input_sets[0])
            # Not torch.cuda.graph, which empties the allocator's cache for every capture.
            # In the default mode, any other thread that allocates memory meanwhile would fail.
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                for _ in range(passes):
                    self.outputs = [function(*inputs) for inputs in input_sets]
            finally:
                self._graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self._graph.replay()
        self._estimate_us = self._time(replays=1)

    def run_for(self, milliseconds: float) -> float:
        """Replays for about that long, and returns the microseconds per call."""
        replay_us = self._estimate_us * self._calls
        self._estimate_us = self._time(max(1, round(1000 * milliseconds / replay_us)))
        return self._estimate_us

    def _time(self, replays: int) -> float:
        start, end = (torch.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end) / (replays * self._calls)


class Loop:
    """What `Replay` is, for the CPU: plain calls, timed by the wall clock."""

    def __init__(self, function: Callable[..., Any], input_sets: Sequence[Sequence[Any]]) -> None:
        self._function, self._input_sets = function, input_sets
        self.outputs = [function(*inputs) for inputs in input_sets]

    def run_for(self, milliseconds: float) -> float:
        """Calls for at least that long, and returns the microseconds per call."""
        calls, start = 0, time.perf_counter()
        while True:
            self.outputs = [self._function(*inputs) for inputs in self._input_sets]
            calls += len(self._input_sets)
            elapsed_ms = 1000 * (time.perf_counter() - start)
            if elapsed_ms >= milliseconds:
                return 1000 * elapsed_ms / calls


def _medians(
    names: Iterable[str], turn: Callable[[str], float], rounds: int, rivals: Collection[str] = ()
) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in names}
    shuffler = random.Random(0)
    running = list(times)
    for finished in range(rounds):
        if rivals and finished == _QUALIFYING_ROUNDS:
            limit = _HOPELESS_RATIO * min(max(times[name]) for name in rivals)
            running = [name for name in running if name not in rivals or min(times[name]) <= limit]
        for name in shuffler.sample(running, len(running)):
            times[name].append(turn(name))
    return {name: statistics.median(turns) for name, turns in times.items()}


def race(
    variants: Mapping[str, Replay | Loop],
    *,
    rounds: int = 9,
    round_ms: float = 25,
    rivals: Collection[str] = (),
) -> dict[str, float]:
    """The time of one call of each variant, in microseconds.

    `rivals` names variants of which only the fastest matters. One that takes over 1.3 times as long
    as another in the first two rounds takes no more turns.
    """
    return _medians(variants, lambda name: variants[name].run_for(round_ms), rounds, rivals)


def race_on_host(
    variants: Mapping[str, Callable[[], Any]], *, rounds: int = 15, calls: int = 500
) -> dict[str, float]:
    """The host time of one call of each variant, in microseconds.

    The calls must be small enough that the GPU keeps up with them.
    """

    def turn(name: str) -> float:
        function = variants[name]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return 1e6 * (time.perf_counter() - start) / calls

    return _medians(variants, turn, rounds)
