"""The tuning log: a header line, then a JSON object a line for each measurement."""

import dataclasses
import json
import math
import os
import warnings
from pathlib import Path
from typing import Any

from torch_kernels_common.files import write_file

_FORMAT = "tvm_bridge.tuning"
_FORMAT_VERSION = 1
_HEADER = json.dumps({"format": _FORMAT, "format_version": _FORMAT_VERSION}).encode() + b"\n"


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One schedule of one function, with either its time or its error.

    Attributes:
        function: A hash of the unscheduled function.
        name: What the model calls it. For readers only.
        target: The target, with all its attributes.
        tvm: TVM's version, on which the meaning of a trace depends.
        program: A hash of the scheduled function.
        trace: The steps of the schedule, or None for the default schedule.
        is_checked: Whether a time means that it gave the default schedule's results.
    """

    function: str
    name: str
    target: dict[str, Any]
    tvm: str
    program: str
    seconds: float | None
    error: str | None
    trace: list[Any] | None
    is_checked: bool = False


def _parse(line: bytes) -> Measurement:
    measurement = Measurement(**json.loads(line))
    if measurement.seconds is not None and not 0 < measurement.seconds < math.inf:
        raise ValueError(f"seconds is {measurement.seconds}")
    if not isinstance(measurement.function, str) or not isinstance(measurement.program, str):
        raise TypeError("a hash is not a string")
    return measurement


def _check_header(line: bytes, path: Path) -> None:
    not_a_log = f"{path} is not a tuning log of tvm_bridge; give log_file another path"
    try:
        header = json.loads(line)
    except ValueError as error:
        raise ValueError(not_a_log) from error
    if not isinstance(header, dict) or header.get("format") != _FORMAT:
        raise ValueError(not_a_log)
    if header.get("format_version") != _FORMAT_VERSION:
        raise ValueError(
            f"{path} has format_version {header.get('format_version')!r}, "
            f"but this release reads only {_FORMAT_VERSION}"
        )


class TuningLog:
    """Opens the log at `path`, which is created with its folders if need be.

    Attributes:
        earlier: What it held when it was opened.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.earlier: list[Measurement] = []
        self._separator = b""
        content = self.path.read_bytes() if self.path.exists() else b""
        if content != _HEADER and _HEADER.startswith(content):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_file(self.path, _HEADER)
            return
        header, *lines = content.splitlines()
        _check_header(header, self.path)
        for number, line in enumerate(lines, start=2):
            try:
                self.earlier.append(_parse(line))
            except (TypeError, ValueError) as error:
                warnings.warn(f"{self.path}: skipped damaged line {number}: {error}", stacklevel=3)
        if not content.endswith(b"\n"):
            self._separator = b"\n"  # A kill cut the last line short; the next must not join it.

    def append(self, measurement: Measurement) -> None:
        line = json.dumps(vars(measurement), separators=(",", ":")).encode()
        with self.path.open("ab") as file:
            file.write(self._separator + line + b"\n")
        self._separator = b""
