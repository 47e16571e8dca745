"""Linear layers and MLPs whose three products run in blocks of FP8, and a norm that feeds them.

Only FP8 is saved for the backward pass. With `keeps_weights` that includes the weights' transposed
copies; otherwise the backward pass makes those.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_kernels.ops._core._autograd import Gradients
from torch_kernels.ops._core._registration import register_composite
from torch_kernels.ops.fp8 import _blocks
from torch_kernels.ops.fp8._blocks import in_whole_blocks, quantize_blocks
from torch_kernels.ops.gemm._layer import is_transposed
from torch_kernels.ops.gemm._matmul_gradients import as_matrix
from torch_kernels.ops.norm._backward import norm_backward


class Options(NamedTuple):
    dtype: torch.dtype
    keeps_weights: bool
    is_grad_enabled: bool
    copies: Sequence[Tensor] = ()  # of x in blocks, if a norm has made them

    def needs(self, ctx: Any) -> list[bool]:
        """For the arguments after this one."""
        return [self.is_grad_enabled and each for each in ctx.needs_input_grad[1:]]


class Weights:
    """Those that read one input, as one matrix. They may have a first dimension of experts."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        sizes = [each.shape[-2] for each in weights]
        starts = itertools.accumulate(map(in_whole_blocks, sizes), initial=0)
        self.rows = [slice(x, x + size) for x, size in zip(starts, sizes, strict=False)]
        self.depth = weights[0].shape[-1]
        self._forms = [(each.dtype, is_transposed(each.stride()[-2:])) for each in weights]

    @staticmethod
    def quantize(
        weights: Sequence[Tensor], options: Options, needs_x: bool
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The matrix, and what `transposed` will need."""
        keeps = needs_x and options.keeps_weights
        plain, transposed = quantize_blocks(weights, is_weight=True, transposed=keeps)
        saved: list[Tensor | None] = [transposed] if keeps else list(weights) if needs_x else []
        return plain, saved + [None] * (len(weights) - len(saved))

    def transposed(self, saved: Sequence[Tensor]) -> Tensor:
        matrix = saved[0]
        if matrix.dtype != torch.uint8:
            matrix = quantize_blocks(saved, is_weight=True, plain=False, transposed=True)[1]
        return matrix[..., : self.depth, :]

    def gradient(self, index: int, grads: Tensor, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """From the transposed copies of the outputs' gradients and of the input."""
        dtype, is_swapped = self._forms[index]
        dtype = torch.bfloat16 if ends is not None and dtype.itemsize > 2 else dtype
        operands = (grads[self.rows[index]], x[: self.depth])[:: -1 if is_swapped else 1]
        out: Tensor = _blocks.gemm(*operands, None, None, ends, dtype, True)
        return out.mT if is_swapped else out

    def gradients(self, needs: Sequence[bool], grads: Tensor, x: Tensor) -> list[Tensor | None]:
        return [self.gradient(i, grads, x) if need else None for i, need in enumerate(needs)]


def _quantize_input(x: Tensor, copies: Sequence[Tensor], transposed: bool) -> tuple[Tensor, Any]:
    if copies:
        rows, columns = copies
        if transposed and columns.dim() == 1:  # The norm ran under `no_grad`.
            columns = _blocks.transpose(rows)
        return rows, columns if transposed else None
    rows, columns = quantize_blocks([as_matrix(x)], transposed=transposed)
    return rows[: math.prod(x.shape[:-1])], columns if transposed else None


def _product(
    rows: Tensor,
    matrix: Tensor,
    leading: Sequence[int],
    dtype: torch.dtype,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    shape = *leading, matrix.shape[0]
    residual = None if residual is None else as_matrix(residual.expand(shape))
    out = _blocks.gemm(rows[: math.prod(leading)], matrix, bias, residual, None, dtype, False)
    # Autograd would not let a known view of a temporary be modified in place.
    result: Tensor = torch.ops.aten._unsafe_view.default(out, shape)
    return result


def _bias_gradient(grad: Tensor, is_needed: bool) -> Tensor | None:
    return as_matrix(grad).sum(0, dtype=torch.float32) if is_needed else None


class _Layers(torch.autograd.Function):
    """The biases follow the weights."""

    @staticmethod
    def forward(
        ctx: Any, options: Options, x: Tensor, residual: Any, *parameters: Any
    ) -> tuple[Tensor, ...]:
        count = len(parameters) // 2
        needs_x, _, *needs = options.needs(ctx)
        weights, biases = parameters[:count], parameters[count:]
        ctx.weights, ctx.dtype = Weights(weights), x.dtype
        matrix, saved = Weights.quantize(weights, options, needs_x)
        rows, columns = _quantize_input(x, options.copies, any(needs[:count]))
        ctx.save_for_backward(columns, *saved)
        return tuple(
            _product(rows, matrix[part], x.shape[:-1], options.dtype, bias, residual)
            for part, bias in zip(ctx.weights.rows, biases, strict=True)
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        _, needs_x, needs_residual, *needs = ctx.needs_input_grad
        (x, *saved), weights, count = ctx.saved_tensors, ctx.weights, len(grads)
        matrices, leading = list(map(as_matrix, grads)), grads[0].shape[:-1]
        rows, columns = quantize_blocks(matrices, plain=needs_x, transposed=any(needs[:count]))
        return (
            None,
            _product(rows, weights.transposed(saved), leading, ctx.dtype) if needs_x else None,
            grads[0] if needs_residual else None,
            *weights.gradients(needs[:count], columns, x),
            *map(_bias_gradient, grads, needs[count:]),
        )


class _Mlp(torch.autograd.Function):
    """As `_Layers`. The weights are the first layer's, or the gate's and `up`, then the last."""

    @staticmethod
    def forward(
        ctx: Any, options: Options, activation: int, x: Tensor, residual: Any, *rest: Any
    ) -> Tensor:
        count = len(rest) // 2
        (*first, last), (*biases, last_bias) = rest[:count], rest[count:]
        _, needs_x, _, *needs = options.needs(ctx)
        ctx.needs_first = needs_x or any(needs[: count - 1]) or any(needs[count:-1])
        ctx.problem = Weights(first), Weights([last]), x.dtype, (activation, len(first) == 2)
        saves = ctx.needs_first or needs[count - 1]

        matrix, saved = Weights.quantize(first, options, needs_x)
        rows, columns = _quantize_input(x, options.copies, any(needs[: count - 1]))
        bias = None
        if any(each is not None for each in biases):
            parts = (last.new_zeros(last.shape[1]) if each is None else each for each in biases)
            bias = torch.cat([_blocks.padded(each.float()) for each in parts])
        hidden, preactivation = _blocks.hidden(rows, matrix, bias, *ctx.problem[3], saves)
        matrix, saved_last = Weights.quantize([last], options, saves)
        ctx.save_for_backward(columns, preactivation, *saved_last, *saved)
        return _product(
            hidden, matrix[: last.shape[0]], x.shape[:-1], options.dtype, last_bias, residual
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        _, _, needs_x, needs_residual, *needs = ctx.needs_input_grad
        first, last, dtype, form = ctx.problem
        count = len(needs) // 2
        (*needs_first, needs_last), needs_biases = needs[:count], needs[count:-1]
        grad_x, of_weights = None, [None] * count
        of_biases: list[Tensor | None] = [None] * (count - 1)
        if ctx.needs_first or needs_last:
            x, preactivation, saved_last, *saved = ctx.saved_tensors
            rows, columns = quantize_blocks([as_matrix(grad)], transposed=needs_last)
            tokens = preactivation.shape[:1]
            of_hidden = _product(rows, last.transposed([saved_last]), tokens, torch.bfloat16)
            wants = needs_x or any(needs_biases), any(needs_first), needs_last
            rows, grads, hidden = _blocks.hidden_backward(of_hidden, preactivation, *form, *wants)
            of_last = last.gradients([needs_last], columns, hidden)
            if needs_x:
                grad_x = _product(rows, first.transposed(saved), grad.shape[:-1], dtype)
            if any(needs_biases):
                sums = _blocks.dequantize_blocks(rows).sum(0)
                parts = zip(first.rows, needs_biases, strict=True)
                of_biases = [sums[part] if need else None for part, need in parts]
            of_weights = first.gradients(needs_first, grads, x) + of_last
        of_parameters = *of_weights, *of_biases, _bias_gradient(grad, needs[-1])
        return None, None, grad_x, grad if needs_residual else None, *of_parameters


class _Norm(torch.autograd.Function):
    """Gives a stand-in for the norm's result, which takes its gradient; both copies; the sum."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Any, weight: Any, bias: Any, *options: Any
    ) -> tuple[Tensor, ...]:
        addend = None if residual is None else as_matrix(residual)
        *copies, total = _blocks.normalize(as_matrix(x), addend, weight, bias, *options)
        totals = [] if residual is None else [torch.ops.aten._unsafe_view.default(total, x.shape)]
        total = [x, *totals][-1]
        ctx.save_for_backward(total, weight)
        ctx.options, ctx.dtypes = options[:-1], (x.dtype, None if bias is None else bias.dtype)
        ctx.set_materialize_grads(False)
        return total.new_zeros(()).expand(x.shape), *copies, *totals

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, *rest: Any) -> Gradients:
        grad_sum = rest[-1]  # Without a residual it is a copy's, and so None.
        needs_x, needs_residual, needs_weight, needs_bias = needs = ctx.needs_input_grad[:4]
        grads = grad_sum, grad_sum, None, None
        if grad is not None:
            (total, weight), (dtype, bias_dtype) = ctx.saved_tensors, ctx.dtypes
            # Beside a wider residual, x gets a rounded copy from the same kernel.
            copy_dtype = dtype if needs_x and dtype != total.dtype else None
            wants = needs_x or needs_residual, copy_dtype, needs_weight
            of_total, copy, *of_parameters = norm_backward.op(
                grad,
                total,
                weight,
                grad_sum,
                1,
                *ctx.options,
                *wants,
                bias_dtype if needs_bias else None,
            )
            grads = copy if copy_dtype else of_total, of_total, *of_parameters
        return *(x if need else None for x, need in zip(grads, needs, strict=True)), *[None] * 4


def _layers(
    x: Tensor,
    copies: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    residual: Tensor | None,
    dtype: torch.dtype,
    keeps_weights: bool,
    activation: int | None = None,
) -> list[Tensor]:
    """With an activation, they are an MLP."""
    options = Options(dtype, keeps_weights, torch.is_grad_enabled(), copies)
    tensors = x, residual, *weights, *biases
    if activation is None:
        return list(_Layers.apply(options, *tensors))  # type: ignore[no-untyped-call]
    return [_Mlp.apply(options, activation, *tensors)]  # type: ignore[no-untyped-call]


def _norm(*args: Any) -> list[Tensor]:
    """The last argument says whether a layer that reads the result trains its weight."""
    return list(_Norm.apply(*args[:-1], args[-1] and torch.is_grad_enabled()))  # type: ignore[no-untyped-call]


register_composite(
    "_fp8_layers(Tensor x, Tensor[] copies, Tensor[] weights, Tensor?[] biases, "
    "Tensor? residual, ScalarType dtype, bool keeps_weights, int? activation=None) -> Tensor[]",
    _layers,
)
register_composite(
    "_fp8_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, "
    "float weight_offset, bool centered, bool is_for_training) -> Tensor[]",
    _norm,
)
