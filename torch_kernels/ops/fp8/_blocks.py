"""Matrices in FP8 with a scale for each block of 128 columns, and the rows that make and use them.

Such a matrix is a tensor of uint8. Each row has its e4m3 values, padded to whole blocks, and then
each block's scale as the exponent of a float32. In a square one, 128 rows share the scales of
the first, and the others have zeros in their place.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.ops._core._batching import map_samples
from torch_kernels.ops._core._operands import ceil_div
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops.activation import activate
from torch_kernels.ops.gemm._layer import absent, through_activation
from torch_kernels.ops.gemm._matmul_gradients import as_matrix
from torch_kernels.ops.moe._groups import looped_outer_products, looped_product
from torch_kernels.ops.norm._backward import norm_backward as plain_backward

BLOCK = 128
MOST_PARTS = 4

_FP8 = torch.float8_e4m3fn
_NOT_FINITE = 255
# A block's largest magnitude lands between 2^7 and 2^8.
_HEADROOM = 7

# The values as (..., rows, blocks, 128) in float32, and the exponents as (..., rows, blocks, 1).
_Parts = tuple[Tensor, Tensor]


def in_whole_blocks(size: int) -> int:
    return ceil_div(size, BLOCK) * BLOCK


def padded(x: Tensor, dims: int = 1) -> Tensor:
    """With zeros up to whole blocks, along its last `dims` dimensions."""
    ends = (in_whole_blocks(size) - size for size in x.shape[: -dims - 1 : -1])
    return F.pad(x, [each for end in ends for each in (0, end)])


def quantize_blocks(
    parts: Sequence[Tensor],
    *,
    is_weight: bool = False,
    plain: bool = True,
    transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """The matrices as one, and its square transposed copy. Each part is padded to whole tiles.

    Weights are square, and lie one below another. Any other parts lie side by side.
    """
    tensors = *parts, *[None] * (MOST_PARTS - len(parts))
    out: tuple[Tensor, Tensor] = _quantize.op(*tensors, is_weight, plain, transposed)
    return out


def dequantize_blocks(matrix: Tensor, is_square: bool = False) -> Tensor:
    values, exponents = _unpacked(matrix)
    if is_square:
        firsts = torch.arange(matrix.shape[-2], device=matrix.device) // BLOCK * BLOCK
        exponents = exponents[..., firsts, :, :]
    return (values * _power(exponents)).flatten(-2)


def _columns_of(matrix: Tensor) -> int:
    lines = matrix.shape[-1] // BLOCK
    return (lines - ceil_div(lines, BLOCK + 1)) * BLOCK


def _power(exponents: Tensor) -> Tensor:
    return (exponents << 23).view(torch.float32)


def _unpacked(matrix: Tensor) -> _Parts:
    columns = _columns_of(matrix)
    values = matrix[..., :columns].view(_FP8).float().unflatten(-1, (columns // BLOCK, BLOCK))
    return values, matrix[..., columns : columns + columns // BLOCK, None].int()


def _packed(values: Tensor, exponents: Tensor, is_square: bool = False) -> Tensor:
    scales = padded(exponents.squeeze(-1).to(torch.uint8))
    if is_square:
        is_first = torch.arange(scales.shape[-2], device=scales.device) % BLOCK == 0
        scales = scales * is_first[:, None]
    return torch.cat((values.flatten(-2).to(_FP8).view(torch.uint8), scales), -1).contiguous()


def _rounded(x: Tensor, is_square: bool = False) -> _Parts:
    pieces = padded(x.detach().float()).unflatten(-1, (ceil_div(x.shape[-1], BLOCK), BLOCK))
    peaks = pieces.abs().amax(-1, keepdim=True).view(torch.int32) >> 23 & _NOT_FINITE
    peaks = _largest_in_tiles(peaks) if is_square else peaks
    exponents = peaks.where(peaks == _NOT_FINITE, (peaks - _HEADROOM).clamp(min=1))
    return (pieces / _power(exponents)).to(_FP8).float(), exponents


def _largest_in_tiles(exponents: Tensor) -> Tensor:
    """The rows fill whole tiles."""
    tiles: Tensor = exponents.unflatten(-3, (exponents.shape[-3] // BLOCK, BLOCK))
    return tiles.amax(-3, keepdim=True).expand_as(tiles).flatten(-4, -3)


def _transposed(values: Tensor, exponents: Tensor) -> Tensor:
    peaks = _largest_in_tiles(exponents)
    values = values * _power((exponents - peaks + 127).clamp(min=1))
    rows = values.flatten(-2).mT.unflatten(-1, (values.shape[-3] // BLOCK, BLOCK))
    return _packed(rows, peaks[..., ::BLOCK, :, 0].mT.repeat_interleave(BLOCK, -2)[..., None], True)


def _copies(x: Tensor, is_square: bool, plain: bool, transposed: bool) -> tuple[Tensor, Tensor]:
    parts = _rounded(padded(x, 2), is_square)
    rows = _packed(*parts, is_square) if plain else _absent(x)
    return rows, _transposed(*parts) if transposed else _absent(x)


def _copies_of_rows(x: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    """As a norm makes them: the first has no rows of padding."""
    rows, columns = _copies(x, False, True, transposed)
    return rows[: x.shape[0]].clone(), columns


def _absent(like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.uint8)


def _empty(like: Tensor, *shape: int, is_wanted: bool = True) -> Tensor:
    """For a matrix of that shape."""
    blocks = ceil_div(shape[-1], BLOCK)
    row = blocks * BLOCK + in_whole_blocks(blocks)
    return like.new_empty((*shape[:-1], row), dtype=torch.uint8) if is_wanted else _absent(like)


def _empty_copies(like: Tensor, shape: Sequence[int], *wants: bool) -> tuple[Tensor, Tensor]:
    *batch, rows, columns = shape
    return (
        _empty(like, *batch, in_whole_blocks(rows), columns, is_wanted=wants[0]),
        _empty(like, *batch, in_whole_blocks(columns), rows, is_wanted=wants[1]),
    )


def _empty_copies_of_rows(x: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    shape = math.prod(x.shape[:-1]), x.shape[-1]
    return _empty(x, *shape), _empty_copies(x, shape, False, transposed)[1]


def _quantize_reference(*args: Any) -> tuple[Tensor, Tensor]:
    *parts, is_weight, plain, transposed = args
    joined = torch.cat([padded(x.float(), 2) for x in parts if x is not None], -1 - is_weight)
    return _copies(joined, is_weight, plain, transposed)


def _quantize_fake(*args: Any) -> tuple[Tensor, Tensor]:
    *parts, is_weight, plain, transposed = args
    shape, dim = list(parts[0].shape), -1 - is_weight
    shape[dim] = sum(in_whole_blocks(x.shape[dim]) for x in parts if x is not None)
    return _empty_copies(parts[0], shape, plain, transposed)


def _transpose_reference(x: Tensor, sources: Tensor | None = None) -> Tensor:
    """With `sources`, of those rows of x. An index of no row gives zeros."""
    count = x.shape[0]
    rows = torch.arange(count, device=x.device) if sources is None else sources.long()
    rows = padded(rows + 1) * padded((rows >= 0) & (rows < count))
    values, exponents = _unpacked(F.pad(x, (0, 0, 1, 0))[rows])
    return _transposed(values, exponents.clamp(min=1))


def _transpose_fake(x: Tensor, sources: Tensor | None = None) -> Tensor:
    return _empty(x, _columns_of(x), (x if sources is None else sources).shape[0])


def _normalize_reference(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_offset: float,
    centered: bool,
    wants_transposed: bool,
) -> tuple[Tensor, ...]:
    """Both copies of the norm of `x + residual` in blocks, and that sum."""
    total = x if residual is None else (x + residual).contiguous()
    norm = F.layer_norm if centered else F.rms_norm
    out = norm(total.float(), [x.shape[1]], eps=eps)
    out = out if weight is None else out * (weight.float() + weight_offset)
    out = out if bias is None else out + bias.float()
    return *_copies_of_rows(out, wants_transposed), absent(x) if residual is None else total


def _normalize_fake(x: Tensor, residual: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    copies = _empty_copies_of_rows(x, rest[-1])
    if residual is None:
        return *copies, absent(x)
    return *copies, x.new_empty(x.shape, dtype=torch.result_type(x, residual))


def _norm_backward_reference(*args: Any) -> tuple[Tensor, ...]:
    """As `_norm_backward`, with both copies in blocks, and the parameters' gradients stacked."""
    *operands, wants_x, wants_transposed, wants_weight, bias_dtype = args
    of_x, _, *rest = plain_backward.reference(*operands, True, None, wants_weight, bias_dtype)
    copies = _copies_of_rows(as_matrix(of_x), wants_transposed)
    return of_x if wants_x else absent(of_x), *copies, _stacked(of_x, rest, *args[-2:])


def _norm_backward_fake(*args: Any) -> tuple[Tensor, ...]:
    x, (of_x, _, *rest) = args[1], plain_backward.op(*args[:-3], None, *args[-2:])
    return of_x, *_empty_copies_of_rows(x, args[-3]), _stacked(x, rest, *args[-2:])


def _stacked(x: Tensor, gradients: Sequence[Tensor], *wants: object) -> Tensor:
    wanted = list(itertools.compress(gradients, wants))
    return torch.stack(wanted) if wanted else x.new_empty(0, x.shape[-1])


def _gemm_reference(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    ends: Tensor | None,
    out_dtype: torch.dtype | None,
    a_is_square: bool,
) -> Tensor:
    """`a @ b.mT`. The groups are of rows if `b` is a batch, and otherwise along K."""
    wide = torch.promote_types(out_dtype or torch.float32, torch.float32)
    a, b = dequantize_blocks(a, a_is_square).to(wide), dequantize_blocks(b, True).to(wide)
    bias = None if bias is None else bias.to(wide)
    if ends is None:
        out = F.linear(a, b, bias) + (0 if residual is None else residual.to(wide))
    elif b.dim() == 3:
        out = looped_product(a, b.mT, ends, bias)
    else:
        out = looped_outer_products(a.mT, b.mT, ends)
    return out.to(out_dtype or torch.bfloat16).contiguous()


def _gemm_fake(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    *_, ends, out_dtype, _ = rest
    groups = ends.shape if ends is not None and b.dim() == 2 else ()
    return a.new_empty((*groups, a.shape[0], b.shape[-2]), dtype=out_dtype or torch.bfloat16)


def _hidden_reference(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: int, is_gated: bool, saves: bool
) -> tuple[Tensor, Tensor]:
    """An MLP's hidden layer and its pre-activation, in blocks."""
    layer = _gemm_reference(a, b, bias, None, None, torch.float32, False)
    gate, up = layer.tensor_split(2, 1) if is_gated else (layer, 1)
    hidden = _packed(*_rounded(activate(gate, activation) * up))
    return hidden, _packed(*_rounded(layer)) if saves else _absent(a)


def _hidden_fake(a: Tensor, b: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    (*_, is_gated, saves), rows, columns = rest, a.shape[0], b.shape[0]
    return _empty(a, rows, columns // (1 + is_gated)), _empty(a, rows, columns, is_wanted=saves)


def _hidden_backward_reference(
    grad: Tensor, preactivation: Tensor, activation: int, is_gated: bool, *wants: bool
) -> tuple[Tensor, ...]:
    """Both copies of the pre-activation's gradient, and the hidden layer's transposed one."""
    grad, layer = padded(grad.float()), dequantize_blocks(preactivation)
    gate, up = layer.tensor_split(2, 1) if is_gated else (layer, 1)
    activated = activate(gate, activation)
    grads = [through_activation(grad * up, gate, activation), *[grad * activated] * is_gated]
    hidden = _copies(activated * up, False, False, wants[2])[1]
    return *_copies(torch.cat(grads, 1), False, *wants[:2]), hidden


def _hidden_backward_fake(grad: Tensor, preactivation: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    shape = grad.shape[0], _columns_of(preactivation)
    hidden = _empty_copies(grad, grad.shape, False, rest[4])[1]
    return *_empty_copies(grad, shape, *rest[2:4]), hidden


def _row(name: str, reference: Callable[..., Any], fake: Callable[..., Any]) -> NativeRow:
    row = NativeRow(f"_fp8_{name}", reference)
    # PyTorch cannot map a view as another dtype.
    vmap = functools.partial(map_samples, row)
    register(row, vmap=vmap, autocast=lambda cast, *args: args, fake=fake)
    return row


_quantize = _row("quantize", _quantize_reference, _quantize_fake)
transpose = _row("transpose", _transpose_reference, _transpose_fake).op
normalize = _row("normalize", _normalize_reference, _normalize_fake).op
norm_backward = _row("norm_backward", _norm_backward_reference, _norm_backward_fake).op
gemm = _row("gemm", _gemm_reference, _gemm_fake).op
hidden = _row("hidden", _hidden_reference, _hidden_fake).op
hidden_backward = _row("hidden_backward", _hidden_backward_reference, _hidden_backward_fake).op
