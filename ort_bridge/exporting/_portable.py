"""Makes the trace of a reference mean the same in ONNX as it does in PyTorch.

The corrections are to PyTorch's functions, not to our ops, so they hold for every reference.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnxscript import opset18
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ort_bridge.exporting._call import Call
from torch_kernels._torch_compat import silu_backward, tree_leaves
from torch_kernels.ops.vision._channels import per_channel
from torch_kernels.rewrite.export._references import run_reference


def run_portably(
    call: Call, tensors: Sequence[Tensor], output_dtypes: Sequence[torch.dtype]
) -> list[Tensor]:
    names = (parameter.name for parameter in call.node_type.parameters)
    with _PortableFunctions():
        arguments = dict(zip(names, map(_without_bfloat16, call.bind(tensors)), strict=True))
        outputs = tree_leaves(run_reference(call.node_type.reference, arguments))
    return [out.to(dtype) for out, dtype in zip(outputs, output_dtypes, strict=True)]


def exact_translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    return {torch.ops.aten.scalar_tensor.default: _scalar_tensor}


def _scalar_tensor(value: Any, dtype: int = ir.DataType.FLOAT, **placement: Any) -> Any:
    """The exporter's own translation rounds a float64 constant to float32."""
    op: Any = opset18  # Its annotations are for scripts, not for the exporter's values.
    if isinstance(value, ir.Value):
        return op.Cast(value, to=dtype)
    return op.Constant(value=ir.tensor(value, dtype=ir.DataType(dtype)))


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


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """ONNX Runtime's CPU provider would spell it out in float16, with a warning."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return F.gelu(wide, approximate=approximate).to(x.dtype)


def _gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    """The tanh form magnifies the error of ONNX Runtime's float32 Tanh."""
    wide = torch.float64 if approximate == "tanh" and x.dtype == torch.float32 else x.dtype
    out: Tensor = torch.ops.aten.gelu_backward(grad.to(wide), x.to(wide), approximate=approximate)
    return out.to(x.dtype)


def _silu(x: Tensor, inplace: bool = False) -> Tensor:
    """ONNX Runtime fuses the usual form into a kernel that it lacks for float64."""
    return (
        x / (1 + torch.exp(-x)) if x.dtype == torch.float64 and not inplace else F.silu(x, inplace)
    )


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Centred first: after an addition, ONNX Runtime picks a kernel that a large mean defeats."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    wide = x.to(dtype)
    centred = wide - wide.mean(list(range(-len(shape), 0)), keepdim=True)
    weight, bias = (None if each is None else each.to(dtype) for each in (weight, bias))
    return F.layer_norm(centred, shape, weight, bias, eps).to(x.dtype)


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """One form for every opset, in which half values are squared in float32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean_square = wide.pow(2).mean(list(range(-len(shape), 0)), keepdim=True)
    out = wide / (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).sqrt()
    return (out if weight is None else out * weight.to(wide.dtype)).to(x.dtype)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The exporter's translation normalises by the running statistics even in training."""
    if not training:
        return torch.native_batch_norm(x, weight, bias, running_mean, running_var, False, 0, eps)
    dims, count = [0, *range(2, x.dim())], x.shape[0] * math.prod(x.shape[2:])
    mean = x.mean(dims)
    centred = x - per_channel(mean, x.dim())
    variance = (centred * centred).mean(dims)
    scale = (variance + eps).rsqrt()
    out = centred * per_channel(scale if weight is None else scale * weight, x.dim())
    if running_mean is not None and running_var is not None:
        running_mean.add_((mean - running_mean) * momentum)
        running_var.add_((variance * count / (count - 1) - running_var) * momentum)
    return out if bias is None else out + per_channel(bias, x.dim()), mean, scale


def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """A bad index gives NaN. ONNX counts a negative one from the end, and a GPU checks none."""
    if not x.is_floating_point():
        return x.gather(dim, index)
    is_valid = (index >= 0) & (index < x.shape[dim])
    return x.gather(dim, index.where(is_valid, 0)).where(is_valid, math.nan)


def _index(x: Tensor, index: Any) -> Tensor:
    """Rows become a Gather. ONNX Runtime cannot replay a GatherND in a CUDA graph."""
    if not isinstance(index, Tensor) or index.dtype != torch.int64:
        return x[index]
    return x.index_select(0, index.contiguous().view(index.numel())).view(
        *index.shape, *x.shape[1:]
    )


def _take_last(x: Tensor, indices: Sequence[Any]) -> Tensor:
    """`_unsafe_index` along the last dimension, as a Gather too."""
    *outer, index = indices
    assert outer == [None] * (x.dim() - 1)
    taken = x.index_select(len(outer), index.contiguous().view(index.numel()))
    return taken.view(*x.shape[:-1], *index.shape)


def _any(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """ONNX Runtime does not reduce an empty tensor along an axis that is counted from the end."""
    return x.any() if dim is None else x.any(dim % x.dim(), keepdim)


def _amax(x: Tensor, dim: int | Sequence[int] = (), keepdim: bool = False) -> Tensor:
    """ONNX Runtime's maximum passes over NaNs. Axes are counted as for `_any`."""
    dims = [each % x.dim() for each in ([dim] if isinstance(dim, int) else dim) if x.dim()]
    peak = x.amax(dims, keepdim) if x.dim() else x
    if not x.is_floating_point():
        return peak
    return peak + x.where(x.isnan(), 0).sum(dims, keepdim)


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """ONNX takes an absent bound for the largest finite number."""
    if not x.is_floating_point() or isinstance(min, Tensor) or isinstance(max, Tensor):
        return x.clamp(min, max)
    # The exporter makes a tensor of an integer bound, and then fails beside a float one.
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    return x.clamp(torch.sym_float(low), torch.sym_float(high))


def _new_zeros(x: Tensor, size: Any, *, dtype: torch.dtype | None = None) -> Tensor:
    """ONNX Runtime shares work among layers that starts from a Constant, not a ConstantOfShape."""
    dtype = dtype or x.dtype
    return torch.scalar_tensor(0, dtype=dtype) if size == () else x.new_zeros(size, dtype=dtype)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def _with_explicit_sizes(reshape: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Only view's translation, given every size, is right when one of them turns out to be 0."""

    def view(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        shape = reshape(tensor, *args, **kwargs).shape
        return tensor.contiguous().view(shape)

    return view


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.addmm: _add_product,
    torch.baddbmm: _add_product,
    torch.add: _add,
    F.gelu: _gelu,
    F.silu: _silu,
    F.layer_norm: _layer_norm,
    F.rms_norm: _rms_norm,
    torch.native_batch_norm: _batch_norm,
    Tensor.gather: _gather,
    Tensor.__getitem__: _index,
    torch.ops.aten._unsafe_index: _take_last,
    Tensor.any: _any,
    Tensor.clamp: _clamp,
    Tensor.amax: _amax,
    Tensor.new_zeros: _new_zeros,
    torch.ops.aten.gelu_backward: _gelu_backward,
    torch.ops.aten.silu_backward: silu_backward,  # The exporter has no translation for it.
    Tensor.reshape: _with_explicit_sizes(Tensor.reshape),
    Tensor.flatten: _with_explicit_sizes(Tensor.flatten),
}


class _PortableFunctions(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))
