"""Reductions on the CPU: parts for the threads, and an array of totals for the vector lanes."""

import dataclasses
import functools
from collections.abc import Iterator

from tvm_bridge.loops._expressions import (
    Expr,
    at_most,
    constant,
    load,
    maximum,
    minimum,
    substitute,
)
from tvm_bridge.loops._liveness import live_inside, with_live_locals
from tvm_bridge.loops._statements import (
    Allocate,
    Block,
    Loop,
    Nest,
    Prefetch,
    Program,
    Statement,
    Store,
    contains,
    guarded,
    item_size,
    loads_in,
    operands,
    substitute_in,
    temporary,
    walk,
    with_blocks,
)
from tvm_bridge.loops.analysis._reductions import ReductionFinder, restart
from tvm_bridge.loops.codegen._arithmetic import DTYPES
from tvm_bridge.loops.codegen._parts import Parts, Scratch, cut_outermost, in_order
from tvm_bridge.loops.codegen._tiles import derived, is_contiguous, iterations, quotient, tile_count
from tvm_bridge.loops.codegen._wide_sums import widened
from tvm_bridge.loops.frontend._hints import Hints

# The parts depend on the sizes alone, so that a result does not depend on the number of threads.
_LEAST_FOR_PART, _MOST_PARTS = 2**14, 256
# Taken for an inner loop whose extent is not counted.
_INNER_ITERATIONS = 64
# Each lane adds so many terms plainly.
_LANES, _TURNS = 64, 32
_LINE_BYTES, _FURTHEST_AHEAD = 64, 2**14


class ReductionPlanner:
    def __init__(self, program: Program, hints: Hints, scratch: Scratch) -> None:
        self._finder, self._hints, self._scratch = ReductionFinder(program, hints), hints, scratch

    def in_parts(self, block: Block, live: set[Expr]) -> Iterator[Statement]:
        """For those outside any loop. Within one, waking the threads may cost too much."""
        for statement, after in with_live_locals(block, live):
            if not isinstance(statement, Loop):
                is_outside = not isinstance(statement, Nest)
                visit = functools.partial(self.in_parts, live=after)
                yield with_blocks(statement, visit) if is_outside else statement
                continue
            found = self._finder.find(statement, after)
            if (
                not found
                or not found.nest.accumulators
                or found.nest.is_scan
                or not statement.extent.is_static
            ):
                yield statement
                continue
            nest = dataclasses.replace(found.nest, body=in_order(found.nest.body))
            each = _INNER_ITERATIONS if contains(nest.body, Loop) else 1
            least = constant(1 if nest.axes[1:] else _LEAST_FOR_PART // each)
            count = maximum(minimum(quotient(maximum(statement.extent, 0), least), _MOST_PARTS), 1)
            (parts,), merge = Parts(self._scratch, (), count, _MOST_PARTS, cut_outermost).split(
                nest
            )
            code = dataclasses.replace(parts, team=1), *in_order(merge), *found.after
            is_long = at_most(constant(2 * _LEAST_FOR_PART // each), iterations(nest.axes))
            yield from guarded(is_long, code, [statement])

    def in_lanes(self, block: Block, live: set[Expr]) -> Iterator[Statement]:
        """Makes a nest of each innermost reduction along memory, for `in_arrays`."""
        for statement, after in with_live_locals(block, live):
            found = None
            if isinstance(statement, Nest) and not _leaves_lanes_free(statement, self._hints):
                yield statement
                continue
            if isinstance(statement, Loop) and not contains(statement.body, Loop | Nest):
                is_stream = any(is_contiguous(x, statement.counter) for x in loads_in([statement]))
                found = self._finder.find(statement, after) if is_stream else None
            totals = found.nest.accumulators if found and not found.nest.is_scan else ()
            if found and totals and not any(each.is_float_product for each in totals):
                is_long = at_most(constant(2 * _LANES), found.nest.axes[0][1])
                yield from guarded(is_long, found.around((found.nest,)), [statement])
            else:
                visit = functools.partial(self.in_lanes, live=live_inside(statement, after))
                yield with_blocks(statement, visit)


def _leaves_lanes_free(nest: Nest, hints: Hints) -> bool:
    """Otherwise they go to neighbouring iterations of the nest."""
    loads = loads_in(x for x in walk(nest.body) if isinstance(x, Loop))
    return not hints.per_thread and not any(
        is_contiguous(x, y) for x in loads for y, _ in nest.axes
    )


def _prefetches(program: Program, nest: Nest, first: Expr) -> Iterator[Prefetch]:
    """A pass that is bound by a function's arithmetic asks for the next row of what it reads."""
    ((axis, extent),) = nest.axes
    values = (x for each in walk(nest.body) for value in operands(each) for x in value.walk())
    if not any(each.op == "call" and each.data != "fabs" for each in values):
        return
    for element in dict.fromkeys(loads_in(nest.body)):
        if is_contiguous(element, axis) and all(x.is_static for x in element.args):
            step = _LINE_BYTES // item_size(program.dtype_of(element.tensor))
            for lane in range(0, _LANES, step):
                ahead = first + lane + minimum(extent, _FURTHEST_AHEAD)
                yield Prefetch(substitute(element, {axis: ahead}))


def in_arrays(program: Program, nest: Nest) -> Block:
    """LLVM keeps the order of a sum of floats, but vectorises one over the elements of an array."""
    ((axis, extent),), accumulators = nest.axes, nest.accumulators
    chunk, turn, lane = (derived(axis, role) for role in ("chunk", "turn", "lane"))
    arrays = {x: temporary("", x.data, DTYPES[x.type]) for y in accumulators for x in y.state}

    def slot(local: Expr, index: Expr = lane) -> Expr:
        return load(arrays[local], local.type, [index])

    get = [x for each in accumulators for x in each.take(list(map(slot, each.state)))]
    put = [Store(slot(each), each) for each in arrays]
    left = extent - chunk * (_TURNS * _LANES)
    turns = minimum(quotient(left, constant(_LANES)), _TURNS)

    def in_turn(number: Expr, lanes: Expr) -> Loop:
        body = substitute_in(nest.body, {axis: (chunk * _TURNS + number) * _LANES + lane})
        return Loop(lane, lanes, (*get, *body, *put))

    first = (chunk * _TURNS + turn) * _LANES
    # With a constant count of lanes, the array stays in registers.
    steps: list[Statement] = [
        Loop(lane, constant(_LANES), (*restart(nest), *put)),
        Loop(turn, turns, (*_prefetches(program, nest, first), in_turn(turn, constant(_LANES)))),
        in_turn(turns, minimum(left, _TURNS * _LANES) - turns * _LANES),
    ]
    for half in (_LANES >> i for i in range(1, _LANES.bit_length())):
        others = ((each, [slot(x, lane + half) for x in each.state]) for each in accumulators)
        absorb = (x for each, state in others for x in each.absorb(state))
        steps.append(Loop(lane, constant(half), (*get, *absorb, *put)))

    carried = {each: each.twin("carried") for each in accumulators}
    steps += (x for own, twin in carried.items() for x in twin.absorb(own.state))
    sums = {twin.state[0] for twin in carried.values() if twin.is_float_sum}
    return (
        *(Allocate(name, _LANES) for name in arrays.values()),
        *(x for twin in carried.values() for x in twin.restart()),
        *widened(program, Loop(chunk, tile_count(extent, _TURNS * _LANES), tuple(steps)), sums),
        *(x for own, twin in carried.items() for x in own.take(twin.state)),
    )
