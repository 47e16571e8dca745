"""The layouts of a saved report, and the steps from each to the next."""

import math
import reprlib
from collections.abc import Callable
from dataclasses import asdict
from decimal import Decimal
from typing import Any

from torch_kernels.benchmark._entry import OURS, REAL_FIELDS, BenchmarkEntry

Document = dict[str, Any]

FORMAT_VERSION = 2

# JSON has no such numbers, so they are saved as strings.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def encode_entry(entry: BenchmarkEntry) -> Document:
    return {
        name: _NOT_FINITE[str(value)]
        if isinstance(value, float) and not math.isfinite(value)
        else value
        for name, value in asdict(entry).items()
    }


def decode_entry(fields: Document) -> BenchmarkEntry:
    not_finite = {
        name: float(fields[name])
        for name in REAL_FIELDS
        if fields.get(name) in _NOT_FINITE.values()
    }
    arguments: Document = {"timestamp": None, **fields, **not_finite}
    return BenchmarkEntry(**arguments)


def expect(value: Any, kind: type[dict[Any, Any] | list[Any]], what: str) -> Any:
    """Returns `value` if it is a JSON object or array, as `kind` says."""
    if not isinstance(value, kind):
        needs = "an object" if kind is dict else "an array"
        found = "missing" if value is None else reprlib.repr(value)
        raise ValueError(f"{what} is {found}, but must be {needs}")
    return value


def upgrade(document: object) -> Document:
    """The same report in the current layout."""
    current: Document = expect(document, dict, "the report")
    version = current.get("format_version")
    if type(version) is not int or version < 1:
        found = "missing" if version is None else reprlib.repr(version)
        raise ValueError(f"format_version is {found}, so this is not a benchmark report")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"format_version is {version}, but this torch_kernels reads up to {FORMAT_VERSION}. "
            "Upgrade it to open the report."
        )
    for step in range(version, FORMAT_VERSION):
        current = _UPGRADES[step](current)
    return current


def _milliseconds(row: Document, key: str) -> float:
    if type(row[key]) not in (int, float):
        raise ValueError(f"{key} is {reprlib.repr(row[key])}, but must be a number")
    # In decimal, so that the digits stay as they were recorded.
    return float(Decimal(str(row[key])).scaleb(-3))


def _from_version_1(document: Document) -> Document:
    """Version 1 had `rows` of our time and the peer's, in microseconds, and no timestamps."""
    environment = expect(document.get("environment"), dict, "environment")
    entries = []
    for index, row in enumerate(expect(document.get("rows"), list, "rows")):
        expect(row, dict, f"rows[{index}]")
        try:
            entries.append(
                {
                    "module_name": row["group"],
                    "test_name": row["label"],
                    "hardware": environment.get("GPU", ""),
                    "latency_ms": _milliseconds(row, "ours_us"),
                    "variant": OURS,
                    "dtype": row["dtype"],
                    "kernel": row["kernel"],
                    "baseline_ms": _milliseconds(row, "peer_us"),
                    "flops": row.get("flops", 0),
                    "bytes_moved": row.get("bytes", 0),
                }
            )
        except KeyError as error:
            raise ValueError(f"rows[{index}] has no {error}") from error
    return {"format_version": 2, "environment": environment, "rooflines": {}, "entries": entries}


_UPGRADES: dict[int, Callable[[Document], Document]] = {1: _from_version_1}
