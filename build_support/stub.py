"""Writes the DLPack module's type stub from the op table of the core that was just built."""

from pathlib import Path
from typing import Any

from torch_kernels_common.c_api import rows_of

# By TkKind.
_TYPES = "_Tensor", "_Tensor | None", "float", "int", "bool", "object", "float | None"


def write_stub(core_path: Path, stub: Path) -> Path:
    rows = rows_of(core_path.resolve())
    lines = [_declaration(name, op) for name, op in rows.items() if not name.startswith("_")]
    head = Path(__file__).with_name("dlpack_stub.txt").read_text(encoding="utf-8")
    stub.write_text("".join([head, "\n", *lines]), encoding="utf-8")
    return stub


def _declaration(name: str, op: Any) -> str:
    first, *others = op.parameters[: op.parameter_count]
    parameters = ", ".join([f"{first.name.decode()}: _T", *map(_parameter, others)])
    results = ", ".join(["_T"] * op.output_count)
    results = results if op.output_count == 1 else f"tuple[{results}]"
    return f"def {name}({parameters}, *, stream: _Stream = None) -> {results}: ...\n"


def _parameter(parameter: Any) -> str:
    kind, value = _TYPES[parameter.kind], parameter.default
    defaults = {"float": value.real, "int": value.integer, "bool": bool(value.integer)}
    default = f" = {defaults.get(kind)}" if parameter.has_default else ""
    return f"{parameter.name.decode()}: {kind}{default}"
