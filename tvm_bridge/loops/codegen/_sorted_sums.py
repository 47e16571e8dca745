"""A scatter's sum of rows, in the order of its iterations.

Those are sorted by the row that they add to. A thread then adds up a few columns along a piece of
that list, in float64. A row belongs to the piece where it starts, and later ones leave it totals.
"""

import math
from collections.abc import Iterator, Sequence

from tvm_bridge.loops._accumulators import neutral
from tvm_bridge.loops._expressions import (
    FALSE,
    ONE,
    ZERO,
    Expr,
    Type,
    all_of,
    at_most,
    cast,
    constant,
    counter,
    either,
    equal,
    from_bits,
    less,
    local,
    low_bits,
    maximum,
    minimum,
    negation,
    select,
    shifted,
    size,
    to_bits,
    wide,
)
from tvm_bridge.loops._liveness import locals_assigned
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    Check,
    If,
    Loop,
    Nest,
    Statement,
    Store,
    as_loops,
    axes_of,
    guarded,
    stores_in,
    substitute_in,
    walk,
    with_blocks,
    with_stores,
    without,
)
from tvm_bridge.loops.analysis._updates import affected_by, with_deciders
from tvm_bridge.loops.codegen._columns import with_one_column
from tvm_bridge.loops.codegen._parts import Scratch, in_order, word
from tvm_bridge.loops.codegen._registers import Registers
from tvm_bridge.loops.codegen._sort import CAPACITY, PLACE_BITS, sort
from tvm_bridge.loops.codegen._tiles import flat_index, iterations, quotient, tile_count

# Columns of one thread, whose loads are in flight together.
_LANES = 4
_LEAST_FOR_PIECE, _MOST_PIECES, _MOST_TOTALS = 32, 8192, 2**20

_CHUNK_NUMBER, _PLACE, _PIECE = map(counter, ("chunk_0", "place_0", "piece_0"))
# A lane for which this is past the last column repeats that one, and stores nothing.
_OWN_COLUMN = counter("own_column_0")
_ROW, _IS_OVER = local("row_s", Type.INT), local("is_over_s", Type.BOOL)
_TOTAL, _NOTHING = local("total_s", Type.FLOAT64), neutral("add", Type.FLOAT64)


def can_sort(nest: Nest, columns: set[Expr]) -> bool:
    """Whether it has columns and one store, and a thread can run an iteration for one column."""
    inner = [x for x in walk(nest.body) if axes_of(x)]
    return (
        bool(columns)
        and len(stores_in(nest.body)) == 1
        and not nest.accumulators
        and any(axis not in columns for axis, _ in nest.axes)
        and all(axis in columns for each in inner for axis, _ in axes_of(each))
        and not any(isinstance(x, Loop) and (x.carried or x.until) for x in inner)
        and all(y.is_static and y.is_invariant for x in (nest, *inner) for _, y in axes_of(x))
    )


class SortedSum:
    def __init__(
        self, nest: Nest, columns: set[Expr], scratch: Scratch, registers: Registers
    ) -> None:
        self._scratch, self._columns, self._registers = scratch, columns, registers
        self._down = tuple(x for x in nest.axes if x[0] not in columns)
        self._body = as_loops((x for x in nest.axes if x[0] in columns), in_order(nest.body))
        (self._element,) = stores_in(nest.body)
        # An empty loop has a thread too, for the checks in the loops around it.
        axes = [(x, maximum(y, 1)) for each in walk(self._body) for x, y in axes_of(each)]
        self._across = tuple(
            x for index in self._element.args for x in axes if x[0] in index.leaves
        )
        self._keys, self._totals = scratch.reserve(2 * CAPACITY), scratch.reserve(_MOST_TOTALS)
        self._iterations, self._first = iterations(self._down), wide(_CHUNK_NUMBER) * CAPACITY
        self._count = minimum(self._iterations - self._first, CAPACITY)

        room = quotient(constant(_MOST_TOTALS), iterations(self._across)) + 1
        length = _ceiling(minimum(self._iterations, CAPACITY), minimum(room, _MOST_PIECES))
        self._length = maximum(length, _LEAST_FOR_PIECE)
        self._pieces = _ceiling(self._count, self._length)

    def code(self) -> Loop:
        rows, keying = self._keying()
        body = (
            keying,
            sort(self._scratch, self._keys, self._count, rows),
            self._leave_totals(),
            self._add_rows(),
        )
        chunks = tile_count(self._iterations, CAPACITY)
        return Loop(_CHUNK_NUMBER, chunks, body, is_planned=True)

    def _iteration(self, place: Expr, body: Block) -> Block:
        number, steps = local("number_s", Type.INT), []
        own = {axis: local(f"{axis.data}_s", Type.INT) for axis, _ in self._down}
        for axis, extent in self._down[:0:-1]:
            rest = quotient(number, extent)
            steps += [Assign(own[axis], number - rest * extent), Assign(number, rest)]
        steps.append(Assign(own[self._down[0][0]], number))
        return (Assign(number, self._first + place), *steps, *substitute_in(body, own))

    def _keying(self) -> tuple[Expr, Nest]:
        """Also the count of rows, which is the row of an iteration that adds to none."""
        element = self._element
        dims = [i for i, x in enumerate(element.args) if x.leaves.isdisjoint(self._columns)]
        indices, lengths = [element.args[i] for i in dims], [size(element.tensor, i) for i in dims]
        rows = math.prod(lengths, start=ONE)
        inside = all_of([*(at_most(ZERO, x) for x in indices), *map(less, indices, lengths)])
        found = guarded(inside, [Assign(_ROW, flat_index(indices, lengths))])
        body = with_stores(with_one_column(self._body, self._columns), lambda _: found)
        keep = Store(word(self._keys + _PLACE), _ROW * CAPACITY + _PLACE)
        body = Assign(_ROW, rows), *self._iteration(_PLACE, body), keep
        return rows, Nest(((_PLACE, self._count),), body)

    def _row_at(self, place: Expr) -> Expr:
        return shifted(word(self._keys + place), PLACE_BITS)

    def _total_of(self, piece: Expr) -> Expr:
        """What a piece leaves to an earlier one."""
        counters, extents = zip(*self._across, strict=True)
        return word(self._totals + flat_index([piece - 1, *counters], [ONE, *extents]))

    def _extent_of(self, piece: Expr) -> Expr:
        return minimum(self._length, self._count - piece * self._length)

    def _add_term(self, place: Expr, after: Block = ()) -> Block:
        """`after` takes the store's place, and so has its locals."""
        body = with_stores(
            _for_one_thread(self._body, self._columns),
            lambda store: (Assign(_TOTAL, _TOTAL + cast(store.value, _TOTAL.type)), *after),
        )
        return self._iteration(low_bits(word(self._keys + place), PLACE_BITS), body)

    def _while_in_row(
        self, step: Expr, most: Expr, place: Expr, body: Sequence[Statement]
    ) -> Block:
        test = Assign(_IS_OVER, negation(equal(self._row_at(place), _ROW)))
        loop = Loop(step, most, (test, If(negation(_IS_OVER), tuple(body))), until=_IS_OVER)
        return Assign(_IS_OVER, FALSE), loop

    def _store(self, store: Store) -> If:
        return If(less(_OWN_COLUMN, self._across[-1][1]), (store,))

    def _in_lanes(self, pieces: Expr, body: Block) -> Nest:
        *outer, (column, extent) = self._across
        stride = tile_count(extent, _LANES)
        owns = [column + stride * i for i in range(_LANES)]
        lanes = [
            {_OWN_COLUMN: x, column: x if x == column else minimum(x, extent - 1)} for x in owns
        ]
        shared = locals_assigned(body) - affected_by([column, _TOTAL], body)
        body = self._registers.jam(body, lanes, for_vectors=False, shared=shared)
        return Nest(((_PIECE, pieces), *outer, (column, stride)), body)

    def _leave_totals(self) -> Nest:
        piece, step = _PIECE + 1, counter("step_0")
        place = piece * self._length + step
        body = (
            Assign(_ROW, self._row_at(piece * self._length - 1)),
            Assign(_TOTAL, _NOTHING),
            *self._while_in_row(step, self._extent_of(piece), place, self._add_term(place)),
            self._store(Store(self._total_of(piece), to_bits(_TOTAL))),
        )
        return self._in_lanes(self._pieces - 1, body)

    def _add_rows(self) -> Nest:
        step, ahead, foreign = counter("step_0"), counter("ahead_0"), local("foreign_s", Type.INT)
        first, later, element = _PIECE * self._length, _PIECE + 1 + ahead, self._element
        is_last = equal(step + 1, self._extent_of(_PIECE))
        take = Assign(_TOTAL, _TOTAL + from_bits(self._total_of(later), _TOTAL.type))
        gather = self._while_in_row(ahead, self._pieces - _PIECE - 1, later * self._length, [take])
        finish = (
            If(is_last, gather),
            Assign(_TOTAL, cast(element, _TOTAL.type) + _TOTAL),
            self._store(Store(element, cast(_TOTAL, element.type))),
            Assign(_TOTAL, _NOTHING),
        )
        ends_row = either(is_last, negation(equal(self._row_at(first + step + 1), _ROW)))
        add = self._add_term(first + step, (If(ends_row, finish),))
        visit = Assign(_ROW, self._row_at(first + step)), If(negation(equal(_ROW, foreign)), add)
        body = (
            Assign(foreign, select(less(ZERO, _PIECE), self._row_at(first - 1), constant(-1))),
            Assign(_TOTAL, _NOTHING),
            Loop(step, self._extent_of(_PIECE), visit),
        )
        return self._in_lanes(self._pieces, body)


def _for_one_thread(block: Block, columns: set[Expr]) -> Block:
    """Without its loops, and the checks that passed or failed when the keys were made."""

    def flat(inner: Block) -> Iterator[Statement]:
        for each in inner:
            if isinstance(each, Loop):
                yield from guarded(less(ZERO, each.extent), flat(each.body))
            else:
                yield with_blocks(each, flat)

    block = tuple(flat(block))
    moving = affected_by(columns, block)
    needed = {
        x
        for x, deciders in with_deciders(block)
        if isinstance(x, Check) and not moving.isdisjoint(deciders | x.holds.leaves)
    }
    return without(block, lambda x: isinstance(x, Check) and x not in needed)


def _ceiling(value: Expr, divisor: Expr) -> Expr:
    return quotient(value + divisor - 1, divisor)
