"""The op `name_`, which the binding defines for a row that declares written parameters."""

from collections.abc import Callable
from typing import Any

import torch

from torch_kernels._torch_compat import (
    DispatchKeySet,
    FunctionalTensorMode,
    after_autograd_keyset,
    below_autograd,
    tree_leaves,
)
from torch_kernels.ops._core._autograd import is_differentiating
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import has_dtensor, register_for_dtensors

_library = torch.library.Library("Kernels", "FRAGMENT")


def register_in_place(row: NativeRow, write: Callable[..., Any]) -> NativeRow:
    """`write` is the op in plain PyTorch, for real tensors that no kernel serves.

    Gradients, transforms, sharding and export all see `row` and then a copy, so the op needs no
    rules of its own.
    """
    twin = NativeRow(f"{row.name}_", write)
    row.written = [i for i, each in enumerate(twin.op._schema.arguments) if each.is_write]

    def as_copy(*args: Any) -> Any:
        results = tree_leaves(row.op(*args))
        for position in row.written:
            args[position].copy_(results.pop(0))
        return _as_returned(results)

    def above_autograd(keyset: DispatchKeySet, *args: Any) -> Any:
        if is_differentiating(*args) or has_dtensor(args):
            return as_copy(*args)
        return twin.redispatch(keyset & after_autograd_keyset, *args)

    def counting_versions(*args: Any) -> Any:
        with below_autograd():
            result = twin.op(*args)
        torch.autograd.graph.increment_version([args[position] for position in row.written])
        return result

    def functionalize(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # PyTorch's own functional form lets Inductor write in place again, but no exporter has it.
        if not torch.compiler.is_exporting():
            return mode.__torch_dispatch__(op, types, args, kwargs)
        with mode:
            return as_copy(*args)

    def fake(*args: Any) -> Any:
        return _as_returned(tree_leaves(row.op(*args))[len(row.written) :])

    twin.attach(_library, above_autograd)
    _library.impl(twin.op, counting_versions, "ADInplaceOrView")
    _library.impl(twin.op, as_copy, "FuncTorchDynamicLayerFrontMode")
    torch.library.register_fake(twin.op, fake, lib=_library)
    torch.library.register_torch_dispatch(
        twin.op, FunctionalTensorMode, functionalize, lib=_library
    )
    register_for_dtensors(twin.op, as_copy, _library)
    return twin


def _as_returned(outputs: list[torch.Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
