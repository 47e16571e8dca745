"""The arguments of a call: what kinds they are, and how they lie in memory. Imports no torch."""

import dataclasses
import functools
import itertools
import sys
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tvm_bridge.loops._statements import Parameter, item_size

_FLOAT_DTYPES = "float16", "bfloat16", "float32", "float64"
_DTYPES = *_FLOAT_DTYPES, "bool", "uint8", "int8", "int16", "int32", "int64"
# NumPy's search for a common element is exponential at worst.
_MAX_OVERLAP_WORK = 10**5

CPU = "cpu", 0


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class Array:
    """A torch tensor or a NumPy array.

    Attributes:
        device: Its type and number.
        is_plain: Whether compiled code can use its memory as it is.
    """

    __slots__ = ("address", "device", "dtype", "is_plain", "is_torch", "shape", "value")

    def __init__(self, value: Any) -> None:
        self.value, self.is_torch = value, not isinstance(value, np.ndarray)
        self.dtype, self.shape = _dtype_name(value.dtype), tuple(value.shape)
        if self.is_torch:
            self.device = ("cuda", value.get_device()) if value.is_cuda else CPU
            self.address = value.data_ptr()
            self.is_plain = value.is_contiguous() and not value.is_neg()
        else:
            self.device, self.address = CPU, value.__array_interface__["data"][0]
            self.is_plain = value.flags.c_contiguous and value.flags.aligned

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        if not self.is_torch:
            return tuple(self.value.strides)
        return tuple(stride * self.value.itemsize for stride in self.value.stride())

    def span(self) -> tuple[int, int]:
        """Its first byte, and the one after its last."""
        if self.is_plain or 0 in self.shape:
            return self.address, self.address + self.value.nbytes
        reaches = [(length - 1) * x for length, x in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches)
        return self.address + low, self.address + high + self.value.itemsize

    def copy(self, dtype: str | None = None) -> "Array":
        """A plain one."""
        if not self.is_torch:
            return Array(np.array(self.value, dtype, order="C"))
        torch = sys.modules["torch"]
        dtype = getattr(torch, dtype or self.dtype)
        return Array(
            self.value.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
        )

    def take_values(self, other: "Array") -> None:
        if self.is_torch:
            self.value.detach().copy_(other.value)
        else:
            np.copyto(self.value, other.value)

    def layout(self) -> Any:
        """An array with the same addresses, which is never read."""
        interface = {
            "version": 3,
            "data": (self.address, True),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{item_size(self.dtype)}",
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))


@dataclasses.dataclass(slots=True)
class Call:
    """
    Attributes:
        values: For each parameter, an `Array` or a Python number.
        parameters: Their types, and which of them are one tensor.
    """

    values: list[Any]
    parameters: tuple[Parameter, ...]
    device: tuple[str, int]

    def arrays(self) -> dict[str, Array]:
        pairs = zip(self.parameters, self.values, strict=True)
        return {parameter.name: value for parameter, value in pairs if parameter.rank is not None}


_parameter = functools.lru_cache(maxsize=4096)(Parameter)


def describe_call(
    kernel: str,
    arguments: Mapping[str, Any],
    written: Collection[str],
    precision: tuple[str | None, str | None],
) -> Call:
    """Checks the arguments, and converts the inputs to their dtype in `precision`."""
    values = {name: _classify(kernel, name, value) for name, value in arguments.items()}
    arrays = {name: value for name, value in values.items() if type(value) is Array}
    for name in written:
        _check_writable(kernel, name, values[name], precision[1])
    first_name, first = next(iter(arrays.items()))
    for name, array in arrays.items():
        if array.device != first.device:
            places = (x[0] if x == CPU else f"cuda:{x[1]}" for x in (array.device, first.device))
            raise ValueError(
                f"{kernel}: {name} is on {next(places)}, but {first_name} is on {next(places)}"
            )
    same_as = _find_aliases(kernel, arrays, written)

    parameters = []
    for name, value in values.items():
        if name not in arrays:
            parameters.append(_parameter(name, type(value).__name__, None))
            continue
        is_input = name not in written and name not in same_as and name not in same_as.values()
        if is_input and precision[0] not in (None, value.dtype) and "float" in value.dtype:
            if precision[0] == "bfloat16" and not value.is_torch:
                raise TypeError(f"{kernel}: {name} needs to be a torch tensor to become bfloat16")
            values[name] = value.copy(precision[0])
        dtype, rank = values[name].dtype, len(value.shape)
        parameters.append(_parameter(name, dtype, rank, same_as.get(name)))
    return Call(list(values.values()), tuple(parameters), first.device)


def _classify(kernel: str, name: str, value: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        _check_tensor(kernel, name, value, torch)
    elif not isinstance(value, np.ndarray):
        return _as_scalar(kernel, name, value)
    array = Array(value)
    if array.dtype not in _DTYPES:
        raise TypeError(f"{kernel}: {name} has dtype {array.dtype}, but needs one of {_DTYPES}")
    if not array.address and 0 not in array.shape:
        raise ValueError(f"{kernel}: {name} is a {type(value).__name__} without memory of its own")
    return array


def _check_tensor(kernel: str, name: str, value: Any, torch: Any) -> None:
    from torch_kernels._torch_compat import is_functorch_wrapped_tensor, is_jit_tracing

    if value.is_nested or value.layout != torch.strided or not (value.is_cuda or value.is_cpu):
        kind = "nested" if value.is_nested else value.layout
        raise ValueError(
            f"{kernel}: {name} is {kind} on {value.device}, but needs to be dense and on the CPU "
            "or a GPU"
        )
    if value.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{kernel}: {name} requires a gradient, which a plain call would lose. Use as_op, "
            "or call it under torch.no_grad()."
        )
    if is_functorch_wrapped_tensor(value) or is_jit_tracing():
        raise RuntimeError(
            f"{kernel}: torch.vmap, torch.func and torch.jit.trace cannot see a plain call. Use "
            "as_op."
        )


def _as_scalar(kernel: str, name: str, value: Any) -> int | float:
    plain = value.item() if isinstance(value, np.generic) else value
    if isinstance(plain, float):
        return float(plain)
    if not isinstance(plain, int):
        raise TypeError(
            f"{kernel}: {name} is a {type(value).__name__}, but needs to be a torch tensor, a "
            "NumPy array, an int, a float or a bool"
        )
    if not -(2**63) <= plain < 2**63:
        raise ValueError(f"{kernel}: {name} is {plain}, which does not fit in 64 bits")
    return plain if isinstance(plain, bool) else int(plain)


def _check_writable(kernel: str, name: str, array: Any, dtype: str | None) -> None:
    if type(array) is not Array:
        raise TypeError(f"{kernel}: {name} is {array!r}, but needs to be a tensor to be stored to")
    if not array.is_torch and not array.value.flags.writeable:
        raise ValueError(f"{kernel}: {name} is stored to, but is read-only")
    if dtype not in (None, array.dtype) and "float" in array.dtype:
        raise TypeError(f"{kernel}: {name} has dtype {array.dtype}, but precision needs {dtype}")
    if not array.is_plain and _may_overlap_itself(array.shape, array.strides):
        raise ValueError(f"{kernel}: {name} is stored to, but its elements may share memory")


def _may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    reach = 0
    for stride, length in sorted((abs(x), y) for x, y in zip(strides, shape, strict=True) if y > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (length - 1)
    return False


def _find_aliases(
    kernel: str, arrays: Mapping[str, Array], written: Collection[str]
) -> dict[str, str]:
    """For each tensor that is given again, and is stored to under any name, its first name."""
    spans = {name: array.span() for name, array in arrays.items()}
    same_as: dict[str, str] = {}
    for a, b in itertools.combinations(arrays, 2):
        if a not in written and b not in written:
            continue
        if max(spans[a][0], spans[b][0]) >= min(spans[a][1], spans[b][1]):
            continue
        if _identity(arrays[a]) == _identity(arrays[b]):
            first, *others = (x for x in arrays if _identity(arrays[x]) == _identity(arrays[a]))
            same_as |= dict.fromkeys(others, first)
        elif _may_share_memory(arrays[a], arrays[b]):
            raise ValueError(
                f"{kernel}: {a} and {b} overlap in memory, and one is stored to. They need to be "
                "the same view, or apart; pass a copy."
            )
    return same_as


def _identity(array: Array) -> tuple[Any, ...]:
    is_negated = array.is_torch and array.value.is_neg()
    return array.address, array.dtype, array.shape, array.is_plain or array.strides, is_negated


def _may_share_memory(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first.layout(), second.layout(), max_work=_MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True
