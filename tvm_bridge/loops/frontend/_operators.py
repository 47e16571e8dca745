"""Python's operators and functions, as typed expressions."""

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

from tvm_bridge.loops._expressions import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Type,
    apply,
    at_most,
    cast,
    constant,
    equal,
    less,
    negation,
)

# Takes a condition, and the exception and the message for when it is false.
Require = Callable[[Expr, type[Exception], str], None]

_ARITHMETIC: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
}
_BITWISE: dict[type, str] = {
    ast.BitAnd: "bit_and",
    ast.BitOr: "bit_or",
    ast.BitXor: "bit_xor",
    ast.LShift: "shift_left",
    ast.RShift: "shift_right",
}
_C_FUNCTIONS = {
    1: "acos acosh asin asinh atan atanh cbrt cos cosh erf erfc exp exp2 expm1 lgamma log10 log1p "
    "log2 sin sinh sqrt tan tanh",
    2: "atan2 copysign fmod nextafter remainder",
    3: "fma",
}
_MAX_UNROLLED_POWER = 8


class OperandError(Exception):
    """The parser adds the place."""


def promote(*values: Expr, least: Type = Type.INT) -> list[Expr]:
    type = max(least, *(value.type for value in values))
    return [cast(value, type) for value in values]


def truth(value: Expr) -> Expr:
    return value if value.type is Type.BOOL else negation(equal(value, constant(0, value.type)))


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    arms = promote(if_true, if_false, least=Type.BOOL)
    return apply("select", arms[0].type, condition, *arms)


def to_int(value: Expr) -> Expr:
    return cast(value, Type.INT)


def convert(value: Expr, type: Type) -> Expr:
    return truth(value) if type is Type.BOOL else cast(value, type)


def unary(op: ast.unaryop, value: Expr) -> Expr:
    if isinstance(op, ast.Not):
        return negation(truth(value))
    if isinstance(op, ast.Invert):
        if value.type is not Type.INT:
            raise OperandError("~ needs an integer; for a condition, use `not`")
        return -value - 1
    (value,) = promote(value)
    if isinstance(op, ast.UAdd):
        return value
    return constant(-value.data, value.type) if value.is_constant else -value


def binary(op: ast.operator, left: Expr, right: Expr, require: Require) -> Expr:
    if isinstance(op, ast.Div):
        return _real("div", left, right)
    if isinstance(op, ast.Pow):
        return _power(left, right, require)
    if type(op) in _BITWISE:
        return _bitwise(_BITWISE[type(op)], left, right, require)
    if type(op) not in _ARITHMETIC:
        raise OperandError("@ is not allowed in a kernel")
    name, (left, right) = _ARITHMETIC[type(op)], promote(left, right)
    if name in ("floordiv", "mod") and left.type is Type.INT:
        require(truth(right), ZeroDivisionError, "integer division or modulo by zero")
    return apply(name, left.type, left, right)


def compare(op: ast.cmpop, left: Expr, right: Expr) -> Expr:
    left, right = promote(left, right)
    if isinstance(op, ast.Gt | ast.GtE):
        left, right = right, left
    if isinstance(op, ast.Lt | ast.Gt):
        return less(left, right)
    if isinstance(op, ast.LtE | ast.GtE):
        return at_most(left, right)
    if isinstance(op, ast.Eq | ast.NotEq):
        return equal(left, right) if isinstance(op, ast.Eq) else negation(equal(left, right))
    raise OperandError("`is` and `in` are not allowed in a kernel")


def _bitwise(name: str, left: Expr, right: Expr, require: Require) -> Expr:
    if max(left.type, right.type) > Type.INT:
        raise OperandError("a bitwise operator needs integers, but got a float")
    if name.startswith("shift"):
        require(at_most(ZERO, to_int(right)), ValueError, "negative shift count")
    is_logical = left.type is right.type is Type.BOOL and name.startswith("bit")
    if is_logical and name != "bit_xor":
        return apply(name.removeprefix("bit_"), Type.BOOL, left, right)
    result = apply(name, Type.INT, *promote(left, right))
    return truth(result) if is_logical else result


def _power(base: Expr, exponent: Expr, require: Require) -> Expr:
    is_negative = exponent.is_constant and exponent.data < 0
    base, exponent = promote(base, exponent, least=Type.FLOAT if is_negative else Type.INT)
    # A float is rounded at each step, so only its square is surely what pow gives.
    largest = _MAX_UNROLLED_POWER if base.type is Type.INT else 2
    if exponent.is_constant and exponent.data in range(1, largest + 1):
        return functools.reduce(Expr.__mul__, [base] * int(exponent.data))
    if base.type is not Type.INT:
        return _c_function("pow", base, exponent)
    message = "an integer has a negative power; make the base a float"
    require(at_most(ZERO, exponent), ValueError, message)
    return apply("power", Type.INT, base, exponent)


def _real(op: str, *values: Expr, data: Any = None) -> Expr:
    args = promote(*values, least=Type.FLOAT)
    return apply(op, args[0].type, *args, data=data)


def _c_function(name: str, *values: Expr) -> Expr:
    return _real("call", *values, data=name)


def _extreme(op: str, *values: Expr) -> Expr:
    args = promote(*values)
    return functools.reduce(lambda a, b: apply(op, a.type, a, b), args)


def _absolute(value: Expr) -> Expr:
    return apply("abs", Type.INT, to_int(value)) if value.type <= Type.INT else _fabs(value)


def _fabs(value: Expr) -> Expr:
    return _c_function("fabs", value)


def _rounded(name: str, value: Expr) -> Expr:
    return to_int(value if value.type <= Type.INT else _c_function(name, value))


def _logarithm(value: Expr, base: Expr | None = None) -> Expr:
    result = _c_function("log", value)
    return result if base is None else _real("div", result, _c_function("log", base))


def _scale_by_power_of_two(value: Expr, exponent: Expr) -> Expr:
    if exponent.type > Type.INT:
        raise OperandError("math.ldexp needs an integer exponent")
    limit = constant(2**16)
    bounded = _extreme("max", -limit, _extreme("min", limit, exponent))
    (value,) = promote(value, least=Type.FLOAT)
    return apply("call", value.type, value, bounded, data="ldexp")


def _against_infinity(comparison: Callable[[Expr, Expr], Expr], value: Expr) -> Expr:
    return comparison(*promote(_fabs(value), constant(math.inf)))


def range_length(start: Expr, stop: Expr, step: Expr) -> Expr:
    """It is negative for some empty ranges."""
    if step == -ONE:
        return start - stop
    sign = _extreme("max", -ONE, _extreme("min", ONE, step))
    return apply("floordiv", Type.INT, stop - start + step - sign, step)


# By the function: the least and the greatest number of arguments, and its meaning.
FUNCTIONS: dict[Any, tuple[int, float, Callable[..., Expr]]] = {
    min: (2, math.inf, functools.partial(_extreme, "min")),
    max: (2, math.inf, functools.partial(_extreme, "max")),
    abs: (1, 1, _absolute),
    int: (1, 1, to_int),
    bool: (1, 1, truth),
    float: (1, 1, lambda x: promote(x, least=Type.FLOAT)[0]),
    round: (1, 1, functools.partial(_rounded, "rint")),
    math.floor: (1, 1, functools.partial(_rounded, "floor")),
    math.ceil: (1, 1, functools.partial(_rounded, "ceil")),
    math.trunc: (1, 1, to_int),
    math.fabs: (1, 1, _fabs),
    math.log: (1, 2, _logarithm),
    math.pow: (2, 2, functools.partial(_c_function, "pow")),
    math.gamma: (1, 1, functools.partial(_c_function, "tgamma")),
    math.ldexp: (2, 2, _scale_by_power_of_two),
    math.hypot: (
        2,
        math.inf,
        lambda *xs: functools.reduce(functools.partial(_c_function, "hypot"), xs),
    ),
    math.degrees: (1, 1, lambda x: _real("mul", x, constant(180 / math.pi))),
    math.radians: (1, 1, lambda x: _real("mul", x, constant(math.pi / 180))),
    math.isnan: (1, 1, lambda x: negation(TRUE if x.type <= Type.INT else equal(x, x))),
    math.isinf: (1, 1, functools.partial(_against_infinity, equal)),
    math.isfinite: (1, 1, functools.partial(_against_infinity, less)),
}
FUNCTIONS |= {
    getattr(math, name): (count, count, functools.partial(_c_function, name))
    for count, names in _C_FUNCTIONS.items()
    for name in names.split()
    if hasattr(math, name)
}
