"""The recorded results, and how a run of some groups joins them."""

from pathlib import Path

from benchmarks.ops.suites import HOST, SUITES
from torch_kernels.benchmark import BenchmarkEntry, BenchmarkReport
from torch_kernels.benchmark._entry import OURS

PATH = Path(__file__).parents[1] / "results" / "h100.json"


def select(report: BenchmarkReport, group: str, dtype: str | None = None) -> list[BenchmarkEntry]:
    return [e for e in report.entries if e.module_name == group and dtype in (None, e.dtype)]


def ours(entries: list[BenchmarkEntry]) -> list[BenchmarkEntry]:
    """Without the entries that some groups have for each rival, and for our other mode."""
    return [e for e in entries if e.variant == OURS or not SUITES[e.module_name].races]


def groups_of(report: BenchmarkReport) -> list[str]:
    return [group for group in SUITES if select(report, group)]


def check_whole(report: BenchmarkReport) -> None:
    """Raises a ValueError unless each of the report's groups has exactly its suite's cases."""
    for group in dict.fromkeys(entry.module_name for entry in report.entries):
        if group not in SUITES:
            raise ValueError(f"{group!r} is not a group of `python -m benchmarks`")
        found = [(entry.test_name, entry.dtype) for entry in ours(select(report, group))]
        suite = SUITES[group]
        cases = [(label, dtype) for label in suite.labels(group) for dtype in suite.dtypes]
        if group != HOST and found != cases:
            raise ValueError(f"the cases of {group} are not its suite's; run that group again")


def merge(recorded: BenchmarkReport, run: BenchmarkReport) -> BenchmarkReport:
    """`recorded`, with the groups of `run` added or replaced."""
    if not run.entries:
        raise ValueError("the run has no results")
    check_whole(run)
    gpu, recorded_gpu = run.environment.get("GPU"), recorded.environment["GPU"]
    if gpu != recorded_gpu:
        raise ValueError(f"the run's GPU is {gpu}, but the recorded results are for {recorded_gpu}")

    environment = dict(run.environment)
    if set(groups_of(recorded)) - set(groups_of(run)):
        # Older groups remain, and so must the versions that they ran on.
        environment = recorded.environment | environment
        for name, old in recorded.environment.items():
            values = dict.fromkeys([*old.split(" and "), environment[name]])
            # No group can have run on a package that was missing.
            if len(values) > 1:
                values.pop("not installed", None)
            environment[name] = " and ".join(values) if name in run.environment else old
    entries = [e for group in SUITES for e in select(run, group) or select(recorded, group)]
    return BenchmarkReport(entries, environment)
