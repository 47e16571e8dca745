"""Charts. Their background is opaque, so that they read on light and dark pages alike."""

import contextlib
import io
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_kernels.benchmark._entry import BASELINE, BenchmarkEntry
from torch_kernels.benchmark._optional import require
from torch_kernels.benchmark._report import BenchmarkReport
from torch_kernels.benchmark._roofline import Roofline
from torch_kernels.benchmark._tables import format_number, one_line
from torch_kernels_common.files import StrPath, check_writable, write_file

# By format, the metadata that would make two drawings of the same data differ.
_UNDATED: dict[str, dict[str, None]] = {
    "png": {},
    "svg": {"Date": None},
    "pdf": {"CreationDate": None},
}
_STYLE = {
    "text.parse_math": False,  # a `$` in a label is a dollar
    "svg.fonttype": "none",  # text instead of outlines: smaller, and it can be searched
    "svg.hashsalt": "torch_kernels",
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.12,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
}
# Okabe and Ito's colours, which stay apart under colour blindness.
_BLUE, _ORANGE, _GREY, _INK = "#0072b2", "#d55e00", "#8c959f", "#24292f"
_COLOURS = (_BLUE, _ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "osD^vP<>X*ph"


def check_plot_path(path: StrPath) -> None:
    """Raises now what drawing to `path` would raise after a long run."""
    require("matplotlib", "Plotting")
    if _format(path) not in _UNDATED:
        raise ValueError(f"cannot draw {path}: its name must end in .{', .'.join(_UNDATED)}")
    check_writable(path)


def _format(path: StrPath) -> str:
    return Path(path).suffix.lower().removeprefix(".")


@contextlib.contextmanager
def _figure(path: StrPath, width: float, height: float) -> Iterator[Any]:
    """A figure that is saved when the block ends. It leaves pyplot and the user's style alone."""
    check_plot_path(path)
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((width, height), dpi=150, layout="constrained")
        yield figure
        image = io.BytesIO()
        figure.savefig(image, format=_format(path), metadata=_UNDATED[_format(path)])
    write_file(path, image.getvalue())


def _use_plain_log_ticks(axis: Any) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 2000 * low else (1,)))
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    axis.set_minor_formatter(NullFormatter())


def plot_speedups(groups: Mapping[str, Sequence[float]], path: StrPath, title: str = "") -> None:
    """Draws a row for each group of speed-ups: a dot each, and a bar to their geometric mean."""
    if not groups:
        raise ValueError("groups is empty, so there is nothing to draw")
    for name, ratios in groups.items():
        if not (ratios and all(0 < ratio < math.inf for ratio in ratios)):
            raise ValueError(f"{name!r} has the speed-ups {ratios}, but needs positive numbers")

    with _figure(path, 8.4, 1.15 + 0.34 * len(groups)) as figure:
        axes = figure.add_subplot()
        for row, ratios in enumerate(groups.values()):
            mean = statistics.geometric_mean(ratios)
            colour = _BLUE if round(mean, 2) >= 1 else _ORANGE
            axes.barh(row, mean - 1, left=1, height=0.62, color=colour, alpha=0.4)
            axes.scatter(ratios, [row] * len(ratios), s=11, color=_INK, alpha=0.6, linewidths=0)
            beside = {"transform": axes.get_yaxis_transform(), "va": "center"}
            axes.text(1.01, row, f"{mean:.2f}x", color=colour, weight="bold", **beside)
        axes.use_sticky_edges = False
        axes.axvline(1, color=_INK, linewidth=0.8)
        axes.set_yticks(range(len(groups)), [one_line(name) for name in groups])
        axes.set_ylim(len(groups) - 0.5, -0.5)
        axes.tick_params(axis="y", length=0)
        axes.spines.left.set_visible(False)
        axes.grid(axis="x")
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x")
        axes.set_xlabel("Speed-up. Dots are cases; bars are geometric means.")
        figure.suptitle(one_line(title), weight="bold")


def plot_roofline(report: BenchmarkReport, path: StrPath) -> None:
    """Draws the report's entries under its measured ceilings, to a .png, .svg or .pdf file.

    Each dtype gets a panel of FLOP/s against FLOPs per byte. Ops with no matrix arithmetic have no
    place there, so they get a panel of bytes per second against size.
    """
    panels = _split_into_panels(report)
    if not panels:
        raise ValueError(
            "the report has no entry with a time, bytes_moved and its dtype's roofline"
        )

    variants = dict.fromkeys(e.variant for e in report.entries if e.variant != BASELINE)
    colours = {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(variants)}
    with _figure(path, 9, 4 * len(panels)) as figure:
        grid = figure.subplots(len(panels), squeeze=False)[:, 0]
        for axes, entries in zip(grid, panels, strict=True):
            dtype = entries[0].dtype
            draw_ceilings = _draw_both_ceilings if entries[0].flops else _draw_bandwidth_ceiling
            points = draw_ceilings(axes, report.rooflines[dtype], entries)
            _draw_entries(axes, entries, points, colours | {BASELINE: _GREY})
            axes.set_title(one_line(f"{entries[0].hardware}, {dtype}"), loc="left", weight="bold")
            axes.grid()


def _case(entry: BenchmarkEntry) -> str:
    return f"{entry.module_name} {entry.test_name}"


def _split_into_panels(report: BenchmarkReport) -> list[list[BenchmarkEntry]]:
    """The entries that can be placed. No panel has more cases than there are markers."""
    kinds: dict[tuple[str, bool], dict[str, list[BenchmarkEntry]]] = {}
    for e in report.entries:
        if e.dtype in report.rooflines and e.bytes_moved and 0 < e.latency_ms < math.inf:
            kinds.setdefault((e.dtype, e.flops > 0), {}).setdefault(_case(e), []).append(e)
    return [
        [entry for case in list(cases.values())[start : start + len(_MARKERS)] for entry in case]
        for cases in kinds.values()
        for start in range(0, len(cases), len(_MARKERS))
    ]


def _draw_both_ceilings(
    axes: Any, roofline: Roofline, entries: Sequence[BenchmarkEntry]
) -> list[tuple[float, float]]:
    """Returns where the entries go."""
    points = [(e.flops / e.bytes_moved, e.flops / e.latency_ms / 1e9) for e in entries]
    peak, slope = roofline.flops_per_second / 1e12, roofline.bytes_per_second / 1e12
    intensities = [roofline.ridge, *(x for x, _ in points)]
    corners = [min(intensities) / 3, roofline.ridge, max(intensities) * 3]
    axes.loglog(corners, [min(peak, slope * x) for x in corners], color=_INK, linewidth=1.2)
    ceilings = f"Measured: {format_number(peak)} TFLOP/s and {format_number(1e3 * slope)} GB/s"
    axes.text(0.98, 0.04, ceilings, transform=axes.transAxes, ha="right")
    axes.set(xlabel="FLOPs per byte", ylabel="TFLOP/s", xlim=corners[::2])
    bottom, top = axes.get_ylim()
    axes.set_ylim(bottom / 1.5, top * 1.3)
    _use_plain_log_ticks(axes.xaxis)
    _use_plain_log_ticks(axes.yaxis)
    return points


def _draw_bandwidth_ceiling(
    axes: Any, roofline: Roofline, entries: Sequence[BenchmarkEntry]
) -> list[tuple[float, float]]:
    """Returns where the entries go."""
    points = [(e.bytes_moved / 1e6, e.bytes_moved / e.latency_ms / 1e6) for e in entries]
    sizes, rates = zip(*points, strict=True)
    peak = roofline.bytes_per_second / 1e9
    axes.axhline(peak, color=_INK, linewidth=1.2)
    ceiling = f"Measured: {format_number(peak)} GB/s"
    axes.text(0.98, 0.04, ceiling, transform=axes.transAxes, ha="right")
    axes.set(xscale="log", xlabel="MB moved", ylabel="GB/s")
    axes.set(xlim=(min(sizes) / 4, max(sizes) * 4), ylim=(0, 1.15 * max(peak, *rates)))
    _use_plain_log_ticks(axes.xaxis)
    return points


def _draw_entries(
    axes: Any,
    entries: Sequence[BenchmarkEntry],
    points: Sequence[tuple[float, float]],
    colours: Mapping[str, str],
) -> None:
    """A colour for each variant, and a marker for each case."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    cases = [_case(entry) for entry in entries]
    markers = dict(zip(dict.fromkeys(cases), _MARKERS, strict=False))
    # Hollow, because close rivals overlap.
    hollow: dict[str, Any] = {"linestyle": "", "fillstyle": "none", "markeredgewidth": 1.3}
    for entry, case, point in zip(entries, cases, points, strict=True):
        axes.plot(*point, marker=markers[case], color=colours[entry.variant], **hollow)

    variants = list(dict.fromkeys(entry.variant for entry in entries))
    handles = [
        *(Patch(color=colours[variant]) for variant in variants),
        *(Line2D([], [], marker=marker, color=_INK, **hollow) for marker in markers.values()),
    ]
    legend = axes.legend(handles, ["."] * len(handles), loc="upper left", bbox_to_anchor=(1.01, 1))
    # Set afterwards, because legend() may drop a label that starts with an underscore.
    for text, name in zip(legend.get_texts(), [*variants, *markers], strict=True):
        text.set_text(one_line(name))
