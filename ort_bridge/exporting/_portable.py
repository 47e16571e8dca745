"""Runs a reference so that its trace means the same in ONNX as it does in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp.decompositions import silu_backward
from torch.overrides import TorchFunctionMode

from ort_bridge.exporting._call import Call


def run_reference(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    outputs = call.node_type.reference(*call.bind(tensors))
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def run_portably(
    call: Call, tensors: Sequence[Tensor], output_dtypes: Sequence[torch.dtype]
) -> list[Tensor]:
    with _PortableFunctions():
        outputs = call.node_type.reference(*map(_without_bfloat16, call.bind(tensors)))
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    return [out.to(dtype) for out, dtype in zip(outputs, output_dtypes, strict=True)]


def _without_bfloat16(argument: Any) -> Any:
    """ONNX Runtime's CPU provider can do little with bfloat16 but cast it."""
    if isinstance(argument, Tensor) and argument.dtype == torch.bfloat16:
        return argument.float()
    return torch.float32 if argument is torch.bfloat16 else argument


def _add_product(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """addmm and baddbmm, whose translations round before they scale, and read c if beta is 0."""
    if alpha == beta == 1:
        return torch.addmm(c, a, b) if a.dim() == 2 else a @ b + c
    wide = torch.promote_types(a.dtype, torch.float32)
    out = _scaled(a.to(wide) @ b.to(wide), alpha)
    return (out if beta == 0 else out + _scaled(c.to(wide), beta)).to(a.dtype)


def _add(left: Tensor, right: Tensor, *, alpha: float = 1) -> Tensor:
    """torch.add, whose translation scales in `right`'s dtype."""
    if alpha == 1:
        return left + right
    dtype = torch.result_type(left, right)
    wide = torch.promote_types(dtype, torch.float32)
    return (left.to(wide) + right.to(wide) * alpha).to(dtype)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def _with_explicit_sizes(reshape: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Only view's translation, given every size, is right when one of them turns out to be 0."""

    def view(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        shape = reshape(tensor, *args, **kwargs).shape
        return tensor.contiguous().view(shape)

    return view


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    torch.addmm: _add_product,
    torch.baddbmm: _add_product,
    torch.add: _add,
    torch.ops.aten.silu_backward: silu_backward,  # The exporter has no translation for it.
    Tensor.reshape: _with_explicit_sizes(Tensor.reshape),
    Tensor.flatten: _with_explicit_sizes(Tensor.flatten),
}


class _PortableFunctions(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))
