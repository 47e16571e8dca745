"""Code that a team of threads runs together: a block, or a part of one.

They share out the iterations of each nest, and between nests all have the same locals. Totals meet
in shared memory in a fixed order, with no instruction that depends on the width of a warp.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from tvm_bridge.loops._accumulators import Accumulator
from tvm_bridge.loops._expressions import (
    ONE,
    ZERO,
    Expr,
    Type,
    all_of,
    constant,
    counter,
    equal,
    from_bits,
    less,
    load,
    minimum,
    to_bits,
    wide,
)
from tvm_bridge.loops._liveness import live_inside, locals_assigned, locals_read, with_live_locals
from tvm_bridge.loops._statements import (
    Allocate,
    Assign,
    Barrier,
    Block,
    Define,
    If,
    Loop,
    Nest,
    Statement,
    Store,
    atomics_in,
    blocks_of,
    contains,
    guarded,
    loads_in,
    operands,
    stores_in,
    substitute_in,
    temporary,
    walk,
    with_blocks,
)
from tvm_bridge.loops.analysis._endless import REPORT
from tvm_bridge.loops.codegen._gpu_tile import RegisterTiles
from tvm_bridge.loops.codegen._gpu_tiling import WARP, shared_tile
from tvm_bridge.loops.codegen._parts import in_order, without_effects
from tvm_bridge.loops.codegen._registers import unroll
from tvm_bridge.loops.codegen._tiles import (
    derived,
    ordered_axes,
    quotient,
    split_number,
    tile_count,
)
from tvm_bridge.loops.codegen._wide_sums import widened

# Within its team, and within the block.
THREAD, TEAM = counter("thread"), counter("team")
IS_FIRST = equal(THREAD, ZERO)

_PASSED = temporary("", "passed", "int64")


def runs_in_step(nest: Nest) -> bool:
    """Whether all its iterations meet the same barriers, so that their teams can share a block."""
    around = [x for x in walk(nest.body) if contains([x], Nest)]
    return (
        not atomics_in(nest.body)
        and all(each.is_invariant for x in around for each in operands(x))
        and all(x.parts == ONE for x in around if isinstance(x, Nest))
    )


def only_if(condition: Expr, code: Block) -> Iterator[Statement]:
    """Otherwise a team only passes the barriers."""

    def is_for_all(statement: Statement) -> bool:
        return isinstance(statement, Define) or contains([statement], Barrier)

    for is_kept, run in itertools.groupby(code, is_for_all):
        if is_kept:
            for each in run:
                yield with_blocks(each, functools.partial(only_if, condition))
                # Without it, PoCL joins the conditions on both sides, and takes them as uniform.
                yield from [Barrier()] * bool(blocks_of(each))
        else:
            yield If(condition, tuple(run))


class Team:
    def __init__(self, tiles: RegisterTiles, threads: int, teams: int = 1) -> None:
        self._tiles, self._threads, self._teams = tiles, threads, teams
        # The first thread of the team for each group adds up its totals, and then all add those.
        self._group = min(threads, 8) if threads <= WARP else 16
        self._arrays: dict[str, int] = {}
        self._stored: set[str] = set()

    def code(self, block: Block, live: set[Expr]) -> tuple[Block, Block]:
        """The arrays that it needs, and the code. `live` has the locals that are read after it."""
        self._stored = {element.tensor for element in stores_in(block)}
        body = tuple(self._together(block, live))
        return tuple(itertools.starmap(Allocate, self._arrays.items())), body

    def _together(self, block: Block, live: set[Expr]) -> Iterator[Statement]:
        """Each step that uses a stored tensor ends with a barrier."""
        steps = with_live_locals(block, live)
        for has_nests, run in itertools.groupby(steps, lambda step: contains(step[:1], Nest)):
            if not has_nests:
                statements, lives = zip(*run, strict=True)
                yield from self._in_order(statements, lives[-1])
                continue
            for statement, after in run:
                if isinstance(statement, Nest):
                    yield from self._shared_out(statement)
                    continue
                inside = live_inside(statement, after) | locals_read(statement)
                control = with_blocks(statement, lambda x: self._together(x, inside))  # noqa: B023
                if isinstance(control, If) and control.condition.has_load:
                    decision = self._tiles.registers.new_local("decision", Type.BOOL)
                    yield from self._in_order((Assign(decision, control.condition),), {decision})
                    control = If(decision, control.body, control.orelse)
                yield control

    def _in_order(self, run: Block, live: set[Expr]) -> Block:
        loads = loads_in(run)
        if not stores_in(run) and REPORT not in loads:
            is_contested = any(element.tensor in self._stored for element in loads)
            return (*run, Barrier()) if is_contested else run
        passed = sorted(locals_assigned(run) & live, key=repr)
        words = [self._word(_PASSED, constant(i), len(passed)) for i in range(len(passed))]
        first = If(IS_FIRST, (*run, *map(Store, words, map(to_bits, passed))))
        rest = [Assign(x, from_bits(y, x.type)) for x, y in zip(passed, words, strict=True)]
        return (first, Barrier(), *rest, Barrier()) if passed else (first, Barrier())

    def _shared_out(self, nest: Nest) -> Block:
        tiles, threads, accumulators = self._tiles, self._threads, nest.accumulators
        has_products = any(each.is_float_product for each in accumulators)
        keeps_order = nest.is_scan or has_products or any(x.state[1:] for x in accumulators)
        axes = nest.axes if keeps_order else ordered_axes(nest, tiles.hints)
        body = in_order(nest.body)
        per_thread, skipped = {axis: 1 for axis, _ in axes}, 0
        if tiles.is_fast and tiles.hints.vectorize is not False:
            body = unroll(body)
            counts, skipped = shared_tile(
                dataclasses.replace(nest, axes=axes, body=body), threads, tiles.program
            )
            per_thread |= counts
        *outer, (last, extent) = axes
        axes, body = (*outer, (last, extent + skipped)), substitute_in(body, {last: last - skipped})

        body = without_effects(body) if nest.is_dry else body
        is_scan = nest.is_scan and not nest.is_dry

        # An item is one register tile, and a turn is an item for each thread.
        lengths = [wide(extent) if outer else extent for _, extent in axes]
        digits = [
            (derived(axis, "place"), tile_count(length, per_thread[axis]))
            for (axis, _), length in zip(axes, lengths, strict=True)
        ]
        items = math.prod((count for _, count in digits[1:]), start=digits[0][1])
        all_turns = tile_count(items, threads)
        most = all_turns if nest.parts == ONE else quotient(all_turns + nest.parts - 1, nest.parts)
        first, turn, item = most * nest.part, derived(last, "turn"), derived(last, "item")
        turns = most if nest.parts == ONE else minimum(most, all_turns - first)
        number = (first + turn) * threads + THREAD
        if has_products and not is_scan:
            number = first * threads + turns * THREAD + turn

        def tile(code: Block) -> Block:
            firsts = [x * per_thread[y] for (x, _), (y, _) in zip(digits, axes, strict=True)]
            work = tiles.code(axes, firsts, per_thread, code, in_order=True, skipped=skipped)
            return guarded(less(item, items), [*split_number(item, digits), *work])

        carried = {x: x.twin("carried") for x in accumulators if is_scan or x.is_float_sum}
        step = [Define(item, number), *(x for each in carried for x in each.restart())]
        if is_scan:
            step += tile(without_effects(body))
            step += (x for pair in carried.items() for x in self._scan(*pair))
            step += tile(body)
        else:
            step += (
                *tile(body),
                *(x for own, twin in carried.items() for x in twin.absorb(own.state)),
            )
        sums = {twin.state[0] for twin in carried.values() if twin.is_float_sum}
        code = [
            *(x for own, twin in carried.items() for x in twin.take(own.state)),
            *widened(tiles.program, Loop(turn, turns, tuple(step)), sums),
            *(x for own, twin in carried.items() for x in own.take(twin.state)),
        ]
        turns_taken = guarded(all_of(less(ZERO, extent) for _, extent in nest.axes), code)
        if is_scan or not accumulators:
            return (*turns_taken, Barrier())
        return (*turns_taken, *(x for each in accumulators for x in self._total(each)))

    def _total(self, own: Accumulator, before: Accumulator | None = None) -> Block:
        """Gives each thread the total of all. With `before`, also that of the threads before it.

        A group's slots are followed by one for its total, which also spreads them over the banks.
        """
        size, groups = self._group, self._threads // self._group
        member, group = counter("member"), counter("group")
        own_group, other = quotient(THREAD, constant(size)), own.twin("other")

        def slots(index: Expr) -> list[Expr]:
            names = (temporary("", f"totals{i}", "int64") for i in range(len(own.state)))
            return [self._word(name, index, groups * (size + 1)) for name in names]

        def put(index: Expr) -> Block:
            return tuple(map(Store, slots(index), map(to_bits, own.state)))

        def get(index: Expr) -> Block:
            return other.take(list(map(from_bits, slots(index), (x.type for x in own.state))))

        def if_scan(code: Block) -> Block:
            return code if before else ()

        slot = THREAD * (size + 1) + member
        in_group = Loop(
            member, constant(size), (*get(slot), *if_scan(put(slot)), *own.absorb(other.state))
        )
        by_leader = *own.restart(), in_group, *put(THREAD * (size + 1) + size)
        note = guarded(equal(group, own_group), before.take(own.state)) if before else ()
        of_groups = *note, *get(group * (size + 1) + size), *own.absorb(other.state)
        return (
            *put(THREAD + own_group),
            Barrier(),
            If(less(THREAD, constant(groups)), by_leader),
            Barrier(),
            *own.restart(),
            Loop(group, constant(groups), of_groups),
            *((*get(THREAD + own_group), *before.absorb(other.state)) if before else ()),
        )

    def _scan(self, own: Accumulator, carried: Accumulator) -> Block:
        """From each thread's total of this turn to that of all the iterations before its own."""
        before = own.twin("before")
        return (
            *before.restart(),
            *self._total(own, before),
            *before.absorb(carried.state),
            *carried.absorb(own.state),
            *own.take(before.state),
        )

    def _word(self, array: str, index: Expr, length: int) -> Expr:
        self._arrays[array] = max(length * self._teams, self._arrays.get(array, 0))
        return load(array, Type.INT, [index + TEAM * length if self._teams > 1 else index])
