"""MetaSchedule's evolutionary search, as a source of candidates.

Its own driver alternates between searching, building and timing, and can neither stop early nor
resume. So the loop is ours, and asks the search for one batch at a time.
"""

import dataclasses
import logging
import random
from typing import Any

import tvm
from tvm.s_tir import Schedule
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import _ffi_api
from tvm.s_tir.meta_schedule.arg_info import ArgInfo
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig
from tvm.s_tir.meta_schedule.logging import get_logging_func
from tvm.target import Target

from tvm_bridge.tuning._measure import core_count
from tvm_bridge.tuning._space import design_space
from tvm_bridge.tuning._tasks import Task, fingerprint

_UNLIMITED_TRIALS = 2**30
# Most random tilings of a convolution break a GPU's limits, so a few failures prove nothing.
_MAX_FRUITLESS_SAMPLES = 1024
_SEED_LIMIT = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A schedule to measure. The default schedule has no `trace`."""

    task: Task
    mod: tvm.IRModule
    program: str
    trace: list[Any] | None


def _context(task: Task, target: Target, batch_size: int) -> ms.TuneContext:
    # Each member of a generation is lowered to check it against the target. With TVM's 512
    # members and 4 generations, a short run would do nothing but search.
    population = 2 * batch_size
    strategy = ms.search_strategy.EvolutionarySearch(
        population_size=population,
        init_measured_ratio=0.25,
        init_min_unmeasured=batch_size // 2,
        max_fail_count=_MAX_FRUITLESS_SAMPLES // population,
        genetic_num_iters=2,
        genetic_max_fail_count=5,
    )
    # TuneContext's Python constructor is this, after registering the tensor intrinsics.
    context = _ffi_api.TuneContext(
        task.mod,
        target,
        design_space(task, target),
        strategy,
        task.names[0],
        core_count(),
        random.Random(f"{task.key} {len(task.trials)}").randrange(1, _SEED_LIMIT),
        get_logging_func(logging.getLogger(__name__)),
    )
    _ffi_api.TuneContextInitialize(context)
    return context


class Search:
    """Proposes up to `batch_size` schedules at a time, from a cost model that all tasks share."""

    def __init__(self, target: Target, batch_size: int) -> None:
        self._target, self._batch_size = target, batch_size
        self._database = ms.database.MemoryDatabase()
        self._cost_model = ms.cost_model.XGBModel(
            # Its threads would spin while the builders hold the cores.
            config=XGBConfig(nthread=1, max_depth=6, eta=0.3),
            num_warmup_samples=2 * batch_size,
            early_stopping_rounds=5,
        )
        self._contexts: dict[Task, ms.TuneContext] = {}
        self._programs: dict[Task, set[str]] = {}
        self._trials_learnt: dict[Task, int] = {}

    def propose(self, task: Task) -> list[Candidate]:
        """Schedules that were neither proposed nor measured before; none if none is left."""
        if task not in self._contexts:
            self._begin(task)
        for begun in self._contexts:
            self._learn(begun)
        while found := self._contexts[task].generate_measure_candidates():
            candidates = []
            for sch in (candidate.sch for candidate in found):
                program = fingerprint(sch.mod)
                if program not in self._programs[task]:
                    self._programs[task].add(program)
                    trace = self._record(task, sch, None).as_json()[0]
                    candidates.append(Candidate(task, sch.mod, program, trace))
            if candidates:
                return candidates
        return []

    def _begin(self, task: Task) -> None:
        context = _context(task, self._target, self._batch_size)
        context.pre_tuning(
            _UNLIMITED_TRIALS,
            self._batch_size,
            database=self._database,
            cost_model=self._cost_model,
        )
        self._contexts[task] = context
        self._programs[task] = {trial.program for trial in task.trials}
        self._trials_learnt[task] = 0

    def _record(self, task: Task, sch: Schedule, seconds: float | None) -> ms.database.TuningRecord:
        workload = self._database.commit_workload(task.mod)
        times = None if seconds is None else [seconds]
        return ms.database.TuningRecord(sch.trace, workload, times, self._target)

    def _learn(self, task: Task) -> None:
        """Shows the task's new trials, from this run or an earlier one, to the search."""
        trials = [x for x in task.trials[self._trials_learnt[task] :] if x.seconds is not None]
        self._trials_learnt[task] = len(task.trials)
        arguments = ArgInfo.from_prim_func(task.mod["main"])
        candidates, results = [], []
        for trial in trials:
            sch = task.replay(trial)
            self._database.commit_tuning_record(self._record(task, sch, trial.seconds))
            candidates.append(ms.MeasureCandidate(sch, arguments))
            results.append(ms.runner.RunnerResult([trial.seconds], None))
        self._cost_model.update(self._contexts[task], candidates, results)
