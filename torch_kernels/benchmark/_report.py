"""A run's measurements, and its file."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from torch_kernels.benchmark import _formats
from torch_kernels.benchmark._entry import BenchmarkEntry
from torch_kernels.benchmark._environment import format_environment_info
from torch_kernels.benchmark._roofline import Roofline
from torch_kernels.benchmark._tables import entry_table
from torch_kernels_common.files import StrPath, write_file

_Part = TypeVar("_Part")


@dataclass
class BenchmarkReport:
    """Measurements, with what they ran on.

    Attributes:
        entries: In the order in which they were added.
        environment: By default, this process's `format_environment_info()`.
        rooflines: The ceilings measured in the same run, by dtype.
    """

    entries: list[BenchmarkEntry] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=format_environment_info)
    rooflines: dict[str, Roofline] = field(default_factory=dict)

    def add_entry(self, entry: BenchmarkEntry) -> None:
        if not isinstance(entry, BenchmarkEntry):
            raise TypeError(f"entry is a {type(entry).__name__}, but must be a BenchmarkEntry")
        self.entries.append(entry)

    def to_markdown_table(self) -> str:
        """One row an entry. Optional columns appear if any entry fills them."""
        return entry_table(self.entries)

    def to_dict(self) -> dict[str, Any]:
        """A copy as plain JSON values. NaN and infinity are the strings "NaN" and "Infinity"."""
        return {
            "format_version": _formats.FORMAT_VERSION,
            "environment": dict(self.environment),
            "rooflines": {dtype: asdict(roofline) for dtype, roofline in self.rooflines.items()},
            "entries": [_formats.encode_entry(entry) for entry in self.entries],
        }

    def to_json(self, indent: int | None = 2) -> str:
        return json.dumps(self.to_dict(), indent=indent, allow_nan=False)

    def save_json(self, path: StrPath) -> None:
        """Replaces the file in one step, so that no reader or crash sees a part of it."""
        write_file(path, self.to_json() + "\n")

    @classmethod
    def from_json(cls, path: StrPath) -> "BenchmarkReport":
        """Opens a file from this or any earlier version.

        Raises:
            ValueError: It is malformed, or from a newer version. The message names the file.
        """
        content = Path(path).read_bytes()
        try:
            document = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        try:
            return cls._from_document(_formats.checked(document))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    @classmethod
    def _from_document(cls, document: _formats.Document) -> "BenchmarkReport":
        entries = _formats.expect(document.get("entries"), list, "entries")
        environment = _formats.expect(document.get("environment"), dict, "environment")
        rooflines = _formats.expect(document.get("rooflines", {}), dict, "rooflines")
        return cls(
            [
                _part(f"entries[{index}]", _formats.decode_entry, fields)
                for index, fields in enumerate(entries)
            ],
            {name: str(value) for name, value in environment.items()},
            {
                dtype: _part(f"rooflines.{dtype}", lambda rates: Roofline(**rates), fields)
                for dtype, fields in rooflines.items()
            },
        )


def _part(where: str, decode: Callable[[_formats.Document], _Part], fields: object) -> _Part:
    document = _formats.expect(fields, dict, where)
    try:
        return decode(document)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{where}: {error}") from error
