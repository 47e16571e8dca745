"""A scatter's sum in fixed point. Integers add to the same bits in any order.

A first pass finds each element's largest term. The second adds the digits of each term, counted
from that one's exponent, to a temporary for each digit.
"""

import math
from collections.abc import Sequence

from tvm_bridge.loops._expressions import (
    ZERO,
    Expr,
    Type,
    apply,
    cast,
    constant,
    equal,
    less,
    load,
    local,
    negation,
    select,
    to_bits,
)
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    If,
    Nest,
    Program,
    Statement,
    Store,
    temporary,
)
from tvm_bridge.loops.codegen._tiles import filled, for_each_element

# An element then has room for 2^37 terms.
_DIGIT_BITS = 26
_MANTISSA_BITS, _BIAS, _NOT_FINITE = 52, 1023, 2047
_DOUBLE = Type.FLOAT64


def _call(name: str, *args: Expr) -> Expr:
    return apply("call", _DOUBLE, *args, data=name)


def _real(value: float) -> Expr:
    return constant(value, _DOUBLE)


class ExactSum:
    """Of the tensor of `element`. The digits have twice the bits of its type."""

    def __init__(self, program: Program, element: Expr) -> None:
        self._program, self._element = program, element
        roles = ["peak", *(f"digit{i}" for i in range(4 if element.type is _DOUBLE else 2))]
        self._names = [temporary(element.tensor, role, "int64") for role in roles]

    def start(self) -> list[Nest]:
        return [filled(self._program, name, ZERO) for name in self._names]

    def measure(self, store: Store) -> Block:
        """As integers, the bits of magnitudes have their order, and a NaN's are the greatest."""
        magnitude = to_bits(_call("fabs", cast(store.value, _DOUBLE)))
        return (Store(self._places(*_address(store))[0], magnitude, atomic="max"),)

    def add(self, store: Store) -> Block:
        peak, *digits = self._places(*_address(store))
        rest, digit, exponent = (
            local("rest_e", _DOUBLE),
            local("digit_e", _DOUBLE),
            local("exponent_e", Type.INT),
        )
        finite: list[Statement] = [Assign(rest, _call("ldexp", rest, _shift(exponent)))]
        for place in digits:
            add = Store(place, cast(digit, Type.INT), atomic="add")
            finite += [
                Assign(digit, _call("rint", rest)),
                If(negation(equal(digit, _real(0))), (add,)),
                Assign(rest, (rest - digit) * _real(2**_DIGIT_BITS)),
            ]
        # The first digits then count the infinities of each sign. A NaN is both.
        signs = negation(less(rest, _real(math.inf))), negation(less(_real(-math.inf), rest))
        counts = tuple(
            Store(x, cast(y, Type.INT), atomic="add") for x, y in zip(digits, signs, strict=False)
        )
        return (
            Assign(rest, cast(store.value, _DOUBLE)),
            Assign(exponent, _exponent(peak)),
            If(less(exponent, constant(_NOT_FINITE)), tuple(finite), counts),
        )

    def finish(self) -> Nest:
        def fold(indices: Sequence[Expr]) -> Block:
            peak, *digits = self._places(indices)
            total, own = _real(0), load(self._element.tensor, self._element.type, indices)
            for digit in reversed(digits):
                total = total * _real(2**-_DIGIT_BITS) + cast(digit, _DOUBLE)
            above, below = (select(less(ZERO, x), _real(math.inf), _real(0)) for x in digits[:2])
            exponent = _exponent(peak)
            total = select(
                less(exponent, constant(_NOT_FINITE)),
                _call("ldexp", total, -_shift(exponent)),
                above - below,
            )
            return (
                If(less(ZERO, peak), (Store(own, cast(cast(own, _DOUBLE) + total, own.type)),)),
            )

        return for_each_element(self._program, self._element.tensor, fold)

    def _places(self, indices: Sequence[Expr], unsure: Sequence[bool] = ()) -> list[Expr]:
        return [load(name, Type.INT, indices, unsure) for name in self._names]


def _address(store: Store) -> tuple[Sequence[Expr], Sequence[bool]]:
    return store.element.args, store.element.data[1]


def _exponent(peak: Expr) -> Expr:
    return apply("shift_right", Type.INT, peak, constant(_MANTISSA_BITS))


def _shift(exponent: Expr) -> Expr:
    """It brings the largest term to just under one whole digit."""
    return constant(_DIGIT_BITS - 1 + _BIAS) - exponent
