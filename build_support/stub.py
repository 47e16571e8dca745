"""Writes the DLPack module's type stub from the op table of the core that was just built."""

import ctypes
from pathlib import Path

_ALL_PARAMETERS = -1
# By TkKind.
_TYPES = "_Tensor", "_Tensor | None", "float", "int", "bool", "object", "float | None"


class _Value(ctypes.Union):
    _fields_ = (("real", ctypes.c_double), ("integer", ctypes.c_int64))


class _Parameter(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("kind", ctypes.c_int32),
        ("has_default", ctypes.c_int32),
        ("default", _Value),
    )

    def __str__(self) -> str:
        kind, value = _TYPES[self.kind], self.default
        defaults = {"float": value.real, "int": value.integer, "bool": bool(value.integer)}
        default = f" = {defaults.get(kind)}" if self.has_default else ""
        return f"{self.name.decode()}: {kind}{default}"


class _Op(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("parameters", ctypes.POINTER(_Parameter)),
        ("parameter_count", ctypes.c_int32),
        ("output_count", ctypes.c_int32),
    )

    def __str__(self) -> str:
        first, *others = self.parameters[: self.parameter_count]
        parameters = ", ".join([f"{first.name.decode()}: _T", *map(str, others)])
        results = ", ".join(["_T"] * self.output_count)
        results = results if self.output_count == 1 else f"tuple[{results}]"
        return (
            f"def {self.name.decode()}({parameters}, *, stream: _Stream = None) -> {results}: ..."
        )


def write_stub(core_path: Path, stub: Path) -> Path:
    core = ctypes.CDLL(str(core_path.resolve()))
    core.tk_op_at.restype = core.tk_op_with_parameters.restype = ctypes.POINTER(_Op)
    rows = (core.tk_op_at(index) for index in range(core.tk_op_count()))
    ops = (core.tk_op_with_parameters(row, _ALL_PARAMETERS).contents for row in rows)
    lines = [f"{op}\n" for op in ops if not op.name.startswith(b"_")]
    head = Path(__file__).with_name("dlpack_stub.txt").read_text(encoding="utf-8")
    stub.write_text("".join([head, "\n", *lines]), encoding="utf-8")
    return stub
