"""The layout of a saved report."""

import math
import reprlib
from dataclasses import asdict
from typing import Any

from torch_kernels.benchmark._entry import REAL_FIELDS, BenchmarkEntry

Document = dict[str, Any]

_FIRST_VERSION = FORMAT_VERSION = 2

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


def checked(document: object) -> Document:
    """The report, if this release can read it."""
    current: Document = expect(document, dict, "the report")
    version = current.get("format_version")
    if type(version) is not int or version < _FIRST_VERSION:
        found = "missing" if version is None else reprlib.repr(version)
        raise ValueError(f"format_version is {found}, so this is not a benchmark report")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"format_version is {version}, but this torch_kernels reads up to {FORMAT_VERSION}. "
            "Upgrade it to open the report."
        )
    return current
