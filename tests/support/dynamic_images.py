"""Models of the image ops and of `ctc_loss`, to export at one size and run at others."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_kernels
from tests.op_table import Maker
from tests.support.accuracy import assert_accurate, to_float64

_IMAGES = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}


class Model(NamedTuple):
    function: Callable
    make: Callable
    axes: tuple[dict | None, ...]
    rows: tuple[str, ...]

    def inputs(self, batch=3, length=12, width=17):
        return self.make(Maker("cpu", torch.float32), batch, length, width)

    def assert_accurate(self, run, device="cpu"):
        """Against our ops in PyTorch, which the op table holds to their counterparts."""
        for sizes in (2, 21, 10), (1, 8, 9):
            inputs = [x.to(device) for x in self.inputs(*sizes)]
            exact = self.function(*map(to_float64, inputs))
            assert_accurate([x.to(device) for x in run(inputs)], self.function(*inputs), exact)


def _pool(x):
    return [
        torch_kernels.max_pool2d(x, 3, 2, ceil_mode=True),
        torch_kernels.avg_pool2d(x, (4, 3), 2, 1, count_include_pad=False),
        torch_kernels.adaptive_avg_pool2d(x, (3, None)),
    ]


def _resize(x):
    return [
        torch_kernels.interpolate(x, scale_factor=2),
        torch_kernels.interpolate(x, x.shape[:1:-1], mode="bicubic", align_corners=True),
        torch_kernels.interpolate(x, (5, 11), mode="bilinear", antialias=True),
    ]


def _sample(x, grid, theta):
    return [
        torch_kernels.grid_sample(x, grid, padding_mode="reflection"),
        torch_kernels.grid_sample(x, grid * 1e20, padding_mode="border"),
        torch_kernels.warp_affine(x, theta),
    ]


def _deform(x, weight, moves):
    offset = F.conv2d(x, moves, stride=2)
    mask = offset[:, :9].sigmoid()
    return [torch_kernels.deform_conv2d(x, offset, weight, stride=2, mask=mask)]


def _ctc(*tensors):
    return [torch_kernels.ctc_loss(*tensors, reduction="none", from_logits=True)]


def _speech(t, batch, frames, width):
    shorter = torch.arange(batch)
    targets = t.targets(4, batch, width, ignored=0) + 1
    return t(frames, batch, 5), targets, frames - shorter, frames // 3 - shorter


MODELS = {
    "pooling": Model(
        _pool,
        lambda t, n, h, w: (t(n, 4, h, w),),
        (_IMAGES,),
        ("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"),
    ),
    "resizing": Model(
        _resize, lambda t, n, h, w: (t(n, 4, h, w),), (_IMAGES,), ("interpolate",) * 3
    ),
    "sampling": Model(
        _sample,
        lambda t, n, h, w: (t(n, 4, h, w), t(n, w + 1, h + 2, 2), t(n, 2, 3, scale=0.6)),
        (_IMAGES, dict.fromkeys(range(3), Dim.DYNAMIC), {0: Dim.DYNAMIC}),
        ("grid_sample", "grid_sample", "warp_affine"),
    ),
    "deforming": Model(
        _deform,
        lambda t, n, h, w: (t(n, 4, h, w), t(8, 4, 3, 3), t(18, 4, 3, 3, scale=0.2)),
        (_IMAGES, None, None),
        ("deform_conv2d",),
    ),
    "ctc": Model(
        _ctc,
        _speech,
        (*[dict.fromkeys(range(2), Dim.DYNAMIC)] * 2, *[{0: Dim.DYNAMIC}] * 2),
        ("ctc_loss",),
    ),
}
