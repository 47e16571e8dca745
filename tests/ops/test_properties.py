"""Random shapes, broadcasting and layouts, on top of the op table's chosen ones."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from tests.op_table import (
    ACTIVATIONS,
    GELU,
    HALF_DTYPES,
    RELU,
    SILU,
    Maker,
    pytorch_gelu,
    pytorch_gemm,
    pytorch_linear,
)
from tests.support import c_api
from tests.support.accuracy import assert_matches
from tests.support.differentiation import RecordOps, values_and_gradients

K = torch.ops.Kernels

quick = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

sizes = st.sampled_from([2, 3, 8, 1, 17, 40, 64, 129, 0])
batches = st.lists(st.integers(1, 3), max_size=2)


def strided(draw, make, shape):
    """A tensor of `shape`: a slice of a larger one whose dimensions are in any order."""
    order = draw(st.permutations(range(len(shape))))
    starts = [draw(st.sampled_from([0, 0, 1, 8])) if size > 3 else 0 for size in shape]
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in shape]
    whole = make(*(starts[dim] + steps[dim] * shape[dim] for dim in order))
    whole = whole.permute([order.index(dim) for dim in range(len(shape))])
    return whole[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]


def broadcasting_to(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :]
    return [size if draw(st.integers(0, 3)) < 3 else 1 for size in kept]


def optional_addend(draw, make, shape):
    return strided(draw, make, broadcasting_to(draw, shape)) if draw(st.booleans()) else None


def gemm_args(draw, make):
    m, n, k, batch = draw(sizes), draw(sizes), draw(sizes), draw(batches)
    a, b = (
        strided(
            draw,
            make,
            [*broadcasting_to(draw, batch), *matrix] if draw(st.integers(0, 5)) < 5 else [k],
        )
        for matrix in ((m, k), (k, n))
    )
    shape = torch.matmul(a.to("meta"), b.to("meta")).shape
    scales = st.sampled_from([1.0, -0.5, 2.0])
    return a, b, optional_addend(draw, make, shape), draw(scales), draw(scales)


def linear_args(draw, make):
    rows, n, k = [*draw(batches), draw(sizes)], draw(sizes), draw(sizes)
    x, weight = strided(draw, make, [*rows, k]), strided(draw, make, [n, k])
    bias = strided(draw, make, [n]) if draw(st.booleans()) else None
    residual = optional_addend(draw, make, [*rows, n])
    return x, weight, bias, residual, draw(st.sampled_from(list(ACTIVATIONS)))


@quick
@given(data=st.data(), dtype=st.sampled_from(HALF_DTYPES))
def test_gemm_values(data, dtype, device):
    assert_matches(K.gemm, pytorch_gemm, *gemm_args(data.draw, Maker(device, dtype)))


@quick
@given(data=st.data(), dtype=st.sampled_from(HALF_DTYPES))
def test_linear_values(data, dtype, device):
    assert_matches(K.linear, pytorch_linear, *linear_args(data.draw, Maker(device, dtype)))


@quick
@given(data=st.data(), shape=st.lists(sizes, max_size=2), batch=batches, tanh=st.booleans())
def test_gelu_values_and_strides(data, shape, batch, tanh, device):
    x = strided(data.draw, Maker(device, torch.bfloat16), [*batch, *shape])
    assert_matches(K.gelu, pytorch_gelu, x, tanh)
    (planned,) = c_api.plan("gelu", x, tanh).outputs
    assert c_api.layout(*planned) == c_api.layout_of(pytorch_gelu(x, tanh))


@quick
@given(data=st.data(), shape=st.lists(st.integers(1, 5), max_size=4))
def test_elementwise_layouts_agree_between_core_reference_and_fake(data, shape):
    make = Maker("cpu", torch.bfloat16)
    grad, x = (
        strided(data.draw, make, broadcasting_to(data.draw, shape)).expand(shape) for _ in range(2)
    )
    activation = data.draw(st.sampled_from([GELU, RELU, SILU]))
    for name, args in (("gelu", (x,)), ("_activation_backward", (grad, x, activation))):
        planned = c_api.layout(*c_api.plan(name, *args).outputs[0])
        assert c_api.layout_of(getattr(K, name)(*args)) == planned
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert c_api.layout_of(getattr(K, name)(*args)) == planned


@quick
@given(data=st.data())
def test_backward_formulas(data):
    make = Maker("cpu", torch.float64)
    for ours, pytorch, args in (
        (K.gemm, pytorch_gemm, gemm_args(data.draw, make)),
        (K.linear, pytorch_linear, linear_args(data.draw, make)),
    ):
        expected, grads = values_and_gradients(pytorch, args)
        with RecordOps():
            actual, _ = values_and_gradients(ours, args, grads)
        torch.testing.assert_close(actual, expected)
