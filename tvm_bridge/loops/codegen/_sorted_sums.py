"""A scatter's sum of rows, in the order of its iterations.

Those are sorted by the row that they add to. A thread then adds up one column along a piece of that
list, in float64. A row belongs to the piece where it starts, and later ones leave it their totals.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from tvm_bridge.loops._accumulators import Accumulator, neutral
from tvm_bridge.loops._expressions import (
    FALSE,
    ONE,
    ZERO,
    Expr,
    Type,
    all_of,
    apply,
    at_most,
    cast,
    constant,
    counter,
    either,
    equal,
    from_bits,
    less,
    local,
    maximum,
    minimum,
    negation,
    select,
    size,
    to_bits,
    wide,
)
from tvm_bridge.loops._statements import (
    Assign,
    Block,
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
)
from tvm_bridge.loops.codegen._columns import with_one_column
from tvm_bridge.loops.codegen._parts import Parts, Scratch, cut_anywhere, in_order, word
from tvm_bridge.loops.codegen._tiles import flat_index, iterations, quotient, tile_count

# A key is a row's number, and below that the iteration's within its chunk.
_PLACE_BITS, _DIGIT_BITS = 20, 2
_CHUNK, _MOST_PASSES = 2**_PLACE_BITS, 22
_LEAST_FOR_PART, _MOST_PARTS, _TEAM = 4096, 1024, 256
_LEAST_FOR_PIECE, _MOST_PIECES, _MOST_TOTALS = 32, 8192, 2**19

_CHUNK_NUMBER, _PLACE, _PIECE = map(counter, ("chunk_0", "place_0", "piece_0"))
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
    def __init__(self, nest: Nest, columns: set[Expr], scratch: Scratch) -> None:
        self._scratch, self._columns = scratch, columns
        self._down = tuple(x for x in nest.axes if x[0] not in columns)
        self._body = as_loops((x for x in nest.axes if x[0] in columns), in_order(nest.body))
        self._across = tuple(x for each in walk(self._body) for x in axes_of(each))
        (self._element,) = stores_in(nest.body)
        self._keys, self._totals = scratch.reserve(2 * _CHUNK), scratch.reserve(_MOST_TOTALS)
        self._iterations, self._first = iterations(self._down), wide(_CHUNK_NUMBER) * _CHUNK
        self._count = minimum(self._iterations - self._first, _CHUNK)

        room = quotient(constant(_MOST_TOTALS), maximum(iterations(self._across), 1)) + 1
        length = _ceiling(minimum(self._iterations, _CHUNK), minimum(room, _MOST_PIECES))
        self._length = maximum(length, _LEAST_FOR_PIECE)
        self._pieces = _ceiling(self._count, self._length)

    def code(self) -> Loop:
        rows, keying = self._keying()
        body = keying, self._sort(rows), self._leave_totals(), self._add_rows()
        chunks = tile_count(self._iterations, _CHUNK)
        return Loop(_CHUNK_NUMBER, chunks, body, is_planned=True)

    def _iteration(self, place: Expr, body: Block) -> Block:
        number, steps = local("number_s", Type.INT), []
        own = {axis: local(f"{axis.data}_s", Type.INT) for axis, _ in self._down}
        for axis, extent in self._down[:0:-1]:
            rest = quotient(number, extent)
            steps += [Assign(own[axis], number - rest * extent), Assign(number, rest)]
        first, last = (
            Assign(number, self._first + place),
            Assign(own[self._down[0][0]], number),
        )
        return (first, *steps, last, *substitute_in(body, own))

    def _keying(self) -> tuple[Expr, Nest]:
        """Also the count of rows, which is the row of an iteration that adds to none."""
        element = self._element
        dims = [i for i, x in enumerate(element.args) if x.leaves.isdisjoint(self._columns)]
        indices, lengths = [element.args[i] for i in dims], [size(element.tensor, i) for i in dims]
        rows = math.prod(lengths, start=ONE)
        inside = all_of([*(at_most(ZERO, x) for x in indices), *map(less, indices, lengths)])
        found = guarded(inside, [Assign(_ROW, flat_index(indices, lengths))])
        body = with_stores(with_one_column(self._body, self._columns), lambda _: found)
        keep = Store(word(self._keys + _PLACE), _ROW * _CHUNK + _PLACE)
        return rows, Nest(
            ((_PLACE, self._count),), (Assign(_ROW, rows), *self._iteration(_PLACE, body), keep)
        )

    def _sort(self, rows: Expr) -> Loop:
        """By digits, from the lowest. Passes come in pairs, to a second list and back."""
        turn, digit, key = counter("turn_0"), counter("digit_0"), local("key_s", Type.INT)
        pair, placed = quotient(turn, constant(2)), local("placed_s", Type.INT)
        source = (turn - pair * 2) * _CHUNK
        own = _low_bits(_shifted(key, turn * _DIGIT_BITS + _PLACE_BITS), _DIGIT_BITS)
        move = Store(word(self._keys + _CHUNK - source + placed), key), Assign(placed, placed + 1)
        body = Assign(key, word(self._keys + source + _PLACE)), If(equal(own, digit), move)
        axes = (digit, constant(2**_DIGIT_BITS)), (_PLACE, self._count)
        scan = Nest(axes, body, (Accumulator("add", (placed,)),), is_scan=True)
        count = minimum(tile_count(self._count * 2**_DIGIT_BITS, _LEAST_FOR_PART), _MOST_PARTS)
        nests, _ = Parts(self._scratch, (), count, _MOST_PARTS, cut_anywhere).split(scan)
        kernels = tuple(dataclasses.replace(each, team=_TEAM) for each in nests)
        has_digits = less(ZERO, _shifted(wide(rows), pair * (2 * _DIGIT_BITS)))
        return Loop(turn, constant(_MOST_PASSES), (If(has_digits, kernels),))

    def _row_at(self, place: Expr) -> Expr:
        return _shifted(word(self._keys + place), constant(_PLACE_BITS))

    def _total_of(self, piece: Expr) -> Expr:
        """What a piece leaves to an earlier one."""
        counters, extents = zip(*self._across, strict=True)
        return word(self._totals + flat_index([piece - 1, *counters], [ONE, *extents]))

    def _extent_of(self, piece: Expr) -> Expr:
        return minimum(self._length, self._count - piece * self._length)

    def _add_term(self, place: Expr, after: Block = ()) -> Block:
        """`after` takes the store's place, and so has its locals."""
        body = with_stores(
            tuple(_for_one_thread(self._body)),
            lambda store: (Assign(_TOTAL, _TOTAL + cast(store.value, _TOTAL.type)), *after),
        )
        return self._iteration(_low_bits(word(self._keys + place), _PLACE_BITS), body)

    def _while_in_row(
        self, step: Expr, most: Expr, place: Expr, body: Sequence[Statement]
    ) -> Block:
        test = Assign(_IS_OVER, negation(equal(self._row_at(place), _ROW)))
        loop = Loop(step, most, (test, If(negation(_IS_OVER), tuple(body))), until=_IS_OVER)
        return Assign(_IS_OVER, FALSE), loop

    def _leave_totals(self) -> Nest:
        piece, step = _PIECE + 1, counter("step_0")
        place = piece * self._length + step
        body = (
            Assign(_ROW, self._row_at(piece * self._length - 1)),
            Assign(_TOTAL, _NOTHING),
            *self._while_in_row(step, self._extent_of(piece), place, self._add_term(place)),
            Store(self._total_of(piece), to_bits(_TOTAL)),
        )
        return Nest(((_PIECE, self._pieces - 1), *self._across), body)

    def _add_rows(self) -> Nest:
        step, ahead, foreign = counter("step_0"), counter("ahead_0"), local("foreign_s", Type.INT)
        first, later, element = _PIECE * self._length, _PIECE + 1 + ahead, self._element
        is_last = equal(step + 1, self._extent_of(_PIECE))
        take = Assign(_TOTAL, _TOTAL + from_bits(self._total_of(later), _TOTAL.type))
        gather = self._while_in_row(ahead, self._pieces - _PIECE - 1, later * self._length, [take])
        finish = (
            If(is_last, gather),
            Store(element, cast(cast(element, _TOTAL.type) + _TOTAL, element.type)),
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
        return Nest(((_PIECE, self._pieces), *self._across), body)


def _for_one_thread(block: Block) -> Iterator[Statement]:
    """Without its loops, whose counters the thread has."""
    for each in block:
        if isinstance(each, Loop):
            yield from _for_one_thread(each.body)
        else:
            yield with_blocks(each, _for_one_thread)


def _ceiling(value: Expr, divisor: Expr) -> Expr:
    return quotient(value + divisor - 1, divisor)


def _shifted(value: Expr, bits: Expr) -> Expr:
    return apply("shift_right", Type.INT, value, bits)


def _low_bits(value: Expr, bits: int) -> Expr:
    return apply("bit_and", Type.INT, value, constant(2**bits - 1))
