"""Pooling, interpolation, sampling and deformable convolution, against PyTorch and torchvision."""

import contextlib
import functools
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch.testing._internal.common_methods_invocations import op_db

import torch_kernels as tk
from tests.op_table import HALF_DTYPES, Maker, dtypes, images
from tests.op_table.convolution import channels_last
from tests.support import c_api
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import (
    RecordOps,
    assert_trains_alike,
    floating,
    our_backward,
    values_and_gradients,
    with_grad,
)

K = torch.ops.Kernels
EVERY_DTYPE = dtypes(*HALF_DTYPES, torch.float32)
LAYOUTS = pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
COUNTERPARTS = "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate", "grid_sample"
OPINFOS = [
    info
    for info in op_db
    if info.name.removeprefix("nn.functional.") in COUNTERPARTS
    and info.variant_test_name != "trilinear"
]


def in_float32(function):
    """PyTorch's half-precision kernels round positions or sums, and some do not exist."""

    def run(x, *others):
        others = (y.to(images.wide(x).dtype) for y in others)
        # Its channels-last gradients of pooling and of nearest pixels are wrong in places.
        return function(images.wide(x).contiguous(), *others).to(x.dtype)

    return run


def bound(function, *args, **kwargs):
    """A function of the leading tensors."""
    return lambda *tensors: function(*tensors, *args, **kwargs)


def check(device, name, tensors, *args, **kwargs):
    ours, pytorch = (bound(getattr(x, name), *args, **kwargs) for x in (tk, F))
    with our_backward(device):
        assert_trains_alike(ours, in_float32(pytorch), *tensors)


@pytest.mark.parametrize("info", OPINFOS, ids=lambda info: info.full_name)
@dtypes(torch.bfloat16, torch.float32)
def test_opinfo_samples(info, dtype, device):
    name = info.name.removeprefix("nn.functional.")
    samples = list(info.sample_inputs(device, dtype))
    for sample in samples[:: 7 if device == "cpu" and len(samples) > 100 else 1]:
        sample.kwargs.pop("return_indices", None)
        tensors = [sample.input, *floating(sample.args)]
        if sample.input.numel() > 0 and sample.input.dim() < 5:
            check(device, name, tensors, *sample.args[len(tensors) - 1 :], **sample.kwargs)
        else:
            args, kwargs = (sample.input, *sample.args), sample.kwargs
            assert torch.equal(getattr(tk, name)(*args, **kwargs), info(*args, **kwargs))


def random_images(draw, make, least=1):
    shape = draw.randint(1, 3), draw.choice([1, 3, 8, 20, 72])
    x = make(*shape, draw.randint(least, 40), draw.choice([least, 9, 33, 300]))
    return draw.choice([x, channels_last(x), x.mT.contiguous().mT])


def draws(device, dtype, count):
    return [
        (random.Random(i), Maker(device, dtype, i))
        for i in range(count // (4 if device == "cpu" else 1))
    ]


@EVERY_DTYPE
def test_pooling_of_random_windows(dtype, device):
    for draw, make in draws(device, dtype, 40):
        x, size = random_images(draw, make, least=9), [draw.randint(1, 5), draw.randint(1, 4)]
        window = size, [draw.randint(1, 6) for _ in size], [draw.randint(0, k // 2) for k in size]
        rounds_up, counts = draw.random() < 0.5, draw.random() < 0.5
        check(device, "max_pool2d", [x], *window, draw.randint(1, 2), rounds_up)
        check(device, "avg_pool2d", [x], *window, rounds_up, counts, draw.choice([None, None, 3]))
        check(
            device, "adaptive_avg_pool2d", [x], [draw.randint(2, 50), draw.choice([1, 2, 7, None])]
        )


@pytest.mark.parametrize(
    ("mode", "antialias"),
    [
        *((mode, False) for mode in (*images.INTERPOLATIONS, "area")),
        ("bilinear", True),
        ("bicubic", True),
    ],
)
@EVERY_DTYPE
def test_interpolation_to_random_sizes(mode, antialias, dtype, device):
    for draw, make in draws(device, dtype, 24):
        x, options = random_images(draw, make, least=4), {"mode": mode, "antialias": antialias}
        if mode.startswith("bi"):
            options["align_corners"] = draw.random() < 0.4
        if draw.random() < 0.5:
            options["size"] = draw.randint(1, 70), draw.choice([2, 5, 64, x.shape[3]])
        else:
            options["scale_factor"] = [
                draw.choice([0.25, 0.7, 1.0, 1.6, 2.0, 3.0]) for _ in range(2)
            ]
        assert_matches(
            bound(tk.interpolate, **options), in_float32(bound(F.interpolate, **options)), x
        )
        # PyTorch's gradient of nearest pixels is not always that of its own result.
        if mode.startswith("nearest"):
            pixels = torch.arange(math.prod(x.shape[2:]), device=device).view(1, 1, *x.shape[2:])
            read = F.interpolate(pixels.float(), **options).long()[0, 0]
            pytorch = in_float32(lambda x, read=read: x.flatten(2)[:, :, read])
            with our_backward(device):
                assert_trains_alike(bound(tk.interpolate, **options), pytorch, x)
        else:
            check(device, "interpolate", [x], **options)


@LAYOUTS
def test_max_pooling_chooses_as_pytorch_among_ties_and_nans(layout, device):
    values = torch.tensor([0, 1, 1, math.nan, -math.inf, -math.inf, -math.inf], device=device)
    x = layout(values[torch.randint(7, (2, 8, 15, 14), device=device)])
    for window in (2, 2), (3, 2, 1), (3, 1, 1, 2), (14, 1, 7):
        check(device, "max_pool2d", [x], *window)


@LAYOUTS
def test_infinities_spread_as_in_pytorch(layout, device):
    x = layout(Maker(device, torch.float32)(1, 8, 9, 9))
    x[0, :, 0, 0], x[0, :, 4, 8], x[0, :, 8, 3] = math.inf, -math.inf, math.nan
    for mode in images.INTERPOLATIONS:
        assert_matches(*(bound(f.interpolate, (17, 20), mode=mode) for f in (tk, F)), x)
    assert_matches(*(bound(f.avg_pool2d, 3, 2, 1) for f in (tk, F)), x)


SAMPLINGS = pytest.mark.parametrize(
    "options", [*itertools.product(images.SAMPLINGS, images.PADDINGS, (False, True))], ids=str
)


@SAMPLINGS
@dtypes(torch.bfloat16, torch.float32)
def test_sampling_at_random_points(options, dtype, device):
    for draw, make in draws(device, dtype, 6):
        x = random_images(draw, make)
        # Many points on few pixels make long lists of taps.
        spread = draw.choice([0.02, 1, 3])
        grid = make(len(x), draw.randint(1, 40), 37, 2, scale=spread, dtype=torch.float32)
        check(device, "grid_sample", [x, grid], *options)


@SAMPLINGS
def test_an_affine_map_is_its_grid(options, device):
    make = Maker(device, torch.float32)

    def pytorch(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, (2, 8, 13, 9), options[2]), *options)

    with our_backward(device):
        ours = bound(tk.warp_affine, (13, 9), *options)
        assert_trains_alike(ours, pytorch, make(2, 8, 11, 7), make(2, 2, 3, scale=0.6))


def test_one_matrix_serves_all_images(device):
    x = Maker(device, torch.float32)(3, 2, 8, 8)
    quarter_turn = torch.tensor([[0.0, -1, 0], [1, 0, 0]], device=device)
    assert torch.equal(tk.warp_affine(x, quarter_turn, mode="nearest"), x.rot90(1, (2, 3)))


def torchvision_deform(x, offset, weight, bias, mask, *steps):
    tensors = (each.to(images.wide(x).dtype) for each in (x, offset, weight, bias, mask))
    *first, mask = tensors
    return torchvision.ops.deform_conv2d(*first, steps[:2], steps[2:4], steps[4:], mask).to(x.dtype)


@pytest.mark.parametrize("sample", ["modulated", "grouped"])
@LAYOUTS
def test_deformable_convolution_is_torchvisions(sample, layout, device):
    x, offset, weight, bias, mask, *steps = images.DEFORM_CONV[sample](Maker(device, torch.float64))
    steps = *steps, *(1, 1)[len(steps) - 4 :]

    def ours(x, offset, weight, bias, mask):
        return tk.deform_conv2d(x, offset, weight, bias, steps[:2], steps[2:4], steps[4:], mask)

    tensors = layout(x), 2 * offset, weight, bias, mask
    expected, grads = values_and_gradients(bound(torchvision_deform, *steps), tensors)
    with our_backward(device):
        narrow = ([each.float() for each in group] for group in (tensors, grads))
        actual, _ = values_and_gradients(ours, *narrow)
    torch.testing.assert_close(actual, [x.float() for x in expected], rtol=1e-4, atol=2e-5)


HOSTILE = math.nan, math.inf, -math.inf, 1e30, -1e30, 3e9, -3e9, 2.0**31


def guarded(x):
    """The same values, amid NaNs that a stray read would show."""
    memory = x.new_full((3, *x.shape), math.nan)
    return memory[1].copy_(x)


@pytest.mark.gpu
@SAMPLINGS
def test_no_point_reads_outside_the_image(options):
    make = Maker("cuda", torch.float32)
    x, values = guarded(make(1, 4, 5, 6)), torch.tensor(HOSTILE, device="cuda")
    grid = torch.cartesian_prod(values, values).view(1, 8, 8, 2)
    (out, of_x, _), _ = values_and_gradients(bound(tk.grid_sample, *options), (x, grid))
    is_finite = grid.isfinite().all(3).expand(1, 4, 8, 8) | (options[0] != "bicubic")
    assert out[is_finite].isfinite().all()
    assert options[0] == "bicubic" or of_x.isfinite().all()
    if options[1] != "reflection":
        with torch.backends.cudnn.flags(enabled=False):  # which gives NaN for more of them
            torch.testing.assert_close(out, F.grid_sample(x, grid, *options), equal_nan=True)


def test_no_offset_reads_outside_the_image(device):
    make = Maker(device, torch.float32)
    offset = torch.tensor(HOSTILE, device=device).expand(1, 2, 1, 8).clone()
    args = guarded(make(1, 4, 1, 8)), offset, make(7, 4, 1, 1)
    with our_backward(device):
        (out, of_x, *_), _ = values_and_gradients(tk.deform_conv2d, args)
    assert out[..., 0].isnan().all()
    assert not out[..., 1:].any()
    assert not of_x.any()


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _calls(make):
    x = make(7, 32, 40, 40)
    return {
        "max_pool": (bound(tk.max_pool2d, 3, 2, 1), x),
        "adaptive": (bound(tk.adaptive_avg_pool2d, 7), x),
        "bicubic": (bound(tk.interpolate, 97, mode="bicubic"), x),
        "grid": (bound(tk.grid_sample, "bilinear", "border"), x, make(7, 90, 90, 2)),
        "affine": (bound(tk.warp_affine, (90, 90)), x, make(7, 2, 3)),
        "deformed": (
            bound(tk.deform_conv2d, padding=1),
            x,
            make(7, 18, 40, 40),
            make(32, 32, 3, 3),
        ),
    }


CALLS = pytest.mark.parametrize("name", _calls(lambda *sizes: None))


@pytest.mark.gpu
@CALLS
@dtypes(torch.bfloat16, torch.float32)
def test_gradients_repeat_in_any_mode_and_in_a_graph(name, dtype):
    function, *args = _calls(Maker("cuda", dtype))[name]
    expected, grads = values_and_gradients(function, args)
    step = functools.partial(values_and_gradients, function, args, grads)
    with deterministic():
        torch.testing.assert_close(step()[0], expected, rtol=0, atol=0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed, _ = step()
    graph.replay()
    torch.testing.assert_close(replayed, expected, rtol=0, atol=0)


@CALLS
def test_one_graph_trains_at_every_size(name, device):
    torch.compiler.reset()
    function, *args = _calls(Maker(device, torch.float32))[name]
    compiled = torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=True)
    for count, stance in (5, "default"), (6, "fail_on_recompile"):
        sizes = slice(count), slice(None), slice(5 * count), slice(6 * count + 1)
        cut = [each[sizes[: each.dim()] if each.shape[-1] == 40 else sizes[0]] for each in args[:2]]
        given = [each.clone() for each in (*cut, *args[2:])]
        with RecordOps():
            expected, grads = values_and_gradients(function, given)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(values_and_gradients(compiled, given, grads)[0], expected)


@pytest.mark.gpu
def test_the_gradient_of_many_images_is_sorted_in_several_passes():
    make = Maker("cuda", torch.float32)
    check(
        "cuda",
        "grid_sample",
        [make(5, 1, 300, 200), make(5, 500, 500, 2)],
        "bicubic",
        "zeros",
        False,
    )


@pytest.mark.gpu
@pytest.mark.large
@LAYOUTS
def test_more_than_2_31_elements(layout):
    x = layout(torch.randn(9, 64, 1024, 1024, device="cuda", dtype=torch.bfloat16))
    large = tk.interpolate(x.requires_grad_(), scale_factor=2)
    identity = torch.eye(2, 3, device="cuda")
    for shrink in (
        bound(tk.max_pool2d, 2),
        bound(tk.avg_pool2d, 2),
        bound(tk.warp_affine, identity, (1024, 1024)),
    ):
        out = shrink(large)
        assert torch.equal(out[-1], x[-1])
        assert torch.equal(torch.autograd.grad(out, x, x, retain_graph=True)[0][-1], x[-1])


@pytest.mark.gpu
@dtypes(*HALF_DTYPES)
def test_autocast_gives_pytorchs_dtypes(dtype):
    make = Maker("cuda", dtype)
    x, weight = make(1, 8, 4, 4), make(8, 8, 1, 1, dtype=torch.float32)
    with torch.autocast("cuda", dtype):
        assert tk.interpolate(x, 7).dtype == F.interpolate(x, 7).dtype
        for grid in make(1, 2, 2, 2), make(1, 2, 2, 2).float():
            assert (
                tk.grid_sample(x, grid).dtype == F.grid_sample(x, grid, align_corners=False).dtype
            )
        args = with_grad((x, make(1, 2, 4, 4), weight))
        out = tk.deform_conv2d(*args)
        assert out.dtype == torchvision.ops.deform_conv2d(*args).dtype
    assert torch.autograd.grad(out.sum(), args[2])[0].dtype == torch.float32


@pytest.mark.gpu
def test_deformable_convolution_in_float32_samples_with_our_kernel():
    args = images.DEFORM_CONV["grouped"](Maker("cuda", torch.float32))
    assert c_api.kernel_launched_by(lambda: K.deform_conv2d(*args)) == "sample_points"
    exact = images.pytorch_deform_conv(*map(to_float64, args))
    assert_accurate(c_api.run("deform_conv2d", *args), images.pytorch_deform_conv(*args), exact)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tk.max_pool2d(x, 0), "kernel_h is 0"),
        (lambda x: tk.max_pool2d(x, 2, padding=2), "padding is 2, but needs to be at most half"),
        (lambda x: tk.avg_pool2d(x, (2, 9)), "needs room for a window whose width is 9"),
        (lambda x: tk.avg_pool2d(x, (2, 2, 2)), "kernel_size is .* but needs one number or two"),
        (lambda x: tk.interpolate(x, (0, 3)), "height is 0"),
        (lambda x: tk.interpolate(x, 3, mode="trilinear"), "trilinear mode needs 5D input"),
        (
            lambda x: tk.grid_sample(x, x),
            r"grid has shape \[2, 4, 5, 6\], but needs \[2, 4, 5, 2\]",
        ),
        (lambda x: tk.grid_sample(x, x[..., :2], "cubic"), "mode is 'cubic', but needs one of"),
        (lambda x: tk.warp_affine(x, x[0]), "theta has shape .* a matrix for each image"),
        (lambda x: tk.deform_conv2d(x, x, x[:, :, :2, :1]), "offset has shape .* each tap"),
        (lambda x: tk.deform_conv2d(x, x, x[:, :3, :1, :1]), "groups that divide"),
    ],
)
def test_bad_arguments_are_named(call, message, device):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(torch.zeros(2, 4, 5, 6, device=device))
