"""GELU in NumPy, to check any framework against.

Each function computes in float64 and rounds once, to its arguments' floating dtype. Integers give
float64. NaNs and infinities go through the formulas as they do in PyTorch, without a warning.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["gelu_backward", "gelu_erf", "gelu_tanh_approx"]

_Floats = NDArray[np.floating[Any]]


def gelu_erf(x: ArrayLike) -> _Floats:
    """`x * Phi(x)`, where `Phi` is the standard normal distribution function."""
    wide, dtype = _widen("x", x)
    with np.errstate(all="ignore"):
        return np.asarray(wide * _normal_cdf(wide), dtype)


def gelu_tanh_approx(x: ArrayLike) -> _Floats:
    """`x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`."""
    wide, dtype = _widen("x", x)
    with np.errstate(all="ignore"):
        inner = math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)
        # As a sigmoid, because 1 + tanh cancels for negative x.
        return np.asarray(wide / (1 + np.exp(-2 * inner)), dtype)


def gelu_backward(x: ArrayLike, grad_output: ArrayLike) -> _Floats:
    """`grad_output` times the derivative of `gelu_erf` at `x`. The two broadcast."""
    wide, _ = _widen("x", x)
    wide_grad, _ = _widen("grad_output", grad_output)
    # Python numbers stay as they are, so that they do not widen the other argument.
    dtype = np.result_type(
        *(v if isinstance(v, int | float) else np.asarray(v) for v in (x, grad_output))
    )
    with np.errstate(all="ignore"):
        density = np.exp(-0.5 * wide**2) / math.sqrt(2 * math.pi)
        return np.asarray(wide_grad * (_normal_cdf(wide) + wide * density), _floating(dtype))


def _floating(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.kind == "f" else np.dtype(np.float64)


def _widen(name: str, values: ArrayLike) -> tuple[_Floats, np.dtype[Any]]:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} has dtype {array.dtype}, but must hold real numbers")
    return array.astype(np.float64), _floating(array.dtype)


def _normal_cdf(x: _Floats) -> _Floats:
    # NumPy has no erf. This is erfc, because 1 + erf cancels for negative x.
    tails = np.fromiter(map(math.erfc, np.ravel(-x / math.sqrt(2))), np.float64, x.size)
    return tails.reshape(x.shape) / 2
