"""`python -m torch_kernels bench`: every available backend against PyTorch, on this machine."""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from torch_kernels.benchmark._ceilings import measure_roofline
from torch_kernels.benchmark._check import WrongResultError
from torch_kernels.benchmark._config import BenchmarkConfig, load_settings
from torch_kernels.benchmark._entry import OURS, BenchmarkEntry
from torch_kernels.benchmark._measure import default_device, dtype_name, hardware_name, measure
from torch_kernels.benchmark._plan import OpPlan, plan_op
from torch_kernels.benchmark._plots import check_plot_path, plot_roofline
from torch_kernels.benchmark._report import BenchmarkReport
from torch_kernels.benchmark._roofline import Roofline
from torch_kernels.benchmark._shapes import parse_shapes
from torch_kernels.benchmark._tables import format_number, format_ratio
from torch_kernels_common.files import check_writable


def main(
    op: str | None,
    shape: Sequence[Sequence[str]],
    config: Path | None,
    json: Path | None,
    plot: Path | None,
) -> int:
    """The status is 2 if the request was refused, and 1 if a race failed."""
    device = default_device()
    try:
        _check_outputs(config, json, plot)
        method, modules = load_settings(config)
        ops = [op or "gemm"] if op or shape else list(modules)
        shapes = [parsed for words in shape for parsed in parse_shapes(ops[0], words)]
        plans = [plan_op(name, modules[name], shapes, device) for name in ops]
    except (ValueError, OSError, ImportError) as error:
        print(f"python -m torch_kernels bench: error: {error}", file=sys.stderr)
        return 2

    print(f"{hardware_name(device)}, torch {torch.__version__}")
    if device == "cpu" and not any(plan.backends for plan in plans):
        print("No GPU found, so the references ran. These times say nothing about our kernels.")
    report, failures = _race_all(plans, device, method)
    if json:
        report.save_json(json)
    if plot and report.entries:
        plot_roofline(report, plot)
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _check_outputs(config: Path | None, json: Path | None, plot: Path | None) -> None:
    paths = [path.resolve() for path in (config, json, plot) if path]
    if len(set(paths)) < len(paths):
        raise ValueError("--config, --json and --plot must be different files")
    if json:
        check_writable(json)
    if plot:
        check_plot_path(plot)


def _race_all(
    plans: Sequence[OpPlan], device: str, method: BenchmarkConfig
) -> tuple[BenchmarkReport, list[str]]:
    """Prints each op's results as it ends. A failed race does not cost the others' results."""
    report, failures = BenchmarkReport(), []
    torch.manual_seed(method.seed)
    dtypes = dict.fromkeys(plan.dtype for plan in plans)
    steps = len(dtypes) + sum(len(plan.workloads) for plan in plans)
    with tqdm(total=steps, desc="roofline", unit="race", leave=False, file=sys.stderr) as progress:
        for dtype in dtypes:
            roofline = measure_roofline(dtype, device, config=method)
            report.rooflines[dtype_name(dtype)] = roofline
            tqdm.write(
                f"Measured roofline in {dtype_name(dtype)}: {_flop_rate(roofline.flops_per_second)}"
                f" and {_byte_rate(roofline.bytes_per_second)}"
            )
            progress.update()
        for plan in plans:
            entries = []
            for workload in plan.workloads:
                progress.set_description(f"{plan.op} {workload.label}")
                torch.cuda.empty_cache()
                try:
                    entries += measure(
                        workload, plan.dtype, device, backends=plan.backends, config=method
                    )
                except WrongResultError as error:
                    failures.append(str(error))
                except torch.OutOfMemoryError as error:
                    failures.append(f"{plan.op} {workload.label}: {error}")
                progress.update()
            report.entries += entries
            tqdm.write(_describe(plan, entries, report.rooflines[dtype_name(plan.dtype)]))
    return report, failures


def _describe(plan: OpPlan, entries: Sequence[BenchmarkEntry], roofline: Roofline) -> str:
    header = ("Case", "Variant", "Time, us", "Speed-up", "Rate", "Of roofline", "Bound by")
    rows = [header, *(_row(entry, roofline) for entry in entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, "<<>>>><", widths, strict=True)
        )
        for row in rows
    ]
    lines += [f"{name} is unavailable: {reason}" for name, reason in plan.unavailable.items()]
    if not plan.backends:
        lines.append(f"No kernel above could run, so {OURS} is the op with no backend named.")
    return "\n".join(
        [f"\n{plan.op}, {dtype_name(plan.dtype)}", *(f"  {x}".rstrip() for x in lines)]
    )


def _row(entry: BenchmarkEntry, roofline: Roofline) -> tuple[str, ...]:
    seconds = entry.latency_ms / 1000
    return (
        entry.test_name,
        entry.variant,
        f"{1000 * entry.latency_ms:.1f}",
        format_ratio(entry.speedup),
        _flop_rate(entry.flops / seconds)
        if entry.flops
        else _byte_rate(entry.bytes_moved / seconds),
        f"{roofline.share(entry):.0%}",
        "memory" if roofline.is_memory_bound(entry) else "compute",
    )


def _flop_rate(per_second: float) -> str:
    scale, prefix = (1e12, "T") if per_second >= 1e12 else (1e9, "G")
    return f"{format_number(per_second / scale)} {prefix}FLOP/s"


def _byte_rate(per_second: float) -> str:
    return f"{format_number(per_second / 1e9)} GB/s"
