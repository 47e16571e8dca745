"""Races torch_kernels against its peers, and records the results."""

import argparse
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.harness import recorded
from benchmarks.harness.workers import race_in_workers
from benchmarks.ops.suites import DTYPES, HOST, SUITES
from torch_kernels import _native
from torch_kernels.benchmark import (
    BenchmarkEntry,
    BenchmarkReport,
    measure,
    measure_host_time,
)
from torch_kernels.ops.backends import why_unavailable
from torch_kernels_common.files import check_writable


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
            _show([ours])
            yield ours
            torch.cuda.empty_cache()
    for dtype in dtypes if group == HOST else ():
        for entry in measure_host_time(dtype):
            _show([entry])
            yield entry


def _show(variants: Sequence[BenchmarkEntry]) -> None:
    cells = (f"{heading} {cell}" for heading, cell in report.case_row(variants).items() if cell)
    print(variants[0].module_name, *cells, sep=" | ", flush=True)


def _run_races(groups: Sequence[str], run: BenchmarkReport, output: Path | None) -> int:
    """Fills `run`, saving it after each case, and returns the exit status."""
    status = 0
    for group, case, outcome in race_in_workers({name: SUITES[name].races for name in groups}):
        if error := outcome.exception():
            traceback.print_exception(error)
            print(f"FAILED, so {group} lacks {case.label}: {error}", file=sys.stderr, flush=True)
            status = 1
            continue
        _show(outcome.result())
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
    status = _run_races(groups, run, arguments.output)
    for group in (group for group in groups if not SUITES[group].races):
        if reason := _why_cannot_run(group):
            print(f"Skipped {group}: {reason}", file=sys.stderr)
            continue
        try:
            run.entries += list(_race(group))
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
