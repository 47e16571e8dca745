"""Prints the survey of model families as a table, or with --speed their times on a GPU."""

import argparse
import os
import statistics
import sys
from collections.abc import Sequence

import torch

from benchmarks.families.speed import EAGER, INDUCTOR, OURS, speeds
from benchmarks.families.survey import survey
from benchmarks.families.table import FAMILIES


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def _print_header(*cells: str) -> None:
    _print_row(*cells)
    _print_row(*["---"] * len(cells))


def print_speeds(names: Sequence[str], jobs: int) -> None:
    _print_header(
        "Family", "Eager, ms", "Inductor, ms", "Ours, ms", "Speed-up", "Memory", "First call, s"
    )
    ratios = []
    for first in range(0, len(names), jobs):
        for name, speed in speeds(names[first : first + jobs]):
            times = (
                f"{speed.milliseconds[x]:.2f}" if x in speed.milliseconds else ""
                for x in (EAGER, INDUCTOR, OURS)
            )
            memory = speed.peak_bytes[OURS] / speed.peak_bytes[speed.peer]
            _print_row(
                name,
                *times,
                f"{speed.ratio:.2f}x",
                f"{memory:.2f}x",
                f"{speed.first_call_seconds:.0f}",
            )
            ratios.append(speed.ratio)
    print(f"\nGeomean {statistics.geometric_mean(ratios):.2f}x on {torch.cuda.get_device_name()}")


def print_survey(names: Sequence[str]) -> None:
    _print_header("Family", "Library", "Task", "On our kernels", "Ops")
    for name in names:
        family = FAMILIES[name]
        found, task = survey(family), "training" if family.trains else "inference"
        ops = ", ".join(f"`{op}`" for op in sorted(found.ops))
        _print_row(name, family.library, task, f"{found.share:.0%}", ops)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--speed", action="store_true", help="time them at their real widths")
    parser.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="how many compile at once"
    )
    options = parser.parse_args(argv)
    if options.jobs < 1:
        parser.error("--jobs needs to be at least 1")
    if not options.speed:
        print_survey(options.families)
    elif torch.cuda.is_available():
        print_speeds(options.families, options.jobs)
    else:
        parser.error("--speed needs a GPU, and PyTorch finds none")
    return 0


if __name__ == "__main__":
    sys.exit(main())
