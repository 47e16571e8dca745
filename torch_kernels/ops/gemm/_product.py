"""gemm's arguments as one batch of matrices, for the backends that are written in Python.

Sizes may be symbolic, so nothing here branches on one unless the kernel's choice depends on it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_kernels.ops._core._operands import ceil_div
from torch_kernels.ops.gemm._matmul_gradients import as_matrix

_FLOATING_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MAX_EXTENT = 2**31 - 4096
_SMALLEST_TILE = 16


class Product(NamedTuple):
    """`out = alpha * (a @ b) + beta * c`.

    `a` and `b` have three dimensions, the first of size 1 or `batches`. `c` and the contiguous
    `out` have the shape `(batches, m, n)`; `shape` is the one that gemm returns.
    """

    a: Tensor
    b: Tensor
    c: Tensor | None
    out: Tensor
    alpha: float
    beta: float
    shape: Sequence[int]

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """`(batches, m, n, k)`."""
        batches, m, n = self.out.shape
        return batches, m, n, self.a.shape[2]

    def result(self) -> Tensor:
        # Autograd would not let a known view of a temporary be modified in place.
        result: Tensor = torch.ops.aten._unsafe_view.default(self.out, self.shape)
        return result


def check_product(
    op_name: str, a: Tensor, b: Tensor, c: Tensor | None, out_dtype: torch.dtype | None
) -> str | None:
    """Raises on bad arguments. Returns why no tiled kernel serves these sizes, or None."""

    def reject(problem: str) -> None:
        raise RuntimeError(f"{op_name}: {problem}")

    for name, tensor in (("a", a), ("b", b), ("c", c)):
        if tensor is not None and tensor.dtype not in _FLOATING_DTYPES:
            reject(f"{name} has dtype {tensor.dtype}, but needs a floating one")
        if tensor is not None and tensor.device != a.device:
            reject(f"{name} is on device {tensor.device}, but a is on {a.device}")
        if name != "c" and tensor is not None and tensor.dim() == 0:
            reject(f"{name} is a scalar, but needs at least 1 dimension")
    if b.dtype != a.dtype:
        reject(f"b has dtype {b.dtype}, but needs a's {a.dtype}")
    b_text, k = f"b has shape {list(b.shape)}", a.shape[-1]
    if b.shape[-min(2, b.dim())] != k:
        reject(f"{b_text}, but needs an inner size of {k} to match a of shape {list(a.shape)}")
    batches = zip(reversed(a.shape[:-2]), reversed(b.shape[:-2]), strict=False)
    if any(left != 1 and right != 1 and left != right for left, right in batches):
        reject(f"{b_text}, but needs batch dimensions that broadcast with a's {list(a.shape)}")

    shape = _output_shape(a, b)
    if c is not None and not _broadcasts(c.shape, shape):
        reject(f"c has shape {list(c.shape)}, but needs to broadcast to {list(shape)}")
    allowed = {None, a.dtype, _output_dtype(a, c, None), torch.promote_types(a.dtype, torch.float)}
    if out_dtype not in allowed:
        reject(f"out_dtype is {out_dtype}, but needs to be {a.dtype}, or float32 with halves")

    if torch.float64 in (out_dtype, None if c is None else c.dtype) and a.dtype != torch.float64:
        return "the epilogue works in float32"
    size = math.prod(shape)
    if isinstance(work := size * k, torch.SymInt) and work.node.hint is None:
        return "the sizes depend on data"
    if size == 0 or k == 0:
        return "the product is empty"
    columns = b.shape[-1] if b.dim() > 1 else 1
    most_tiles = size // columns * ceil_div(columns, _SMALLEST_TILE)
    if k > _MAX_EXTENT or columns > _MAX_EXTENT or most_tiles > _MAX_EXTENT:
        return "a dimension of the product is past 2^31"
    return None


def describe_product(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out_dtype: torch.dtype | None
) -> Product:
    """Allocates the output. As in `torch.matmul`, batches that no view can merge are copied."""
    shape = _output_shape(a, b)
    dtype = _output_dtype(a, c, out_dtype)
    c = None if c is None or beta == 0 else c.expand(shape)
    a, b = a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b

    if b.dim() == 2:
        a, b = as_matrix(a).unsqueeze(0), b.unsqueeze(0)
        batches = 1
    else:
        batch = _broadcast(a.shape[:-2], b.shape[:-2])
        a, b, batches = _as_batch(a, batch), _as_batch(b, batch), math.prod(batch)
    out = a.new_empty((batches, a.shape[1], b.shape[2]), dtype=dtype)
    return Product(a, b, None if c is None else c.reshape(out.shape), out, alpha, beta, shape)


def _output_dtype(a: Tensor, c: Tensor | None, out_dtype: torch.dtype | None) -> torch.dtype:
    return out_dtype or (a.dtype if c is None else torch.promote_types(a.dtype, c.dtype))


def _output_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    columns = b.shape[-1:] if b.dim() > 1 else ()
    return *_broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns


def _broadcast(left: Sequence[int], right: Sequence[int]) -> Sequence[int]:
    # torch.broadcast_shapes takes 20 microseconds.
    return torch.broadcast_shapes(left, right) if left and right else left or right


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size == 1 or size == full for size, full in pairs)


def _as_batch(matrices: Tensor, batch: Sequence[int]) -> Tensor:
    rows, columns = matrices.shape[-2:]
    if math.prod(matrices.shape[:-2]) == 1:
        return matrices.reshape(1, rows, columns)
    return matrices.expand(*batch, rows, columns).reshape(math.prod(batch), rows, columns)
