"""A two-dimensional convolution with its bias, activation and residual in one kernel."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import DispatchKeySet
from torch_kernels.ops._core._autograd import Derivative, Gradients, differentiate_reference
from torch_kernels.ops._core._batching import (
    batch_first,
    broadcastable,
    is_any_mapped,
    map_reference,
    sample_rank,
)
from torch_kernels.ops._core._registration import Cast, register, register_backward
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import broadcast_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Labels, Rule
from torch_kernels.ops.activation import (
    NONE,
    RELU,
    Activation,
    activate,
    activation_backward,
    activation_code,
)
from torch_kernels.ops.gemm._layer import absent
from torch_kernels.ops.vision._channels import laid_out
from torch_kernels.ops.vision._images import Sizes, is_channels_last, pair


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    residual_first: bool = False,
) -> Tensor:
    """`activation(F.conv2d(x, weight, bias, ...)) + residual`, channels-last if x or weight is.

    Args:
        x: The input, `(batch, in_channels, height, width)`, or one image without the batch.
        weight: `(out_channels, in_channels / groups, height, width)`, of x's dtype.
        bias: `(out_channels,)`, of x's dtype, or float32 if that is a half-precision one.
        stride: One number, or one for the height and one for the width.
        padding: Likewise, or `"valid"` or `"same"`.
        dilation: One number or two.
        groups: The number of blocks of channels that are convolved apart.
        activation: One of those of `linear`.
        residual: Broadcast to the output, whose dtype is the promotion of x's and this one's.
        residual_first: Adds `residual` before the activation, as a ResNet's block does.
    """
    code = activation_code("conv2d", activation)
    if not x.is_floating_point() or x.is_mkldnn or weight.numel() == 0:
        sums = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        return _epilogue(sums, residual, code, residual_first)

    stride, dilation = pair("conv2d", "stride", stride), pair("conv2d", "dilation", dilation)
    is_batched = x.dim() != 3
    if not is_batched:
        if residual is not None and residual.dim() > 3:
            raise RuntimeError(
                f"conv2d: residual has shape {list(residual.shape)}, but needs at most 3 "
                "dimensions, as x has no batch"
            )
        x = x.unsqueeze(0)
    if isinstance(padding, str):
        x, padding = _named_padding(padding, x, weight, stride, dilation)
    window = *stride, *pair("conv2d", "padding", padding), *dilation, groups
    out: Tensor = conv_row.op(x, weight, bias, residual, *window, code, residual_first)
    return out if is_batched else out.squeeze(0)


def _named_padding(
    name: str, x: Tensor, weight: Tensor, stride: tuple[int, int], dilation: tuple[int, int]
) -> tuple[Tensor, tuple[int, int]]:
    """The padding of both sides, and x with what only the bottom and the right side get."""
    if name not in ("same", "valid"):
        raise RuntimeError(f"conv2d: padding is {name!r}, but needs 'same', 'valid' or numbers")
    if name == "valid" or x.dim() != 4 or weight.dim() != 4:  # The op reports a wrong rank.
        return x, (0, 0)
    if stride != (1, 1):
        raise RuntimeError(f"conv2d: stride is {list(stride)}, but padding='same' needs 1")
    rows, columns = dilation[0] * (weight.shape[2] - 1), dilation[1] * (weight.shape[3] - 1)
    if rows % 2 != 0 or columns % 2 != 0:
        x = F.pad(x, (0, columns % 2, 0, rows % 2))
    return x, (rows // 2, columns // 2)


class ConvCall(NamedTuple):
    """The op's arguments."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    stride_h: int = 1
    stride_w: int = 1
    padding_h: int = 0
    padding_w: int = 0
    dilation_h: int = 1
    dilation_w: int = 1
    groups: int = 1
    activation: int = NONE
    residual_first: bool = False

    @property
    def window(self) -> tuple[list[int], list[int], list[int]]:
        """The stride, the padding and the dilation, as PyTorch takes them."""
        return (
            [self.stride_h, self.stride_w],
            [self.padding_h, self.padding_w],
            [self.dilation_h, self.dilation_w],
        )

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a linear layer on pixels."""
        window = *self.weight.shape[2:], self.groups, self.padding_h, self.padding_w
        return window == (1, 1, 1, 0, 0)

    @property
    def is_channels_last(self) -> bool:
        """Whether the output is."""
        return is_channels_last(self.x) or is_channels_last(self.weight)

    @property
    def has_wide_bias(self) -> bool:
        """Whether it is float32 beside half precision, which PyTorch's op does not take."""
        is_half = self.x.dtype in (torch.float16, torch.bfloat16)
        return is_half and self.bias is not None and self.bias.dtype == torch.float32


def _epilogue(
    out: Tensor, residual: Tensor | None, activation: int, residual_first: bool
) -> Tensor:
    if residual is None:
        return activate(out, activation)
    if residual_first:
        return activate(out + residual.expand_as(out), activation)
    return activate(out, activation) + residual.expand_as(out)


def _reference(*args: Any) -> Tensor:
    call = ConvCall(*args)
    x, weight, bias, residual = call[:4]
    if bias is not None and call.has_wide_bias:
        sums = F.conv2d(x, weight, None, *call.window, call.groups)
        out = sums + bias.view(sums.shape[1], 1, 1)
        out = _epilogue(out, residual, call.activation, call.residual_first)
        out = out.to(x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype))
    else:
        out = F.conv2d(x, weight, bias, *call.window, call.groups)
        out = _epilogue(out, residual, call.activation, call.residual_first)
    return laid_out(out, call.is_channels_last)


def _forward(ctx: Any, keyset: DispatchKeySet, *args: Any) -> Any:
    call = ConvCall(*args)
    x, weight, bias, residual = call[:4]
    early, late = (residual, None) if call.residual_first else (None, residual)
    ctx.options, ctx.has_wide_bias = call[4:], call.has_wide_bias
    if call.activation == NONE or not (call.residual_first or any(ctx.needs_input_grad[1:4])):
        ctx.save_for_backward(x, weight, None, None, None)
        return conv_row.redispatch(keyset, *args)
    if call.activation == RELU and late is None:
        # ReLU's output tells its derivative as well as its input does.
        out = conv_row.redispatch(keyset, *args)
        ctx.save_for_backward(x, weight, None, None, out)
        return out

    # The kernel has one output. A pass over the pre-activation costs less than convolving again.
    preactivation = conv_row.redispatch(keyset, *call._replace(residual=early, activation=NONE))
    ctx.save_for_backward(x, weight, bias, early, preactivation)
    return laid_out(_epilogue(preactivation, late, call.activation, False), call.is_channels_last)


def _backward(ctx: Any, needs: Sequence[bool], grad: Tensor) -> Gradients:
    x, weight, bias, early, preactivation = ctx.saved_tensors
    call = ConvCall(x, weight, bias, early, *ctx.options)
    grad_late = grad if needs[3] and not call.residual_first else None
    needs_early = needs[3] and call.residual_first

    if preactivation is not None:
        grad = grad.to(preactivation.dtype)
        if call.activation == RELU:  # A mask is a constant, so it needs no history.
            grad = torch.ops.aten.threshold_backward(grad, preactivation, 0)
        elif torch.is_grad_enabled():
            wanted = *needs[:3], needs_early, *needs[4:]
            *grads, grad_early = differentiate_reference(_reference, call, wanted, grad)[:4]
            return *grads, grad_early if needs_early else grad_late
        else:
            grad = activation_backward.reference(grad, preactivation, call.activation)

    found: Sequence[Tensor | None] = [None] * 3
    if call.is_pointwise and is_channels_last(x) and not needs[2]:
        steps = call.stride_h, call.stride_w
        found = *_pointwise_backward.op(grad.to(x.dtype), x, weight, *steps, *needs[:2]), None
    elif any(needs[:3]):
        options = *call.window, False, [0, 0], call.groups, needs[:3]
        found = torch.ops.aten.convolution_backward(
            grad.to(x.dtype), x, weight, weight.shape[:1], *options
        )
    grads = [each if need else None for each, need in zip(found, needs, strict=False)]
    if needs[2] and ctx.has_wide_bias:
        grads[2] = grad.sum((0, 2, 3), dtype=torch.float32)
    return *grads, grad if needs_early else grad_late


def _pointwise_backward_reference(
    grad: Tensor, x: Tensor, weight: Tensor, stride_h: int, stride_w: int, *needs: bool
) -> tuple[Tensor, Tensor]:
    options = [stride_h, stride_w], [0, 0], [1, 1], False, [0, 0], 1, [*needs, False]
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(grad, x, weight, None, *options)
    return (
        laid_out(grad_x, True) if needs[0] else absent(x),
        laid_out(grad_weight, False) if needs[1] else absent(x),
    )


def _autocast(
    cast: Cast, x: Tensor, weight: Tensor, bias: Tensor | None = None, *rest: Any
) -> tuple[Any, ...]:
    # The residual keeps its dtype, as it does in `F.conv2d(...) + residual`.
    return cast(x), cast(weight), cast(bias), *rest


def _vmap(info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    call = ConvCall(*args)
    if is_any_mapped(dims[1:3]) or sample_rank(call.x, dims[0]) != 4:
        return map_reference(conv_row, info, dims, *args)
    x, residual = batch_first(call.x, dims[0], info.batch_size), call.residual
    if residual is not None:
        residual = broadcastable(residual, dims[3], 4)
        residual = residual[(None,) * (5 - residual.dim())].expand(*x.shape[:2], -1, -1, -1)
        residual = residual.flatten(0, 1)
    out = conv_row.op(*call._replace(x=x.flatten(0, 1), residual=residual))
    return out.unflatten(0, x.shape[:2]), 0


conv_row = NativeRow("conv2d", _reference)
register(conv_row, derivative=Derivative(_forward, _backward), autocast=_autocast, vmap=_vmap)

_pointwise_backward = NativeRow("_conv2d_pointwise_backward", _pointwise_backward_reference)
register_backward(_pointwise_backward)


def _nhwc_reference(*args: Any) -> Tensor:
    """Exports use this op, because ONNX has no strides to make an image channels-last with."""
    call = ConvCall(*args)
    images = {name: getattr(call, name) for name in ("x", "weight", "residual")}
    images = {name: x.permute(0, 3, 1, 2) for name, x in images.items() if x is not None}
    return _reference(*call._replace(**images)).permute(0, 2, 3, 1).contiguous()


_nhwc_row = NativeRow("conv2d_nhwc", _nhwc_reference)
register(_nhwc_row, autocast=_autocast, vmap=functools.partial(map_reference, _nhwc_row))


@sharding_rule("conv2d")
def _conv2d_rule(*args: Any) -> Rule:
    call = ConvCall(*args)
    out = "batch", "n", None, None
    # Blocks of channels would have to be split along with `groups`, which is not a tensor.
    channels = ["n", *["k"] * (call.activation == NONE)] if call.groups == 1 else []
    inputs: list[Labels] = [("batch", "k", None, None), ("n", "k", None, None), ("n",)]
    like = call.x if is_channels_last(call.x) else call.weight
    return Rule(
        [*inputs, broadcast_labels(call.residual, out)],
        [out],
        ways=[*channels, "batch"],
        summed=["k"],
        addends=[2, 3],
        layouts=[like if call.is_channels_last else None],
    )
