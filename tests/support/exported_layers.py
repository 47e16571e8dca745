"""Small models on the grouped, FP8, convolution and batch norm ops, for both bridges."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import torch_kernels
from tests.op_table import Maker
from tests.support.accuracy import assert_accurate, to_float64

FLOAT8 = torch.float8_e4m3fn


def with_statistics(norm):
    """As initialised, a batch norm would change nothing."""
    for vector in norm.running_mean, norm.bias:
        nn.init.normal_(vector, std=0.3)
    for vector in norm.running_var, norm.weight:
        nn.init.uniform_(vector, 0.5, 1.5)
    return norm


class Layers(nn.Module):
    """`rows` are those of the op table that an export in half precision calls, in order."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype
        self.add_layers()
        # Not `to`, which would convert FP8 weights too.
        self._apply(lambda t: t.to(dtype) if t.dtype == torch.float32 else t)
        self.requires_grad_(False).eval()

    def assert_accurate(self, outputs, inputs):
        """Against the CPU, where our ops are their references."""
        wide = copy.deepcopy(self)._apply(lambda t: t.double() if t.dtype == self.dtype else t)
        inputs = [tensor.cpu() for tensor in inputs]
        exact = [out.double() for out in wide(*map(to_float64, inputs))]
        assert_accurate([out.cpu() for out in outputs], self(*inputs), exact)


class Experts(Layers):
    """Its offsets have both dtypes. Some fall, and the last are past the end or short of it."""

    rows = ("grouped_gemm", "grouped_gemm")
    sizes = ((1,), (7,), (300,))

    def add_layers(self):
        self.up = nn.Parameter(torch.randn(4, 16, 24) / 4)
        self.bias = nn.Parameter(torch.randn(4, 24))
        self.down = nn.Parameter(torch.randn(4, 16, 24) / 4)

    def forward(self, x, ends):
        hidden = torch_kernels.grouped_gemm(x, self.up, ends, self.bias, "silu")
        return [hidden, torch_kernels.grouped_gemm(hidden, self.down.mT, ends.long() - 3)]

    def inputs(self, tokens=5):
        ends = [tokens // 3, tokens // 4, tokens - 1, tokens + 1]
        return Maker("cpu", self.dtype)(tokens, 16), torch.tensor(ends, dtype=torch.int32)

    def dynamic_shapes(self):
        return {0: Dim("tokens")}, None


class Float8(Layers):
    """FP8 as a weight that is quantised, as one that is stored so, and between two nodes."""

    rows = ("quantize", "scaled_gemm", "quantize", "scaled_gemm", "scaled_gemm")
    sizes = ((1,), (7,), (300,))

    def add_layers(self):
        self.layer = torch_kernels.nn.Linear(32, 48, precision="fp8")
        self.register_buffer("stored", torch.randn(16, 32).to(FLOAT8))

    def forward(self, x):
        out = self.layer(x)
        q, scale = torch_kernels.quantize(x, per_row=False)
        return [
            out,
            torch_kernels.scaled_gemm(q, self.stored.T, scale, scale * 64, None, x.dtype),
            torch_kernels.scaled_gemm(q[:, 16:], q[:, :16].T, scale, scale, None, x.dtype),
        ]

    def inputs(self, rows=5):
        return (Maker("cpu", self.dtype)(rows, 32),)

    def dynamic_shapes(self):
        return ({0: Dim("rows")},)


class Images(Layers):
    """Channels-last throughout, with a residual whose sizes are not the input's.

    The kernel declines the depthwise convolution. Our op's options would be lost if it were taken
    for PyTorch's of the same name.
    """

    rows = ("conv2d", "batch_norm", "conv2d")
    sizes = ((1, 9, 9), (3, 21, 14))

    def add_layers(self):
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 5), with_statistics(nn.BatchNorm2d(16)))
        self.norm = with_statistics(torch_kernels.nn.BatchNorm2d(16, activation="silu"))
        self.depthwise = torch_kernels.nn.Conv2d(16, 16, 3, 2, 1, groups=16, activation="relu")
        self.strided = nn.Conv2d(16, 16, 3)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        x = self.stem(x.contiguous(memory_format=torch.channels_last)).relu()
        skip = self.depthwise(self.norm(x))
        options = {"activation": "gelu", "residual": skip, "residual_first": True}
        out = torch_kernels.conv2d(x, self.strided.weight, self.strided.bias, 2, 1, **options)
        pixels = out.permute(0, 2, 3, 1).view(-1, 16)
        # ONNX Runtime's CPU provider has no mean in bfloat16.
        return [out, pixels, F.adaptive_avg_pool2d(out.float(), 1).to(out.dtype)]

    def inputs(self, batch=2, height=13, width=17):
        return (Maker("cpu", self.dtype)(batch, 3, height, width),)

    def dynamic_shapes(self):
        return ({0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)


every_model = pytest.mark.parametrize(
    "model_type", [Experts, Float8, Images], ids=lambda each: each.__name__.lower()
)


def hard_rows():
    """Every float16 number within FP8's range, at a scale of 1; then zeros, a NaN, an infinity."""
    numbers = torch.arange(0x5F01, dtype=torch.int16).view(torch.float16)
    rows = torch.stack([numbers, -numbers, 0 * numbers, numbers, numbers, numbers * 0.37])
    rows[3, 100], rows[4, 100] = torch.nan, torch.inf
    return rows


def assert_quantized(outputs, x, per_row=True):
    for ours, expected in zip(outputs, torch_kernels.quantize(x, per_row=per_row), strict=True):
        assert ours.dtype == expected.dtype
        torch.testing.assert_close(
            ours.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True
        )
