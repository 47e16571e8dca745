"""Whether the native library would serve a call. The core is asked, and needs no GPU for it."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_kernels._native import _core

# The dtypes of the calls that exporters leave to the library, as DLPack's code, bits and lanes. The
# core decides which of them an argument may have.
_DLPACK_DTYPES = {
    torch.float16: (2, 16, 1),
    torch.bfloat16: (4, 16, 1),
    torch.float32: (2, 32, 1),
    torch.int32: (0, 32, 1),
    torch.int64: (0, 64, 1),
    torch.uint8: (1, 8, 1),
    torch.bool: (6, 8, 1),
    torch.float8_e4m3fn: (10, 8, 1),
}
_DLPACK_CPU = 1
_ABSENT_FLOAT = -1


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


class _TkValue(ctypes.Union):
    _fields_ = (
        ("tensor", ctypes.POINTER(_DLTensor)),
        ("real", ctypes.c_double),
        ("integer", ctypes.c_int64),
        ("dtype", _DLDataType),
    )


def has_kernels_for(dtypes: Iterable[torch.dtype]) -> bool:
    return all(dtype in _DLPACK_DTYPES for dtype in dtypes)


def route_on_hopper(op_name: str, arguments: Sequence[Any]) -> int:
    """The TkRoute of a call with all its arguments, which is 0 if nothing serves it.

    Tensors are taken to be contiguous, and must have dtypes that the library has kernels for.
    """
    parameters = getattr(torch.ops.Kernels, op_name).default._schema.arguments
    values = [
        _to_value(argument, str(parameter.type))
        for argument, parameter in zip(arguments, parameters, strict=True)
    ]
    core, route = _core(), ctypes.c_int32()
    array = (_TkValue * len(values))(*values)
    if core.tk_private_route_on_hopper(op_name.encode(), array, ctypes.byref(route)) != 0:
        core.tk_last_error.restype = ctypes.c_char_p
        raise ValueError(core.tk_last_error().decode())
    return route.value


def _to_value(argument: Any, schema_type: str) -> _TkValue:
    if isinstance(argument, torch.Tensor):
        shape = (ctypes.c_int64 * argument.dim())(*argument.shape)
        dtype = _DLPACK_DTYPES[argument.dtype]
        tensor = _DLTensor(device_type=_DLPACK_CPU, ndim=len(shape), dtype=dtype, shape=shape)
        return _TkValue(tensor=ctypes.pointer(tensor))
    if isinstance(argument, torch.dtype):
        return _TkValue(dtype=_DLPACK_DTYPES[argument])
    if schema_type in ("float", "Optional[float]"):
        return _TkValue(integer=_ABSENT_FLOAT) if argument is None else _TkValue(real=argument)
    return _TkValue() if argument is None else _TkValue(integer=argument)
