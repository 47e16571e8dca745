"""Reduces a program to the operators that TVM imports with PyTorch's meaning."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

aten = torch.ops.aten

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

# PyTorch's decompositions of these would round each product, or widen a whole matrix.
_KEPT = (aten.mv.default, aten.dot.default, aten.baddbmm.default)


def decompose(program: ExportedProgram) -> ExportedProgram:
    table = torch.export.default_decompositions()
    for op in _KEPT:
        table.pop(op, None)
    table[aten._native_batch_norm_legit_no_training.default] = _batch_norm
    table[aten.scaled_dot_product_attention.default] = _attention
    table[aten.native_layer_norm.default] = _layer_norm
    table[aten.rms_norm.default] = _rms_norm
    table[aten.cumsum.default] = _cumsum
    for op in (aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor, aten.sub.Scalar):
        table[op] = functools.partial(_without_alpha, op)
    return _run_decompositions(program, table)


def expand_our_composites(program: ExportedProgram) -> ExportedProgram:
    """Replaces those of our ops that only call others with these calls."""
    targets: list[Any] = [node.target for node in program.graph.nodes]
    ours = [target for target in targets if getattr(target, "namespace", None) == "Kernels"]
    composites = {op for op in ours if op.has_kernel_for_dispatch_key(_COMPOSITE)}
    if not composites:
        return program
    defaults = torch.export.default_decompositions()
    return _run_decompositions(program, {op: defaults[op] for op in composites})


def _run_decompositions(program: ExportedProgram, table: Any) -> ExportedProgram:
    with warnings.catch_warnings():
        # PyTorch warns of its own use of a class when it copies the program.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        decomposed: ExportedProgram = program.run_decompositions(table)
    return decomposed


def _without_alpha(op: Callable[..., Tensor], left: Tensor, right: Any, alpha: Any = 1) -> Any:
    """TVM ignores `alpha`."""
    if alpha == 1:
        return NotImplemented
    dtype = torch.result_type(left, right)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    right = right.to(wide) if isinstance(right, Tensor) else right
    return op(left.to(wide), right * alpha).to(dtype)


def _cumsum(x: Tensor, dim: int, **options: Any) -> Any:
    """On a GPU, TVM can scan a dynamic dimension only if it is the last."""
    if x.dim() == 0 or dim in (-1, x.dim() - 1) or isinstance(x.shape[dim], int):
        return NotImplemented
    return x.transpose(dim, -1).cumsum(-1, **options).transpose(dim, -1).contiguous()


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's own form rounds q and k to scale them, and always looks for rows with no key."""
    wide = torch.promote_types(q.dtype, torch.float32)
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.to(wide) @ k.to(wide).mT * (int(q.shape[-1]) ** -0.5 if scale is None else scale)
    if is_causal:
        rows, columns = (torch.arange(size, device=q.device) for size in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows.unsqueeze(1), -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    elif attn_mask.dtype == torch.bool:
        weights = aten._safe_softmax(scores.where(attn_mask, -math.inf), -1)
    else:
        weights = aten._safe_softmax(scores + attn_mask, -1)
    weights = torch.dropout(weights, dropout_p, True) if dropout_p else weights
    return (weights @ v.to(wide)).to(q.dtype)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """As arithmetic that fuses into a convolution, with a scale that is folded to a constant."""
    wide = torch.promote_types(x.dtype, torch.float32)

    def per_channel(vector: Tensor) -> Tensor:
        return vector.to(wide).view(-1, *[1] * (x.dim() - 2))

    scale = (per_channel(variance) + eps).rsqrt()
    scale = scale if weight is None else scale * per_channel(weight)
    out = (x.to(wide) - per_channel(mean)) * scale
    out = out if bias is None else out + per_channel(bias)
    return out.to(x.dtype), mean.new_empty(0), mean.new_empty(0)


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """In two passes: TVM's variance is a difference of squares, which cancels."""
    dims = list(range(x.dim() - len(shape), x.dim()))
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    # Summing offsets from each row's first element keeps a large mean from costing accuracy.
    first = wide
    for dim in dims:
        first = first.narrow(dim, 0, 1)
    offset = (wide - first).sum(dims, keepdim=True) / math.prod(shape)
    centred = wide - first - offset
    scale = ((centred * centred).sum(dims, keepdim=True) / math.prod(shape) + eps).rsqrt()
    out = centred * scale
    out = out if weight is None else out * weight
    out = out if bias is None else out + bias
    return out.to(x.dtype), first + offset, scale


def _rms_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """PyTorch's own form depends on the device that the model is traced on."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = (wide * wide).sum(list(range(x.dim() - len(shape), x.dim())), keepdim=True)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    out = wide * (squares / math.prod(shape) + eps).rsqrt()
    return (out if weight is None else out * weight).to(x.dtype)
