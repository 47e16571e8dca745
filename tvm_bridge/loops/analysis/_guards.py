"""A contract's verdict as conditions on the sizes, for a host that has no solver.

They are sufficient, not necessary. `known` gives each size and integer argument, as a constant or
in terms of the sizes that are free.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence

from tvm_bridge.loops._expressions import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Type,
    all_of,
    apply,
    at_most,
    cast,
    coefficient,
    conjuncts,
    constant,
    is_surely_nonnegative,
    negation,
    substitute,
)
from tvm_bridge.loops.analysis._bounds import LIMITS, Contract, magnitude
from tvm_bridge.loops.analysis._solver import Interval, interval, is_impossible


def when_fast(
    contract: Contract, known: Mapping[Expr, Expr], shapes: Iterable[Sequence[Expr]], limit: int
) -> Expr:
    """The fast version may run on tensors of these shapes."""
    if (ranges := _widest_ranges(contract, known, limit)) is None:
        return FALSE
    counts = {
        counter: apply("max", Type.INT, extent, ONE)
        if extent.is_invariant
        else constant(int(ranges[counter][1]) + 1)
        for counter, extent in contract.extents
    }
    spaces = ([counts.get(x, ONE) for x in space] for space in contract.spaces)
    small = (
        at_most(_volume(substitute(x, known) for x in each), constant(limit, Type.FLOAT))
        for each in (*shapes, *spaces)
    )
    needs = [each.usual for each in contract.requirements]
    return all_of([_when_met(contract, needs, known, ranges), *dict.fromkeys(small)])


def when_safe(contract: Contract, known: Mapping[Expr, Expr]) -> Expr:
    """No static check fails in the general version, whose integers have 64 bits everywhere."""
    if not contract.requirements:
        return TRUE
    if (ranges := _widest_ranges(contract, known, LIMITS["cpu"])) is None:
        return FALSE
    return _when_met(contract, [each.holds for each in contract.requirements], known, ranges)


def _free_sizes(known: Mapping[Expr, Expr]) -> list[Expr]:
    return sorted({leaf for value in known.values() for leaf in value.leaves}, key=repr)


def _volume(sizes: Iterable[Expr]) -> Expr:
    """As a float, which cannot wrap."""
    factors = (cast(each, Type.FLOAT) for each in sizes)
    return functools.reduce(Expr.__mul__, factors, constant(1.0))


def _widest_ranges(
    contract: Contract, known: Mapping[Expr, Expr], limit: int
) -> dict[Expr, Interval] | None:
    """Those of all leaves, while the free sizes are too small for any integer to pass `limit`."""
    for bits in reversed(range(limit.bit_length())):
        free = dict.fromkeys(_free_sizes(known), (0, 2**bits))
        ranges = {leaf: interval(value, free) for leaf, value in known.items()}
        for counter, extent in contract.extents:
            ranges[counter] = 0, max(interval(extent, ranges)[1] - 1, 0)
        if all(magnitude(value, ranges) <= limit for value in contract.integers):
            return ranges
    return None


def _when_met(
    contract: Contract,
    needs: Sequence[Expr],
    known: Mapping[Expr, Expr],
    ranges: Mapping[Expr, Interval],
) -> Expr:
    """`needs` has a condition for each requirement."""
    guards = [at_most(size, constant(int(ranges[size][1]))) for size in _free_sizes(known)]
    extents = [(counter, substitute(extent, known)) for counter, extent in contract.extents]
    for need, requirement in zip(needs, contract.requirements, strict=True):
        conditions = [substitute(each, known) for each in requirement.conditions]
        for part in conjuncts(substitute(need, known)):
            if not is_impossible([*conditions, negation(part)], ranges):
                guards.append(_at_its_worst(part, extents))
    return all_of(dict.fromkeys(guards))


def _at_its_worst(condition: Expr, extents: Sequence[tuple[Expr, Expr]]) -> Expr:
    """A condition without counters, under which `condition` holds in every iteration."""
    for counter, extent in reversed(extents):
        if counter not in condition.leaves:
            continue
        is_bound = condition.op == "is_nonnegative"
        if not is_bound or (slope := coefficient(condition.args[0], counter)) is None:
            return FALSE
        if is_surely_nonnegative(slope):
            condition = substitute(condition, {counter: ZERO})
        elif is_surely_nonnegative(-slope):
            condition = substitute(condition, {counter: extent - 1})
        else:
            return FALSE
    return condition if condition.is_invariant else FALSE
