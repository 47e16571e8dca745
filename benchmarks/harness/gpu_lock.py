"""How processes share one GPU, so that none disturbs another's timing or takes its memory."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler
from torch._inductor.runtime.benchmarking import benchmarker

# More than any step needs.
_ROOM_BYTES = 26 * 2**30
_COMPILING = (CallbackTrigger.DYNAMO, CallbackTrigger.LAZY_BACKWARD)


class GpuLock:
    """A lock of files in `folder`, so that a process that dies lets go of it.

    Attributes:
        waited_s: How long this process has waited for the others.
        cache_is_empty: Whether it gave its spare memory back when it last let go.
    """

    def __init__(self, folder: Path, on_gpu: bool) -> None:
        self._gpu, self._queue = ((folder / name).open("a") for name in ("gpu", "queue"))
        self._on_gpu = on_gpu
        self._held: int | None = None
        self._before_compiling: int | None = None
        self.waited_s = 0.0
        self.cache_is_empty = False

    @contextlib.contextmanager
    def hold(self, *, alone: bool, keep_cache: bool = False) -> Iterator[None]:
        self._switch(fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        try:
            yield
        finally:
            self._let_go(keep_cache)

    def follow_the_compiler(self) -> None:
        """From now on, lets go while compiling, and is alone while Inductor times kernels."""
        callback_handler.register_start_callback(self._compiling_starts)
        callback_handler.register_end_callback(self._compiling_ends)
        benchmark = benchmarker.benchmark_gpu

        def benchmark_alone(*args: Any, **kwargs: Any) -> Any:
            if self._held is None:
                with self.hold(alone=True, keep_cache=True):
                    return benchmark(*args, **kwargs)
            # For the rest of the step, whose other kernels are about to be timed too.
            self._switch(fcntl.LOCK_EX)
            return benchmark(*args, **kwargs)

        benchmarker.benchmark_gpu = benchmark_alone

    def _compiling_starts(self, event: CallbackArgs) -> None:
        if event.callback_trigger in _COMPILING:
            self._before_compiling = self._held
            self._let_go(keep_cache=False)

    def _compiling_ends(self, event: CallbackArgs) -> None:
        if event.callback_trigger in _COMPILING:
            self._let_go(keep_cache=False)
            self._switch(self._before_compiling)

    def _let_go(self, keep_cache: bool) -> None:
        try:
            if self._on_gpu:
                self.cache_is_empty = not keep_cache or torch.cuda.mem_get_info()[0] < _ROOM_BYTES
                if self.cache_is_empty:
                    torch.cuda.empty_cache()
        finally:
            self._switch(None)

    def _switch(self, mode: int | None) -> None:
        if mode == self._held:
            return
        if self._held is not None:
            try:
                if self._on_gpu:
                    torch.cuda.synchronize()
            finally:
                fcntl.flock(self._gpu, fcntl.LOCK_UN)
                self._held = None
        if mode is not None:
            start = time.perf_counter()
            # Without the queue, processes that share the lock could keep it for ever.
            fcntl.flock(self._queue, fcntl.LOCK_EX)
            fcntl.flock(self._gpu, mode)
            fcntl.flock(self._queue, fcntl.LOCK_UN)
            self._held = mode
            self.waited_s += time.perf_counter() - start
