"""Numbers that are an integer or a float, as the run decides. The integer stays exact."""

import ast
import dataclasses
from collections.abc import Callable
from typing import TypeAlias

from tvm_bridge.loops._expressions import FALSE, TRUE, ZERO, Expr, Type, all_of, cast
from tvm_bridge.loops.frontend import _operators as operators

_EXACT_IN_FLOAT32 = 2**24


@dataclasses.dataclass(frozen=True)
class Mixed:
    """
    Attributes:
        real: The number as a float, in any case. Most uses need no more.
        is_exact: Whether `exact` is the number.
        exact: An integer, or a Python float that was computed from one.
    """

    real: Expr
    is_exact: Expr
    exact: Expr


Number: TypeAlias = Expr | Mixed


def rounded(value: Number) -> Expr:
    return value.real if isinstance(value, Mixed) else value


def as_integer(value: Number) -> tuple[Expr, Expr]:
    """Whether it is an integer, and if so which."""
    if isinstance(value, Mixed) and value.exact.type is Type.INT:
        return value.is_exact, value.exact
    real = rounded(value)
    return (TRUE, operators.to_int(real)) if real.type <= Type.INT else (FALSE, ZERO)


def convert(value: Number, type: Type) -> Expr:
    real = operators.convert(rounded(value), type)
    if not isinstance(value, Mixed) or _is_small(value.exact):
        return real
    is_wider = type in (Type.FLOAT, Type.FLOAT64) and value.real.type is Type.FLOAT32
    if type is Type.INT or is_wider:
        return operators.select(value.is_exact, cast(value.exact, type), real)
    return real


def select(condition: Expr, if_true: Number, if_false: Number) -> Number:
    real = operators.select(condition, *_reals(if_true, if_false))
    return _either(real, condition, if_true, if_false)


def extreme(
    function: Callable[..., Expr], first: Number, second: Number, *, is_min: bool
) -> Number:
    """`min` and `max` give one of their operands."""
    real = function(*_reals(first, second))
    compared = [first, second]
    if not all(_is_small(as_integer(x)[1]) for x in compared):
        # As a float32, a large integer may equal a smaller float.
        compared = [
            cast(x, Type.FLOAT) if isinstance(x, Expr) and x.type is Type.FLOAT32 else x
            for x in compared
        ]
    return _either(real, compare(ast.Gt() if is_min else ast.Lt(), *compared), second, first)


def compare(op: ast.cmpop, left: Number, right: Number) -> Expr:
    return rounded(operate(lambda a, b: operators.compare(op, a, b), left, right))


def binary(op: ast.operator, left: Number, right: Number, require: operators.Require) -> Number:
    """Where the integers' operation would raise, the floats' gives the result."""
    needs: list[Expr] = []
    first, second = _reals(left, right)
    real = operators.binary(op, first, second, require)

    def exactly(a: Expr, b: Expr) -> Expr:
        return operators.binary(op, a, b, lambda holds, *_: needs.append(holds))

    return _with_exact(real, exactly, (left, right), needs)


def operate(function: Callable[..., Expr], *values: Number) -> Number:
    return _with_exact(function(*_reals(*values)), function, values, [])


def _with_exact(
    real: Expr, function: Callable[..., Expr], values: tuple[Number, ...], needs: list[Expr]
) -> Number:
    mixed = [x for x in values if isinstance(x, Mixed)]
    operands = [x.exact if isinstance(x, Mixed) else x for x in values]
    if not mixed or any(x.type > Type.FLOAT for x in operands):
        return real
    exact = function(*operands)
    is_exact = all_of([*(x.is_exact for x in mixed), *needs])
    if exact.type > Type.INT:
        if real.type is not Type.FLOAT32 or all(_is_small(x.exact) for x in mixed):
            return real
    elif all(map(_is_small, operands)):
        return real if real.type <= Type.INT else Mixed(real, is_exact, exact)
    real = operators.select(is_exact, cast(exact, real.type), real)
    return real if real.type <= Type.INT else Mixed(real, is_exact, exact)


def _either(real: Expr, condition: Expr, if_true: Number, if_false: Number) -> Number:
    def choose(a: Expr, b: Expr) -> Expr:
        return a if a == b else operators.select(condition, a, b)

    is_exact, exact = map(choose, as_integer(if_true), as_integer(if_false))
    return real if real.type <= Type.INT or is_exact == FALSE else Mixed(real, is_exact, exact)


def _reals(*values: Number) -> list[Expr]:
    is_wide = any(rounded(x).type is Type.FLOAT64 for x in values)
    return [
        convert(x, Type.FLOAT64) if is_wide and isinstance(x, Mixed) else rounded(x) for x in values
    ]


def _is_small(value: Expr) -> bool:
    """Whether every float type surely holds it."""
    if value.op in ("select", "cast"):
        return all(map(_is_small, value.args))
    return value.type is Type.BOOL or (value.is_constant and abs(value.data) <= _EXACT_IN_FLOAT32)
