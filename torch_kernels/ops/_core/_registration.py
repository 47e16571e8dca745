"""Registers everything that PyTorch needs of an op and that the stable ABI cannot provide."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_kernels._torch_compat import DispatchKey, DispatchKeySet, excluding_keys
from torch_kernels.ops._core._autograd import (
    Derivative,
    has_tracing_keys,
    is_transformed,
    make_autograd_kernel,
)
from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._compile_cache import extend_cache_key
from torch_kernels.ops._core._inductor import declare_opaque
from torch_kernels.ops._core._row import DEVICE_TYPES, NativeRow, Row
from torch_kernels.ops._core._sharding import has_dtensor, register_for_dtensors, run_sharded

Cast = Callable[[Tensor | None], Tensor | None]

# Every registered op, by its overload.
ROWS: dict[Any, Row] = {}

_library = torch.library.Library("Kernels", "FRAGMENT")
extend_cache_key()


def register(
    row: Row,
    *,
    vmap: Callable[..., Any],
    derivative: Derivative | None = None,
    autocast: Callable[..., tuple[Any, ...]] | None = None,
    fake: Callable[..., Any] | None = None,
    divert: Callable[..., Any] | None = None,
) -> None:
    """Completes the op of `row`.

    Args:
        row: The op and its reference.
        vmap: A rule as for `torch.library.register_vmap`.
        derivative: Without one, a call that needs gradients runs the reference.
        autocast: Maps `(cast, *args)` to the arguments to run with, where `cast` lowers one
            optional tensor to the active dtype. Without one, autocast leaves the arguments alone.
        fake: Describes the outputs, where the reference on fake tensors would get them wrong.
        divert: Sees `(keyset, *args)` above autograd, eagerly and in traces. It returns None to
            leave the call to the op, or the result of other ops that take its place.
    """
    kernel = make_autograd_kernel(row, derivative)
    row.attach(_library, kernel if divert is None else _diverting(divert, kernel))
    ROWS[row.op] = row
    torch.library.register_fake(row.op, _fake_kernel(row, fake or row.run_reference), lib=_library)
    torch.library.register_vmap(row.op, vmap, lib=_library)
    register_for_dtensors(row.op, lambda *args: run_sharded(row, args), _library)
    if autocast is not None:
        for device_type in DEVICE_TYPES:
            _register_autocast(row, autocast, device_type)


def register_backward(row: Row, fake: Callable[..., Any] | None = None) -> None:
    """Completes a row that only backward formulas call, with operands that are already cast."""
    # A rule that casts nothing still keeps autocast out of the reference.
    vmap = functools.partial(map_reference, row)
    register(row, vmap=vmap, autocast=lambda cast, *args: args, fake=fake)


def register_composite(schema: str, function: Callable[..., Any]) -> None:
    """Defines an op that only calls others, and so has all that they have."""
    name = _library.define(schema)
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"):
        _library.impl(name, function, key)


def _fake_kernel(row: Row, describe: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*args: Any) -> Any:
        # Here, because importing Inductor is slow, and it runs this before it lowers the op.
        declare_opaque(row.op)
        extend_cache_key()  # Again, in case the user has since replaced the table that holds it.
        return describe(*args)

    return kernel if isinstance(row, NativeRow) else describe


def _diverting(divert: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    def diverting_kernel(keyset: DispatchKeySet, *args: Any) -> Any:
        # A call with DTensors comes here again with its shards.
        is_early = is_transformed() or (has_tracing_keys(keyset) and has_dtensor(args))
        result = None if is_early else divert(keyset, *args)
        return kernel(keyset, *args) if result is None else result

    return diverting_kernel


def _register_autocast(row: Row, rule: Callable[..., tuple[Any, ...]], device_type: str) -> None:
    # torch.library.register_autocast would pin one dtype and cast every argument.
    key = f"Autocast{device_type.upper()}"
    keyset = DispatchKeySet(getattr(DispatchKey, key))
    is_on_device = f"is_{device_type}"

    def cast(tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        dtype = torch.get_autocast_dtype(device_type)
        if tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
            return tensor
        return tensor.to(dtype) if getattr(tensor, is_on_device) else tensor

    def kernel(*args: Any) -> Any:
        with excluding_keys(keyset):
            return row.op(*rule(cast, *args))

    _library.impl(row.op, kernel, key)
