"""The general matrix product."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops import backends
from torch_kernels.ops._core._autograd import Derivative, Gradients, is_differentiating, is_traced
from torch_kernels.ops._core._batching import batch_first, broadcastable, sample_rank
from torch_kernels.ops._core._registration import Cast, register
from torch_kernels.ops._core._row import JitRow, NativeRow, Row
from torch_kernels.ops._core._sharding import broadcast_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.gemm._matmul_gradients import as_matrix, matmul_gradients
from torch_kernels.ops.gemm._product import check_product


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
    *,
    backend: Literal["auto", "cutlass", "triton", "cutile"] = "auto",
) -> Tensor:
    """`alpha * (a @ b) + beta * c`, with `torch.matmul`'s batching.

    Args:
        a: The left operand.
        b: The right operand, of a's dtype.
        c: Broadcast to the product's shape. Any floating dtype; not read when `beta` is 0.
        alpha: The scale of the product.
        beta: The scale of `c`.
        out_dtype: By default, the promotion of a's and c's dtypes. It may also be a's dtype, or
            float32 for half-precision operands, which keeps the accumulator's precision.
        backend: `"auto"` takes our native kernel on Hopper and PyTorch's elsewhere. One that is
            named and cannot run on the tensors' GPU is an error.
    """
    op = gemm_row.op if backend == "auto" else _op_of(backend, a.device)
    out: Tensor = op(a, b, c, alpha, beta, out_dtype)
    return out


def _op_of(backend: str, device: torch.device) -> Any:
    if backend == "cutlass":
        backends.require("gemm", backend, device)
        return gemm_row.op
    if backend not in backends.BACKENDS:
        choices = ", ".join(map(repr, ("auto", *backends.BACKENDS)))
        raise ValueError(f"gemm: backend is {backend!r}, but must be one of {choices}")
    return getattr(torch.ops.Kernels, f"gemm_{backend}").default


def _reference(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    product_dtype = a.dtype if out_dtype is None else torch.promote_types(a.dtype, out_dtype)
    if c is None or c.dtype == a.dtype == product_dtype:
        return _fused_product(a, b, c, alpha, beta, product_dtype).contiguous()

    product = _fused_product(a, b, None, alpha, 0.0, product_dtype)
    if beta == 0:
        c = c.clone().zero_()  # Drops NaNs, and still gives c a gradient, as addmm does.
    out = torch.add(product, c.expand_as(product), alpha=beta)
    return out.to(out_dtype or out.dtype).contiguous()


def _fused_product(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, dtype: torch.dtype
) -> Tensor:
    """The op as one call of PyTorch's BLAS, so that nothing is rounded before it is scaled."""
    # PyTorch's `out_dtype` exists only for real CUDA tensors, and has no derivative.
    if dtype != a.dtype and (not a.is_cuda or is_traced(a) or is_differentiating(a, b)):
        a, b = a.to(dtype), b.to(dtype)
    widens = dtype != a.dtype
    if c is None and alpha == 1 and not widens:
        return torch.matmul(a, b)
    if c is not None and a.dim() == b.dim() == 2:
        return torch.addmm(_addend(c, (a.shape[0], b.shape[1])), a, b, alpha=alpha, beta=beta)

    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.dim() > 1 else ()
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *rows, *columns)
    if b.dim() <= 2:
        a, b = as_matrix(a), b if columns else b.unsqueeze(1)
    else:
        a, b = _flatten_batch(a if rows else a.unsqueeze(0), batch), _flatten_batch(b, batch)

    multiply: Any
    if widens:
        multiply = torch.mm if b.dim() == 2 else torch.bmm
        out = multiply(a, b, out_dtype=dtype)
        out = out if alpha == 1 else out.mul_(alpha)
    else:
        if c is None:
            c, beta = a.new_empty(()), 0.0
        elif not columns or c.shape != columns:
            c = c.expand(shape).reshape(*a.shape[:-1], b.shape[-1])
        multiply = torch.addmm if b.dim() == 2 else torch.baddbmm
        out = multiply(c, a, b, alpha=alpha, beta=beta)
    result: Tensor = out.reshape(shape)
    return result


def _addend(c: Tensor, shape: tuple[int, int]) -> Tensor:
    # A bias stays a vector, which cuBLAS fuses. Expanding the rest makes a c that is too large an
    # error for fake tensors too.
    return c if c.shape == shape[1:] else c.expand(shape)


def _flatten_batch(matrices: Tensor, batch: Sequence[int]) -> Tensor:
    return matrices.expand(*batch, -1, -1).flatten(0, -3)


def _derivative(row: Row) -> Derivative:
    """The derivative of any op with gemm's meaning. Both backward products run on that op."""

    def forward(
        ctx: Any,
        keyset: DispatchKeySet,
        a: Tensor,
        b: Tensor,
        c: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        out_dtype: torch.dtype | None = None,
    ) -> Any:
        needs_a, needs_b = ctx.needs_input_grad[1:3]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.problem = a.dtype, None if c is None else c.dtype, a.stride(), b.stride(), alpha, beta
        return row.redispatch(keyset, a, b, c, alpha, beta, out_dtype)

    def backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
        dtype, c_dtype, a_strides, b_strides, alpha, beta = ctx.problem
        grad_a = grad_b = grad_c = None
        if needs[0] or needs[1]:
            a, b = ctx.saved_tensors
            grad_a, grad_b = matmul_gradients(
                row.op, grad.to(dtype), a, b, a_strides, b_strides, alpha
            )
        if needs[2]:
            # Widened first, so that the sum over a broadcast has c's precision.
            grad_c = grad.to(torch.promote_types(grad.dtype, c_dtype))
            grad_c = grad_c if beta == 1 else grad_c * beta
        return grad_a, grad_b, grad_c

    return Derivative(forward, backward)


def _autocast(
    cast: Cast,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Any, ...]:
    return cast(a), cast(b), c if out_dtype == torch.float32 else cast(c), alpha, beta, out_dtype


def _mapped_matrices(operand: Tensor, dim: int | None, rank: int, gained_dim: int) -> Tensor:
    if sample_rank(operand, dim) == 1:
        return broadcastable(operand, dim, rank - 1).unsqueeze(gained_dim)
    return broadcastable(operand, dim, rank)


def gemm_vmap(
    row: Row,
    info: Any,
    dims: Sequence[int | None],
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *rest: Any,
) -> tuple[Tensor, int]:
    """The mapped dimension becomes one more batch dimension of a single call."""
    a_dim, b_dim, c_dim = (*dims, None)[:3]
    if a_dim is None and b_dim is None:
        a, a_dim = batch_first(a, None, info.batch_size), 0
    a_rank, b_rank = sample_rank(a, a_dim), sample_rank(b, b_dim)
    if a_rank == 0 or b_rank == 0:
        raise RuntimeError(f"gemm: a and b have ranks {a_rank} and {b_rank}, but need at least 1")

    # A vector becomes a matrix, and the dimension that it gains is dropped from the result.
    gained = [dim for dim, rank in ((-1, b_rank), (-2, a_rank)) if rank == 1]
    rank = max(a_rank, b_rank, 2)
    a, b = _mapped_matrices(a, a_dim, rank, -2), _mapped_matrices(b, b_dim, rank, -1)
    if c is not None:
        c = broadcastable(c, c_dim, rank - len(gained))
        for dim in gained:
            c = c.unsqueeze(dim) if c.dim() >= -dim - 1 else c
    out: Tensor = row.op(a, b, c, *rest)
    return out.squeeze(gained) if gained else out, 0


def _register(row: Row) -> None:
    vmap = functools.partial(gemm_vmap, row)
    register(row, derivative=_derivative(row), autocast=_autocast, vmap=vmap)


def register_backend(name: str, backend: str) -> JitRow:
    """Gives the op `name`, which has gemm's schema and runs on `backend`, all that gemm has."""

    def why_unserved(
        a: Tensor,
        b: Tensor,
        c: Tensor | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        out_dtype: torch.dtype | None = None,
    ) -> str | None:
        unserved_sizes = check_product(name, a, b, c, out_dtype)
        backends.require(name, backend, a.device)
        return backends.why_unavailable(backend, a.dtype, a.device) or unserved_sizes

    row = JitRow(name, _reference, why_unserved, native_twin=gemm_row)
    _register(row)
    return row


gemm_row = NativeRow("gemm", _reference)
_register(gemm_row)


@sharding_rule("gemm")
def _gemm_rule(a: Tensor, b: Tensor, c: Tensor | None = None, *options: Any) -> Rule:
    batch = tuple(range(max(a.dim(), b.dim()) - 2))
    m, n = ("m",) * (a.dim() > 1), ("n",) * (b.dim() > 1)
    a_batch, b_batch = (broadcast_labels(x, (*batch, None, None))[:-2] for x in (a, b))
    out = *batch, *m, *n
    return Rule(
        [(*a_batch, *m, "k"), (*b_batch, "k", *n), broadcast_labels(c, out)],
        [out],
        ways=[*n, "k", *(label for label in batch if label in a_batch + b_batch), *m],
        summed=["k"],
        addends=[2],
    )
