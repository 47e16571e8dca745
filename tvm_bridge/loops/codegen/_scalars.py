"""Arithmetic in TIR that TVM's simplifier leaves right.

It takes floats for real numbers: `x * 0.0` and `x - x` become 0, `not a < b` becomes `b <= a`, and
a division by a constant becomes a product. LLVM and nvcc remove what hides these from it.
"""

import math
from typing import Any

import tvm_ffi
from tvm import tirx


def is_float(value: Any) -> bool:
    return "float" in str(value.ty.dtype)


def like(model: Any, value: float) -> Any:
    return (tirx.FloatImm if is_float(model) else tirx.IntImm)(str(model.ty.dtype), value)


def negate(value: Any) -> Any:
    return tirx.Mul(value, like(value, -1))


def subtract(left: Any, right: Any) -> Any:
    return tirx.Add(left, negate(right)) if is_float(left) else tirx.Sub(left, right)


def multiply(left: Any, right: Any) -> Any:
    return tirx.Mul(_hide_zero(left), _hide_zero(right))


def divide(left: Any, right: Any) -> Any:
    is_inexact = isinstance(right, tirx.FloatImm) and abs(math.frexp(right.value)[0]) != 0.5
    return tirx.Div(_hide_zero(left), _hide(right) if is_inexact else right)


def is_nan(value: Any) -> Any:
    if isinstance(value, tirx.FloatImm):
        return tirx.const(math.isnan(value.value), "bool")
    return tirx.isnan(value) if is_float(value) else tirx.const(False, "bool")


def less(left: Any, right: Any) -> Any:
    return _unless_nan(tirx.LT, left, right)


def at_most(left: Any, right: Any) -> Any:
    return _unless_nan(tirx.LE, left, right)


def equal(left: Any, right: Any) -> Any:
    return _unless_nan(tirx.EQ, left, right)


def maximum(left: Any, right: Any) -> Any:
    """NaN if either is."""
    if not is_float(left):
        return tirx.Max(left, right)
    return tirx.Select(tirx.any(tirx.LT(left, right), is_nan(right)), right, left)


def minimum(left: Any, right: Any) -> Any:
    if not is_float(left):
        return tirx.Min(left, right)
    return tirx.Select(tirx.any(tirx.LT(right, left), is_nan(right)), right, left)


def convert(value: Any, dtype: str) -> Any:
    """With PyTorch's result, also for a NaN as a bool and a negative float as a byte."""
    source = str(value.ty.dtype)
    if source == dtype:
        return value
    if source != "float32" and dtype != "float32" and "float16" in source + dtype:
        return convert(tirx.Cast("float32", value), dtype)
    if dtype == "bool":
        return tirx.Not(equal(value, like(value, 0)))
    if is_float(value) and dtype in ("uint8", "int8", "int16"):
        value = tirx.Cast("int64", value)
    return tirx.Cast(dtype, value)


def protect(expression: Any) -> Any:
    """The same, with this module's operations on floats in place of TVM's."""
    safe = {
        tirx.Sub: subtract,
        tirx.Mul: multiply,
        tirx.Div: divide,
        tirx.LT: less,
        tirx.LE: at_most,
        tirx.EQ: equal,
    }

    def replace(node: Any) -> Any:
        return safe[type(node)](node.a, node.b) if is_float(node.a) else node

    return tvm_ffi.structural_map(expression, (tuple(safe), replace), order="post")


def _unless_nan(compare: Any, left: Any, right: Any) -> Any:
    if not is_float(left):
        return compare(left, right)
    return tirx.all(tirx.Not(tirx.any(is_nan(left), is_nan(right))), compare(left, right))


def _hide_zero(value: Any) -> Any:
    return _hide(value) if isinstance(value, tirx.FloatImm) and value.value == 0 else value


def _hide(constant: Any) -> Any:
    size = tirx.call_intrin(str(constant.ty.dtype), "tirx.fabs", constant)
    return negate(size) if math.copysign(1, constant.value) < 0 else size
