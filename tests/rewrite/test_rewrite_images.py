"""The patterns of pooling, resampling and deformable convolution."""

import pytest
import torch
import torch.nn.functional as F
import torchvision

from benchmarks.harness.case import deterministically
from tests.support.rewriting import (
    Case,
    check_compiled,
    check_exported,
    check_on_kernels,
    compiled,
    make_inputs,
    outputs_and_gradients,
    summary,
)
from torch_kernels.rewrite._target import Target

X, RGB, GRID, THETA = (2, 8, 9, 7), (2, 3, 9, 7), (2, 4, 5, 2), (2, 2, 3)
OFFSETS, MASK, WEIGHT = (2, 18, 9, 7), (2, 9, 9, 7), (16, 8, 3, 3)


def sample(x, grid):
    return F.grid_sample(x, grid, padding_mode="border", align_corners=True)


def warp(x, theta, align_corners=True):
    return sample(x, F.affine_grid(theta, [x.shape[0], 8, x.shape[3], 5], align_corners))


def deform(x, offsets, weight, bias=None, mask=None):
    return torchvision.ops.deform_conv2d(x, offsets, weight, bias, padding=1, mask=mask)


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def resizing(layout=torch.clone, **options):
    return Case(lambda x: F.interpolate(layout(x), **options), (X,), ["interpolate"])


CASES = {
    "max pool": Case(lambda x: F.max_pool2d(x, 3, 2, 1), (X,), ["max_pool2d"]),
    "rounded up": Case(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), (X,), ["max_pool2d"]),
    "adaptive pool": Case(
        lambda x: F.adaptive_avg_pool2d(x, (4, 3)), (X,), ["adaptive_avg_pool2d"]
    ),
    "nearest": resizing(last, scale_factor=2),
    "nearest-exact": resizing(last, size=(4, 11), mode="nearest-exact"),
    "bilinear": resizing(scale_factor=(1.3, 0.7), mode="bilinear"),
    "bicubic": resizing(size=12, mode="bicubic", align_corners=True),
    "antialiased": resizing(scale_factor=0.5, mode="bicubic", antialias=True),
    "grid": Case(sample, (X, GRID), ["grid_sample"]),
    "affine grid": Case(warp, (X, THETA), ["warp_affine"]),
    "grid of other corners": Case(lambda *args: warp(*args, False), (X, THETA), ["grid_sample"]),
    "deformable": Case(deform, (X, OFFSETS, WEIGHT), ["deform_conv2d"]),
    "modulated": Case(deform, (X, OFFSETS, WEIGHT, (16,), MASK), ["deform_conv2d"]),
}
LEFT = {
    "windows apart": Case(lambda x: F.max_pool2d(x, 2), (X,), [], "do not overlap"),
    "indices": Case(lambda x: F.max_pool2d(x, 3, 2, return_indices=True), (X,), []),
    "mean": Case(lambda x: F.adaptive_avg_pool2d(x, 1), (X,), []),
    "no gradient": Case(CASES["bilinear"].function, (torch.ones(X),), [], "without a gradient"),
    "volume": Case(resizing(scale_factor=2).function, ((*X, 2),), []),
    "contiguous": Case(resizing(scale_factor=2).function, (X,), [], "on contiguous images"),
    "even": Case(lambda x: F.adaptive_avg_pool2d(last(x), (3, 7)), (X,), [], "an average pooling"),
    "few pixels": Case(sample, (torch.ones(X), torch.zeros(GRID)), [], "without a gradient"),
    "few channels": Case(sample, (RGB, GRID), [], "fewer than 8"),
}


@pytest.mark.parametrize("name", CASES | LEFT)
def test_values_gradients_and_counts(name):
    check_compiled((CASES | LEFT)[name], compiler="aot_eager")


@pytest.mark.parametrize("name", ["max pool", "adaptive pool", "bilinear", "grid"])
def test_dynamic_sides_need_one_graph(name):
    case = CASES[name]
    function, backend = compiled(case.function, compiler="aot_eager", dynamic=True)
    for sides in (9, 7), (13, 11):
        inputs = make_inputs([(*X[:2], *sides), *case.inputs[1:]])
        torch.testing.assert_close(
            *(outputs_and_gradients(f, inputs) for f in (function, case.function))
        )
    assert list(map(summary, backend.graphs)) == [case.replaced]


@pytest.mark.parametrize(("side", "replaced"), [(127, []), (128, ["max_pool2d"])])
def test_small_images_are_left(side, replaced):
    function, backend = compiled(CASES["max pool"].function, Target.HOPPER)
    function(torch.ones(8, 8, side, side, requires_grad=True))
    assert summary(backend.graphs[0]) == replaced


def test_an_exported_graph_gets_the_deformable_convolution():
    assert summary(check_exported(CASES["modulated"])) == ["deform_conv2d"]


def test_deterministic_mode_takes_few_channels_too():
    deterministically(check_compiled, Case(sample, (RGB, GRID), ["grid_sample"]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_the_kernels(name):
    check_on_kernels(CASES[name], torch.float16)  # torchvision has no bfloat16.


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bilinear", "bicubic", "adaptive pool", "grid"])
def test_inductor_s_gradients_repeat_in_deterministic_mode(name):
    case = CASES[name]
    inputs = make_inputs(case.inputs, torch.float32, "cuda")
    function, backend = compiled(case.function, compiler="inductor")
    first, second = (deterministically(outputs_and_gradients, function, inputs) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, outputs_and_gradients(case.function, inputs))
    assert list(map(summary, backend.graphs)) == [case.replaced]
