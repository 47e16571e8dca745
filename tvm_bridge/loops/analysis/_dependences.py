"""Proves that no two iterations of a loop touch one element, where either stores to it.

Conditions are ignored, and so are the loops whose counters are not in an index. That leaves a later
stage free to load and store such an element outside them.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from tvm_bridge.loops._expressions import (
    ZERO,
    Expr,
    coefficient,
    counter,
    equal,
    is_surely_nonnegative,
    less,
    substitute,
)
from tvm_bridge.loops._statements import Block, Loop, Store, axes_of, blocks_of, operands
from tvm_bridge.loops.analysis._solver import is_impossible


@dataclasses.dataclass(frozen=True)
class _Access:
    """`axes` has the counters that the indices depend on, with their extents, outer ones first."""

    element: Expr
    is_store: bool
    axes: tuple[tuple[Expr, Expr], ...]


def shared_tensors(outermost: Loop, tested: Expr, fixed: Sequence[Expr] = ()) -> Iterator[str]:
    """The tensors through which iterations with different values of `tested` may be ordered.

    Both lie in one run of `outermost`, and agree on the counters in `fixed`.
    """
    accesses = list(dict.fromkeys(_accesses((outermost,), ())))
    for store in (access for access in accesses if access.is_store):
        for other in accesses:
            if other.element.tensor == store.element.tensor:
                varying = {x for x, _ in store.axes + other.axes if x not in fixed} | {tested}
                if not _never_meet(store, other, tested, varying):
                    yield store.element.tensor
                    break


def _accesses(block: Block, axes: tuple[tuple[Expr, Expr], ...]) -> Iterator[_Access]:
    for statement in block:
        elements = [(x, False) for value in operands(statement) for x in value.loads()]
        if isinstance(statement, Store) and not statement.atomic:
            elements.append((statement.element, True))
        for element, is_store in elements:
            used = set(element.leaves)
            for each, extent in reversed(axes):
                used |= extent.leaves if each in used else set()
            yield _Access(element, is_store, tuple(x for x in axes if x[0] in used))
        for inner in blocks_of(statement):
            yield from _accesses(inner, axes + axes_of(statement))


def _never_meet(first: _Access, second: _Access, tested: Expr, varying: set[Expr]) -> bool:
    indices = zip(first.element.args, second.element.args, strict=True)
    pairs = [(a, b) for a, b in indices if a.is_static and b.is_static]
    extents = [{x: y for x, y in each.axes if x in varying} for each in (first, second)]
    if any(_strides_apart(pair, extents, tested) for pair in pairs):
        return True
    primed = {each: counter(f"{each.data}'") for each in varying}
    same_element = [
        *(equal(a, substitute(b, primed)) for a, b in pairs),
        *(less(*axis) for axis in first.axes),
        *(substitute(less(*axis), primed) for axis in second.axes),
    ]
    orders = less(tested, primed[tested]), less(primed[tested], tested)
    return all(is_impossible([*same_element, order]) for order in orders)


def _strides_apart(
    pair: tuple[Expr, Expr], extents: Sequence[Mapping[Expr, Expr]], tested: Expr
) -> bool:
    """For flat indices such as `i * width + j`: a step of `tested` exceeds all that varies."""
    stride = coefficient(pair[0], tested)
    if stride is None or stride != coefficient(pair[1], tested):
        return False
    if any(not stride.leaves.isdisjoint(each) for each in extents):
        return False
    # A loop around an access has run at least once.
    positive = [x for x in extents[0].values() if x.op == "argument" and x in extents[1].values()]
    ranges = [
        _range(index - stride * tested, each, positive)
        for index, each in zip(pair, extents, strict=True)
    ]
    if ranges[0] is None or ranges[1] is None:
        return False
    spans = ranges[0][1] - ranges[1][0], ranges[1][1] - ranges[0][0]
    return not any(tested in span.leaves for span in spans) and any(
        all(is_surely_nonnegative(step - span - 1, positive) for span in spans)
        for step in (stride, -stride)
    )


def _range(
    value: Expr, extents: Mapping[Expr, Expr], positive: Sequence[Expr]
) -> tuple[Expr, Expr] | None:
    """The least and the greatest value as the counters in `extents` vary."""
    ends = []
    for sign in -1, 1:
        end = value
        for each, extent in reversed(list(extents.items())):
            if each not in end.leaves:
                continue
            slope = coefficient(end, each)
            if slope is None or not extent.is_static:
                return None
            if is_surely_nonnegative(slope * sign, positive):
                end = substitute(end, {each: extent - 1})
            elif is_surely_nonnegative(slope * -sign, positive):
                end = substitute(end, {each: ZERO})
            else:
                return None
        ends.append(end)
    return ends[0], ends[1]
