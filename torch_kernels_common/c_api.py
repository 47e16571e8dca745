"""The op table's C API, through ctypes."""

import ctypes
import functools
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# As DLPack's code, bits and lanes. The core decides which of them an argument may have.
DTYPES = {
    "float16": (2, 16, 1),
    "bfloat16": (4, 16, 1),
    "float32": (2, 32, 1),
    "float64": (2, 64, 1),
    "int8": (0, 8, 1),
    "int32": (0, 32, 1),
    "int64": (0, 64, 1),
    "uint8": (1, 8, 1),
    "bool": (6, 8, 1),
    "float8_e4m3fn": (10, 8, 1),
}
HOPPER = 90

_CPU, _CUDA = 1, 2
_FLOAT, _OPTIONAL_FLOAT = 2, 6
_ALL_PARAMETERS = -1


class View(NamedTuple):
    """All that the core reads of a tensor. Without strides, it is contiguous."""

    dtype: str
    shape: Sequence[int]
    strides: Sequence[int] | None = None
    address: int = 0
    gpu: int | None = None


class _DLDataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", _DLDataType),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Value(ctypes.Union):
    _fields_ = (
        ("tensor", ctypes.POINTER(_DLTensor)),
        ("real", ctypes.c_double),
        ("integer", ctypes.c_int64),
        ("dtype", _DLDataType),
    )


class _Parameter(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("kind", ctypes.c_int),
        ("has_default", ctypes.c_int32),
        ("default", _Value),
    )


class _Op(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("parameters", ctypes.POINTER(_Parameter)),
        ("parameter_count", ctypes.c_int32),
        ("output_count", ctypes.c_int32),
    )


class _Context(ctypes.Structure):
    _fields_ = (("pointers", ctypes.c_void_p * 3), ("allow_tf32", ctypes.c_int32))


class _Support(ctypes.Structure):
    _fields_ = (("backend", ctypes.c_uint32), ("reason", ctypes.c_char_p))


def library_path(name: str) -> Path:
    """Of one of the native libraries, which needs only the other files of its folder."""
    # Importing torch_kernels would import torch.
    spec = importlib.util.find_spec("torch_kernels")
    package = Path(spec.origin).parent if spec and spec.origin else Path("torch_kernels")
    path = package.resolve() / "lib" / (name + (".dylib" if sys.platform == "darwin" else ".so"))
    if not path.is_file():
        raise ImportError(
            f"torch_kernels is not built: {path} is missing. Reinstall with "
            "`pip install --force-reinstall --no-deps .` from the source tree."
        )
    return path


def rows_of(library: Path) -> dict[str, Any]:
    """Each `TkOp` of a core library, with all its parameters, by its name."""
    core = ctypes.CDLL(str(library))
    core.tk_op_at.restype = core.tk_op_with_parameters.restype = ctypes.POINTER(_Op)
    rows = (core.tk_op_at(index) for index in range(core.tk_op_count()))
    ops = (core.tk_op_with_parameters(row, _ALL_PARAMETERS).contents for row in rows)
    return {op.name.decode(): op for op in ops}


@functools.cache
def rows() -> dict[str, Any]:
    return rows_of(library_path("libtorch_kernels"))


def input_names(op_name: str) -> list[str]:
    """The op's tensors, in order."""
    return [each.name.decode() for each in _parameters(op_name) if each.kind < _FLOAT]


def support(op_name: str, arguments: Mapping[str, Any], arch: int) -> tuple[int, str | None]:
    """The backend for a call on such a GPU, and why not a better one. A bad call is an error."""
    return _ask("tk_private_call_support", op_name, pack(op_name, arguments), arch)


def dtype_support(op_name: str, dtype: str, arch: int) -> tuple[int, str | None]:
    """The same for the op's usual call."""
    return _ask("tk_private_dtype_support", op_name, _dtype(op_name, dtype), arch)


def bind(op_name: str, arguments: Mapping[str, Any], *outputs: View) -> functools.partial[None]:
    """A function that queues the call on the default stream, with no scratch memory."""
    results = (_DLTensor * len(outputs))(*(_tensor(op_name, each) for each in outputs))
    op, context = ctypes.pointer(rows()[op_name]), ctypes.pointer(_Context())
    return functools.partial(_call, "tk_run", op, pack(op_name, arguments), results, context)


def pack(op_name: str, arguments: Mapping[str, Any]) -> Any:
    """As `TkValue`s. An argument that is missing or None has its default. A string is a dtype."""

    def value(parameter: Any) -> Any:
        argument = arguments.get(parameter.name.decode())
        if argument is None:
            return parameter.default
        if isinstance(argument, View):
            return _Value(tensor=ctypes.pointer(_tensor(op_name, argument)))
        if isinstance(argument, str):
            return _Value(dtype=_dtype(op_name, argument))
        is_real = parameter.kind in (_FLOAT, _OPTIONAL_FLOAT)
        return _Value(real=argument) if is_real else _Value(integer=argument)

    values = list(map(value, _parameters(op_name)))
    return (_Value * len(values))(*values)


@functools.cache
def _core() -> ctypes.CDLL:
    core = ctypes.CDLL(str(library_path("libtorch_kernels")))
    core.tk_last_error.restype = ctypes.c_char_p
    return core


def _call(function: str, *args: object) -> None:
    if getattr(_core(), function)(*args) != 0:
        raise ValueError(_core().tk_last_error().decode())


def _ask(function: str, op_name: str, subject: Any, arch: int) -> tuple[int, str | None]:
    found = _Support()
    _call(function, op_name.encode(), subject, arch, ctypes.byref(found))
    return found.backend, found.reason and found.reason.decode()


def _parameters(op_name: str) -> list[Any]:
    op = rows()[op_name]
    return list(op.parameters[: op.parameter_count])


def _dtype(op_name: str, dtype: str) -> _DLDataType:
    if dtype not in DTYPES:
        raise ValueError(f"{op_name}: the kernels take no {dtype}")
    return _DLDataType(*DTYPES[dtype])


def _tensor(op_name: str, view: View) -> _DLTensor:
    sizes = ctypes.c_int64 * len(view.shape)
    return _DLTensor(
        data=view.address,
        device_type=_CPU if view.gpu is None else _CUDA,
        device_id=view.gpu or 0,
        ndim=len(view.shape),
        dtype=_dtype(op_name, view.dtype),
        shape=sizes(*view.shape),
        strides=sizes(*view.strides) if view.strides else None,
    )
