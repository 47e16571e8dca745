"""Every path of the batch norm kernels, through the C API and between sentinels."""

import pytest
import torch

from tests.op_table.base import ACTIVATIONS, NONE, RELU, SILU, Maker
from tests.support import c_api
from tests.support.accuracy import assert_accurate, to_float64

pytestmark = pytest.mark.gpu

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
MOMENTUM, EPS = 0.25, 1e-5
both_formats = pytest.mark.parametrize("inner", [False, True], ids=["contiguous", "channels_last"])


def laid_out(x, inner_channels):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if inner_channels else x


def vectors(make, channels, dtype=None):
    """The running mean and variance, the weight and the bias."""
    mean, root, weight, bias = (make(channels, dtype=dtype) for _ in range(4))
    return mean, root * root + 0.5, weight, bias


def ours(grad, x, mean, variance, weight, bias, activation, training, kernel="", **options):
    """y, the statistics, the next running ones, and the three gradients."""

    def run(name, direction, *args):
        outputs = c_api.run(name, *args, **options)
        assert c_api.last_kernel().startswith(f"batch_norm {direction} {kernel}")
        return outputs

    args = x, mean, variance, weight, bias
    if training:
        forward = run("_batch_norm_training", "training", *args, MOMENTUM, EPS, activation)
    else:
        y = run("batch_norm", "inference", *args, EPS, activation)
        forward = y, torch.stack([mean.float(), (variance.float() + EPS).rsqrt()]), mean, variance
    args = grad, x, forward[1], weight, bias, activation, training, True
    y, statistics, *rest = *forward, *run("_batch_norm_backward", "backward", *args)
    return y, statistics if training else None, *(t if t.numel() else None for t in rest)


def pytorch(grad, x, mean, variance, weight, bias, activation, training):
    wide = torch.promote_types(x.dtype, FP32)
    leaves = [None if t is None else t.detach().requires_grad_() for t in (x, weight, bias)]
    operands = [None if t is None else t.to(wide, copy=True) for t in (*leaves, mean, variance)]
    if weight is None:  # PyTorch's CUDA backward pass fails on a bias without a weight.
        operands[1] = x.new_ones(x.shape[1], dtype=wide)
    y, *statistics = torch.native_batch_norm(*operands, training, MOMENTUM, EPS)
    y = ACTIVATIONS[activation](y.to(x.dtype))
    y.backward(grad)
    return (
        y.detach(),
        torch.stack(statistics).detach() if training else None,
        None if mean is None else operands[3].to(mean.dtype),
        None if variance is None else operands[4].to(variance.dtype),
        *(None if t is None else t.grad for t in leaves),
    )


def check(*args, **options):
    assert_accurate(ours(*args, **options), pytorch(*args), pytorch(*map(to_float64, args)))


# (shape, whether the channels are innermost): how the kernels see it.
PATHS = {
    ((37, 64), False): "channels_last vectorised",
    ((5, 24, 9, 11), True): "channels_last vectorised",  # Some threads have no column.
    ((3, 280, 5, 7), True): "channels_last vectorised",  # The last tile is narrower.
    ((24, 64, 60, 60), True): "channels_last vectorised",  # A thread takes several steps.
    ((3, 70000), False): "channels_last vectorised",  # A tile has more channels than threads.
    ((300, 1), False): "channels_last scalar",
    ((4, 3, 33, 35), True): "channels_last scalar",
    ((2, 67, 3, 4, 5), True): "channels_last scalar",
    ((3, 16, 3), False): "samples vectorised",
    ((50, 40, 7, 7), False): "samples vectorised",  # Channels straddle vectors and tiles.
    ((16, 8, 37, 37), False): "samples vectorised",  # A channel has many tiles.
    ((19, 2056, 11, 13), False): "samples vectorised",  # There are several waves of blocks.
    ((9, 5, 3, 3), False): "samples scalar",
    ((1, 3, 8, 8), False): "planes vectorised",
    ((7, 300, 8, 13), False): "planes vectorised",
    ((9, 70, 88, 88), False): "planes vectorised",  # A thread takes several steps.
    ((3, 8, 7, 7), False): "planes scalar",
    ((2, 3, 101, 103), False): "planes scalar",
}


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize(("shape", "inner"), PATHS, ids=str)
def test_every_path(shape, inner, dtype):
    make = Maker("cuda", dtype)
    grad, x = (laid_out(make(*shape), inner) for _ in range(2))
    parameters = vectors(make, shape[1], FP32)
    # Not ReLU: among millions of values, one would round to the other side of zero.
    check(grad, x, *parameters, SILU, True, kernel=PATHS[shape, inner])


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32], ids=str)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation, training, dtype):
    make = Maker("cuda", dtype)
    for shape in ((70, 24), (3, 5, 41)):
        check(make(*shape), make(*shape), *vectors(make, shape[1]), activation, training)


@pytest.mark.parametrize("absent", [{0, 1}, {2}, {3}, {0, 1, 2, 3}], ids=str)
def test_absent_vectors(absent):
    make = Maker("cuda", BF16)
    parameters = [None if i in absent else t for i, t in enumerate(vectors(make, 16))]
    check(make(6, 16, 40), make(6, 16, 40), *parameters, RELU, True)
    if 0 not in absent:
        check(make(6, 16, 40), make(6, 16, 40), *parameters, RELU, False)


@pytest.mark.parametrize("training", [False, True])
def test_the_parameters_gradients_alone(training):
    make = Maker("cuda", FP16)
    mean, variance, weight, bias = vectors(make, 16, FP32)
    args = make(50, 16), make(50, 16), torch.stack([mean, variance]), weight, bias, RELU, training
    grad_x, *alone = c_api.run("_batch_norm_backward", *args, False)
    assert grad_x.shape == (0,)
    assert all(map(torch.equal, alone, c_api.run("_batch_norm_backward", *args, True)[1:]))


@both_formats
def test_strided_and_misaligned_tensors(inner):
    make, shape = Maker("cuda", BF16), (4, 16, 6, 8)
    dense = laid_out(make(*shape), inner)
    shifted = make(dense.numel() + 1)[1:].as_strided(shape, dense.stride())
    sliced = laid_out(make(4, 19, 12, 8), inner)[:, 3:, ::2]
    parameters = [t[1::2] for t in vectors(make, 32)]
    for x in (shifted, sliced):
        check(dense, x, *parameters, RELU, True)
    for grad in (shifted, laid_out(make(*shape), not inner), make(1).expand(shape)):
        check(grad, dense, *parameters, RELU, True)
    check(dense, dense, *parameters, RELU, True, output_offset=1)


def test_an_output_in_another_layout():
    make = Maker("cuda", BF16)
    args = make(4, 16, 6, 8), *vectors(make, 16)
    out = laid_out(make(4, 16, 6, 8), True)
    c_api.run_into(out, "batch_norm", *args)
    assert torch.equal(out, c_api.run("batch_norm", *args))


@both_formats
@pytest.mark.parametrize("shape", [(0, 8, 4), (3, 8, 0)], ids=str)
def test_an_empty_batch_changes_nothing(shape, inner):
    make = Maker("cuda", BF16)
    x, parameters = laid_out(make(*shape), inner), vectors(make, 8)
    y, statistics, mean, variance, _, *gradients = ours(x, x, *parameters, RELU, True)
    assert y.shape == shape
    assert statistics.isfinite().all()
    assert all(map(torch.equal, (mean, variance), parameters))
    assert not torch.stack(gradients).any()


@both_formats
@pytest.mark.parametrize("case", ["far_from_zero", "first_is_an_outlier", "constant"])
def test_nothing_cancels(case, inner):
    make = Maker("cuda", FP32)
    grad, x = (laid_out(make(16, 32, 24, 24), inner) for _ in range(2))
    if case == "first_is_an_outlier":
        x[0, :, 0, 0] = 100
    else:
        x = 12345.678 + x * (case == "far_from_zero")
    check(grad, x, *vectors(make, 32), NONE, True)


@both_formats
@pytest.mark.parametrize("training", [False, True])
def test_nan_and_infinity_stay_in_their_channels(training, inner):
    make = Maker("cuda", BF16)
    grad, clean = (laid_out(make(16, 8, 7, 7), inner) for _ in range(2))
    x = clean.clone()
    x[0, 1, 0, 0], x[9, 3, 6, 6], x[15, 4, 0, 0] = torch.nan, torch.inf, -torch.inf
    rest = *vectors(make, 8), RELU, training
    got, expected = ours(grad, x, *rest), pytorch(grad, x, *rest)
    exact = pytorch(*map(to_float64, (grad, x, *rest)))
    # Whether an infinity makes the mean infinite or NaN depends on the order of PyTorch's sum.
    for y_or_grad_x in (0, 4):
        assert_accurate(got[y_or_grad_x], expected[y_or_grad_x], exact[y_or_grad_x])
    for vector, unspoilt in zip(got[2:], ours(grad, clean, *rest)[2:], strict=True):
        if vector.dim() == 1:
            assert torch.equal(vector[[0, 2, 5, 6, 7]], unspoilt[[0, 2, 5, 6, 7]])


@pytest.mark.parametrize("training", [False, True])
def test_both_directions_agree_on_the_side_of_zero(training):
    make = Maker("cuda", FP16)
    mean, variance, weight, bias = vectors(make, 64, FP32)
    # Many of the activation's inputs are positive only until they are rounded.
    x, parameters = make(500, 64), (mean, variance, weight * 5e-8, bias * 5e-8)
    y, *_, grad_bias = ours(torch.ones_like(x), x, *parameters, RELU, training)
    assert 0.1 < (y > 0).float().mean() < 0.45
    assert torch.equal(grad_bias, (y > 0).sum(0).float())


@both_formats
def test_a_graph_replays_with_new_values_and_the_same_bits(inner):
    make = Maker("cuda", BF16)
    grad, x = (laid_out(make(16, 64, 16, 16), inner) for _ in range(2))
    mean, variance, weight, bias = vectors(make, 64, FP32)
    ops = torch.ops.Kernels

    def chain():
        """Each kernel reads what the one before it wrote, in scratch memory that is reused."""
        y, grad_x = x, grad
        for _ in range(3):
            args = y, mean, variance, weight, bias, MOMENTUM, EPS, RELU
            out, statistics, *_ = ops._batch_norm_training(*args)
            args = grad_x, y, statistics, weight, bias, RELU, True, True
            y, grad_x = out, ops._batch_norm_backward(*args)[0]
        return y, grad_x

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = chain()
    for _ in range(2):
        x.copy_(make.like(x))
        graph.replay()
        assert all(map(torch.equal, captured, chain()))


@pytest.mark.large
@both_formats
def test_more_than_two_billion_elements(inner):
    """Copies of a batch have its statistics, so its y and its gradient."""
    make, copies = Maker("cuda", BF16), 2**11 + 1
    grad, x = (laid_out(make(4, 64, 64, 64), inner) for _ in range(2))
    rest = None, None, *vectors(make, 64)[2:], SILU, True

    def repeated(batch):
        memory = batch.as_strided((1, batch.numel()), (0, 1)).expand(copies, -1).contiguous()
        return memory.as_strided((4 * copies, *batch.shape[1:]), batch.stride())

    got = ours(repeated(grad), repeated(x), *rest)
    small = pytorch(grad, x, *rest)
    exact = pytorch(*map(to_float64, (grad, x, *rest)))
    for y_or_grad_x in (0, 4):
        for batch in (got[y_or_grad_x][:4], got[y_or_grad_x][-4:]):
            assert_accurate(batch, small[y_or_grad_x], exact[y_or_grad_x])
