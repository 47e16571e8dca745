"""Reduces a program to the operators that TVM imports with PyTorch's meaning."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.export import ExportedProgram

aten = torch.ops.aten

# PyTorch's decompositions of these would round each product, or widen a whole matrix.
_KEPT = (aten.mv.default, aten.dot.default, aten.baddbmm.default)

# TVM's forms of these do not fuse with their neighbours.
_SPELLED_OUT = (aten._native_batch_norm_legit_no_training,)


def decompose(program: ExportedProgram) -> ExportedProgram:
    table = torch.export.default_decompositions()
    for op in _KEPT:
        table.pop(op, None)
    table.update(get_decompositions(_SPELLED_OUT))
    table[aten.native_layer_norm.default] = _layer_norm
    for op in (aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar):
        table[op] = functools.partial(_without_alpha, op)
    return program.run_decompositions(table)


def _without_alpha(op: Callable[..., Tensor], left: Tensor, right: Any, alpha: Any = 1) -> Any:
    """TVM ignores `alpha`."""
    if alpha == 1:
        return NotImplemented
    dtype = torch.result_type(left, right)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    right = right.to(wide) if isinstance(right, Tensor) else right
    return op(left.to(wide), right * alpha).to(dtype)


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """In two passes: TVM's variance is a difference of squares, which cancels."""
    dims = list(range(x.dim() - len(shape), x.dim()))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    # Summing offsets from each row's first element keeps a large mean from costing accuracy.
    first = wide[(..., *(slice(0, 1) for _ in dims))]
    offset = (wide - first).sum(dims, keepdim=True) / math.prod(shape)
    centred = wide - first - offset
    scale = ((centred * centred).sum(dims, keepdim=True) / math.prod(shape) + eps).rsqrt()
    out = centred * scale
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    return out.to(x.dtype), first + offset, scale
