"""Decides whether static conditions can hold together, by Fourier-Motzkin elimination.

Each monomial is one unknown. Conditions that are not static are taken to be possible.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from tvm_bridge.loops._expressions import (
    ONE,
    ZERO,
    Expr,
    Monomial,
    Terms,
    Type,
    all_of,
    apply,
    at_most,
    constant,
    equal,
    evaluate,
    less,
    negation,
    terms,
)

Interval: TypeAlias = tuple[float, float]
# Each of these is at least zero.
_System: TypeAlias = list[Terms]

_EVERYTHING = -math.inf, math.inf
_MAX_STEPS = 400
_MAX_INEQUALITIES = 300
_MAX_GUESSES = 200


class _TooHardError(Exception):
    """The budget of steps is spent."""


def is_impossible(conditions: Iterable[Expr], ranges: Mapping[Expr, Interval] = {}) -> bool:
    """False if they can hold together, or if that is not known. `ranges` bounds the leaves."""
    try:
        return next(_Search(ranges).cases(list(conditions)), None) is None
    except _TooHardError:
        return False


def find_example(
    conditions: Sequence[Expr], ranges: Mapping[Expr, Interval]
) -> dict[Expr, int] | None:
    """Values of the leaves for which static `conditions` hold. None proves nothing."""
    zeros = {leaf: 0 for condition in conditions for leaf in condition.leaves}
    try:
        for stages in _Search(ranges).cases(list(conditions)):
            for _, guess in zip(range(_MAX_GUESSES), _guesses(stages, {(): 1}), strict=False):
                example = zeros | {x: guess[x,] for x in zeros if (x,) in guess}
                if all(evaluate(condition, example) for condition in conditions):
                    return example
    except _TooHardError:
        return None
    return None


class _Search:
    def __init__(self, ranges: Mapping[Expr, Interval]) -> None:
        self._ranges, self._steps = ranges, 0

    def cases(
        self,
        pending: list[Expr],
        system: Sequence[Terms] = (),
        choices: Sequence[Expr] = (),
        defined: frozenset[Monomial] = frozenset([()]),
    ) -> Iterator[list[tuple[Monomial, _System]]]:
        """For each choice among the `or`s that may be possible, the stages of its elimination."""
        system, choices = list(system), list(choices)
        while pending:
            condition = _without_not(pending.pop())
            if condition.op == "and":
                pending += condition.args
            elif condition.op == "or":
                choices.append(condition)
            elif condition.is_constant and not condition.data:
                return
            elif condition.op in ("is_nonnegative", "is_zero"):
                value = condition.args[0]
                system += [terms(value), *([terms(-value)] if condition.op == "is_zero" else [])]
                for monomial in [x for x in terms(value) if x not in defined]:
                    defined |= {monomial}
                    system += self._bounds(monomial)
                    pending += _definition(monomial[0]) if len(monomial) == 1 else []
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise _TooHardError
        if (stages := _eliminate(system)) is None:
            return
        if not choices:
            yield stages
            return
        for option in choices[0].args:
            yield from self.cases([option], system, choices[1:], defined)

    def _bounds(self, monomial: Monomial) -> _System:
        low, high = interval(Expr("product", Type.INT, monomial), self._ranges)
        return [
            {monomial: sign, (): -sign * int(bound)}
            for sign, bound in ((1, low), (-1, high))
            if abs(bound) != math.inf
        ]


def _either(first: Iterable[Expr], second: Iterable[Expr]) -> Expr:
    return apply("or", Type.BOOL, all_of(first), all_of(second))


def _without_not(condition: Expr) -> Expr:
    if condition.op != "not":
        return condition
    (inner,) = condition.args
    if inner.op in ("and", "or"):
        return apply("or" if inner.op == "and" else "and", Type.BOOL, *map(negation, inner.args))
    if inner.op == "is_zero":
        return _either([less(inner.args[0], ZERO)], [less(ZERO, inner.args[0])])
    return condition


def _definition(atom: Expr) -> list[Expr]:
    """Linear conditions that tie an atom to its operands."""

    def choice(condition: Expr, if_true: Expr, if_false: Expr) -> list[Expr]:
        otherwise = [negation(condition), equal(atom, if_false)]
        return [_either([condition, equal(atom, if_true)], otherwise)]

    match atom.op, atom.args:
        case "min", (a, b):
            return choice(less(b, a), b, a)
        case "max", (a, b):
            return choice(less(a, b), b, a)
        case "abs", (a,):
            return choice(less(a, ZERO), -a, a)
        case "wrap", (index, length):
            return choice(less(index, ZERO), index + length, index)
        case "select", (condition, a, b):
            return choice(condition, a, b)
        case "cast", (condition,):
            return choice(condition, ONE, ZERO)
        case "floordiv", (a, b) if b.is_constant and b.data:
            rest = (a - b * atom) * (1 if b.data > 0 else -1)
            return [at_most(ZERO, rest), less(rest, constant(abs(b.data)))]
        case "mod", (a, b) if b.is_constant and b.data:
            return [equal(atom, a - b * apply("floordiv", Type.INT, a, b))]
        case "mod", (a, b):
            positive = [less(ZERO, b), at_most(ZERO, atom), less(atom, b)]
            return [_either(positive, [at_most(b, atom), at_most(atom, ZERO), at_most(b, ZERO)])]
    return []


def _tightest(system: Iterable[Terms]) -> _System | None:
    """One inequality for each direction, rounded as integers allow. None if one is false."""
    offsets: dict[frozenset[tuple[Monomial, int]], int] = {}
    for inequality in system:
        factors = {monomial: x for monomial, x in inequality.items() if monomial and x}
        offset = inequality.get((), 0)
        if not factors:
            if offset < 0:
                return None
            continue
        divisor = math.gcd(*factors.values())
        key = frozenset((monomial, x // divisor) for monomial, x in factors.items())
        offsets[key] = min(offset // divisor, offsets.get(key, offset // divisor))
    return [dict(key) | {(): offset} for key, offset in offsets.items()]


def _eliminate(system: _System) -> list[tuple[Monomial, _System]] | None:
    """Each unknown with its bounds in terms of the later ones. None if there is no solution."""
    stages = []
    while remaining := _tightest(system):
        if len(remaining) > _MAX_INEQUALITIES:
            raise _TooHardError
        sides: dict[Monomial, tuple[_System, _System]] = {}
        for inequality in remaining:
            for monomial in filter(None, inequality):
                sides.setdefault(monomial, ([], []))[inequality[monomial] < 0].append(inequality)
        unknown = min(sides, key=lambda x: (len(sides[x][0]) * len(sides[x][1]), repr(x)))
        lower, upper = sides[unknown]
        stages.append((unknown, lower + upper))
        system = [inequality for inequality in remaining if unknown not in inequality]
        system += [
            {x: a.get(x, 0) * -b[unknown] + b.get(x, 0) * a[unknown] for x in a.keys() | b.keys()}
            for a in lower
            for b in upper
        ]
    return None if remaining is None else stages


def _guesses(
    stages: Sequence[tuple[Monomial, _System]], values: dict[Monomial, int]
) -> Iterator[dict[Monomial, int]]:
    if not stages:
        yield values
        return
    unknown, bounds = stages[-1]
    lows, highs = [], []
    for inequality in bounds:
        factor = inequality[unknown]
        rest = sum(x * values.get(monomial, 0) for monomial, x in inequality.items())
        if factor > 0:
            lows.append(-(rest // factor))
        else:
            highs.append(rest // -factor)
    low = max(lows, default=min(highs, default=0))
    high = min(highs, default=low + 1)
    if low > high:
        yield values  # A dead end counts against the budget too.
    for value in dict.fromkeys(x for x in (low, high, low + 1) if low <= x <= high):
        yield from _guesses(stages[:-1], values | {unknown: value})


def _times(first: Interval, second: Interval) -> Interval:
    corners = [a * b if a and b else 0 for a in first for b in second]
    return min(corners), max(corners)


def interval(value: Expr, ranges: Mapping[Expr, Interval]) -> Interval:
    """Bounds of a static integer, given those of its leaves. They are integers or infinite."""
    if value.is_constant:
        return value.data, value.data
    if value.type is Type.BOOL:
        return 0, 1
    if not value.args:
        return ranges.get(value, _EVERYTHING if value.op == "argument" else (0, math.inf))
    args = [interval(arg, ranges) for arg in value.args]
    is_finite = all(abs(bound) != math.inf for arg in args for bound in arg)
    match value.op, args:
        case "sum", _:
            parts = [_times(arg, (x, x)) for arg, x in zip(args, value.data[1], strict=True)]
            return value.data[0] + sum(x for x, _ in parts), value.data[0] + sum(
                x for _, x in parts
            )
        case "product" | "mul", [result, *others]:
            for other in others:
                result = _times(result, other)
            return result
        case "cast", [only]:
            return only
        case "min", [a, b]:
            return min(a[0], b[0]), min(a[1], b[1])
        case "max", [a, b]:
            return max(a[0], b[0]), max(a[1], b[1])
        case "select", [_, a, b]:
            return min(a[0], b[0]), max(a[1], b[1])
        case "abs", [a]:
            return 0, max(map(abs, a))
        case "wrap", [index, length]:
            return index[0], max(index[1], length[1] - 1) if index[0] < 0 else index[1]
        case "mod", [_, b]:
            return min(b[0] + 1, 0), max(b[1] - 1, 0)
        case "floordiv", [a, b] if is_finite and (b[0] > 0 or b[1] < 0):
            corners = [x // y for x in a for y in b]
            return min(corners), max(corners)
        case "floordiv", [a, b]:
            return (0, a[1]) if min(a[0], b[0]) >= 0 else (-max(map(abs, a)), max(map(abs, a)))
        case "shift_right", [a, b] if is_finite and b[0] >= 0:
            corners = [int(x) >> int(min(y, 63)) for x in a for y in b]
            return min(corners), max(corners)
        case "shift_left", [a, b] if b[1] < 64:
            return _times(a, (2 ** max(b[0], 0), 2 ** max(b[1], 0)))
        case "power", [a, b] if is_finite and b[1] < 64:
            largest = max(1, *map(abs, a)) ** max(b[1], 0)
            return 0 if a[0] >= 0 else -largest, largest
        case "bit_and", [a, b] if max(a[0], b[0]) >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "bit_and" | "bit_or" | "bit_xor", [a, b] if is_finite:
            limit = 2 ** max(int(bound).bit_length() for bound in (*a, *b))
            return 0 if min(a[0], b[0]) >= 0 else -limit, limit - 1
    return _EVERYTHING
