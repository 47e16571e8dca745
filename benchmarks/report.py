"""Makes the docs' tables and the README's chart from the recorded results. It needs no GPU."""

import argparse
import itertools
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import recorded
from benchmarks.harness.recorded import groups_of, ours, select
from benchmarks.ops.attention import DETERMINISTIC, SDPA_BACKENDS
from benchmarks.ops.layers import INDUCTOR, INDUCTOR_UPCAST, PEERS, STREAM
from benchmarks.ops.suites import DTYPES, MEMORY, SUITES
from torch_kernels._files import write_file
from torch_kernels.benchmark import BenchmarkEntry, BenchmarkReport, plot_speedups
from torch_kernels.benchmark._entry import BASELINE, OURS
from torch_kernels.benchmark._tables import format_ratio, markdown_table

ROOT = Path(__file__).parents[1]
CHART = "docs/images/speedups.svg"

_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- /generated -->)", re.DOTALL)
_SHOWN_ENVIRONMENT = ("GPU", "torch", "torch_kernels", "built with CUDA", "triton", "cuda-tile")
_VARIANT_NAMES = {
    OURS: "Ours",
    BASELINE: "Eager",
    INDUCTOR: "Inductor",
    INDUCTOR_UPCAST: "Inductor with `.float()`",
    "cudnn": "cuDNN",
    "flash": "Flash",
    "efficient": "Efficient",
    STREAM: "Stream",
}


def _speedups(results: BenchmarkReport, group: str, dtype: str = "bfloat16") -> list[float]:
    return [entry.speedup for entry in ours(select(results, group, dtype))]


def _summary_cells(bf16: Sequence[float], fp16: Sequence[float] = ()) -> list[str]:
    cells = [f"{ratio:.2f}x" for ratio in (statistics.geometric_mean(bf16), min(bf16))]
    return [*cells, f"{statistics.geometric_mean(fp16):.2f}x" if fp16 else ""]


def summary(results: BenchmarkReport) -> str:
    rows = []
    for group in groups_of(results):
        if group == MEMORY:
            continue
        title, peer = SUITES[group].title, SUITES[group].peer
        speedups = (_speedups(results, group, dtype) for dtype in DTYPES)
        rows.append([title, peer, *_summary_cells(*speedups)])
        if ordered := [e.speedup for e in select(results, group) if e.variant == DETERMINISTIC]:
            rows.append([f"{title}, deterministic", peer, *_summary_cells(ordered)])
    return markdown_table(["Work", "Peer", "bf16 geomean", "bf16 lowest", "fp16 geomean"], rows)


def _rate(entry: BenchmarkEntry) -> str:
    if entry.flops:
        return f"{entry.flops / entry.latency_ms / 1e9:.0f} TFLOP/s"
    return f"{entry.bytes_moved / entry.latency_ms / 1e9:.2f} TB/s" if entry.bytes_moved else ""


def _microseconds(milliseconds: float | None) -> str:
    # Rounded twice, so that the product's last bit does not decide a tie.
    return "" if milliseconds is None else f"{round(1000 * milliseconds, 2):.1f}"


def _layer_row(entries: Sequence[BenchmarkEntry]) -> dict[str, str]:
    variants = {entry.variant: entry for entry in entries}
    our = variants[OURS]
    row = {"Case": our.test_name}
    for variant, name in _VARIANT_NAMES.items():
        if variant in variants:
            row[f"{name}, µs"] = _microseconds(variants[variant].latency_ms)
    row |= {"Our rate": _rate(our), "Speed-up": f"{our.speedup:.2f}x"}
    if STREAM in variants:
        row["Of the stream"] = f"{variants[STREAM].latency_ms / our.latency_ms:.2f}x"
    if our.memory_mb is None:
        return row
    if SUITES[our.module_name].layer_cases[0].memory == "saved":
        heading, peer = "Saved, MB: ours / eager's", variants[BASELINE]
    else:
        heading = "Peak, MB: ours / the peer's"
        peer = min((e for e in entries if e.variant in PEERS), key=lambda e: e.latency_ms)
    if peer.memory_mb is not None:
        share = format_ratio(our.memory_mb / peer.memory_mb if peer.memory_mb else math.nan)
        row[heading] = f"{our.memory_mb:.0f} / {peer.memory_mb:.0f} = {share}"
    return row


def _attention_row(entries: Sequence[BenchmarkEntry]) -> dict[str, str]:
    variants = {entry.variant: entry for entry in entries}
    our = variants[OURS]
    row = {"Case": our.test_name, "Ours, µs": _microseconds(our.latency_ms)}
    for name in SDPA_BACKENDS:
        cell = _microseconds(variants[name].latency_ms) if name in variants else "refuses"
        row[f"{_VARIANT_NAMES[name]}, µs"] = cell
    winner = min((e for e in entries if e.variant in SDPA_BACKENDS), key=lambda e: e.latency_ms)
    row["Peer"] = _VARIANT_NAMES[winner.variant]
    row |= {"Our rate": _rate(our), "Speed-up": f"{our.speedup:.2f}x"}
    if ordered := variants.get(DETERMINISTIC):
        row["Deterministic"] = f"{_microseconds(ordered.latency_ms)} µs, {ordered.speedup:.2f}x"
    if stream := variants.get(STREAM):
        row["Stream, µs"] = _microseconds(stream.latency_ms)
        row["Of the stream"] = f"{stream.latency_ms / our.latency_ms:.2f}x"
    return row


def _memory_row(entries: Sequence[BenchmarkEntry]) -> dict[str, str]:
    cells = {entry.variant: f"{entry.memory_mb:.3f}" for entry in entries}
    return {
        "Case": entries[0].test_name,
        "Ours, MB": cells[OURS],
        "Deterministic, MB": cells.get(DETERMINISTIC, ""),
    }


def case_row(entries: Sequence[BenchmarkEntry]) -> dict[str, str]:
    """The cells of one case by heading, in a group that has an entry for each variant."""
    group = entries[0].module_name
    if not SUITES[group].attention_cases:
        return _layer_row(entries)
    return _memory_row(entries) if group == MEMORY else _attention_row(entries)


def _variant_details(results: BenchmarkReport, group: str) -> str:
    cases = itertools.groupby(select(results, group), lambda entry: entry.test_name)
    rows = [case_row(list(entries)) for _, entries in cases]
    table = markdown_table(list(rows[0]), [list(row.values()) for row in rows])
    return f"### {SUITES[group].title}\n\n{table}"


def _details(results: BenchmarkReport, group: str) -> str:
    if SUITES[group].has_variants:
        return _variant_details(results, group)
    rows = [
        [
            entry.test_name,
            _microseconds(entry.latency_ms),
            _microseconds(entry.baseline_ms),
            _rate(entry),
            f"{entry.speedup:.2f}x",
            f"{fp16_entry.speedup:.2f}x",
            f"`{entry.kernel.removeprefix('gemm_sm90 ')}`",
        ]
        for entry, fp16_entry in zip(*(select(results, group, d) for d in DTYPES), strict=True)
    ]
    header = ["Case", "Ours, µs", "Peer, µs", "Our rate", "Speed-up", "In fp16", "Kernel"]
    return f"### {SUITES[group].title}\n\n{markdown_table(header, rows)}"


def _all_tables(results: BenchmarkReport) -> str:
    facts = results.environment
    machine = ", ".join(f"{name} {facts[name]}" for name in _SHOWN_ENVIRONMENT if name in facts)
    details = (_details(results, group) for group in groups_of(results))
    return "\n".join([f"{machine}.\n", summary(results), *details])


def headlines(results: BenchmarkReport) -> dict[str, list[float]]:
    """The chart's rows."""
    return {
        f"{SUITES[group].title} vs {SUITES[group].peer}": _speedups(results, group)
        for group in groups_of(results)
        if SUITES[group].in_readme
    }


def _chart_link(results: BenchmarkReport) -> str:
    # The figures are the image's text, for those who cannot see it.
    means = {row: statistics.geometric_mean(ratios) for row, ratios in headlines(results).items()}
    text = ";\n".join(f"{row}: {mean:.2f}x" for row, mean in means.items())
    return f"![{text}]({CHART})\n"


def pages(results: BenchmarkReport) -> dict[Path, str]:
    """The text of each page that shows results, with its generated part rewritten."""
    texts = {}
    for name, generate in [("README.md", _chart_link), ("docs/performance.md", _all_tables)]:
        before, after = _GENERATED.split((ROOT / name).read_text(encoding="utf-8"))
        texts[ROOT / name] = before + generate(results) + after
    return texts


def publish(results: BenchmarkReport) -> None:
    """Makes `results` the recorded ones, and rewrites all that shows them."""
    texts = pages(results)
    plot_speedups(headlines(results), ROOT / CHART, f"{results.environment['GPU']}, bf16")
    results.save_json(recorded.PATH)
    for path, text in texts.items():
        write_file(path, text)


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
    publish(results)


if __name__ == "__main__":
    main()
