"""Races torch_kernels against its peers, and records the results."""

import argparse
import gc
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.harness import recorded
from benchmarks.harness.attention_race import measure_attention, measure_memory
from benchmarks.harness.family_workers import race_in_workers
from benchmarks.harness.layer_workers import Worker, compiled_workers
from benchmarks.ops.suites import DTYPES, HOST, MEMORY, SUITES
from torch_kernels import _native
from torch_kernels._files import check_writable
from torch_kernels.benchmark import (
    BenchmarkEntry,
    BenchmarkReport,
    measure,
    measure_host_time,
)
from torch_kernels.ops.backends import why_unavailable


def _why_cannot_run(group: str) -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU. `python -m torch_kernels bench` runs without one."
    if backend := SUITES[group].backend:
        return why_unavailable(backend, torch.bfloat16, torch.device("cuda"))
    return _native.cuda_unavailable_reason()


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=SUITES, help="run only these")
    parser.add_argument(
        "--output",
        type=Path,
        help="save the results here, for `python -m benchmarks.report --merge`; by default a full "
        "run on the recorded GPU rewrites benchmarks/results/h100.json and the docs",
    )
    arguments = parser.parse_args(argv)
    if arguments.output:
        try:
            check_writable(arguments.output)
        except OSError as error:
            parser.error(str(error))
    # A full run needs the native kernels, and skips a backend that is not installed.
    for group in arguments.groups or ["forward"]:
        if reason := _why_cannot_run(group):
            parser.error(f"{group} cannot run: {reason}")
    return arguments


def _race(group: str) -> Iterator[BenchmarkEntry]:
    suite, dtypes = SUITES[group], [getattr(torch, name) for name in DTYPES]
    for workload in suite.cases(group):
        for dtype in dtypes:
            ours, _peer = measure(
                workload, dtype, backends=[suite.backend] if suite.backend else []
            )
            yield ours
            torch.cuda.empty_cache()
    for dtype in dtypes if group == HOST else ():
        yield from measure_host_time(dtype)


def _show(entry: BenchmarkEntry) -> BenchmarkEntry:
    print(
        f"{entry.module_name:19}{entry.test_name:30}{entry.dtype:9}"
        f"{1000 * entry.latency_ms:9.1f} us {entry.speedup:6.3f}x  {entry.kernel}",
        flush=True,
    )
    return entry


def _show_variants(variants: Sequence[BenchmarkEntry], *notes: str) -> None:
    cells = (f"{heading} {cell}" for heading, cell in report.case_row(variants).items())
    print(variants[0].module_name, *cells, variants[0].kernel, *notes, sep=" | ", flush=True)


def _run_attention(group: str) -> list[BenchmarkEntry]:
    # A failed group's tensors must not be freed while this one counts its memory.
    gc.collect()
    print(SUITES[group].title, flush=True)
    entries: list[BenchmarkEntry] = []
    for case in SUITES[group].attention_cases:
        variants = (measure_memory if group == MEMORY else measure_attention)(group, case)
        row = report.case_row(variants)
        if not entries:
            print(*row, "Kernel", sep=" | ")
        print(*row.values(), variants[0].kernel.removeprefix("attention_"), sep=" | ", flush=True)
        entries += variants
        torch.cuda.empty_cache()
    return entries


def _run_group(group: str, workers: Sequence[Worker]) -> list[BenchmarkEntry]:
    if SUITES[group].attention_cases:
        return _run_attention(group)
    if not SUITES[group].layer_cases:
        return [_show(entry) for entry in _race(group)]
    entries = []
    for variants in (case for w in workers if w.group == group for case in w.race()):
        _show_variants(variants)
        entries += variants
    return entries


def _run_family(groups: Sequence[str], run: BenchmarkReport, output: Path | None) -> int:
    """Fills `run`, saving it after each case, and returns the exit status."""
    start, status = time.monotonic(), 0
    cases = {group: SUITES[group].family_cases for group in groups}
    for group, case, outcome in race_in_workers(cases):
        if error := outcome.exception():
            traceback.print_exception(error)
            print(f"FAILED, so {group} lacks {case.label}: {error}", file=sys.stderr, flush=True)
            status = 1
            continue
        _show_variants(outcome.result(), f"at {time.monotonic() - start:.1f} s")
        run.entries += outcome.result()
        run.entries.sort(key=_place)
        if output:
            run.save_json(output)
    return status


def _place(entry: BenchmarkEntry) -> tuple[int, int]:
    group = entry.module_name
    return list(SUITES).index(group), SUITES[group].labels(group).index(entry.test_name)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse_arguments(argv)
    run = BenchmarkReport()
    torch.manual_seed(0)
    groups = list(dict.fromkeys(arguments.groups or SUITES))
    family = [group for group in groups if SUITES[group].family_cases]
    status = _run_family(family, run, arguments.output)
    groups = [group for group in groups if group not in family]
    layers = {group: cases for group in groups if (cases := SUITES[group].layer_cases)}
    with compiled_workers(layers) as workers:
        for group in groups:
            if reason := _why_cannot_run(group):
                print(f"Skipped {group}: {reason}", file=sys.stderr)
                continue
            try:
                run.entries += _run_group(group, workers)
            except Exception as error:  # noqa: BLE001 (it is printed, and sets the status)
                traceback.print_exc()
                print(f"FAILED, so {group} is left out: {error}", file=sys.stderr)
                status = 1
            # After each group, so that a run that is cut short keeps those that it finished.
            if arguments.output:
                run.save_json(arguments.output)

    print(f"\n{report.summary(run)}")
    if not arguments.output:
        old = BenchmarkReport.from_json(recorded.PATH)
        if (
            status == 0
            and not arguments.groups
            and run.environment["GPU"] == old.environment["GPU"]
        ):
            report.publish(recorded.merge(old, run))
        else:
            print("This is not a full run on the recorded GPU, so nothing was saved; see --output.")
    return status


if __name__ == "__main__":
    sys.exit(main())
