"""Times a family at its real width: eagerly, under Inductor, and optimised."""

import contextlib
import copy
import functools
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_kernels
from benchmarks.families.table import FAMILIES

EAGER, INDUCTOR, OURS = "eager", "Inductor", "ours"
_ROUNDS, _ROUND_SECONDS = 7, 0.06
_MOST_DIFFERENCE = 0.1


class Speed(NamedTuple):
    """By variant: a step's time, and the memory that it takes beside the weights."""

    milliseconds: dict[str, float]
    peak_bytes: dict[str, int]
    first_call_seconds: float

    @property
    def peer(self) -> str:
        return min(self.milliseconds.keys() - {OURS}, key=self.milliseconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.milliseconds[self.peer] / self.milliseconds[OURS]


def result_of(output: Any) -> Tensor:
    """The loss, or else the first output."""
    return output if isinstance(output, Tensor) else output[0]


class Race:
    """Making one compiles the variants, which share their weights."""

    def __init__(self, name: str) -> None:
        self._name, self._family = name, FAMILIES[name]
        with torch.device("cuda"):
            self._model, self._inputs = self._family.build(tiny=False), self._family.inputs(False)
        twin = copy.deepcopy(self._model, {id(each): each for each in self._model.parameters()})
        forwards = {OURS: torch_kernels.optimize(twin, fused_loss=self._family.fuses_loss)}
        if self._family.has_inductor_peer:
            forwards[INDUCTOR] = torch.compile(self._model)
        self.steps = {
            variant: functools.partial(self._step, forward)
            for variant, forward in (forwards | {EAGER: self._model}).items()
        }
        self._first_call_seconds = _seconds(self.steps[OURS])
        for variant in forwards:
            self.steps[variant]()
        self._model.zero_grad()
        torch.cuda.empty_cache()

    def run(self) -> Speed:
        self._check()
        peaks = {variant: self._peak_bytes(step) for variant, step in self.steps.items()}
        counts = {
            variant: max(round(_ROUND_SECONDS / _seconds(step)), 2)
            for variant, step in self.steps.items()
        }
        seconds: dict[str, list[float]] = {variant: [] for variant in self.steps}
        for _ in range(_ROUNDS):
            for variant in random.sample(list(self.steps), len(self.steps)):
                seconds[variant].append(_seconds(self.steps[variant], counts[variant]))
        times = {variant: 1000 * statistics.median(each) for variant, each in seconds.items()}
        return Speed(times, peaks, self._first_call_seconds)

    def _step(self, forward: Callable[..., Any]) -> Tensor:
        self._model.zero_grad()
        with torch.set_grad_enabled(self._family.trains):
            result = result_of(forward(**self._inputs))
        if self._family.trains:
            result.backward(result.detach() if result.dim() else None)
        return result.detach()

    def _peak_bytes(self, step: Callable[[], Tensor]) -> int:
        self._model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before

    def _check(self) -> None:
        """Our result and gradients are eager's, to within what another draw of dropout changes."""

        def sample(variant: str) -> tuple[Tensor, Tensor]:
            result = self.steps[variant]().float()
            # A compiled graph gives zeros to the parameters of an unused output.
            grads = (0 * x.data if x.grad is None else x.grad for x in self._model.parameters())
            return result, torch.cat([x.flatten()[:65536] for x in grads]).float()

        for ours, stock, again in zip(*map(sample, (OURS, EAGER, EAGER)), strict=True):
            allowed = _MOST_DIFFERENCE * stock.norm() + 2 * (again - stock).norm()
            assert (ours - stock).norm() <= allowed, f"{self._name}: our result is not eager's"


def _seconds(step: Callable[[], Tensor], count: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


_races: list[Race] = []  # In a worker, its own.


def _compile(name: str) -> None:
    _races.append(Race(name))


def _run() -> Speed:
    return _races[0].run()


def speeds(names: Sequence[str]) -> Iterator[tuple[str, Speed]]:
    """Compiles each in a process of its own, and then times one at a time."""
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in names}
        for job in [worker.submit(_compile, name) for name, worker in workers.items()]:
            job.result()
        for name, worker in workers.items():
            yield name, worker.submit(_run).result()
            worker.shutdown(wait=False)
