"""The NumPy references."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from torch_kernels.reference import gelu_backward, gelu_erf, gelu_tanh_approx

X = np.concatenate([np.linspace(-12, 12, 2401), [0.0, 1e-300, 1e100, -1e100, np.nan]])
FUNCTIONS = [gelu_erf, gelu_tanh_approx, lambda x: gelu_backward(x, 1.0)]

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(("ours", "form"), [(gelu_erf, "none"), (gelu_tanh_approx, "tanh")])
def test_the_values_are_pytorchs(ours, form):
    expected = F.gelu(torch.from_numpy(X), approximate=form).numpy()
    np.testing.assert_allclose(ours(X), expected, rtol=1e-13, atol=1e-14)


def test_the_gradient_is_autograds():
    x = torch.from_numpy(X).requires_grad_()
    grad = torch.randn_like(x)
    F.gelu(x).backward(grad)
    np.testing.assert_allclose(gelu_backward(X, grad.numpy()), x.grad.numpy(), atol=1e-14)


def test_the_negative_tail_keeps_its_digits():
    assert gelu_erf(-10.0) == pytest.approx(-7.619853024160527e-23, rel=1e-12, abs=0)
    assert -1e-30 < gelu_tanh_approx(-10.0) < 0


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32, bool])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
def test_results_keep_the_shape_and_are_rounded_once(function, dtype, shape):
    x = np.asarray(np.random.default_rng(0).normal(0, 3, shape)).astype(dtype).T
    floating = dtype if np.issubdtype(dtype, np.floating) else np.float64
    expected = function(x.astype(np.float64)).astype(floating)
    np.testing.assert_array_equal(function(x), expected, strict=True)
    assert function(x).shape == x.shape


def test_the_gradient_broadcasts_and_promotes():
    grad = gelu_backward(np.zeros((2, 1), np.float16), np.float32([2, 4]))
    np.testing.assert_array_equal(grad, np.float32([[1, 2], [1, 2]]), strict=True)


def test_infinities_go_through_the_formula():
    for function in (gelu_erf, gelu_tanh_approx):
        np.testing.assert_array_equal(function([np.inf, -np.inf]), [np.inf, np.nan])


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("x", [[1j], ["1"], None])
def test_only_real_numbers_are_taken(function, x):
    with pytest.raises(TypeError, match=r"x has dtype .*, but must hold real numbers"):
        function(x)
