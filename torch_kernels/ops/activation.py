"""GELU, and the activations that other ops fuse."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients, is_differentiating
from torch_kernels.ops._core._batching import batch_first
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import pointwise_rule, row_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule

Activation = Literal["gelu", "gelu_tanh", "relu", "silu", "quick_gelu", "squared_relu"]

# The values of TkActivation. Schemas take integers because the stable ABI leaks strings.
NONE, GELU, GELU_TANH, RELU, SILU, QUICK_GELU, SQUARED_RELU = range(7)
_CODES = {name: code for code, name in enumerate((None, *get_args(Activation)))}
QUICK_GELU_SLOPE = 1.702


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`torch.nn.functional.gelu`: the erf form, or with `approximate="tanh"` the tanh form."""
    out: Tensor = _gelu.op(x, is_tanh_form(approximate))
    return out


def is_tanh_form(approximate: str) -> bool:
    """The op's flag for PyTorch's `approximate` argument."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate is {approximate!r}, but must be 'none' or 'tanh'")
    return approximate == "tanh"


def activation_code(op_name: str, activation: Activation | None) -> int:
    """The integer that schemas take for an activation's name."""
    if activation not in _CODES:
        choices = ", ".join(map(repr, _CODES))
        raise ValueError(f"{op_name}: activation is {activation!r}, but must be one of {choices}")
    return _CODES[activation]


def activate(x: Tensor, activation: int) -> Tensor:
    """The reference of a fused activation."""
    if activation == NONE:
        return x
    if activation in (GELU, GELU_TANH):
        return _gelu_reference(x, activation == GELU_TANH)
    if activation == RELU:
        return F.relu(x)
    if activation == SILU:
        return F.silu(x)
    if activation == QUICK_GELU:
        return x * torch.sigmoid(QUICK_GELU_SLOPE * x)
    if activation == SQUARED_RELU:
        return F.relu(x) * F.relu(x)  # Autocast would widen a power.
    raise RuntimeError(f"activation is {activation}, but must be from {NONE} to {SQUARED_RELU}")


def _gelu_reference(x: Tensor, approximate: bool = False) -> Tensor:
    return F.gelu(x, approximate="tanh" if approximate else "none")


def _gelu_forward(ctx: Any, keyset: DispatchKeySet, x: Tensor, approximate: bool = False) -> Any:
    ctx.save_for_backward(x)
    ctx.activation = GELU_TANH if approximate else GELU
    return _gelu.redispatch(keyset, x, approximate)


def _gelu_backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    return (activation_backward.op(grad, *ctx.saved_tensors, ctx.activation),)


def _gelu_vmap(
    info: Any, dims: Sequence[int | None], x: Tensor, approximate: bool = False
) -> tuple[Tensor, int | None]:
    return _gelu.op(x, approximate), dims[0]


def _backward_reference(grad: Tensor, x: Tensor, activation: int) -> Tensor:
    aten = torch.ops.aten
    out: Tensor
    if activation in (GELU, GELU_TANH):
        out = aten.gelu_backward(grad, x, approximate="none" if activation == GELU else "tanh")
    elif activation in (RELU, SQUARED_RELU):
        out = aten.threshold_backward(grad if activation == RELU else grad * (2 * x), x, 0)
        if grad.stride() != x.stride():
            # Alone among these, threshold_backward lays its output out as x before grad.
            out = (grad * x).copy_(out)
    elif activation == SILU and not is_differentiating(grad, x):  # This has no derivative.
        out = aten.silu_backward(grad, x)
    elif activation in (SILU, QUICK_GELU):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        wide = wide if activation == SILU else wide * QUICK_GELU_SLOPE
        sigmoid = wide.sigmoid()
        out = (grad * sigmoid * (1 + wide * (1 - sigmoid))).to(x.dtype)
    else:
        raise RuntimeError(f"activation is {activation}, but must be from {GELU} to {SQUARED_RELU}")
    return out


def _backward_fake(grad: Tensor, x: Tensor, activation: int) -> Tensor:
    dtype = _backward_reference(grad, x, activation).dtype
    # On fake tensors PyTorch first widens half inputs, which makes a broadcast gradient dense and
    # lets it decide the layout. Inputs that are float32 already get the eager strides.
    grad, x = (t.new_empty_strided(t.shape, t.stride(), dtype=torch.float32) for t in (grad, x))
    return torch.empty_like(grad * x, dtype=dtype)


def _backward_vmap(
    info: Any, dims: Sequence[int | None], grad: Tensor, x: Tensor, activation: int
) -> tuple[Tensor, int]:
    grad, x = batch_first(grad, dims[0], info.batch_size), batch_first(x, dims[1], info.batch_size)
    return activation_backward.op(grad, x, activation), 0


_gelu = NativeRow("gelu", _gelu_reference)
register(_gelu, derivative=Derivative(_gelu_forward, _gelu_backward), vmap=_gelu_vmap)

activation_backward = NativeRow("_activation_backward", _backward_reference)
register(activation_backward, vmap=_backward_vmap, fake=_backward_fake)


@sharding_rule("_activation_backward")
def _activation_backward_rule(grad: Tensor, x: Tensor, activation: int) -> Rule:
    dims = row_labels(x, 0)
    return Rule([dims, dims], [dims], dims, layouts=[grad])


sharding_rule("gelu")(pointwise_rule)
