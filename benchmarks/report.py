"""The results file, and the tables in docs/performance.md that are made from it."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

Results = dict[str, Any]

FORMAT_VERSION = 1
RESULTS_PATH = Path(__file__).parent / "results" / "h100.json"
DOCS_PATH = Path(__file__).parents[1] / "docs" / "performance.md"

# Group: (title, peer).
GROUPS = {
    "forward": ("Model and square shapes", "cuBLAS"),
    "backward": ("Their backward products", "cuBLAS"),
    "odd": ("Odd shapes", "cuBLAS on padded copies"),
    "decode": ("Decode shapes", "cuBLAS"),
    "random": ("Random shapes", "cuBLAS"),
    "linear_gelu": ("Linear + bias + erf GELU", "eager PyTorch"),
    "gelu": ("GELU", "a plain stream"),
    "host": ("Host time per call", "`F.linear`"),
}

_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- /generated -->)", re.DOTALL)


def load(path: Path) -> Results:
    results: Results = json.loads(path.read_text(encoding="utf-8"))
    version = results.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, but needs {FORMAT_VERSION}")
    return results


def save(results: Results, path: Path) -> None:
    _replace(path, json.dumps({"format_version": FORMAT_VERSION, **results}, indent=1) + "\n")


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def speedup(row: dict[str, Any]) -> float:
    return float(row["peer_us"] / row["ours_us"])


def _rows(results: Results, group: str, dtype: str) -> list[dict[str, Any]]:
    return [row for row in results["rows"] if (row["group"], row["dtype"]) == (group, dtype)]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def summary(results: Results) -> str:
    lines = []
    for group, (title, peer) in GROUPS.items():
        bf16, fp16 = (
            [speedup(row) for row in _rows(results, group, dtype)]
            for dtype in ("bfloat16", "float16")
        )
        if bf16 and fp16:
            ratios = statistics.geometric_mean(bf16), min(bf16), statistics.geometric_mean(fp16)
            lines.append([title, peer, *(f"{ratio:.2f}x" for ratio in ratios)])
    return _table(["Work", "Peer", "bf16 geomean", "bf16 lowest", "fp16 geomean"], lines)


def _rate(row: dict[str, Any]) -> str:
    if row.get("flops"):
        return f"{row['flops'] / row['ours_us'] / 1e6:.0f} TFLOP/s"
    return f"{row['bytes'] / row['ours_us'] / 1e6:.2f} TB/s" if row.get("bytes") else ""


def _details(results: Results, group: str) -> str:
    pairs = zip(_rows(results, group, "bfloat16"), _rows(results, group, "float16"), strict=True)
    lines = [
        [
            row["label"],
            f"{row['ours_us']:.1f}",
            f"{row['peer_us']:.1f}",
            _rate(row),
            f"{speedup(row):.2f}x",
            f"{speedup(fp16_row):.2f}x",
            f"`{row['kernel'].removeprefix('gemm_sm90 ')}`",
        ]
        for row, fp16_row in pairs
    ]
    header = ["Case", "Ours, µs", "Peer, µs", "Our rate", "Speed-up", "In fp16", "Kernel"]
    return f"### {GROUPS[group][0]}\n\n{_table(header, lines)}"


def with_tables(page: str, results: Results) -> str:
    """`page` with its generated part rewritten."""
    machine = ", ".join(f"{name} {value}" for name, value in results["environment"].items())
    parts = [f"{machine}.\n", summary(results), *(_details(results, group) for group in GROUPS)]
    return _GENERATED.sub(lambda _: "\n".join(parts), page)


def update_docs() -> None:
    _replace(DOCS_PATH, with_tables(DOCS_PATH.read_text(encoding="utf-8"), load(RESULTS_PATH)))


if __name__ == "__main__":
    update_docs()
