"""Tables in Markdown."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch_kernels.benchmark._entry import BASELINE, BenchmarkEntry, speedup
from torch_kernels.benchmark._timing import TimingResult

# An underscore inside a word is no emphasis, so names like pytorch_eager stay as they are.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def one_line(text: str) -> str:
    """`text` with a space for each line break and control character."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def escape(text: str) -> str:
    """Markdown that shows as `text` in a table's cell."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text)).translate(_ENTITIES)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown already."""
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def format_number(value: float | None) -> str:
    """Four significant digits, and no exponent for large values."""
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if math.isfinite(ratio) else "n/a"


_COLUMNS: dict[str, Callable[[BenchmarkEntry], str]] = {
    "Module": lambda entry: escape(entry.module_name),
    "Test": lambda entry: escape(entry.test_name),
    "Variant": lambda entry: escape(entry.variant),
    "Dtype": lambda entry: escape(entry.dtype),
    "Hardware": lambda entry: escape(entry.hardware),
    "Latency (ms)": lambda entry: format_number(entry.latency_ms),
    "Speed-up": lambda entry: "" if entry.baseline_ms is None else format_ratio(entry.speedup),
    "Throughput": lambda entry: format_number(entry.throughput),
    "Memory (MB)": lambda entry: format_number(entry.memory_mb),
}
_ALWAYS_SHOWN = ("Module", "Test", "Hardware", "Latency (ms)")


def entry_table(entries: Sequence[BenchmarkEntry]) -> str:
    shown = {
        title: cell
        for title, cell in _COLUMNS.items()
        if title in _ALWAYS_SHOWN or any(map(cell, entries))
    }
    rows = ([cell(entry) for cell in shown.values()] for entry in entries)
    return markdown_table(list(shown), rows)


def _latency_ms(result: TimingResult | BenchmarkEntry | float) -> float:
    if isinstance(result, TimingResult):
        return result.mean_ms if result.median_ms is None else result.median_ms
    return result.latency_ms if isinstance(result, BenchmarkEntry) else float(result)


def generate_comparison_table(
    results: Mapping[str, TimingResult | BenchmarkEntry | float], baseline_key: str = BASELINE
) -> str:
    """A Markdown table of each result's time, and its speed-up over `results[baseline_key]`.

    A number is a time in milliseconds. A `TimingResult` counts by its median, or else its mean.
    """
    if baseline_key not in results:
        raise ValueError(
            f"baseline_key is {baseline_key!r}, but must be one of the results: {list(results)}"
        )
    times = {name: _latency_ms(result) for name, result in results.items()}
    rows = (
        [escape(name), format_number(time), format_ratio(speedup(times[baseline_key], time))]
        for name, time in times.items()
    )
    return markdown_table(["Variant", "Latency (ms)", "Speed-up"], rows)
