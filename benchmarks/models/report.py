"""Makes the whole models' tables in the README and the docs from the recorded results."""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.models.results import Measurement, Results
from benchmarks.models.rows import EAGER, INDUCTOR, OURS, OURS_SM80, ROWS, TUNED, VARIANTS
from torch_kernels.benchmark._tables import escape, format_ratio, markdown_table
from torch_kernels_common.files import write_file

ROOT = Path(__file__).parents[2]
RECORDED = "benchmarks/results/h100_models.json"
# A list of {"work", "peer", "ours_ms", "peer_ms"}: the rows of ONNX Runtime and TVM.
OTHER_RUNTIMES = "benchmarks/results/h100_runtimes.json"

_START, _END = "<!-- generated: models -->\n", "<!-- /generated: models -->"
_GENERATED = re.compile(f"(?<={_START}).*?(?={_END})", re.DOTALL)
_SHOWN_ENVIRONMENT = ("GPU", "CPU", "torch", "torch_kernels", "transformers", "peft")
_HEADER = ("Work", "Ours, ms", "Strongest peer", "Speed-up", "Over eager", "Memory, of the peer's")
_FIRST_RESULT = "First result, of Inductor's time"
# With the first row of another runtime, these are the README's.
_HEADLINES = ("gpt2", "llama_lora", "bert", "bert_latency", "resnet")


def _ratio(numerator: float | None, denominator: float | None) -> str:
    return format_ratio(numerator / denominator) if numerator and denominator else ""


def _number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"


def _summary_row(title: str, row: Mapping[str, Measurement], variant: str = OURS) -> list[str]:
    ours = row[variant]
    peer = min(row.keys() & {EAGER, INDUCTOR, TUNED}, key=lambda name: row[name].time_ms)
    return [
        title,
        _number(ours.time_ms, 2),
        VARIANTS[peer],
        *(_ratio(row[rival].time_ms, ours.time_ms) for rival in (peer, EAGER)),
        _ratio(ours.peak_gib, row[peer].peak_gib),
        _ratio(ours.first_result_s, row[INDUCTOR].first_result_s),
    ]


def _other_runtimes() -> list[list[str]]:
    path = ROOT / OTHER_RUNTIMES
    lines = []
    for row in json.loads(path.read_text(encoding="utf-8")) if path.exists() else ():
        cells = [escape(row["work"]), _number(row["ours_ms"], 2), escape(row["peer"])]
        lines.append([*cells, _ratio(row["peer_ms"], row["ours_ms"]), "", "", ""])
    return lines


def headlines(results: Results) -> str:
    names = filter(results.rows.__contains__, _HEADLINES)
    lines = [_summary_row(ROWS[name].title, results.rows[name]) for name in names]
    return markdown_table(_HEADER, [line[:-1] for line in lines + _other_runtimes()[:1]])


def summary(results: Results) -> str:
    hopper, elsewhere = [], []
    for name, measurements in results.rows.items():
        row = ROWS[name]
        (elsewhere if row.on_cpu else hopper).append(_summary_row(row.title, measurements))
        if OURS_SM80 in measurements:
            elsewhere.append(_summary_row(f"{row.title}, sm_80's choices", measurements, OURS_SM80))
    return markdown_table([*_HEADER, _FIRST_RESULT], hopper + _other_runtimes() + elsewhere)


def details(results: Results) -> str:
    """Every variant, also of a row that lacks some."""
    lines = []
    for name, row in results.rows.items():
        peer = row.get(ROWS[name].peer)
        lines += [
            [
                ROWS[name].title,
                label,
                _number(measurement.time_ms, 3),
                f"{min(measurement.turns_ms):.3f} to {max(measurement.turns_ms):.3f}",
                _ratio(peer and peer.time_ms, measurement.time_ms),
                _number(measurement.peak_gib, 2),
                _number(measurement.first_result_s, 1),
                f"{measurement.compilations} / {measurement.graphs}",
                _number(measurement.error_share, 2),
            ]
            for variant, label in VARIANTS.items()
            if (measurement := row.get(variant))
        ]
    header = ["Work", "Variant", "Median, ms", "Range, ms", "Over the peer", "Peak, GiB"]
    header += ["First result, s", "Compilations / graphs", "Error, of the allowed"]
    return markdown_table(header, lines)


def _all_tables(results: Results) -> str:
    machine = ", ".join(f"{fact} {results.environment[fact]}" for fact in _SHOWN_ENVIRONMENT)
    return "\n".join([f"{escape(machine)}.\n", summary(results)])


def pages(results: Results) -> dict[Path, str]:
    """The text of each page that shows results, with its generated part rewritten."""
    texts = {}
    for name, generate in [("README.md", headlines), ("docs/performance.md", _all_tables)]:
        parts = _GENERATED.split((ROOT / name).read_text(encoding="utf-8"))
        if len(parts) != 2:
            raise ValueError(f"{name} needs one pair of lines {_START.strip()} and {_END}")
        texts[ROOT / name] = generate(results).join(parts)
    return texts


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.report", description=__doc__)
    parser.add_argument(
        "--merge",
        nargs="+",
        type=Path,
        default=[],
        metavar="FILE",
        help="first record the rows in these files from `python -m benchmarks.models --output`",
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="record only these")
    arguments, recorded = parser.parse_args(argv), ROOT / RECORDED
    try:
        is_first = arguments.merge and not recorded.exists()
        results = Results({}) if is_first else Results.load(recorded)
        for path in arguments.merge:
            run = Results.load(path)
            run.rows = {name: row for name, row in run.rows.items() if name in arguments.rows}
            try:
                results = results.merged_with(run)
            except ValueError as error:
                raise ValueError(f"{path}: {error}") from error
        texts = pages(results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    results.save(recorded)
    for path, text in texts.items():
        write_file(path, text)


if __name__ == "__main__":
    main()
