"""Calls in a CUDA graph, whose memory must not go back to TVM's pool. Imports no torch."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

_ALLOCATORS = "alloc_storage", "alloc_tensor"
# Our kernels take their scratch memory from it.
_SCRATCH = "tvm_bridge.allocate"


class Capture(NamedTuple):
    """`allocate` gives a vector of so many bytes. No error can be raised in a replay."""

    allocate: Callable[[int], Any]
    require_zeros: Callable[[Any], None]


current_capture: contextvars.ContextVar[Capture | None] = contextvars.ContextVar(
    "current_capture", default=None
)


def capturable_machine(module: Any, device: Any) -> VirtualMachine:
    """It allocates by whatever has the names `tvm_bridge.alloc_*` then. It needs our library."""
    detours = {}
    for name in _ALLOCATORS:
        own = tvm_ffi.get_global_func(f"vm.builtin.{name}")
        tvm_ffi.register_global_func(f"tvm_bridge.{name}", own, override=True)
        detours[f"vm.builtin.{name}"] = tvm_ffi.get_global_func(f"tvm_bridge.{name}.by_name")
    with _registered(detours):
        return VirtualMachine(module, device)


@contextlib.contextmanager
def capturing(capture: Capture) -> Iterator[None]:
    def storage(_: Any, shape: Sequence[int], device: int, dtype: Any, scope: str) -> Any:
        return capture.allocate(max(math.prod(shape) * tvm.DataType(dtype).itemsize, 1))

    def tensor(storage: Any, offset: int, shape: Sequence[int], dtype: Any, *_: Any) -> Any:
        return storage._create_view(shape, dtype, offset)

    token = current_capture.set(capture)
    tvm_ffi.register_global_func(_SCRATCH, capture.allocate)
    try:
        with _registered({"tvm_bridge.alloc_storage": storage, "tvm_bridge.alloc_tensor": tensor}):
            yield
    finally:
        tvm_ffi.remove_global_func(_SCRATCH)
        current_capture.reset(token)


@contextlib.contextmanager
def _registered(functions: Mapping[str, Any]) -> Iterator[None]:
    old = {name: tvm_ffi.get_global_func(name) for name in functions}
    for name, function in functions.items():
        tvm_ffi.register_global_func(name, function, override=True)
    try:
        yield
    finally:
        for name, function in old.items():
            tvm_ffi.register_global_func(name, function, override=True)
