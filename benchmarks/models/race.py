"""All variants compile at once. Then those of a row take turns, in random order."""

import dataclasses
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

import torch

from benchmarks.models.check import worst_error
from benchmarks.models.results import Measurement
from benchmarks.models.rows import EAGER, ROWS
from benchmarks.models.runner import CORES, Prepared
from benchmarks.models.workers import Worker, WorkerError, log


class Race:
    """Times are readings of `time.monotonic()`.

    Attributes:
        failures: Why a variant of a row has no result.
        profiles: The text of each profile taken so far.
    """

    def __init__(self, workers: Sequence[Worker], start: float) -> None:
        self._start = start
        self._compiling = list(workers)
        self._prepared: dict[Worker, Prepared] = {}
        self.failures: dict[tuple[str, str], str] = {}
        self.profiles: list[str] = []

    def run(
        self, rounds: int, deadline: float | None
    ) -> Iterator[tuple[str, dict[str, Measurement]]]:
        """Each row as it finishes, with the variants that were right. Its workers then stop."""
        rows = list(dict.fromkeys(worker.row for worker in self._compiling))
        while rows:
            self._collect(deadline, block=not any(map(self._may_race, rows)))
            if row := next(filter(self._may_race, rows), None):
                rows.remove(row)
                yield row, self._race(row, rounds)
                Worker.stop(*self._ready(row))

    def _may_race(self, row: str) -> bool:
        # The lock keeps the last compilers off the GPU. The host's speed matters for some rows.
        minds_the_host = ROWS[row].cuda_graphs or ROWS[row].task == "fine-tuning"
        allowed = 0 if ROWS[row].on_cpu else CORES // (4 if minds_the_host else 2)
        return len(self._compiling) <= allowed and all(w.row != row for w in self._compiling)

    def _ready(self, row: str) -> list[Worker]:
        return [worker for worker in self._prepared if worker.row == row]

    def _collect(self, deadline: float | None, block: bool) -> None:
        timeout = None if deadline is None else max(0, deadline - time.monotonic())
        answered = wait([worker.connection for worker in self._compiling], timeout if block else 0)
        is_late = deadline is not None and time.monotonic() >= deadline
        for worker in list(self._compiling):
            if worker.connection in answered:
                self._compiling.remove(worker)
                if prepared := self._answer(worker):
                    self._prepared[worker] = prepared
                    log(self._start, f"{worker.row} {worker.variant}: ready")
            elif is_late:
                self._compiling.remove(worker)
                self._fail(worker, f"{worker.stacks()}it was not ready by the deadline")

    def _answer(self, worker: Worker) -> Any:
        """None if it failed."""
        try:
            return worker.answer()
        except WorkerError as error:
            return self._fail(worker, str(error))

    def _fail(self, worker: Worker, reason: str) -> None:
        Worker.stop(worker)
        self._prepared.pop(worker, None)
        self._report(worker, reason)

    def _report(self, worker: Worker, reason: str) -> None:
        self.failures[worker.row, worker.variant] = reason
        log(self._start, f"{worker.row} {worker.variant}: FAILED: {reason}")

    def _race(self, row: str, rounds: int) -> dict[str, Measurement]:
        turns: dict[Worker, list[float]] = {worker: [] for worker in self._ready(row)}
        eager = next((self._prepared[w] for w in turns if w.variant == EAGER), None)
        shuffler = random.Random(0)
        for _ in range(rounds):
            running = self._ready(row)
            for worker in shuffler.sample(running, len(running)):
                worker.ask("take_turn")
                turns[worker].append(self._answer(worker))

        measurements = {}
        eps = torch.finfo(torch.float32 if ROWS[row].on_cpu else torch.bfloat16).eps
        for worker in self._ready(row):
            measurement, sample, _ = self._prepared[worker]
            time_ms = statistics.median(turns[worker])
            if eager is None:
                self._report(worker, f"it took {time_ms:.3f} ms, but eager failed: it is unchecked")
                continue
            share, name = worst_error(sample, eager.sample, eager.exact, eps)
            if share > 1:
                fault = f"{name} has {share:.3g} times the error allowed"
                self._report(worker, f"it took {time_ms:.3f} ms, but {fault}")
                continue
            measurements[worker.variant] = dataclasses.replace(
                measurement, turns_ms=turns[worker], error_share=share
            )
        return measurements

    def profile(self, row: str, measurements: dict[str, Measurement]) -> None:
        """Adds the row that `run` has just given to `profiles`."""
        # All at once: the profiler takes longer to start than to run.
        for worker in self._ready(row):
            worker.ask("profile")
        for worker in self._ready(row):
            if kernels := self._answer(worker):
                raced = measurements.get(worker.variant)
                outcome = f"{raced.time_ms:.3f} ms in the race" if raced else "FAILED"
                self.profiles.append(f"{row} {worker.variant}: {outcome}\n{kernels}")
