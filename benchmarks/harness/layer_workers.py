"""Processes that compile the layers' peers all at once, and then race one at a time.

Compiling takes far longer than racing. A process serves one group, so that not even a CUDA error
can cost another its results.
"""

import contextlib
import gc
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.harness.layer_race import compile_peers, measure_layer
from benchmarks.ops.layers import LayerCase
from torch_kernels.benchmark import BenchmarkEntry


class Worker(NamedTuple):
    process: ProcessPoolExecutor
    group: str
    cases: Sequence[LayerCase]
    compiled: Future[None]

    def race(self) -> Iterator[list[BenchmarkEntry]]:
        """Each case's entries."""
        self.compiled.result()
        for case in self.cases:
            yield self.process.submit(_measure, self.group, case).result()


def _compile(cases: Sequence[LayerCase], cache: str) -> None:
    from torch._inductor import config, utils

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    config.compile_threads = 1
    for case in cases:
        compile_peers(case)
    # These hold the kernels as they were tuned. The files stay.
    utils.clear_caches()
    torch.cuda.empty_cache()


def _measure(group: str, case: LayerCase) -> list[BenchmarkEntry]:
    try:
        return measure_layer(group, case)
    finally:
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def compiled_workers(groups: Mapping[str, Sequence[LayerCase]]) -> Iterator[list[Worker]]:
    """Workers in the order of the cases, once all of them have left the GPU idle."""
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        workers = []
        for group, cases in groups.items():
            # Two graphs each: all the groups together then take 15 processes.
            share = 1 if cases[0].also_compiled else 2
            for start in range(0, len(cases), share):
                process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                stack.enter_context(process)
                own = cases[start : start + share]
                workers.append(Worker(process, group, own, process.submit(_compile, own, cache)))
        wait([worker.compiled for worker in workers])
        # Inductor timed these choices on a shared GPU. It makes them again before each race.
        for choice in Path(cache).rglob("*.best_config"):
            choice.unlink()
        yield workers
        # Each takes a second or so to exit.
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda worker: worker.process.shutdown(), workers))
