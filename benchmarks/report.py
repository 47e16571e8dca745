"""Makes the docs' tables and chart from the recorded results. It needs no GPU."""

import argparse
import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import recorded
from benchmarks.harness.case import DETERMINISTIC
from benchmarks.harness.recorded import groups_of, ours, select
from benchmarks.ops.suites import DTYPES, FAMILIES, MEMORY, SUITES
from torch_kernels.benchmark import BenchmarkEntry, BenchmarkReport, plot_speedups
from torch_kernels.benchmark._tables import markdown_table
from torch_kernels_common.files import write_file

ROOT = Path(__file__).parents[1]
PAGE, CHART = "docs/performance.md", "docs/images/speedups.svg"

_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- /generated -->)", re.DOTALL)
_SHOWN_ENVIRONMENT = ("GPU", "torch", "torch_kernels", "built with CUDA", "triton", "cuda-tile")


def _speedups(results: BenchmarkReport, group: str, dtype: str = "bfloat16") -> list[float]:
    return [entry.speedup for entry in ours(select(results, group, dtype))]


def _summary_rows(results: BenchmarkReport, group: str) -> list[list[str]]:
    def row(title: str, bf16: Sequence[float], fp16: Sequence[float] = ()) -> list[str]:
        ratios = [statistics.geometric_mean(bf16), min(bf16), max(bf16)]
        cells = [f"{ratio:.2f}x" for ratio in ratios]
        cells.append(f"{statistics.geometric_mean(fp16):.2f}x" if fp16 else "")
        return [title, f"`{group}`", SUITES[group].peer, str(len(bf16)), *cells]

    title = SUITES[group].title
    rows = [row(title, *(_speedups(results, group, dtype) for dtype in DTYPES))]
    if ordered := [e.speedup for e in select(results, group) if e.variant == DETERMINISTIC]:
        rows.append(row(f"{title}, deterministic", ordered))
    return rows


def summary(results: BenchmarkReport) -> str:
    """A table for each family."""
    header = ["Work", "Group", "Peer", "Cases", "Geomean", "Lowest", "Highest", "fp16 geomean"]
    sections = []
    for family, suites in FAMILIES.items():
        groups = [group for group in groups_of(results) if group in suites and group != MEMORY]
        if rows := [row for group in groups for row in _summary_rows(results, group)]:
            sections.append(f"### {family}\n\n{markdown_table(header, rows)}")
    return "\n".join(sections)


def _rate(entry: BenchmarkEntry) -> str:
    if entry.flops:
        return f"{entry.flops / entry.latency_ms / 1e9:.0f} TFLOP/s"
    return f"{entry.bytes_moved / entry.latency_ms / 1e9:.2f} TB/s" if entry.bytes_moved else ""


def _microseconds(milliseconds: float | None) -> str:
    # Rounded twice, so that the product's last bit does not decide a tie.
    return "" if milliseconds is None else f"{round(1000 * milliseconds, 2):.1f}"


def case_row(entries: Sequence[BenchmarkEntry]) -> dict[str, str]:
    """The cells of one case by heading, from the entries of its variants, ours first."""
    our, *others = entries
    row = {"Case": our.test_name, "dtype": our.dtype, "Ours, µs": _microseconds(our.latency_ms)}
    row |= {f"{entry.variant}, µs": _microseconds(entry.latency_ms) for entry in others}
    if our.baseline_ms is not None:
        row["Peer, µs"] = _microseconds(our.baseline_ms)
        row |= {"Speed-up": f"{our.speedup:.2f}x", "Our rate": _rate(our)}
    row |= {f"{e.variant}, MB": f"{e.memory_mb:.3f}" for e in entries if e.memory_mb is not None}
    return row | {"Kernel": our.kernel}


def details(results: BenchmarkReport, group: str) -> str:
    """A table of every case."""
    cases = itertools.groupby(select(results, group), lambda entry: (entry.test_name, entry.dtype))
    rows = [case_row(list(entries)) for _, entries in cases]
    header = list(dict.fromkeys(heading for row in rows for heading in row))
    return markdown_table(header, [[row.get(heading, "") for heading in header] for row in rows])


def _all_tables(results: BenchmarkReport) -> str:
    facts = results.environment
    machine = ", ".join(f"{name} {facts[name]}" for name in _SHOWN_ENVIRONMENT if name in facts)
    chart = f"![The speed-ups of the tables below]({CHART.removeprefix('docs/')})\n"
    return "\n".join([f"{machine}.\n", chart, summary(results)])


def headlines(results: BenchmarkReport) -> dict[str, list[float]]:
    """The chart's rows."""
    return {
        f"{SUITES[group].title} vs {SUITES[group].peer}": _speedups(results, group)
        for group in groups_of(results)
        if SUITES[group].in_chart
    }


def page(results: BenchmarkReport) -> str:
    """The text of the page that shows results, with its generated part rewritten."""
    before, after = _GENERATED.split((ROOT / PAGE).read_text(encoding="utf-8"))
    return before + _all_tables(results) + after


def publish(results: BenchmarkReport) -> None:
    """Makes `results` the recorded ones, and rewrites all that shows them."""
    text = page(results)
    plot_speedups(headlines(results), ROOT / CHART, f"{results.environment['GPU']}, bf16")
    results.save_json(recorded.PATH)
    write_file(ROOT / PAGE, text)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "--merge",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="first record the groups in these files from `python -m benchmarks --output`",
    )
    parser.add_argument(
        "--without",
        nargs="+",
        choices=SUITES,
        default=[],
        metavar="GROUP",
        help="leave out these groups of those files, such as one in which a case failed",
    )
    parser.add_argument(
        "--show", choices=SUITES, metavar="GROUP", help="only print every case of this group"
    )
    arguments = parser.parse_args(argv)
    results = BenchmarkReport.from_json(recorded.PATH)
    for path in arguments.merge:
        try:
            run = BenchmarkReport.from_json(path)
        except (OSError, ValueError) as error:
            parser.error(str(error))
        run.entries = [e for e in run.entries if e.module_name not in arguments.without]
        try:
            results = recorded.merge(results, run)
        except ValueError as error:
            parser.error(f"{path}: {error}")
    if arguments.show:
        print(details(results, arguments.show))
    else:
        publish(results)


if __name__ == "__main__":
    main()
