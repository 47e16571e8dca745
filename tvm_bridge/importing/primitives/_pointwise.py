"""Elementwise operators. Narrow dtypes are computed in 32 bits, and rounded once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from tvm import relax, te, tirx

from tvm_bridge.importing._emitter import Emitter, accumulator, broadcast, dtype_name, dtype_of
from tvm_bridge.loops.codegen import _scalars as scalars
from tvm_bridge.loops.codegen._arithmetic import number
from tvm_bridge.loops.codegen._scalars import convert, is_float, like

aten = torch.ops.aten

Formula = Callable[..., Any]

# TVM's own forms of these are formulas that cancel or overflow.
_FROM_THE_C_LIBRARY = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "erf", "expm1"),
    *("log10", "log1p", "log2", "sinh", "tan", "tanh"),
)
_EXPONENT_BITS = 7


def _apply(formula: Formula, emit: Emitter, out: Tensor, *operands: Any, dtype: str = "") -> Any:
    """`formula` gets the operands in `dtype`, which is by default the result's accumulator."""
    dtype = dtype or accumulator(dtype_name(out.dtype))

    def element(at: list[Any], *given: Any) -> Any:
        def load(x: Any) -> Any:
            if isinstance(x, int | float):
                return number(x, dtype) if "float" in dtype else number(_as(x, dtype), dtype)
            if isinstance(x, te.Tensor):
                x = broadcast(x, at, list(out.shape))
            return None if x is None else convert(x, dtype)

        return formula(*map(load, given))

    return emit.compute(out.shape, element, *operands)


def _as(value: float, dtype: str) -> float:
    exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    return exact.to(getattr(torch, dtype)).item()


def _library(name: str, *args: Any) -> Any:
    dtype = str(args[0].ty.dtype)
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *args)


def _compare(formula: Formula, emit: Emitter, out: Tensor, *operands: Any) -> Any:
    """Both sides are first rounded to their common dtype."""
    traced: Any = fx.node.map_arg(emit.node.args, lambda node: node.meta["val"])
    common = dtype_name(torch.result_type(*(0 if type(x) is torch.SymInt else x for x in traced)))

    def rounded(x: Any) -> Any:
        if isinstance(x, int | float):
            return _as(x, common)
        return x if isinstance(x, torch.SymInt) or "float8" in common else emit.cast(x, common)

    return _apply(formula, emit, out, *map(rounded, operands), dtype=accumulator(common))


def _logical(formula: Formula, emit: Emitter, out: Tensor, *operands: Any) -> Any:
    return _apply(formula, emit, out, *operands, dtype="bool")


def _is_nan(emit: Emitter, out: Tensor, x: Any) -> Any:
    return _apply(scalars.is_nan, emit, out, x, dtype=accumulator(dtype_of(x)))


def _where(emit: Emitter, out: Tensor, *operands: Any) -> Any:
    dtype = accumulator(dtype_name(out.dtype))

    def element(at: list[Any], *tensors: Any) -> Any:
        condition, *arms = (broadcast(x, at, list(out.shape)) for x in tensors)
        return tirx.Select(convert(condition, "bool"), *(convert(x, dtype) for x in arms))

    return emit.compute(out.shape, element, *operands)


def _add(combine: Formula, emit: Emitter, out: Tensor, left: Any, right: Any, alpha: Any) -> Any:
    if isinstance(alpha, int | float) and alpha == 1:
        return _apply(combine, emit, out, left, right)
    return _apply(lambda a, b, c: combine(a, scalars.multiply(b, c)), emit, out, left, right, alpha)


def _divide(emit: Emitter, out: Tensor, left: Any, right: Any, mode: str | None = None) -> Any:
    if out.is_floating_point():
        formulas = {None: scalars.divide, "trunc": _truncated_quotient, "floor": _floored_quotient}
        return _apply(formulas[mode], emit, out, left, right)
    divide = tirx.floordiv if mode == "floor" else tirx.truncdiv
    return _divide_integers(divide, emit, out, left, right)


def _remainder(is_floored: bool, emit: Emitter, out: Tensor, left: Any, right: Any) -> Any:
    if out.is_floating_point():
        formula = _floored_remainder if is_floored else functools.partial(_library, "fmod")
        return _apply(formula, emit, out, left, right)
    return _divide_integers(tirx.floormod if is_floored else tirx.truncmod, emit, out, left, right)


def _divide_integers(divide: Formula, emit: Emitter, out: Tensor, left: Any, right: Any) -> Any:
    """A processor traps on a divisor of 0, and on the least integer over -1."""
    if isinstance(right, int) and right > 0:
        return _apply(divide, emit, out, left, right)
    is_tensor = not isinstance(right, int | torch.SymInt)
    divisors = right if is_tensor else emit.full(torch.empty((), dtype=torch.int64), right)
    emit.require(divisors, lambda x, _: x != 0, RuntimeError, "integer division by zero")

    def formula(a: Any, b: Any) -> Any:
        is_minus_one = tirx.EQ(b, like(b, -1))
        a = tirx.Select(is_minus_one, scalars.negate(a), a)
        return divide(a, tirx.Select(tirx.any(is_minus_one, b == 0), like(b, 1), b))

    return _apply(formula, emit, out, left, right)


def _truncated_quotient(a: Any, b: Any) -> Any:
    return tirx.trunc(scalars.divide(a, b))


def _is_opposite(rest: Any, divisor: Any) -> Any:
    zero, less = like(rest, 0), scalars.less
    return tirx.Select(less(divisor, zero), less(zero, rest), less(rest, zero))


def _floored_remainder(a: Any, b: Any) -> Any:
    rest = _library("fmod", a, b)
    return tirx.Select(_is_opposite(rest, b), rest + b, rest)


def _floored_quotient(a: Any, b: Any) -> Any:
    """Not the floor of `a / b`, which may have been rounded up to an integer."""
    rest = _library("fmod", a, b)
    nearly = scalars.divide(scalars.subtract(a, rest), b)
    whole = tirx.nearbyint(nearly + tirx.Select(_is_opposite(rest, b), like(a, -1), like(a, 0)))
    return tirx.Select(scalars.equal(b, like(b, 0)), scalars.divide(a, b), whole)


def _power(base: Any, exponent: Any) -> Any:
    one = like(base, 1)
    if isinstance(exponent, tirx.FloatImm | tirx.IntImm):
        if exponent.value in (1, 2, 3):
            return functools.reduce(tirx.Mul, [base] * int(exponent.value))
        if exponent.value in (-0.5, 0.5):
            return tirx.sqrt(base) if exponent.value > 0 else one / tirx.sqrt(base)
    if is_float(base):
        return _library("pow", base, exponent)
    is_unit, result, square = tirx.all(base >= -1, base <= 1), one, base
    for bit in range(_EXPONENT_BITS):  # With more, any base but 0, 1 and -1 overflows.
        result *= tirx.Select((exponent & like(base, 2**bit)) != 0, square, one)
        square *= square
    is_zero = tirx.Select(is_unit, tirx.all(base == 0, exponent != 0), exponent < 0)
    return tirx.Select(is_zero, like(base, 0), result)


def _clamp(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else scalars.maximum(x, low)
    return x if high is None else scalars.minimum(x, high)


def _rounding(function: Formula) -> Formula:
    return lambda x: function(x) if is_float(x) else x


def _sign(x: Any) -> Any:
    zero, dtype = like(x, 0), str(x.ty.dtype)
    return convert(scalars.less(zero, x), dtype) - convert(scalars.less(x, zero), dtype)


def _sigmoid(x: Any) -> Any:
    return like(x, 1) / (like(x, 1) + tirx.exp(scalars.negate(x)))


def _gelu(emit: Emitter, out: Tensor, x: Any, approximate: str) -> Any:
    def exact(x: Any) -> Any:
        return x * (like(x, 0.5) + _library("erf", x * like(x, math.sqrt(0.5))) * like(x, 0.5))

    def by_tanh(x: Any) -> Any:
        cubic = x * (like(x, 1) + like(x, 0.044715) * x * x)
        return x * _sigmoid(like(x, math.sqrt(8 / math.pi)) * cubic)

    return _apply(by_tanh if approximate == "tanh" else exact, emit, out, x)


def _silu_backward(grad: Any, x: Any) -> Any:
    """torch.export will not decompose it."""
    return grad * _sigmoid(x) * (like(x, 1) + x * _sigmoid(scalars.negate(x)))


def _invert(emit: Emitter, out: Tensor, x: Any) -> Any:
    if out.dtype == torch.bool:
        return emit(relax.op.logical_not(x))
    return _apply(lambda x: like(x, -1) - x, emit, out, x)


_FORMULAS: dict[Any, Formula] = {
    **{getattr(aten, name): functools.partial(_library, name) for name in _FROM_THE_C_LIBRARY},
    aten.abs: tirx.abs,
    aten.bitwise_and: tirx.bitwise_and,
    aten.bitwise_or: tirx.bitwise_or,
    aten.bitwise_xor: tirx.bitwise_xor,
    aten.ceil: _rounding(tirx.ceil),
    aten.clamp: _clamp,
    aten.cos: tirx.cos,
    aten.exp: tirx.exp,
    aten.floor: _rounding(tirx.floor),
    aten.log: tirx.log,
    aten.maximum: scalars.maximum,
    aten.minimum: scalars.minimum,
    aten.mul: scalars.multiply,
    aten.neg: scalars.negate,
    aten.pow: _power,
    aten.reciprocal: lambda x: like(x, 1) / x,
    aten.relu: lambda x: scalars.maximum(x, like(x, 0)),
    aten.round.default: _rounding(tirx.nearbyint),
    aten.rsqrt: lambda x: like(x, 1) / tirx.sqrt(x),
    aten.sigmoid: _sigmoid,
    aten.sign: _sign,
    aten.silu_backward: _silu_backward,
    aten.sin: tirx.sin,
    aten.sqrt: tirx.sqrt,
    aten.trunc: _rounding(tirx.trunc),
}
_COMPARISONS: dict[Any, Formula] = {
    aten.eq: scalars.equal,
    aten.ge: lambda a, b: scalars.at_most(b, a),
    aten.gt: lambda a, b: scalars.less(b, a),
    aten.le: scalars.at_most,
    aten.lt: scalars.less,
    aten.ne: lambda a, b: tirx.Not(scalars.equal(a, b)),
}
_LOGICAL = {aten.logical_and: tirx.And, aten.logical_not: tirx.Not, aten.logical_or: tirx.Or}

PRIMITIVES: dict[Any, Callable[..., Any]] = {
    **{op: functools.partial(_apply, formula) for op, formula in _FORMULAS.items()},
    **{op: functools.partial(_compare, formula) for op, formula in _COMPARISONS.items()},
    **{op: functools.partial(_logical, formula) for op, formula in _LOGICAL.items()},
    aten.add: functools.partial(_add, tirx.Add),
    aten.bitwise_not: _invert,
    aten.div: _divide,
    aten.fmod: functools.partial(_remainder, False),
    aten.gelu: _gelu,
    aten.isnan: _is_nan,
    aten.remainder: functools.partial(_remainder, True),
    aten.sub: functools.partial(_add, scalars.subtract),
    aten.where.self: _where,
}
