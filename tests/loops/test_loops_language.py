"""What a kernel's Python means, and what is refused."""

import math
import types

import numpy as np
import pytest
import torch

from tests.support.loop_kernels import (
    ALSO_ON_OPENCL,
    assert_as_python,
    define,
    raises_at,
    run_on,
)
from tvm_bridge import KernelError, kernel, optimize_hint, precision

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, 2.5, -3.5, 7.0, 1e30, math.inf, -math.inf, math.nan]


def pairs(values, dtype):
    return [x.ravel() for x in np.meshgrid(*[np.array(values, dtype)] * 2)]


@kernel
def integer_operators(a, b, out):
    for i in range(len(a)):
        x, y = a[i], b[i]
        if y != 0:
            out[i, 0], out[i, 1] = x // y, x % y
        out[i, 2] = x * y + (x - y) * -x
        out[i, 3] = (x & y) ^ (x | ~y)
        if 0 <= y < 10:
            out[i, 4], out[i, 5], out[i, 6] = x << y, x >> y, x**y
        out[i, 7] = abs(x) + max(x, y, 2) - min(x, y) + (x < y <= 3) + (x and y) + (x or 7)
        out[i, 8] = (i - 5) // 3 * 100 + (i - 5) % -3 + int((i - 20) / 8) + round(i / 2)


@ALSO_ON_OPENCL
def test_integers_are_pythons_and_wrap_at_64_bits(device):
    a, b = pairs([0, 1, -1, 2, 3, -7, 9, 2**40 + 1, 2**63 - 1, -(2**63)], np.int64)
    assert_as_python(integer_operators, a, b, np.zeros((len(a), 9), np.int64), device=device)


@kernel
def float_operators(a, b, out):
    for i in range(len(a)):
        x, y = a[i], b[i]
        out[i, 0], out[i, 1], out[i, 2] = x // y, x % y, x / y
        out[i, 3], out[i, 4], out[i, 5] = min(x, y), max(x, y), x * 0.0
        out[i, 6] = (x != y) + 2 * (not x < y) + 4 * (x >= y) + 8 * bool(x)
        out[i, 7] = math.isnan(x) + 2 * math.isinf(x) + 4 * math.isfinite(x)
        out[i, 8], out[i, 9] = x or y, math.copysign(1, -x) if x == x else float("-inf")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@ALSO_ON_OPENCL
def test_floats_with_nans_infinities_and_signed_zeros(device, dtype):
    a, b = pairs(SPECIAL, dtype)
    assert_as_python(float_operators, a, b, np.zeros((len(a), 10), dtype), device=device)


CALLS = [
    *(f"math.{name}(x)" for name in ["acos", "asin", "asinh", "atan", "atanh", "ceil", "cos"]),
    *(f"math.{name}(x)" for name in ["cosh", "degrees", "erf", "erfc", "exp", "expm1", "fabs"]),
    *(f"math.{name}(x)" for name in ["floor", "gamma", "lgamma", "log", "log10", "log1p", "log2"]),
    *(f"math.{name}(x)" for name in ["radians", "sin", "sinh", "sqrt", "tan", "tanh"]),
    *(f"math.{name}(x, 0.3)" for name in ["atan2", "fmod", "hypot", "log", "nextafter", "pow"]),
    *("math.acosh(1 + x)", "math.ldexp(x, i)", "math.remainder(x, 0.3)", "x**-2", "2**x"),
    *("pow(x, 3)", "math.pi * math.sqrt(i)", "2**-1 * float(i)", "math.trunc(float(-9 * x))"),
]


@pytest.mark.parametrize(("dtype", "rtol"), [(np.float32, 1e-5), (np.float64, 1e-13)])
@ALSO_ON_OPENCL
def test_math_functions(device, dtype, rtol, tmp_path):
    stores = "".join(f"\n        out[i, {n}] = {call}" for n, call in enumerate(CALLS))
    text = f"def f(a, out):\n    for i in range(len(a)):\n        x = a[i]{stores}"
    args = np.linspace(0.05, 0.95, 8, dtype=dtype), np.zeros((8, len(CALLS)), dtype)
    assert_as_python(kernel(define(tmp_path / "f.py", text)), *args, device=device, rtol=rtol)


@kernel
def changing_locals(x, out, start, step, flag=False):
    """A name may change its type, and outlive its loop."""
    value = 2**40 + 1
    out[0] = value - 2**40
    value = x[0]
    i = -1
    for i in range(start, len(x) if step > 0 else -1, step):
        value, previous = value + x[i], value
        out[1] = previous
    out[2], out[3] = i, -value if flag else value
    start = start * 2
    for j in range(3):
        j = j * start  # noqa: PLW2901
        out[4] += j
    rows = x.shape[:1]
    out[-1] = rows[0] + x.ndim


@ALSO_ON_OPENCL
def test_locals_and_ranges(device):
    x = np.arange(7, dtype=np.float32)
    for scalars in (0, 1, False), (6, -2, True), (9, 1, False), (1, 5, True):
        assert_as_python(changing_locals, x, np.zeros(6, np.float32), *scalars, device=device)
    with raises_at(ValueError, changing_locals.function, "range(start", "step of range is zero"):
        run_on(device, changing_locals, x, x.copy(), 0, 0)


def test_python_floats_keep_their_64_bits_until_they_meet_a_tensor():
    @kernel
    def resize(x, out, scale):
        for i in range(len(out)):
            out[i] = (x[int(i * scale)] + 0.1) * scale

    x = np.arange(100, dtype=np.float32)
    assert int(np.float32(90) * np.float32(0.7)) != int(90 * 0.7)
    assert_as_python(resize, x, x.copy(), 0.7)


@kernel
def row_ends(x, out):
    for i in range(len(x)):
        out[i] = x[i] if x.ndim == 1 else x[i, len(x[0]) - 1]
        if x.ndim == 1 or x.shape[1] > 1:
            out[i] = min(out[i] + (x.ndim == 2 and x[i][0]), float("+Infinity"))
    return None  # noqa: RET501


@pytest.mark.parametrize("shape", [(6,), (6, 1), (3, 2)])
def test_what_a_rank_rules_out_is_not_evaluated(shape):
    assert_as_python(row_ends, np.arange(6.0).reshape(shape), np.zeros(shape[0]))


def test_the_length_of_a_row_checks_its_index():
    @kernel
    def width(x, row, out):
        out[0] = len(x[row])

    with raises_at(IndexError, width.function, "len", "index 2 is out of bounds for dimension 0"):
        width(np.ones((2, 3)), 2, np.zeros(1))


@pytest.mark.parametrize("word", ["and", "or"])
def test_a_long_chain_of_operands_compiles_quickly(word, tmp_path):
    chain = f" {word} ".join(f"x[i - {back}]" for back in range(20))
    text = f"def f(x, out):\n    for i in range(19, len(x)):\n        out[i] = {chain}"
    x = np.repeat(np.uint8([0, 3, 0, 5]), 25)
    assert_as_python(kernel(define(tmp_path / "f.py", text)), x, x.copy())


GAIN = 2


def test_globals_and_closures_are_read_at_each_call(builds, monkeypatch):
    options, taps = types.SimpleNamespace(bias=1.0), (3, 4)

    @kernel
    def scale(x, out):
        for i in range(len(x)):
            out[i] = GAIN * x[i] + options.bias + taps[1]

    args = np.arange(3.0), np.zeros(3)
    assert_as_python(scale, *args)
    monkeypatch.setitem(globals(), "GAIN", 5)
    options.bias = -1.0
    assert_as_python(scale, *args)
    options.bias = float("-1")
    assert_as_python(scale, *args)
    assert len(builds) == 2


@kernel
def running_sum(x, out):
    for i in range(len(x)):
        out[()] += x[i]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.bool_])
def test_a_sum_of_integers_in_a_register_wraps_as_in_memory(dtype):
    assert_as_python(running_sum, np.full(700, 101, dtype), np.zeros((), dtype))


def test_precision(device):
    x = torch.full([3000], 1.0004, device=device)
    out = x.new_zeros(())
    precision({"input": "fp16", "output": "fp32"})(running_sum)(x, out)
    assert out == 3000  # The inputs were rounded to 1; a sum in fp16 would have stopped at 2048.
    with pytest.raises(TypeError, match="out has dtype float16, but precision needs float32"):
        precision({"output": "fp32"})(running_sum)(x, out.half())


def test_precision_sets_the_type_of_sums():
    out = torch.zeros((), dtype=torch.bfloat16)
    precision({"output": "bf16"})(running_sum)(torch.ones(1024), out)
    assert out == 1024
    out = torch.zeros(())
    precision({"accumulate": "fp64"})(running_sum)(torch.tensor([2.0**30, 1, -(2.0**30)]), out)
    assert out == 1
    out = torch.tensor(2**30, dtype=torch.float64)
    precision({"input": "fp16"})(running_sum)(torch.ones(1), out)
    assert out == 2**30 + 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@ALSO_ON_OPENCL
def test_halves_round_as_pytorch_does(device, dtype):
    @kernel
    def product(a, b, out):
        for i in range(len(a)):
            out[i] = a[i] * b[i]

    a = torch.cat([torch.tensor(SPECIAL), torch.randn(4001)]).to(device, dtype)
    b, out = a.flip(0), torch.empty_like(a)
    product(a, b, out)
    torch.testing.assert_close(out, a * b, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("while True: pass", "this loop never ends"),
        ("return x", "a kernel returns nothing"),
        ("out[i] = round(x[i], ndigits=1)", "round takes no keyword arguments"),
        ("print(i)", "value is not used"),
        ("y = [1, 2]", "a list is not allowed"),
        ("x = out", "x is a tensor, and cannot be rebound"),
        ("y = y + 1", "y may have no value"),
        ("for j in x: pass", "only over range"),
        ("for j in range(x[0]): pass", r"range must be an integer, but x\[0\] may be a float"),
        ("out[i] = x[i / 2]", "an index must be an integer"),
        ("out[i] = x[i, 0]", "x has 1 dimensions, but 2 indices"),
        ("out[i] = x[1:]", "cannot be sliced"),
        ("out[i] = x", "x is a tensor, so it needs an index"),
        ("out[i] = x.sum()", "x.sum cannot be called"),
        ("out[i] = math.factorial(i)", "math.factorial cannot be called"),
        ("out[i] = math.exp(1, 2)", "cannot take 2 arguments"),
        ("out[i] = missing", "missing is not defined"),
        ("out[i] = 'a'", "is a str, but needs to be a number"),
        ("out[i] = x[i] & 1", "needs integers"),
        ("out[i] = i is None", "is a NoneType"),
        ("out[i] = 99999999999999999999", "does not fit in 64 bits"),
        ("a, b = x.shape", "1 values cannot be unpacked into 2 names"),
        ("out[i] = x.shape[i]", "needs a constant index"),
    ],
)
def test_anything_else_is_an_error_with_its_line(line, message, tmp_path):
    text = f"def f(x, out):\n    for i in range(len(x)):\n        out[i] = 1\n        {line}\n"
    function, out = define(tmp_path / "f.py", text), np.zeros(3)
    with raises_at(KernelError, function, line, message):
        kernel(function)(np.ones(3), out)
    assert not out.any()


def test_what_cannot_be_a_kernel():
    def returns_nothing(x):
        total = x[0]  # noqa: F841

    with raises_at(KernelError, returns_nothing, "def", "stores to none of its arguments"):
        kernel(returns_nothing)
    with pytest.raises(KernelError, match="needs a plain `def`"):
        kernel(lambda x: x)
    scope = {}
    exec("def f(x): x[0] = 1", scope)
    with pytest.raises(KernelError, match="Python has no source for f"):
        kernel(scope["f"])
    with pytest.raises(TypeError, match="not a Python function"):
        kernel(len)


@pytest.mark.parametrize(
    "edit", [("+ 1", "+ 2"), ("+", "*"), ("x[i]", "out[i]"), ("    out[0]", "out[0]")]
)
def test_a_source_that_was_edited_after_its_import_is_refused(edit, tmp_path):
    text = """
        def f(x, out):
            for i in range(len(x)):
                out[i] = x[i] + 1
                out[0] -= 3
    """
    function = define(tmp_path / "f.py", text)
    define(tmp_path / "f.py", text.replace(*edit))
    with pytest.raises(KernelError, match="the source of f has changed"):
        kernel(function)


@pytest.mark.parametrize(
    ("decorator", "settings", "message"),
    [
        (optimize_hint, {"tiles": 4}, "'tiles' is not one of"),
        (optimize_hint, {"tile": (0, 4)}, "needs to be integers from 1"),
        (optimize_hint, {"tile": (6,), "per_thread": (4,)}, "does not divide"),
        (optimize_hint, {"per_thread": (16, 16)}, "more than 64"),
        (optimize_hint, {"fuse": "yes"}, "needs to be a bool"),
        (precision, {"input": "fp8"}, "needs to be one of"),
        (precision, {"accumulate": "fp16"}, r"one of \['fp32', 'fp64'\]"),
    ],
)
def test_bad_settings(decorator, settings, message):
    with pytest.raises(ValueError, match=message):
        decorator(settings)
