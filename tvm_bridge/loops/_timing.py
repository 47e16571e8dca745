"""Races runs of a kernel on copies of its arguments."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_kernels.benchmark import Loop, Replay, race
from tvm_bridge.loops._arguments import CPU, Array, Call

Run = Callable[[Call], None]

_ROUNDS, _ROUND_MS = 5, 10
# So that the gap between two replays of a graph does not count as a short kernel's time.
_CALLS_PER_GRAPH = 4


def on_copies(call: Call) -> Call:
    values = [value.copy() if isinstance(value, Array) else value for value in call.values]
    return dataclasses.replace(call, values=values)


def race_runs(runs: Mapping[str, Run], call: Call, *, may_fail: bool) -> dict[str, float]:
    """Each one's microseconds a call.

    One that checks its data as it runs gets fresh copies each time, and their time is included:
    what it stored might lead the next call out of bounds.
    """

    def runner(run: Run) -> Any:
        if may_fail:
            return Loop(lambda: run(on_copies(call)), [()])
        if call.device == CPU:
            return Loop(run, [(on_copies(call),)])
        return Replay(run, [(on_copies(call),)], min_calls=_CALLS_PER_GRAPH)

    with torch.cuda.device(-1 if call.device == CPU else call.device[1]):
        runners = {name: runner(run) for name, run in runs.items()}
        return race(runners, rounds=_ROUNDS, round_ms=_ROUND_MS)
