"""One variant of one row, inside its own process."""

import gc
import os
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity

from benchmarks.harness.gpu_lock import GpuLock
from benchmarks.models import variants
from benchmarks.models.check import Sample
from benchmarks.models.results import Measurement
from benchmarks.models.rows import EAGER, OURS_SM80, ROWS
from benchmarks.models.workload import Workload

CORES = len(os.sched_getaffinity(0))
_CPU_ROW_THREADS = min(8, CORES)
_TURN_MS = 100
_PROFILED_PASSES = 2
_PROFILED_KERNELS = 40


class Job(NamedTuple):
    row: str
    variant: str
    lock_folder: Path
    cache_folder: Path
    compile_threads: int | None
    layers: int | None
    tiny: bool


class Prepared(NamedTuple):
    """All but the time. Only eager has an `exact` sample."""

    measurement: Measurement
    sample: Sample
    exact: Sample | None


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _graph_count() -> int:
    return counters["stats"]["unique_graphs"]


class Runner:
    """Its process must not have used CUDA yet."""

    def __init__(self, job: Job, log: Callable[[str], None]) -> None:
        self._job, self._row, self._log = job, ROWS[job.row], log
        self._on_gpu = not (self._row.on_cpu or job.tiny)
        self._device = "cuda" if self._on_gpu else "cpu"
        self._cache_is_cold = not any(job.cache_folder.glob("*"))
        # These have dynamic shapes and are the last to finish, so they get more of the CPU.
        is_slowest = self._row.task == "fine-tuning"
        self._compile_threads = job.compile_threads or (3 if is_slowest else 1)
        os.nice(0 if is_slowest else 3)
        self._configure()
        self._lock = GpuLock(
            job.cache_folder if self._row.on_cpu else job.lock_folder, self._on_gpu
        )

    def _configure(self) -> None:
        self._job.cache_folder.mkdir(parents=True, exist_ok=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self._job.cache_folder)
        os.environ["TRITON_CACHE_DIR"] = str(self._job.cache_folder / "triton")
        os.environ["TORCH_KERNELS_ARCH"] = "sm_80" if self._job.variant == OURS_SM80 else ""
        if not self._on_gpu:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.set_num_threads(_CPU_ROW_THREADS if self._row.on_cpu else 1)
        torch.backends.cudnn.benchmark = True
        torch._inductor.config.compile_threads = self._compile_threads
        # Or every process would hold its activations while its backward pass compiles.
        torch._functorch.config.force_non_lazy_backward_lowering = True

    def _warm_up(self) -> None:
        """Pays what a process pays once, whatever its model."""
        x = torch.ones(64, 64, device=self._device, dtype=torch.bfloat16)
        torch.nn.functional.linear(x @ x, x, x[0])
        if self._job.variant != EAGER and not self._job.tiny:
            torch.compile(lambda x: x.sin().sum(-1))(x)
        counters.clear()

    def prepare(self) -> Prepared:
        job, row, lock = self._job, self._row, self._lock
        self._workload = workload = Workload(row, self._device, job.layers, job.tiny)
        self._warm_up()
        lock.follow_the_compiler()
        # Training needs the memory, and cuDNN times its algorithms in a first call.
        alone = row.task == "training" or row.model == "resnet"

        start, cpu_start = time.perf_counter(), _cpu_seconds()
        workload.forward = variants.apply(job.variant, workload.model, row)
        graph_counts = [0]
        for batch in workload.batches:
            with lock.hold(alone=alone):
                workload.step(batch)
                workload.drop_gradients()
                self._synchronize()
                if batch is workload.batches[0]:
                    first_s = time.perf_counter() - start - lock.waited_s
                    first_cpu_s = _cpu_seconds() - cpu_start
                    self._log(f"first result in {first_s:.1f} s, + {lock.waited_s:.1f} s waiting")
            graph_counts.append(_graph_count())

        gc.collect()
        with lock.hold(alone=alone):
            # CUDA graphs are recorded at the second call.
            for _ in range(3 if row.cuda_graphs else 0):
                self._run_batches()
            peak_gib = self._peak_gib()
            graph_counts.append(_graph_count())
            sample = workload.sample()
            workload.drop_gradients()
        exact = None
        if job.variant == EAGER:
            with lock.hold(alone=row.task != "inference"):
                exact = workload.exact_sample()
                gc.collect()
        # A full collection of the compiler's objects would take longer than a turn.
        gc.freeze()
        self._graphs, self._pass_ms = _graph_count(), None
        measurement = Measurement(
            peak_gib=peak_gib,
            first_result_s=first_s if self._cache_is_cold else None,
            first_result_cpu_s=first_cpu_s if self._cache_is_cold else None,
            compile_threads=self._compile_threads,
            graphs=self._graphs,
            compilations=len(set(graph_counts)) - 1,
        )
        return Prepared(measurement, sample, exact)

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def _run_batches(self, passes: int = 1) -> None:
        for batch in self._workload.batches * passes:
            self._workload.step(batch)

    def _peak_gib(self) -> float | None:
        if self._on_gpu and not self._row.cuda_graphs:
            # The warm-up's. A variant that uses cuBLAS allocates it again.
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.reset_peak_memory_stats()
        self._run_batches()
        # The allocator does not see what a CUDA graph's replay uses.
        if not self._on_gpu or self._row.cuda_graphs:
            return None
        return torch.cuda.max_memory_allocated() / 2**30

    def _time_pass(self, passes: int) -> float:
        if not self._on_gpu:
            start_s = time.perf_counter()
            self._run_batches(passes)
            return 1000 * (time.perf_counter() - start_s) / passes
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The host gets as far ahead of the GPU as it would be in a long run.
        self._workload.step(self._workload.batches[-1])
        start.record()
        self._run_batches(passes)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / passes

    def take_turn(self) -> float:
        """The milliseconds per batch."""
        with self._lock.hold(alone=True, keep_cache=True):
            if self._lock.cache_is_empty or self._pass_ms is None:
                self._pass_ms = self._time_pass(1)
            self._pass_ms = self._time_pass(max(1, round(_TURN_MS / self._pass_ms)))
            self._workload.drop_gradients()
        if _graph_count() != self._graphs:
            raise RuntimeError("it compiled again during the race")
        return self._pass_ms / len(self._workload.batches)

    def profile(self) -> str:
        """The kernels of a batch, by their time; on the CPU, its ops."""
        activity = ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU
        with (
            torch.profiler.profile(activities=[activity], acc_events=True) as profiler,
            self._lock.hold(alone=True),
        ):
            self._run_batches(_PROFILED_PASSES)
            self._workload.drop_gradients()
        steps = _PROFILED_PASSES * len(self._workload.batches)
        kernels = []
        for event in profiler.key_averages():
            us = event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
            if us > 0:
                kernels.append((us / steps / 1000, event.count / steps, event.key))
        kernels.sort(reverse=True)
        total = sum(k[0] for k in kernels), sum(k[1] for k in kernels), "in all"
        shown = [total, *kernels[:_PROFILED_KERNELS]]
        return "".join(f"{ms:9.3f} ms {count:7.1f} x  {name[:170]}\n" for ms, count, name in shown)
