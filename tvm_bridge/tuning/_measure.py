"""Building schedules in parallel, and checking and timing them one at a time.

MetaSchedule's own builder starts new processes for every batch, each of which spends half a minute
importing torch and tensor intrinsics. These workers start once, and need neither.
"""

import os
import queue
import tempfile
import threading
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import tvm
from tvm.s_tir.meta_schedule.arg_info import ArgInfo
from tvm.target import Target

from tvm_bridge.tuning._process import TrialError, Worker

_BUILD_SECONDS = 60
_RUN_SECONDS = 30


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _require_device(target: Target) -> None:
    if not tvm.device(target.get_target_device_type()).exist:
        raise RuntimeError(f"tuning for {target.kind.name} needs such a device, and TVM finds none")


class Measurer:
    """Times modules on the target's device, with at most `max_builders` compiling at once.

    Attributes:
        backlog: With more measurements pending than this, do not look for further candidates.
    """

    def __init__(self, target: Target, max_builders: int) -> None:
        _require_device(target)
        self._target = target
        # On the CPU, a compiler or a search beside the kernel would spoil its time.
        self._needs_quiet = "cpu" in target.keys
        builders = min(core_count(), max_builders)
        self.backlog = 0 if self._needs_quiet else 2 * builders
        self._folder = tempfile.TemporaryDirectory(prefix="tvm_bridge-")
        self._untuned: dict[tvm.IRModule, Future[str]] = {}
        self._runner, self._runner_lock = Worker(), threading.Lock()
        self._builders = [Worker() for _ in range(builders)]
        self._idle_builders: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for builder in self._builders:
            self._idle_builders.put(builder)
        self._building = ThreadPoolExecutor(builders)
        # More threads than builds, so that a slow build holds up no finished one.
        self._timing = ThreadPoolExecutor(2 * builders)

    def submit(
        self, modules: Sequence[tvm.IRModule], untuned: Sequence[tvm.IRModule]
    ) -> list[Future[float]]:
        """The seconds per call of each module's `main`, or a `TrialError`.

        Each must give the results of its counterpart in `untuned`.
        """
        for mod in untuned:
            if mod not in self._untuned:
                self._untuned[mod] = self._building.submit(self._build, mod)
        builds = [self._untuned.get(x) or self._building.submit(self._build, x) for x in modules]
        others = builds if self._needs_quiet else []
        return [
            self._timing.submit(self._time, mod, build, self._untuned[reference], others)
            for mod, build, reference in zip(modules, builds, untuned, strict=True)
        ]

    def _build(self, mod: tvm.IRModule) -> str:
        library = str(Path(self._folder.name, f"{uuid.uuid4().hex}.so"))
        builder = self._idle_builders.get()
        try:
            arguments = tvm.ir.save_json(mod), str(self._target), library
            builder.call("build", *arguments, timeout=_BUILD_SECONDS)
        finally:
            self._idle_builders.put(builder)
        return library

    def _time(
        self, mod: tvm.IRModule, build: Future[str], untuned: Future[str], others: list[Future[str]]
    ) -> float:
        wait([untuned, *others])
        library = build.result()
        try:
            with self._runner_lock:
                return self._run(mod, library, untuned.result())
        finally:
            if build is not untuned:
                Path(library).unlink()

    def _run(self, mod: tvm.IRModule, library: str, untuned: str) -> float:
        tensors = ArgInfo.from_prim_func(mod["main"])
        signature = tuple((str(tensor.dtype), tuple(tensor.shape)) for tensor in tensors)
        arguments = library, untuned, signature, int(self._target.get_target_device_type())
        try:
            return float(self._runner.call("time", *arguments, timeout=_RUN_SECONDS))
        except TrialError:
            self._runner.restart()  # After a fault, a CUDA context fails every later launch.
            raise

    def close(self) -> None:
        """Abandons whatever is pending."""
        for worker in (self._runner, *self._builders):
            worker.close()
        # Builds are left to fail rather than cancelled, which would not wake `wait`.
        self._building.shutdown()
        self._timing.shutdown()
        self._folder.cleanup()
