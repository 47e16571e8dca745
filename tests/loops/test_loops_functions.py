"""Kernels that call the user's own functions."""

import math

import numpy as np
import pytest

from tests.support.loop_kernels import (
    assert_as_python,
    define,
    nests_of,
    raises_at,
    run_on,
    variant_of,
)
from tvm_bridge import KernelError, kernel

SLOPE = 0.25


def clamp(value, low=0, *, high=3):
    return min(max(value, low), high)


def leaky(x, slope=1):
    if x > 0:
        return clamp(x, high=clamp(2 * x) - 0.5)
    return x * SLOPE * slope


def smallest_factor(n):
    for divisor in range(2, n):
        if n % divisor == 0:
            return divisor, n // divisor
    return n, 1


def gcd(pair):
    a, b = pair
    while b:
        a, b = b, a % b
    return a


@kernel
def apply_all(x, k, out):
    for i in range(len(x)):
        out[i, 0] = leaky(x[i]) + leaky(slope=3, x=-x[i])
        out[i, 1], out[i, 2] = smallest_factor(k[i])
        out[i, 3] = gcd(smallest_factor(k[i] + 1)) + gcd((k[i], 12))
        out[i, 4] = clamp(k[i] + 2**60, high=2**62) - 2**60


def test_defaults_keywords_tuples_loops_and_nested_calls(device):
    args = np.arange(-20, 20) / 4, np.arange(40), np.zeros((40, 5))
    assert_as_python(apply_all, *args, device=device)
    assert nests_of(apply_all, *args) == ["i"]


def share(n):
    parts = 60 // n
    while parts % 7:
        parts += 1
    return parts


@kernel
def shares(k, first, out):
    for i in range(len(k)):
        out[i, 0] = k[i] and share(k[i])
        out[i, 1] = share(k[i + 1]) if i + 1 < len(k) and k[i + 1] else -1
        if k[i] == 0 or share(k[i]) > 20:
            out[i, 2] = 0 < k[i] < share(k[i])
    out[0, 0] = share(first)


def test_a_call_that_python_skips_does_not_run(device):
    k, out = np.array([3, 0, -2, 0, 1, 50]), np.zeros((6, 3), np.int64)
    assert_as_python(shares, k, 1, out, device=device)
    with raises_at(ZeroDivisionError, share, "60 // n", "by zero"):
        run_on(device, shares, k, 0, out)


def test_the_host_proves_an_index_that_a_function_computes(device):
    def reflect(i, length):
        if i < 0:
            return -i
        if i >= length:
            return 2 * length - 2 - i
        return i

    @kernel
    def pad(x, out):
        for i in range(len(out)):
            out[i] = x[clamp(i - 2, high=len(x) - 1)] + 10 * x[reflect(i - 2, len(x))]

    args = np.arange(5.0), np.zeros(9)
    assert_as_python(pad, *args, device=device)
    verdict = variant_of(pad, *args).judge(device)([(5,), (9,)])
    assert (verdict.is_fast, verdict.may_fail) == (True, False)


def test_a_function_is_followed_as_it_changes(builds, monkeypatch):
    def scaler(gain):
        def scale(x, bias=1):
            return leaky(x) * gain + bias

        return scale

    def other(x):
        return math.floor(x)

    def plain(x, out):
        for i in range(len(x)):
            out[i] = function(x[i])

    args, compiled = (np.arange(-3, 3) / 2, np.zeros(6)), kernel(plain)
    for each in scaler(2), scaler(3), other, scaler(2):
        function = each
        assert_as_python(compiled, *args)
    assert len(builds) == 3
    monkeypatch.setitem(globals(), "SLOPE", 0.5)
    assert_as_python(compiled, *args)
    function.__defaults__ = (5,)
    assert_as_python(compiled, *args)
    assert_as_python(kernel(plain), *args)
    assert len(builds) == 5


def test_a_method_calls_methods():
    class Layer:
        def __init__(self, gain):
            self.gain = gain

        def scale(self, x):
            return self.gain * self.square(x)

        @staticmethod
        def square(x):
            return x * x

        @kernel
        def run(self, x, out):
            out[0] = self.scale(x[0])

    found = [run_on("cpu", Layer(gain).run, np.full(1, 3), np.zeros(1))[1][0] for gain in (2, 5)]
    assert found == [18, 45]


@pytest.mark.parametrize(
    ("body", "call", "line", "message"),
    [
        ("return g(a - 1) if a else 0", "g(x[0])", 3, "g calls itself"),
        ("return h(a)", "g(x[0])", 5, "g calls itself"),
        ("if a: return 1", "g(x[0])", 2, "g may end without a return"),
        ("return", "g(x[0])", 3, "return needs a value"),
        ("return [a]", "g(x[0])", 3, "a list is not allowed"),
        ("return a + missing", "g(x[0])", 3, "missing is not defined"),
        ("if a: return 1, 2\n    return 1", "g(x[0])", 4, "as many numbers"),
        ("return a", "g(1, 2)", 7, "g: too many positional arguments"),
        ("return a", "g(b=1)", 7, "g: missing a required argument"),
        ("return a", "g(**x)", 7, r"\*\* is not allowed"),
        ("return a[0]", "g(x)", 7, "x is a tensor, so it needs an index"),
    ],
)
def test_an_error_has_its_line_and_the_calls(body, call, line, message, tmp_path):
    path = tmp_path / "f.py"
    text = f"def g(a):\n    {body}\ndef h(a):\n    return g(a)\ndef f(x):\n    x[0] = {call}\n"
    function = define(path, text)
    with raises_at(KernelError, function, "x[0] =", f"^{path}:{line}: .*{message}"):
        kernel(function)(np.ones(1))
