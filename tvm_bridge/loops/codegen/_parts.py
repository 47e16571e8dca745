"""Cuts a reduction into parts that run apart. Their results meet in the scratch tensor."""

import dataclasses
from collections.abc import Callable

from tvm_bridge.loops._expressions import (
    ONE,
    Expr,
    Type,
    constant,
    from_bits,
    load,
    maximum,
    minimum,
    to_bits,
)
from tvm_bridge.loops._statements import (
    SCRATCH,
    Axes,
    Block,
    Check,
    Nest,
    Statement,
    Store,
    as_loops,
    substitute_in,
    with_blocks,
    without,
)
from tvm_bridge.loops.analysis._reductions import restart
from tvm_bridge.loops.codegen._tiles import derived, flat_index, quotient

# From a nest, a part's number and the count of parts to the code of that part.
Cut = Callable[[Nest, Expr, Expr], Block]


class Scratch:
    """Hands out the words after the one for errors."""

    def __init__(self) -> None:
        self.words = 0

    def reserve(self, count: int = 1) -> Expr:
        """The index of the first."""
        self.words += count
        return constant(1 + self.words - count)


def word(index: Expr) -> Expr:
    return load(SCRATCH, Type.INT, [index])


def in_order(block: Block) -> Block:
    """With its nests as loops."""
    result: list[Statement] = []
    for original in block:
        each = with_blocks(original, in_order)
        result += as_loops(each.axes, each.body) if isinstance(each, Nest) else [each]
    return tuple(result)


def without_effects(block: Block) -> Block:
    return without(block, lambda statement: isinstance(statement, Store | Check))


def cut_anywhere(nest: Nest, part: Expr, parts: Expr) -> Block:
    """Between register tiles. So a dry nest keeps its stores, which have a say in those."""
    return (dataclasses.replace(nest, part=part, parts=parts),)


def cut_outermost(nest: Nest, part: Expr, parts: Expr) -> Block:
    """As loops."""
    (counter, extent), *inner = nest.axes
    length = quotient(maximum(extent, 0) + parts - 1, parts)
    body = as_loops(inner, without_effects(nest.body) if nest.is_dry else nest.body)
    body = substitute_in(body, {counter: part * length + counter})
    return as_loops([(counter, minimum(length, extent - part * length))], body)


@dataclasses.dataclass(frozen=True)
class Parts:
    """
    Attributes:
        rows: Those of a nest around the reduction. Each has its own parts.
        count: Of the parts of one row. It is at least 1.
        most: Bounds the parts of all rows together.
    """

    scratch: Scratch
    rows: Axes
    count: Expr
    most: int
    cut: Cut

    def split(self, nest: Nest, before: Block = ()) -> tuple[list[Nest], Block]:
        """Nests with an iteration for each part, and then the code that gives a row its totals.

        A part starts with `before`, which stores nothing.
        """
        part, other = (derived(nest.axes[0][0], role) for role in ("part", "other"))
        counters, extents = ([axis[i] for axis in self.rows] for i in range(2))
        state = [x for each in nest.accumulators for x in each.state]
        firsts = {each: self.scratch.reserve(self.most) for each in state}

        def place(local: Expr, number: Expr) -> Expr:
            return word(firsts[local] + flat_index([number, *counters], [ONE, *extents]))

        def merged(count: Expr) -> Block:
            body: Block = ()
            for each in nest.accumulators:
                twin = each.twin("other")
                values = [from_bits(place(x, other), x.type) for x in each.state]
                body += (*twin.take(values), *each.absorb(twin.state))
            return (
                (*restart(nest), Nest(((other, count),), body, nest.accumulators)) if state else ()
            )

        def for_each_part(*body: Statement) -> Nest:
            return Nest(((part, self.count), *self.rows), (*before, *body))

        first = self.cut(dataclasses.replace(nest, is_dry=nest.is_scan), part, self.count)
        saves = (Store(place(each, part), to_bits(each)) for each in state)
        nests = [for_each_part(*restart(nest), *first, *saves)]
        if nest.is_scan:
            nests.append(for_each_part(*merged(part), *self.cut(nest, part, self.count)))
        return nests, merged(self.count)
