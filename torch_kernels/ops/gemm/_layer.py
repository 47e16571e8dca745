"""What the ops that are made of linear layers share. Weights are `(out, in)`."""

from collections.abc import Callable, Sequence

from torch import Tensor

from torch_kernels.ops._core._registration import register_backward
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import broadcast_labels, row_labels
from torch_kernels.ops._core._sharding_plan import Labels, Rule
from torch_kernels.ops.activation import NONE, activation_backward
from torch_kernels.ops.gemm._matmul_gradients import as_matrix
from torch_kernels.ops.gemm.matmul import gemm_row


def is_transposed(weight_strides: Sequence[int]) -> bool:
    """Whether a weight is stored as `(in, out)`. Autograd would copy a gradient that is not."""
    return bool(len(weight_strides) == 2 and weight_strides[0] == 1 and weight_strides[1] != 1)


def absent(like: Tensor) -> Tensor:
    """What a row returns for an output that is not wanted."""
    return like.new_empty(0)


def with_residual(out: Tensor, residual: Tensor | None) -> Tensor:
    return (out if residual is None else out + residual.expand_as(out)).contiguous()


def through_activation(grad: Tensor, preactivation: Tensor, activation: int) -> Tensor:
    """The reference of `grad * activation'(preactivation)`."""
    if activation != NONE:
        grad = activation_backward.reference(grad, preactivation, activation)
    return grad.contiguous()


def parameter_gradients(
    grad: Tensor, x: Tensor | None, transposed: bool, needs_bias: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of a layer's weight, if its input `x` is given, and of its bias."""
    if x is None:
        return None, as_matrix(grad).sum(0) if needs_bias else None
    if needs_bias:
        gradients: tuple[Tensor, Tensor] = weight_backward.op(grad, x, transposed)
        return gradients
    return weight_gradient(as_matrix(grad), as_matrix(x), transposed), None


def weight_gradient(grad: Tensor, x: Tensor, transposed: bool) -> Tensor:
    """`grad.mT @ x` in the weight's layout."""
    out: Tensor = gemm_row.op(x.mT, grad).mT if transposed else gemm_row.op(grad.mT, x)
    return out


def weight_backward_reference(grad: Tensor, x: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    grad, x = as_matrix(grad), as_matrix(x)
    return (x.mT @ grad).mT if transposed else grad.mT @ x, grad.sum(0)


weight_backward = NativeRow("_linear_weight_backward", weight_backward_reference)
register_backward(weight_backward)


def two_layers_rule(
    x: Tensor, parameters: list[Labels], residual: Tensor | None, unfused: Callable[[], Tensor]
) -> Rule:
    rows = row_labels(x)
    return Rule(
        [(*rows, None), *parameters, broadcast_labels(residual, (*rows, "n"))],
        [(*rows, "n"), (*rows, "hidden")],  # The second is that of the `_forward` row.
        ways=["hidden", "n", *rows],
        summed=["hidden"],
        unfused=unfused,
    )
