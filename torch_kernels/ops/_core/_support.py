"""Asks the core which backend would serve a call. That needs no GPU, and no real tensors."""

import ctypes
import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torch_kernels import _native

# As DLPack's code, bits and lanes. The core decides which of them an argument may have.
_DLPACK_DTYPES = {
    torch.float16: (2, 16, 1),
    torch.bfloat16: (4, 16, 1),
    torch.float32: (2, 32, 1),
    torch.float64: (2, 64, 1),
    torch.int8: (0, 8, 1),
    torch.int32: (0, 32, 1),
    torch.int64: (0, 64, 1),
    torch.uint8: (1, 8, 1),
    torch.bool: (6, 8, 1),
    torch.float8_e4m3fn: (10, 8, 1),
}
_DLPACK_CPU = 1
_ABSENT_FLOAT = -1
# The core's choices tell a size of 1, which broadcasts, from all the larger ones.
ANY_SIZE = 2


class Backend(enum.IntEnum):
    NONE = 0
    CUBLASLT = 1
    PORTABLE = 2
    HOPPER = 4


class Support(NamedTuple):
    """`reason` says why none of our own kernels serves the call, and is None if one does."""

    backend: Backend
    reason: str | None


class Operand(NamedTuple):
    """All that the core reads of a tensor. Without strides, it is contiguous."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None


def why_no_gpu(device: torch.device) -> str | None:
    """Why this build can run nothing on `device`. A fake tensor may name an absent GPU."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return "the kernels need an NVIDIA GPU"
    return _native.cuda_unavailable_reason()


@functools.cache
def for_dtype(op_name: str, dtype: torch.dtype, arch: int) -> Support:
    """For the op's usual call on a GPU with that compute capability."""
    try:
        return _ask("tk_private_dtype_support", op_name, _to_dlpack(op_name, dtype), arch)
    except ValueError as error:
        return Support(Backend.NONE, str(error))


def for_call(op_name: str, arguments: Iterable[Any], arch: int) -> Support:
    """Takes all the arguments, with traced sizes as they were seen. Bad ones raise a ValueError."""
    return _for_described_call(op_name, tuple(map(_describe, arguments)), arch)


def may_export(dtypes: Iterable[torch.dtype]) -> bool:
    """Exporters leave float64 to the runtime's own operators."""
    return all(dtype in _DLPACK_DTYPES and dtype != torch.float64 for dtype in dtypes)


def _describe(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        shape, strides = (tuple(map(_describe, x)) for x in (argument.shape, argument.stride()))
        return Operand(argument.dtype, shape, strides)
    if isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool):
        return ANY_SIZE if argument.node.hint is None else argument.node.hint
    return argument


@functools.lru_cache(maxsize=1024)
def _for_described_call(op_name: str, arguments: Sequence[Any], arch: int) -> Support:
    parameters = getattr(torch.ops.Kernels, op_name).default._schema.arguments
    values = [
        _to_value(op_name, argument, str(parameter.type))
        for argument, parameter in zip(arguments, parameters, strict=True)
    ]
    return _ask("tk_private_call_support", op_name, (_TkValue * len(values))(*values), arch)


def _ask(function: str, op_name: str, subject: Any, arch: int) -> Support:
    found = _Support()
    _native.call(function, op_name.encode(), subject, arch, ctypes.byref(found))
    return Support(Backend(found.backend), found.reason and found.reason.decode())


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


class _Support(ctypes.Structure):
    _fields_ = (("backend", ctypes.c_uint32), ("reason", ctypes.c_char_p))


def _to_dlpack(op_name: str, dtype: torch.dtype) -> _DLDataType:
    if dtype not in _DLPACK_DTYPES:
        raise ValueError(f"{op_name}: the kernels take no {dtype}")
    return _DLDataType(*_DLPACK_DTYPES[dtype])


def _to_value(op_name: str, argument: Any, schema_type: str) -> _TkValue:
    if isinstance(argument, Operand):
        sizes = ctypes.c_int64 * len(argument.shape)
        tensor = _DLTensor(
            device_type=_DLPACK_CPU,
            ndim=len(argument.shape),
            dtype=_to_dlpack(op_name, argument.dtype),
            shape=sizes(*argument.shape),
            strides=sizes(*argument.strides) if argument.strides else None,
        )
        return _TkValue(tensor=ctypes.pointer(tensor))
    if isinstance(argument, torch.dtype):
        return _TkValue(dtype=_to_dlpack(op_name, argument))
    if schema_type in ("float", "Optional[float]"):
        return _TkValue(integer=_ABSENT_FLOAT) if argument is None else _TkValue(real=argument)
    return _TkValue() if argument is None else _TkValue(integer=argument)
