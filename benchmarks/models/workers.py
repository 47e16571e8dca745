"""A process for each runner, so that not even a CUDA error can cost another its results."""

import contextlib
import faulthandler
import importlib.metadata
import multiprocessing
import os
import signal
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

import torch

# Imported once, before the fork.
import torch._inductor.codegen.triton
import torch._inductor.compile_fx

from benchmarks.models.runner import Job, Runner
from torch_kernels import _native
from torch_kernels.benchmark import format_environment_info

_ANSWER_TIMEOUT_S = 60
_STACKS_WAIT_S = 0.2


class WorkerError(Exception):
    """The worker is of no more use. The message has its traceback, if it left one."""


def log(start: float, message: str) -> None:
    """`start` is a reading of `time.monotonic()`."""
    print(f"[{time.monotonic() - start:6.1f} s] {message}\n", end="", flush=True)


def _describe_machine(needs_gpu: bool) -> dict[str, str]:
    if needs_gpu:
        torch.cuda.init()
        if reason := _native.cuda_unavailable_reason():
            raise RuntimeError(reason)
    versions = {name: importlib.metadata.version(name) for name in ("transformers", "peft")}
    return format_environment_info() | versions


def probe(needs_gpu: bool, start: float) -> tuple[BaseContext, dict[str, str]]:
    """How to start the workers, and what they run on. This process must never start CUDA."""

    def attempt(method: str) -> tuple[BaseContext, dict[str, str]]:
        context = multiprocessing.get_context(method)
        with ProcessPoolExecutor(1, context) as process:
            return context, process.submit(_describe_machine, needs_gpu).result()

    try:
        return attempt("fork")
    except RuntimeError as error:
        log(start, f"A forked process has no GPU, so each worker imports for itself: {error}")
        return attempt("spawn")


def _serve(job: Job, connection: Connection, stacks: Path, start: float) -> None:
    """Calls the runner's methods by name."""
    faulthandler.register(signal.SIGUSR1, stacks.open("w"))
    parent = multiprocessing.parent_process().sentinel
    try:
        runner = Runner(job, lambda message: log(start, f"{job.row} {job.variant}: {message}"))
        while parent not in wait([connection, parent]):
            connection.send(getattr(runner, connection.recv())())
    except Exception:  # noqa: BLE001 (the parent prints it, and sets the status)
        connection.send(WorkerError(traceback.format_exc()))


class Worker:
    """It starts to prepare at once: that is its first answer."""

    def __init__(self, context: BaseContext, job: Job, start: float) -> None:
        self.row, self.variant = job.row, job.variant
        self.connection, theirs = context.Pipe()
        self._stacks = job.lock_folder / f"{job.row}-{job.variant}.stacks"
        self._process = context.Process(target=_serve, args=(job, theirs, self._stacks, start))
        self._process.start()
        theirs.close()
        self.ask("prepare")

    def ask(self, method: str) -> None:
        # If it has ended, `answer` says how.
        with contextlib.suppress(ConnectionError):
            self.connection.send(method)

    def answer(self) -> Any:
        if not self.connection.poll(_ANSWER_TIMEOUT_S):
            raise WorkerError(f"{self.stacks()}it did not answer in {_ANSWER_TIMEOUT_S} s")
        try:
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise WorkerError(f"its process ended with status {self._process.exitcode}") from None
        if isinstance(answer, WorkerError):
            raise answer
        return answer

    def stacks(self) -> str:
        """Where its threads are now, the innermost call first."""
        if not self._stacks.exists() or not self._process.is_alive():
            return ""
        os.kill(self._process.pid, signal.SIGUSR1)
        time.sleep(_STACKS_WAIT_S)
        return self._stacks.read_text(encoding="utf-8")

    @staticmethod
    def stop(*workers: "Worker") -> None:
        for worker in workers:
            worker._process.kill()
        for worker in workers:
            worker._process.join()
