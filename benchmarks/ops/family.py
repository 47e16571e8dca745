"""The cases of grouped and FP8 products, convolution and batch norm."""

import itertools
import math
import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_kernels
from benchmarks.harness.case import CUDNN, DTYPE, INDUCTOR, Case, forward_and_backward
from benchmarks.ops.workloads import Shape
from torch_kernels.benchmark._entry import BASELINE
from torch_kernels.benchmark._shapes import label

# The weight gradient of torch._grouped_mm needs groups of whole 16-byte vectors.
_GROUP_MULTIPLE = 16
_SAMPLED_ROWS = 256
# ResNet-50 has so many layers that their races take shorter turns.
_LAYER_ROUND_MS = 10


def _normal(
    shape: Shape,
    device: str,
    std: float = 1.0,
    layout: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    return torch.empty(shape, dtype=DTYPE, device=device, memory_format=layout).normal_(0, std)


def _uneven_ends(groups: int, tokens: int) -> list[int]:
    """Of groups whose sizes are log-normal and never zero. They are the same in every run."""
    generator = random.Random(0)
    shares = list(itertools.accumulate(generator.lognormvariate(0, 0.5) for _ in range(groups)))
    spare = tokens // _GROUP_MULTIPLE - groups
    return [
        _GROUP_MULTIPLE * (group + 1 + round(spare * share / shares[-1]))
        for group, share in enumerate(shares)
    ]


def _grouped_inputs(shape: Shape, backward: bool, device: str) -> list[Tensor]:
    groups, tokens, n, k = shape
    ends = torch.tensor(_uneven_ends(groups, tokens), dtype=torch.int32, device=device)
    inputs = [_normal((tokens, k), device), _normal((groups, n, k), device, k**-0.5).mT, ends]
    return [*inputs, _normal((tokens, n), device)] if backward else inputs


def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, ends)


def _each_group(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    sizes = ends.diff(prepend=ends.new_zeros(1)).long().tolist()
    rows = torch.split(a, sizes)
    return torch.cat([left @ right for left, right in zip(rows, b.unbind(), strict=True)])


def grouped(shape: Shape, *, backward: bool) -> Case:
    groups, tokens, n, k = shape
    return Case(
        f"{groups} experts, {label((tokens, n, k))}",
        partial(_grouped_inputs, shape, backward),
        torch_kernels.grouped_gemm,
        _grouped_mm,
        {BASELINE: _grouped_mm},
        tokens * n + backward * (tokens + groups * n) * k,
        oracle=partial(forward_and_backward, _each_group, (0, 1), 1) if backward else _each_group,
        trained=(0, 1) if backward else (),
        flops=(6 if backward else 2) * tokens * n * k,
    )


def _fp8_inputs(shape: Shape, device: str) -> list[Tensor]:
    def quantized(rows: int) -> tuple[Tensor, Tensor]:
        # As a normal row is after it has been scaled to FP8's range.
        values = _normal((rows, shape[2]), device, 112).clamp_(-448, 448)
        scales = torch.empty(rows, 1, device=device).uniform_(0.5, 1.5) / 112
        return values.to(torch.float8_e4m3fn), scales

    (a, scale_a), (weight, scale_b) = quantized(shape[0]), quantized(shape[1])
    return [a, scale_a, weight.T, scale_b.view(1, -1)]


def _our_scaled(a: Tensor, scale_a: Tensor, b: Tensor, scale_b: Tensor) -> Tensor:
    return torch_kernels.scaled_gemm(a, b, scale_a, scale_b)


def _scaled_mm(a: Tensor, scale_a: Tensor, b: Tensor, scale_b: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=DTYPE, use_fast_accum=False)


def _scaled_product(a: Tensor, scale_a: Tensor, b: Tensor, scale_b: Tensor) -> Tensor:
    return a @ b * scale_a * scale_b


def _spaced_rows(x: Tensor) -> Tensor:
    # An odd step visits every place in a tile.
    return x[:: len(x) // _SAMPLED_ROWS | 1]


def fp8(shape: Shape) -> Case:
    return Case(
        label(shape),
        partial(_fp8_inputs, shape),
        _our_scaled,
        _scaled_mm,
        {BASELINE: _scaled_mm},
        shape[0] * shape[1],
        oracle=_scaled_product,
        sample=_spaced_rows,
        sampled_inputs=2,
        flops=2 * math.prod(shape),
    )


def conv_output(layer: Shape) -> Shape:
    """The padding is half the window."""
    batch, _, side, filters, _, stride = layer
    return batch, filters, *[math.ceil(side / stride)] * 2


def _conv_inputs(layer: Shape, device: str) -> list[Tensor]:
    batch, channels, side, filters, window, _ = layer
    std = (channels * window**2) ** -0.5
    return [
        _normal((batch, channels, side, side), device, layout=torch.channels_last),
        _normal((filters, channels, window, window), device, std, torch.channels_last),
        _normal((filters,), device, 0.1),
    ]


def _our_conv(stride: int, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch_kernels.conv2d(x, weight, bias, stride, weight.shape[-1] // 2, activation="relu")


def _pytorch_conv(stride: int, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.relu(F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2))


def _cudnn_conv(stride: int, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    padding = [weight.shape[-1] // 2] * 2
    return torch.cudnn_convolution_relu(x, weight, bias, [stride] * 2, padding, [1, 1], 1)


def _unfolded_conv(stride: int, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Spares cuDNN a search among its float64 algorithms."""
    window = weight.shape[-1]
    patches = F.unfold(x, window, padding=window // 2, stride=stride)
    out = F.relu(weight.flatten(1) @ patches + bias[:, None])
    return out.view(len(x), len(weight), math.ceil(x.shape[2] / stride), -1)


def _first_and_last(x: Tensor) -> Tensor:
    return x[:: max(1, len(x) - 1)]


def conv(layer: Shape) -> Case:
    _, channels, side, filters, window, stride = layer
    outputs = math.prod(conv_output(layer))
    return Case(
        f"{window}x{window}/{stride}, {channels} to {filters}, {side} x {side}",
        partial(_conv_inputs, layer),
        partial(_our_conv, stride),
        partial(_pytorch_conv, stride),
        {CUDNN: partial(_cudnn_conv, stride)},
        outputs,
        compiled={INDUCTOR: partial(_pytorch_conv, stride)},
        oracle=partial(_unfolded_conv, stride),
        sample=_first_and_last,
        flops=2 * outputs * channels * window**2,
        round_ms=_LAYER_ROUND_MS,
    )


def _batch_norm_inputs(shape: Shape, layout: torch.memory_format, device: str) -> list[Tensor]:
    x, grad = (_normal(shape, device, layout=layout) for _ in range(2))
    mean, variance, weight, bias = (_normal(shape[1:2], device, 0.1) + i for i in (0, 1, 1, 0))
    # At ReLU's kink either derivative is right, and the check must not depend on which.
    grad.masked_fill_(F.batch_norm(x, None, None, weight, bias, True).abs() < 1e-3, 0)
    return [x, mean, variance, weight, bias, grad]


def _our_batch_norm(x: Tensor, mean: Tensor, variance: Tensor, *affine: Tensor) -> Tensor:
    weight, bias = affine
    return torch_kernels.batch_norm(x, mean, variance, weight, bias, True, activation="relu")


def _pytorch_batch_norm(x: Tensor, mean: Tensor, variance: Tensor, *affine: Tensor) -> Tensor:
    weight, bias = affine
    return F.relu(F.batch_norm(x, mean, variance, weight, bias, True))


def batch_norm(shape: Shape, layout: torch.memory_format) -> Case:
    elements = math.prod(shape)
    return Case(
        label(shape),
        partial(_batch_norm_inputs, shape, layout),
        _our_batch_norm,
        _pytorch_batch_norm,
        {BASELINE: _pytorch_batch_norm},
        2 * elements,
        compiled={INDUCTOR: _pytorch_batch_norm},
        trained=(0, 3, 4),
        # Each direction reads its inputs twice, once for the sums, and writes one tensor.
        bytes_moved=8 * elements * DTYPE.itemsize,
        round_ms=_LAYER_ROUND_MS,
    )
