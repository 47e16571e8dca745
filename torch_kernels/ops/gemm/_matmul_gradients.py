"""The gradients of a matrix product, as two more products on transposed views."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

# An op with gemm's parameters.
Product = Callable[..., Tensor]


def matmul_gradients(
    product: Product,
    grad: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    a_strides: Sequence[int],
    b_strides: Sequence[int],
    alpha: float = 1.0,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `alpha * (a @ b)`: a's if `b` is given, and b's if `a` is given.

    Strides stand for an operand that was not saved: they tell its rank and its layout.
    """
    a_is_vector, b_is_vector = len(a_strides) == 1, len(b_strides) == 1
    if b_is_vector:
        grad = grad.unsqueeze(-1)
    if a_is_vector:
        grad = grad.unsqueeze(-2)

    grad_a = grad_b = None
    if b is not None:
        b_transposed = b.unsqueeze(0) if b_is_vector else b.mT
        grad_a = _product_like(product, grad, b_transposed, a_strides, alpha)
        grad_a = grad_a.squeeze(0) if a_is_vector else grad_a
    if a is not None:
        a_transposed = a.unsqueeze(1) if a_is_vector else a.mT
        grad_b = _product_like(product, a_transposed, grad, b_strides, alpha)
        grad_b = grad_b.squeeze(1) if b_is_vector else grad_b
    return grad_a, grad_b


def as_matrix(rows: Tensor) -> Tensor:
    """Folds every dimension but the last into one, as a view where the strides allow it."""
    return rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])


def _product_like(
    product: Product, left: Tensor, right: Tensor, strides: Sequence[int], alpha: float
) -> Tensor:
    """`alpha * (left @ right)` as the gradient of an operand that has `strides`."""
    if len(strides) <= 2 < left.dim():
        # The whole batch shared the operand. Fold the sum over it into the inner dimension.
        left, right = as_matrix(left.mT).mT, as_matrix(right)
    if len(strides) >= 2 and strides[-2] == 1 and strides[-1] != 1:
        # Autograd would copy a gradient that is not laid out as its column-major operand.
        return product(right.mT, left.mT, None, alpha).mT
    return product(left, right, None, alpha)
