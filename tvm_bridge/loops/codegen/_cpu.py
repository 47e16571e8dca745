"""The CPU's schedule: tiles for the threads, and a contiguous loop for LLVM to vectorise."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial

from tvm_bridge.loops._expressions import ONE, Expr, Type, all_of, apply, at_most, constant, less
from tvm_bridge.loops._statements import (
    Axes,
    Block,
    Define,
    Loop,
    Nest,
    Program,
    Statement,
    as_loops,
    contains,
    guarded,
    loads_in,
    walk,
    with_blocks,
)
from tvm_bridge.loops.codegen._cpu_reductions import ReductionPlanner, in_arrays
from tvm_bridge.loops.codegen._parts import Scratch
from tvm_bridge.loops.codegen._previous import with_previous_in_locals
from tvm_bridge.loops.codegen._registers import Registers, unroll
from tvm_bridge.loops.codegen._tiles import (
    by_axis,
    derived,
    is_contiguous,
    lanes_of,
    ordered_axes,
    split_number,
    tile_count,
)
from tvm_bridge.loops.codegen._wide_sums import with_wide_sums
from tvm_bridge.loops.frontend._hints import Hints

# For the last axes. A task then repays the divisions that find its place.
_TILE = (8, 4096)
# Of an iteration with loops of its own, which is long enough without neighbours.
_TILE_WITH_LOOPS = (1, 64)
_LANES = 16


def schedule_for_cpu(program: Program, hints: Hints, *, is_fast: bool) -> Program:
    registers, scratch = Registers(program), Scratch()

    def visit(block: Block, is_repeated: bool) -> Block:
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Nest) and not statement.accumulators:
                result += _schedule_nest(statement, hints, registers, is_fast, is_repeated)
            elif not isinstance(statement, Nest):
                inside = is_repeated or isinstance(statement, Loop)
                result.append(with_blocks(statement, partial(visit, is_repeated=inside)))
            else:
                result.append(statement)
        return tuple(result)

    def with_lanes(block: Block) -> Iterator[Statement]:
        for each in block:
            yield from (
                in_arrays(program, each)
                if isinstance(each, Nest)
                else [with_blocks(each, with_lanes)]
            )

    planner = ReductionPlanner(program, hints, scratch)
    body = registers.promote(with_previous_in_locals(program.body, registers))
    body = tuple(planner.in_parts(body, set()))
    if hints.vectorize is not False:
        body = tuple(planner.in_lanes(body, set()))
    body = tuple(with_lanes(visit(with_wide_sums(program, body), False)))
    return dataclasses.replace(program, body=body, scratch_words=scratch.words)


def _schedule_nest(
    nest: Nest, hints: Hints, registers: Registers, is_fast: bool, is_repeated: bool
) -> Block:
    axes = ordered_axes(nest, hints)
    body = unroll(nest.body) if is_fast else nest.body
    has_loops, is_long = contains(body, Loop), nest.team or contains(body, Nest)
    # Waking the threads would take longer than one plain loop.
    if is_repeated and len(axes) == 1 and not has_loops and not hints.parallel:
        return as_loops(axes, body)

    per_thread = dict.fromkeys((axis for axis, _ in axes), 1)
    if is_fast and hints.per_thread and not is_long:
        per_thread |= by_axis(nest, hints.per_thread)
    elif (
        is_fast and hints.vectorize is not False and not is_long and _needs_lanes(body, axes[-1][0])
    ):
        per_thread[axes[-1][0]] = _LANES
    usual = None if is_long else _TILE_WITH_LOOPS if has_loops else _TILE
    tiles = (
        per_thread
        | by_axis(Nest(axes, ()), usual)
        | by_axis(nest, None if nest.team else hints.tile)
    )
    per_thread = {axis: math.gcd(count, tiles[axis]) for axis, count in per_thread.items()}

    task = derived(axes[0][0], "task")
    digits = [(derived(axis, "tile"), tile_count(extent, tiles[axis])) for axis, extent in axes]
    steps, firsts = [], []
    for (axis, extent), (number, _) in zip(axes, digits, strict=True):
        step, origin = derived(axis, "step"), number * tiles[axis]
        length = _at_most(extent - origin, tiles[axis])
        steps.append((step, tile_count(length, per_thread[axis])))
        firsts.append(origin + step * per_thread[axis])
    work = as_loops(steps, _register_tile(axes, firsts, per_thread, body, registers))
    tasks = math.prod((count for _, count in digits), start=ONE)
    loop = Loop(task, tasks, (*split_number(task, digits), *work), is_parallel=True)
    return guarded(all_of(less(constant(0), extent) for _, extent in axes), [loop])


def _needs_lanes(body: Block, axis: Expr) -> bool:
    """LLVM vectorises only innermost loops. So lanes of an outer one are spelt out inside it."""
    loops = [statement for statement in walk(body) if isinstance(statement, Loop)]
    is_in_step = all(
        x.extent.is_static and axis not in x.extent.leaves and not x.until for x in loops
    )
    return is_in_step and any(is_contiguous(element, axis) for element in loads_in(loops))


def _at_most(value: Expr, limit: int) -> Expr:
    return ONE if limit == 1 else apply("min", Type.INT, value, constant(limit))


def _register_tile(
    axes: Axes, firsts: list[Expr], per_thread: dict[Expr, int], body: Block, registers: Registers
) -> Block:
    define = [Define(axis, first) for (axis, _), first in zip(axes, firsts, strict=True)]
    lanes = lanes_of(per_thread)
    if len(lanes) == 1:
        return (*define, *body)
    is_whole, rest, define_rest = [], [], []
    for (axis, extent), first in zip(axes, firsts, strict=True):
        lane = derived(axis, "lane")
        is_whole += [at_most(first + per_thread[axis], extent)] * (per_thread[axis] > 1)
        rest.append((lane, _at_most(extent - first, per_thread[axis])))
        define_rest.append(Define(axis, first + lane))
    whole = (*define, *registers.jam(body, lanes, for_vectors=True))
    return guarded(all_of(is_whole), whole, as_loops(rest, (*define_rest, *body)))
