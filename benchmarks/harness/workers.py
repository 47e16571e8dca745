"""Processes that share the cases. One has the GPU while the others compile."""

import functools
import gc
import multiprocessing
import os
import queue
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from benchmarks.harness.case import Case
from benchmarks.harness.race import load_kernels, measure_case
from benchmarks.ops import family
from torch_kernels.benchmark import BenchmarkEntry

if TYPE_CHECKING:
    from benchmarks.harness.gpu_lock import GpuLock

# Each keeps a CUDA context.
_MAX_PROCESSES = 16

Outcome = Future[list[BenchmarkEntry]]


@functools.cache
def _set_up(folder: str) -> "GpuLock":
    # Only here, because importing the compiler takes seconds.
    from torch._dynamo import config as dynamo_config
    from torch._inductor import config

    from benchmarks.harness.gpu_lock import GpuLock

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    config.compile_threads = 1
    # The cases share their functions, and each is a compilation.
    dynamo_config.recompile_limit = dynamo_config.accumulated_recompile_limit
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    # A first call imports much of the compiler, which must not keep the others from the GPU.
    torch.compile(torch.neg)
    lock = GpuLock(Path(folder), torch.cuda.is_available())
    lock.follow_the_compiler()
    if torch.cuda.is_available():
        # All processes load cuDNN at once here, instead of one by one in their first races.
        with lock.hold(alone=False):
            layer = 8, 64, 8, 64, 3, 1
            load_kernels(family.conv(layer))
            load_kernels(family.batch_norm(family.conv_output(layer), torch.channels_last))
    # Or each collection would walk through all that is imported.
    gc.freeze()
    return lock


def _measure(folder: str, group: str, case: Case) -> list[BenchmarkEntry]:
    with _set_up(folder).hold(alone=True):
        try:
            return measure_case(group, case)
        finally:
            gc.collect()


def _new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def race_in_workers(
    groups: Mapping[str, Sequence[Case]],
) -> Iterator[tuple[str, Case, Outcome]]:
    """Each case with its group, as soon as it has ended."""
    jobs = [(group, case) for group, cases in groups.items() for case in cases]
    if not jobs:
        return
    # The longest compilations start first, and the other cases keep the GPU busy meanwhile.
    jobs.sort(key=lambda job: not (job[1].compiled and job[1].trained))
    count = min(len(jobs), os.cpu_count() or 1, _MAX_PROCESSES)
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
    for _ in range(count):
        idle.put(_new_process())

    def run(folder: str, group: str, case: Case) -> list[BenchmarkEntry]:
        process = idle.get()
        try:
            return process.submit(_measure, folder, group, case).result()
        except Exception:
            # After a CUDA error, a process could only fail again.
            process.shutdown()
            process = _new_process()
            raise
        finally:
            idle.put(process)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(count) as threads:
        outcomes = {threads.submit(run, folder, *job): job for job in jobs}
        try:
            for outcome in as_completed(outcomes):
                yield *outcomes[outcome], outcome
        finally:
            for outcome in outcomes:
                outcome.cancel()
            # Each takes a second or so to exit.
            list(threads.map(lambda _: idle.get().shutdown(), range(count)))
