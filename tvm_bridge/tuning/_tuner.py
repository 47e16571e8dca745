"""The tuning loop: which function gets the next trials, and when to stop."""

import contextlib
import functools
import json
import math
import statistics
import sys
import time
import warnings
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NoReturn

import tvm
from tqdm import tqdm
from tvm.target import Target

from torch_kernels_common.files import without_folders
from tvm_bridge.schedules._default import schedule_by_default
from tvm_bridge.tuning._log import Measurement, TuningLog
from tvm_bridge.tuning._measure import Measurer
from tvm_bridge.tuning._process import TrialError
from tvm_bridge.tuning._search import Candidate, Search
from tvm_bridge.tuning._tasks import Task, fingerprint

_MIN_BATCH, _MAX_BATCH = 4, 16
# This many failures with no success mean a broken compiler or device, not bad luck.
_HOPELESS_TRIALS = 32
# A compiler's error comes after the whole source.
_ERROR_TAIL = 4000


class Tuner:
    """Adds measurements to `tasks` and to `log`, starting from those that the log has."""

    def __init__(
        self,
        tasks: list[Task],
        target: Target,
        log: TuningLog,
        *,
        num_trials: int,
        early_stopping: float,
        deadline: float,
    ) -> None:
        self._tasks, self._target, self._log = tasks, target, log
        self._num_trials, self._early_stopping = num_trials, early_stopping
        self._deadline = deadline
        self._target_attributes = json.loads(str(target))
        self._batch_size = min(max(num_trials // len(tasks), _MIN_BATCH), _MAX_BATCH)
        self._untuned = functools.cache(lambda task: schedule_by_default(task.mod, target))
        self._open_tasks = list(tasks)
        self._pending: dict[Future[float], Candidate] = {}
        self._trials = self._valid_trials = self._trials_since_gain = 0
        self._last_failure: Measurement | None = None
        self._resume()

    def _resume(self) -> None:
        tasks = {task.key: task for task in self._tasks}
        setting = self._target_attributes, tvm.__version__
        ours = [
            x for x in self._log.earlier if x.function in tasks and (x.target, x.tvm) == setting
        ]
        if foreign := len(self._log.earlier) - len(ours):
            self._say(f"{foreign} lines are for another model, target or TVM, and are not used")
        if not any(x.seconds and x.trace for x in ours):
            # The machine was at fault, and may have been mended since.
            ours = [x for x in ours if x.seconds]
        for measurement in ours:
            self._count(tasks[measurement.function], measurement)
        if self._trials:
            self._say(f"resuming after {self._trials} trials")

    def _say(self, message: str) -> None:
        print(f"{self._log.path}: {message}", file=sys.stderr)

    def run(self) -> None:
        """Raises if no trial, of this run or an earlier one, was valid."""
        if self._reason_to_stop() is None:
            most_builds = max(self._num_trials - self._trials, len(self._tasks))
            with (
                contextlib.closing(Measurer(self._target, most_builds)) as measurer,
                tqdm(desc="Tuning", total=self._num_trials, initial=self._trials) as progress,
            ):
                self._measure_defaults(measurer, progress)
                self._measure_trials(measurer, progress)
        reason = self._reason_to_stop()
        if not self._valid_trials:
            message = f"no trial was valid, of {self._trials}: {reason}"
            if failure := self._last_failure:
                message += f". The last error, in {failure.name}:\n{failure.error}"
            raise RuntimeError(message)
        if any(x.best and x.best.trace and not x.best.is_checked for x in self._tasks):
            warnings.warn(
                f"{self._log.path} is from a release that did not check its trials' results. "
                "Compare the model with PyTorch, or tune with a new log.",
                stacklevel=3,
            )
        self._say(f"{self._trials} trials, {self._valid_trials} valid: {reason}. {self._gain()}")

    def _reason_to_stop(self) -> str | None:
        if self._trials >= self._num_trials:
            return "reached num_trials"
        if self._trials_since_gain >= self._early_stopping:
            return f"no gain in the last {self._trials_since_gain}"
        if self._trials >= _HOPELESS_TRIALS and not self._valid_trials:
            return "gave up"
        if time.monotonic() >= self._deadline:
            return "reached time_limit"
        if not self._open_tasks and not self._pending:
            return "found no more schedules"
        return None

    def _measure_defaults(self, measurer: Measurer, progress: "tqdm[NoReturn]") -> None:
        """Their times show where trials will pay, and are the ones to beat."""
        candidates = []
        for task in self._tasks:
            if task.default is None or task.default.seconds is None:
                mod = self._untuned(task)
                candidates.append(Candidate(task, mod, fingerprint(mod), trace=None))
        self._submit(measurer, candidates)
        while self._pending and self._reason_to_stop() is None:
            self._collect(progress, block=True)

    def _measure_trials(self, measurer: Measurer, progress: "tqdm[NoReturn]") -> None:
        search = Search(self._target, self._batch_size)
        while self._reason_to_stop() is None:
            room = self._num_trials - self._trials - len(self._pending)
            can_submit = room > 0 and len(self._pending) <= measurer.backlog and self._open_tasks
            if can_submit:
                task = max(self._open_tasks, key=self._priority)
                candidates = search.propose(task)
                self._submit(measurer, candidates[:room])
                if not candidates:
                    self._open_tasks.remove(task)
            self._collect(progress, block=not can_submit)

    def _priority(self, task: Task) -> float:
        """Gives each task trials in proportion to its share of the model's time."""
        known = [other.seconds for other in self._tasks if other.best] or [1.0]
        seconds = task.seconds if task.best else statistics.mean(known)
        started = len(task.trials) + sum(x.task is task for x in self._pending.values())
        return task.calls * seconds / (started + self._batch_size / 2)

    def _submit(self, measurer: Measurer, candidates: list[Candidate]) -> None:
        untuned = [self._untuned(candidate.task) for candidate in candidates]
        futures = measurer.submit([candidate.mod for candidate in candidates], untuned)
        self._pending.update(zip(futures, candidates, strict=True))

    def _collect(self, progress: "tqdm[NoReturn]", *, block: bool) -> None:
        if block:
            timeout = None if self._deadline == math.inf else self._deadline - time.monotonic()
            wait(self._pending, timeout, FIRST_COMPLETED)
        for future in [future for future in self._pending if future.done()]:
            candidate = self._pending.pop(future)
            measurement = self._measurement(candidate, future)
            self._log.append(measurement)
            self._count(candidate.task, measurement)
            if self._trials_since_gain >= self._early_stopping:
                break
        progress.set_postfix_str(self._gain(), refresh=False)
        progress.update(self._trials - progress.n)

    def _measurement(self, candidate: Candidate, future: Future[float]) -> Measurement:
        try:
            seconds, error = future.result(), None
        except TrialError as failure:
            seconds, error = None, without_folders(str(failure))[-_ERROR_TAIL:]
        return Measurement(
            function=candidate.task.key,
            name=candidate.task.names[0],
            target=self._target_attributes,
            tvm=tvm.__version__,
            program=candidate.program,
            seconds=seconds,
            error=error,
            trace=candidate.trace,
            is_checked=True,
        )

    def _count(self, task: Task, measurement: Measurement) -> None:
        is_gain = task.add(measurement)
        if measurement.seconds is None:
            self._last_failure = measurement
        if measurement.trace is not None:
            self._trials += 1
            self._valid_trials += measurement.seconds is not None
            self._trials_since_gain = 0 if is_gain else self._trials_since_gain + 1

    def _gain(self) -> str:
        """The summed time of the functions whose default schedules were measured."""
        before = after = 0.0
        for task in self._tasks:
            if task.default and task.default.seconds:
                before += task.calls * task.default.seconds
                after += task.calls * task.seconds
        return f"{1000 * before:.4g} ms -> {1000 * after:.4g} ms"
