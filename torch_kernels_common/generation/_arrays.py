"""Between NumPy and a runtime's memory."""

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_kernels_common import c_api, driver
from torch_kernels_common.generation.interface import Array, Runtime


def item_bytes(array: Array) -> int:
    return c_api.DTYPES[array.dtype][1] // 8


def bytes_of(array: Array) -> int:
    return math.prod(array.shape) * item_bytes(array)


def copy(runtime: Runtime, target: int, source: int, size: int) -> None:
    (ctypes.memmove if runtime.gpu is None else driver.copy)(target, source, size)


def write(runtime: Runtime, array: Array, values: NDArray[Any]) -> None:
    if array.dtype == "bfloat16":  # NumPy lacks it. This rounds to the nearest, and ties to even.
        bits = values.astype(np.float32).view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        values = np.where(np.isnan(values), 0x7FC0, rounded)
    values = np.ascontiguousarray(np.broadcast_to(values, array.shape), _stored(array))
    copy(runtime, array.address, values.ctypes.data, values.nbytes)


def read(runtime: Runtime, array: Array) -> NDArray[Any]:
    """A copy; of bfloat16 in float32."""
    values = np.empty(array.shape, _stored(array))
    copy(runtime, values.ctypes.data, array.address, values.nbytes)
    return (
        (values.astype(np.uint32) << 16).view(np.float32) if array.dtype == "bfloat16" else values
    )


def filled(runtime: Runtime, values: NDArray[Any], dtype: str) -> Array:
    array = runtime.allocate(values.shape, dtype)
    write(runtime, array, values)
    return array


def _stored(array: Array) -> str:
    return "uint16" if array.dtype == "bfloat16" else array.dtype
