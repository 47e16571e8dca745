"""A stable radix sort of words in the scratch tensor, as a GPU's kernels."""

import dataclasses

from tvm_bridge.loops._accumulators import Accumulator
from tvm_bridge.loops._expressions import (
    ZERO,
    Expr,
    Type,
    constant,
    counter,
    equal,
    less,
    local,
    low_bits,
    select,
    shifted,
    wide,
)
from tvm_bridge.loops._statements import Assign, If, Loop, Nest, Store
from tvm_bridge.loops.codegen._parts import Parts, Scratch, cut_anywhere, word
from tvm_bridge.loops.codegen._tiles import quotient, tile_count

# Below a word's key is its place in the list, before sorting.
PLACE_BITS = 20
CAPACITY = 2**PLACE_BITS

# One word counts the keys with each of three digits. Those with the fourth are the rest.
_DIGIT_BITS, _COUNT_BITS, _COUNTED = 2, PLACE_BITS + 1, 3
_MOST_PASSES = 22
_FOR_PART, _TEAM = 1024, 256


def sort(scratch: Scratch, first: Expr, count: Expr, largest: Expr) -> Loop:
    """Passes come in pairs: to a second list, `CAPACITY` words after the `first`, and back."""
    turn, place = counter("turn_0"), counter("place_0")
    key, digit, counts, starts = (
        local(f"{x}_s", Type.INT) for x in ("key", "digit", "counts", "starts")
    )
    pair = quotient(turn, constant(2))
    source = (turn - pair * 2) * CAPACITY

    def count_of(fields: Expr, index: Expr) -> Expr:
        return low_bits(shifted(fields, index * _COUNT_BITS), _COUNT_BITS)

    def total(fields: Expr, digits: int = _COUNTED) -> Expr:
        return sum((count_of(fields, constant(i)) for i in range(digits)), ZERO)

    last_start, unit = local("last_start_s", Type.INT), ZERO
    for i in range(_COUNTED):
        unit = select(equal(digit, constant(i)), constant(2 ** (i * _COUNT_BITS)), unit)
    target = select(
        less(digit, constant(_COUNTED)),
        count_of(starts + counts, digit),
        last_start + place - total(counts),
    )
    body = (
        Assign(key, word(first + source + place)),
        Assign(digit, low_bits(shifted(key, turn * _DIGIT_BITS + PLACE_BITS), _DIGIT_BITS)),
        Store(word(first + CAPACITY - source + target), key),
        Assign(counts, counts + unit),
    )
    scan = Nest(((place, count),), body, (Accumulator("add", (counts,)),), is_scan=True)
    parts = Parts(scratch, (), tile_count(count, _FOR_PART), CAPACITY // _FOR_PART, cut_anywhere)
    (counting, moving), find_totals = parts.split(scan)
    find_starts = (
        *find_totals,
        Assign(
            starts,
            sum((total(counts, i) * 2 ** (i * _COUNT_BITS) for i in range(1, _COUNTED)), ZERO),
        ),
        Assign(last_start, total(counts)),
    )
    kernels = (
        dataclasses.replace(counting, team=_TEAM),
        dataclasses.replace(moving, body=(*find_starts, *moving.body), team=_TEAM),
    )
    has_digits = less(ZERO, shifted(wide(largest), pair * (2 * _DIGIT_BITS)))
    return Loop(turn, constant(_MOST_PASSES), (If(has_digits, kernels),))
