"""Asks the core which backend would serve a call. That needs no GPU, and no real tensors."""

import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from torch_kernels import _native
from torch_kernels_common import c_api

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
        backend, reason = c_api.dtype_support(op_name, _name_of(dtype), arch)
    except ValueError as error:
        return Support(Backend.NONE, str(error))
    return Support(Backend(backend), reason)


def for_call(op_name: str, arguments: Iterable[Any], arch: int) -> Support:
    """Takes all the arguments, with traced sizes as they were seen. Bad ones raise a ValueError."""
    return _for_described_call(op_name, tuple(map(_describe, arguments)), arch)


def may_export(dtypes: Iterable[torch.dtype]) -> bool:
    """Exporters leave float64 to the runtime's own operators."""
    return all(_name_of(dtype) in c_api.DTYPES and dtype != torch.float64 for dtype in dtypes)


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
    named = {x.name: _for_the_core(each) for x, each in zip(parameters, arguments, strict=True)}
    backend, reason = c_api.support(op_name, named, arch)
    return Support(Backend(backend), reason)


def _for_the_core(argument: Any) -> Any:
    if isinstance(argument, Operand):
        return c_api.View(_name_of(argument.dtype), argument.shape, argument.strides)
    return _name_of(argument) if isinstance(argument, torch.dtype) else argument


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
