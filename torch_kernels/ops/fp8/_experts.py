"""`moe`, with its six products in blocks of FP8.

A weight's gradient sums over an expert's rows, and a block may hold only one expert's. So in the
transposed copies, each expert's rows are padded to whole blocks.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_kernels.ops._core._autograd import Gradients
from torch_kernels.ops._core._registration import register_composite
from torch_kernels.ops.fp8 import _blocks
from torch_kernels.ops.fp8._blocks import BLOCK, in_whole_blocks, quantize_blocks
from torch_kernels.ops.fp8._layers import Options, Weights
from torch_kernels.ops.moe import _mixture
from torch_kernels.ops.moe.function import gate_backward, sum_row, with_bias_term
from torch_kernels.ops.moe.grouped_gemm import group_sums


def _rounded(x: Tensor) -> Tensor:
    return quantize_blocks([x])[0][: x.shape[0]]


def _padded_groups(ends: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The row in each place of the padded groups, or -1; and the groups' ends there."""
    sizes = ends.diff(prepend=ends.new_zeros(1))
    lengths = (sizes + BLOCK - 1) // BLOCK * BLOCK
    padded_ends = lengths.cumsum(0, dtype=torch.int32)
    count = in_whole_blocks(rows) + BLOCK * ends.shape[0]
    places = torch.arange(count, device=ends.device, dtype=torch.int32)
    groups = torch.bucketize(places, padded_ends, right=True).clamp(max=ends.shape[0] - 1)
    found = places + (ends - sizes - padded_ends + lengths)[groups]
    return found.where(found < ends[groups], -1), padded_ends


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, gate: _mixture.Gate, *tensors: Any) -> Tensor:
        x, experts, weights, w_in, w_out, *biases = tensors
        _, needs_x, *needs = options.needs(ctx)
        sources, places, ends = (each.int() for each in _mixture.route(experts, w_in.shape[0]))

        def product(rows: Tensor, weight: Tensor, bias: Any, needs_rows: bool) -> Any:
            matrices, saved = Weights.quantize([weight], options, needs_rows)
            matrices = matrices[:, : weight.shape[1]]
            return _blocks.gemm(rows, matrices, bias, None, ends, options.dtype, False), *saved

        tokens = _rounded(x)
        layer, saved_in = product(tokens[sources], w_in, biases[0], needs_x)
        rows, saved_out = product(
            _rounded(gate.hidden(layer)), w_out, biases[1], needs_x or any(needs)
        )
        routing = experts, weights, sources, places, ends
        ctx.save_for_backward(tokens, layer, saved_in, saved_out, biases[1], *routing)
        ctx.problem = Weights([w_in]), Weights([w_out]), gate
        out: Tensor = sum_row.op(rows, places, weights)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        needs_x, _, needs_weights, needs_in, needs_out, *needs_biases = ctx.needs_input_grad[2:]
        tokens, layer, saved_in, saved_out, b_out, *routing = ctx.saved_tensors
        (experts, weights, sources, places, ends), (first, last, gate) = routing, ctx.problem
        slots, padded_ends = _padded_groups(ends, sources.shape[0])
        of_tokens = sources[slots].where(slots >= 0, -1)

        def product(rows: Tensor, matrices: Tensor) -> Any:
            return _blocks.gemm(rows, matrices, None, None, ends, layer.dtype, False)

        grads = _rounded(grad)
        of_hidden = product(grads[sources], last.transposed([saved_out]))
        of_layer, hidden, of_weights = gate_backward.op(
            of_hidden, layer, weights, places, needs_out, *gate
        )
        gradients: list[Tensor | None] = [None] * 7
        if needs_out:
            factors = (
                _blocks.transpose(grads, of_tokens),
                _blocks.transpose(_rounded(hidden), slots),
            )
            gradients[4] = last.gradient(0, *factors, padded_ends)
        rows = _rounded(of_layer)
        if needs_x:
            gradients[0] = sum_row.op(product(rows, first.transposed([saved_in])), places)
        if needs_weights:
            bias = None if b_out is None else b_out.to(grad.dtype)
            gradients[2] = with_bias_term(of_weights, grad, experts, bias)
        if needs_in:
            factors = _blocks.transpose(rows, slots), _blocks.transpose(tokens, of_tokens)
            gradients[3] = first.gradient(0, *factors, padded_ends)
        if needs_biases[0]:
            gradients[5] = group_sums(of_layer, ends)
        if needs_biases[1]:
            gradients[6] = group_sums(grad[sources], ends, _mixture.by_row(weights, places))
        return None, None, *gradients


def _moe(dtype: torch.dtype, keeps_weights: bool, *args: Any) -> Tensor:
    options = Options(dtype, keeps_weights, torch.is_grad_enabled())
    out: Tensor = _Experts.apply(options, _mixture.Gate(*args[7:]), *args[:7])  # type: ignore[no-untyped-call]
    return out


register_composite(
    "_fp8_moe(ScalarType dtype, bool keeps_weights, Tensor x, Tensor experts, Tensor weights, "
    "Tensor w_in, Tensor w_out, Tensor? b_in, Tensor? b_out, int activation, int pairing, "
    "float? limit, float up_offset) -> Tensor",
    _moe,
)
