"""The results file, and the tables in the docs that are made from it."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

Results = dict[str, Any]

FORMAT_VERSION = 1
RESULTS_PATH = Path(__file__).parent / "results" / "h100.json"
_ROOT = Path(__file__).parents[1]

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


def _headlines(results: Results) -> str:
    lines = []
    for group in ("forward", "backward", "odd", "decode", "random", "linear_gelu"):
        ratio = statistics.geometric_mean(map(speedup, _rows(results, group, "bfloat16")))
        lines.append([*GROUPS[group], f"{ratio:.2f}x"])
    return _table(["Work", "Peer", "Speed-up"], lines)


def _all_tables(results: Results) -> str:
    machine = ", ".join(f"{name} {value}" for name, value in results["environment"].items())
    details = (_details(results, group) for group in GROUPS)
    return "\n".join([f"{machine}.\n", summary(results), *details])


def pages(results: Results) -> dict[Path, str]:
    """The text of each page that shows results, with its generated part rewritten."""
    texts = {}
    for name, tables in [("README.md", _headlines), ("docs/performance.md", _all_tables)]:
        before, after = _GENERATED.split((_ROOT / name).read_text(encoding="utf-8"))
        texts[_ROOT / name] = before + tables(results) + after
    return texts


def update_docs() -> None:
    for path, text in pages(load(RESULTS_PATH)).items():
        _replace(path, text)


if __name__ == "__main__":
    update_docs()
