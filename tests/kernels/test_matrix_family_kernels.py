"""Every configuration of the grouped, FP8 and convolution kernels, forced, on every layout."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.op_table import ACTIVATIONS, HALF_DTYPES, dtypes
from tests.support import c_api
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.gemm_configs import LAYOUTS, check, configs, operand, random

pytestmark = pytest.mark.hopper

DEPTH_TILES = ("pingpong_128x192_5", "pingpong_128x128_6")
ROW_TILES = (*DEPTH_TILES, "pingpong_64x128_8")
SCALED_TILES = (
    "cooperative_256x128_4",
    "cooperative_128x192_5",
    "cooperative_128x128_6",
    "cooperative_128x64_8",
)
CONV_TILES = (
    "cooperative_128x256_4",
    "pingpong_128x128_6",
    "pingpong_128x64_8",
    "pingpong_64x128_8",
)

# Tokens, offsets, K and N.
GROUPINGS = [
    (12, [0, 5, 5, 9], 8, 16),
    (700, [64, 65, 300, 300, 556, 700], 200, 456),
    (331, [-7, 200, 90, 2**31 - 1, 5], 67, 131),
    (1, [1], 72, 72),
    (5000, [*range(7, 4900, 71)], 136, 776),
    (5000, sorted([*range(7, 4900, 142)] * 2), 72, 776),
    # Groups of several bands, and more tiles for each block than its queue has slots.
    (30000, [9000, 9001, 23000], 328, 776),
]


def bounds(offsets, tokens):
    ends = offsets.cummax(0).values.clamp(0, tokens).tolist()
    return list(itertools.pairwise([0, *ends]))


def grouped_forward(a, b, offsets, bias, activation):
    sums = a.new_zeros(len(a), b.shape[2])
    for group, (start, end) in enumerate(bounds(offsets, len(a))):
        added = None if bias is None else bias.expand(len(b), -1)[group]
        sums[start:end] = F.linear(a[start:end], b[group].T, added)
    return ACTIVATIONS[activation](sums), sums


def grouped_weight_backward(a, grad, offsets, _transposed):
    return torch.stack([a[start:end].T @ grad[start:end] for start, end in bounds(offsets, len(a))])


def experts(groups, k, n, transposed, dtype):
    shape = (n, k) if transposed else (k, n)
    weights = random(groups, *shape, dtype=dtype) / 4
    return weights.mT if transposed else weights


def on_device(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="cuda")


@configs(*ROW_TILES)
def test_groups_of_rows(config):
    cases = itertools.product(GROUPINGS, LAYOUTS[:3])
    for index, ((tokens, ends, k, n), (a_transposed, transposed)) in enumerate(cases):
        dtype = HALF_DTYPES[index % 2]
        a, b = operand(tokens, k, a_transposed, dtype), experts(len(ends), k, n, transposed, dtype)
        biases = None, random(n, dtype=dtype), *random(2, len(ends), n, dtype=dtype)
        offsets = on_device(ends, torch.int64 if transposed else torch.int32)
        args = a, b, offsets, biases[index % 4], index % len(ACTIVATIONS)
        check(config, "_grouped_gemm_forward", grouped_forward, *args)


@configs(*DEPTH_TILES)
def test_groups_in_depth(config):
    cases = itertools.product([*GROUPINGS, (0, [0, 4], 72, 8)], LAYOUTS[:3])
    for index, ((tokens, ends, k, n), (a_transposed, transposed)) in enumerate(cases):
        dtype = HALF_DTYPES[index % 2]
        a, grad = operand(tokens, k, a_transposed, dtype), operand(tokens, n, False, dtype)
        args = a, grad, on_device(ends), transposed
        check(config, "_grouped_gemm_weight_backward", grouped_weight_backward, *args)


def test_a_nan_stays_in_its_group():
    a, grad, offsets = random(300, 64), random(300, 72), on_device([70, 100, 290])
    a[70:100], grad[70:100], a[290:], grad[290:] = torch.nan, torch.inf, torch.nan, torch.nan
    out = c_api.run("grouped_gemm", a, random(3, 64, 72), offsets)
    assert out.isnan().any(1).nonzero().flatten().tolist() == [*range(70, 100)]
    assert not out[290:].any()
    gradient = c_api.run("_grouped_gemm_weight_backward", a, grad, offsets, False)
    assert gradient.isfinite().flatten(1).all(1).tolist() == [True, False, True]


def test_the_most_groups_with_wild_offsets():
    a, b = operand(3000, 16, False), experts(1024, 16, 24, True, torch.bfloat16)
    offsets = (torch.arange(1024) * 3 + torch.randint(-9, 9, (1024,))).cuda()
    offsets[5::50] = -(2**40)
    offsets[-3] = 2**40
    strided = offsets.repeat_interleave(2)[::2]
    check("pingpong_64x128_8", "_grouped_gemm_forward", grouped_forward, a, b, strided, None, 0)
    args = a, operand(3000, 24, False), strided, False
    check("pingpong_128x128_6", "_grouped_gemm_weight_backward", grouped_weight_backward, *args)


@pytest.mark.parametrize("scale", [1, 40])
def test_a_graph_follows_new_offsets(scale):
    a, b = operand(900 * scale, 64, False), experts(3, 64, 200, False, torch.bfloat16)
    offsets, graph = on_device([0, 0, 0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = torch.ops.Kernels.grouped_gemm(a, b, offsets)
        gradient = torch.ops.Kernels._grouped_gemm_weight_backward(a, out, offsets, True)
    for ends in [300, 600, 900], [899, 899, 900], [0, 17, 30]:
        offsets.copy_(on_device(ends) * scale)
        graph.replay()
        forward, backward = (a, b, offsets, None, 0), (a, out, offsets, True)
        exact = grouped_forward(*map(to_float64, forward))[0]
        assert_accurate(out, grouped_forward(*forward)[0], exact)
        exact = grouped_weight_backward(*map(to_float64, backward))
        assert_accurate(gradient, grouped_weight_backward(*backward), exact)


def test_overlapping_launches_each_draw_their_own_tiles():
    a, b = operand(20000, 136, False), experts(3, 136, 776, True, torch.bfloat16)
    offsets = [on_device(ends) for ends in ([5, 7000, 20000], [100, 200, 300], [0, 0, 19999])]
    alone = [torch.ops.Kernels.grouped_gemm(a, b, ends) for ends in offsets]
    streams = [torch.cuda.Stream() for _ in offsets]
    torch.cuda.synchronize()
    results = []
    for _, (stream, ends) in itertools.product(range(8), zip(streams, offsets, strict=True)):
        with torch.cuda.stream(stream):
            results.append(torch.ops.Kernels.grouped_gemm(a, b, ends))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, itertools.cycle(alone)))


def small_integers(rows, columns, transposed):
    """The tensor cores add their products exactly."""
    shape = (columns, rows) if transposed else (rows, columns)
    matrix = torch.randint(-3, 4, shape, device="cuda").float().to(torch.float8_e4m3fn)
    return matrix.T if transposed else matrix


def scaled_product(a, b, scale_a, scale_b, bias, out_dtype):
    wide = scale_a.dtype
    out = a.to(wide) @ b.to(wide) * scale_a * scale_b + (0 if bias is None else bias)
    return out if wide == torch.float64 else out.to(out_dtype)


@configs(*SCALED_TILES)
def test_fp8(config):
    shapes = [(296, 456, 784), (203, 67, 131), (1, 8, 16), (40, 72, 0), (4200, 1544, 272)]
    types = [
        (torch.bfloat16, None),
        (torch.float16, torch.float32),
        (torch.float32, torch.float16),
        (torch.bfloat16, torch.bfloat16),
    ]
    cases = itertools.product(shapes, [(False, True), (False, True), (True, False)])
    for index, ((m, n, k), layout) in enumerate(cases):
        a, b = small_integers(m, k, layout[0]), small_integers(k, n, layout[1])
        sizes = ((), ()) if index % 3 == 1 else ((m, 1), (1, n))
        scales = [torch.rand(size, device="cuda") + 0.5 for size in sizes]
        out_dtype, bias_dtype = types[index % 4]
        bias = bias_dtype and random(n, dtype=bias_dtype)
        check(config, "scaled_gemm", scaled_product, a, b, *scales, bias, out_dtype)


@pytest.mark.parametrize("sizes", [((2, 5, 1), ()), ((1,), (24,))], ids=["rows", "columns"])
def test_fp8_with_a_batch_and_one_single_scale(sizes):
    a, b = small_integers(10, 48, False).view(2, 5, 48), small_integers(48, 24, True)
    scales = [torch.rand(size, device="cuda") for size in sizes]
    check("cooperative_128x64_8", "scaled_gemm", scaled_product, a, b, *scales, None, torch.float32)


def test_fp8_accumulates_as_well_as_pytorch():
    # Sums of one sign grow, and the tensor cores would then drop their terms' low bits.
    a, b = torch.rand(2, 256, 16384, device="cuda").to(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")
    ours = c_api.run("scaled_gemm", a, b.T, one, one, None, torch.float32)
    theirs = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=False)
    assert_accurate(ours, theirs, a.double() @ b.double().T)


def convolution(x, weight, bias, residual, *settings):
    *geometry, groups, activation, residual_first = settings
    # cuDNN would take longer to plan all these than they take to run.
    with torch.backends.cudnn.flags(enabled=False):
        sums = F.conv2d(x, weight, bias, geometry[:2], geometry[2:4], geometry[4:], groups)
    added = 0 if residual is None else residual
    act = ACTIVATIONS[activation]
    return act(sums + added) if residual_first else act(sums) + added


def images(shape, is_channels_last, dtype):
    memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
    return (random(*shape, dtype=dtype) / 4).contiguous(memory_format=memory_format)


# The shape of x; the filters' count and size; then stride, padding and dilation.
WINDOWS = [
    ((3, 72, 13, 17), (200, 3, 3), (1, 1, 1, 1, 1, 1)),
    ((2, 64, 20, 15), (64, 1, 1), (2, 2, 0, 0, 1, 1)),
    ((5, 136, 9, 9), (264, 2, 5), (3, 2, 4, 1, 2, 1)),
    ((2, 3, 37, 41), (64, 7, 7), (2, 2, 3, 3, 1, 1)),
    ((1, 21, 6, 300), (35, 1, 3), (1, 8, 0, 127, 1, 70)),
    ((1, 24, 2, 200), (8, 1, 2), (1, 1, 0, 0, 1, 128)),
    ((1, 32, 3, 3), (8, 3, 3), (1, 1, 0, 0, 1, 1)),
    ((70, 24, 1, 1), (1, 3, 1), (1, 1, 1, 0, 1, 1)),
    ((6, 1, 8, 11), (16, 3, 2), (1, 1, 0, 2, 1, 3)),
    ((12, 64, 56, 56), (72, 3, 3), (1, 1, 1, 1, 1, 1)),
]


@configs(*CONV_TILES)
def test_windows(config):
    cases = itertools.product(WINDOWS, [(True, True), (False, False), (True, False)])
    for index, ((shape, (filters, *size), geometry), formats) in enumerate(cases):
        dtype = HALF_DTYPES[index % 2]
        x = images(shape, formats[0], dtype)
        weight = images((filters, shape[1], *size), formats[1], dtype)
        bias = random(filters, dtype=dtype) if index % 4 else None
        out_shape = c_api.plan("conv2d", x, weight, bias, None, *geometry).outputs[0].shape
        residual = images(out_shape, formats[1], dtype) if index % 5 < 3 else None
        settings = *geometry, 1, index % len(ACTIVATIONS), index % 2 == 0
        check(config, "conv2d", convolution, x, weight, bias, residual, *settings)


def test_a_row_of_taps_folds_into_a_plain_product():
    x, weight = images((2, 3, 9, 20), True, torch.float16), random(16, 3, 1, 5, dtype=torch.float16)
    settings = 1, 2, 0, 2, 1, 1, 1, 0, False
    check("pingpong_64x64_13", "conv2d", convolution, x, weight, None, None, *settings)


@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize("residual_first", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_convolutions_of_views(size, residual_first, dtype):
    whole = images((4, 88, 12, 14), True, dtype)
    weight = images((72, 64, size, size), True, dtype)
    inputs = whole[:, 8:72, 1:11, 2:12], whole[:, 1:65, :10, :10], whole[:1, :64, :10, :10]
    residuals = whole[:, :72, :10, :10], whole[0, :72, :1, :1], whole[:1, :1, :10, :10]
    for x, residual in itertools.product(inputs, residuals):
        settings = 1, 1, size // 2, size // 2, 1, 1, 1, 3, residual_first
        args = x.expand(4, -1, -1, -1), weight, None, residual, *settings
        ours = c_api.run("conv2d", *args, output_offset=len(x) == 1)
        assert_accurate(ours, convolution(*args), convolution(*map(to_float64, args)))
