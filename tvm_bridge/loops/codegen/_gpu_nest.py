"""One nest as a GPU kernel."""

import math
from collections.abc import Iterable, Sequence

from tvm_bridge.loops._expressions import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Type,
    all_of,
    at_most,
    constant,
    equal,
    less,
    load,
)
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    Define,
    Launch,
    Nest,
    Program,
    Statement,
    Store,
    Threads,
    VectorLoad,
    VectorStore,
    as_loops,
    guarded,
    item_size,
    stores_in,
    substitute_in,
)
from tvm_bridge.loops.codegen._gpu_tiling import VECTOR_BYTES, Tiling, choose_tiling, window_sizes
from tvm_bridge.loops.codegen._registers import Axes, Registers, offset_of, unroll
from tvm_bridge.loops.codegen._tiles import (
    derived,
    is_contiguous,
    lanes_of,
    ordered_axes,
    split_number,
    tile_count,
)
from tvm_bridge.loops.frontend._hints import Hints

_THREADS = 256
_WARP = 32
# Each has a kernel of its own, in which the window's loops are unrolled.
_COMMON_WINDOWS = (3, 5)


class NestScheduler:
    def __init__(self, program: Program, hints: Hints, registers: Registers, is_fast: bool) -> None:
        self._program, self._hints, self._registers = program, hints, registers
        self._is_fast = is_fast

    def launches(self, nest: Nest, prologue: Block) -> Block:
        """Host code that runs the nest. Each thread starts with `prologue`."""
        axes = ordered_axes(nest, self._hints)
        if not self._is_fast:
            return self._launch(axes, Tiling({axis: 1 for axis, _ in axes}), prologue, nest.body)
        tiling = choose_tiling(nest, axes, self._hints, self._program)
        result = self._launch(axes, tiling, prologue, unroll(nest.body))
        if sizes := sorted(window_sizes(nest), key=repr):
            for width in map(constant, reversed(_COMMON_WINDOWS)):
                body = unroll(substitute_in(nest.body, dict.fromkeys(sizes, width)))
                special = self._launch(axes, tiling, prologue, body)
                result = guarded(all_of(equal(each, width) for each in sizes), special, result)
        return result

    def _launch(self, axes: Axes, tiling: Tiling, prologue: Block, body: Block) -> Block:
        block, thread = (derived(axes[0][0], role) for role in ("block", "thread"))
        per_thread, last = tiling.per_thread, axes[-1][0]
        # A place is the number of a register tile along its axis.
        places = {axis: derived(axis, "place") for axis, _ in axes}
        idle = dict.fromkeys(places, 0)
        if tiling.threads and tiling.threads[last] % _WARP == 0 and per_thread[last] == 1:
            idle[last] = _first_stored(body, last) % _WARP
        counts = {x: tile_count(extent, per_thread[x]) + idle[x] for x, extent in axes}

        if tiling.threads is None:
            threads, total = _THREADS, math.prod(counts.values(), start=ONE)
            blocks, number = tile_count(total, threads), block * threads + thread
            locate = split_number(number, [(places[axis], counts[axis]) for axis in places])
            is_inside = less(number, total)
        else:
            shape = tiling.threads
            grid = [(derived(x, "tile"), tile_count(counts[x], shape[x])) for x in places]
            team = [(derived(x, "member"), constant(shape[x])) for x in places]
            threads, blocks = math.prod(shape.values()), math.prod((x for _, x in grid), start=ONE)
            locate = (*split_number(block, grid), *split_number(thread, team))
            for axis, (tile, _), (member, _) in zip(places, grid, team, strict=True):
                locate += (Define(places[axis], tile * shape[axis] + member),)
            inside = [less(places[axis], counts[axis]) for axis in places]
            is_inside = all_of([*inside, at_most(constant(idle[last]), places[last])])

        firsts = [(places[axis] - idle[axis]) * per_thread[axis] for axis in places]
        work = guarded(is_inside, [*prologue, *self._register_tile(axes, firsts, tiling, body)])
        launch = Launch(block, blocks, thread, threads, (Threads((*locate, *work)),))
        return guarded(all_of(less(ZERO, extent) for _, extent in axes), [launch])

    def _register_tile(self, axes: Axes, firsts: list[Expr], tiling: Tiling, body: Block) -> Block:
        per_thread, registers = tiling.per_thread, self._registers
        define = [Define(axis, first) for (axis, _), first in zip(axes, firsts, strict=True)]
        lanes = lanes_of(per_thread)
        if len(lanes) == 1:
            return (*define, *(registers.hoist_loads(body, axes) if self._is_fast else body))

        room = tuple((axis, extent - (per_thread[axis] - 1)) for axis, extent in axes)
        whole = registers.hoist_loads(registers.jam(body, lanes, for_vectors=False), room)
        if self._hints.vectorize is not False:
            whole = self._with_vectors(whole, per_thread[axes[-1][0]])
        steps, define_each, is_inside, is_whole = [], [], [], []
        for (axis, extent), first in zip(axes, firsts, strict=True):
            if per_thread[axis] > 1:
                steps.append((derived(axis, "lane"), constant(per_thread[axis])))
                is_whole.append(at_most(first + per_thread[axis], extent))
                is_inside.append(less(axis, extent))
            define_each.append(Define(axis, first + (steps[-1][0] if per_thread[axis] > 1 else 0)))
        rest = as_loops(steps, (*define_each, *guarded(all_of(is_inside), body)))
        return guarded(all_of(is_whole), [*define, *whole], rest)

    def _with_vectors(self, block: Block, lanes: int) -> Block:
        """Adds a path on which neighbouring elements move together, if they are aligned."""
        result: list[Statement] = []
        is_aligned, remaining = TRUE, list(block)
        while remaining:
            first = remaining.pop(0)
            element = _moved_element(first)
            group = [first, *self._followers(first, remaining, lanes)] if element else [first]
            if element is None or len(group) == 1:
                result.append(first)
                continue
            remaining = [x for x in remaining if not any(x is member for member in group)]
            size = len(group) * item_size(self._program.dtype_of(element.tensor))
            test = Expr("is_aligned", Type.BOOL, [element], (size, len(group)))
            is_aligned = all_of([is_aligned, test])
            if isinstance(first, Store):
                values = tuple(x.value for x in group if isinstance(x, Store))
                result.append(VectorStore(element, values))
            else:
                holders = tuple(x.local for x in group if isinstance(x, Assign))
                result.append(VectorLoad(holders, element))
        return guarded(is_aligned, result, block)

    def _followers(self, first: Statement, later: Sequence[Statement], lanes: int) -> Block:
        """The statements that fill a vector with `first`, from the run of its kind after it."""
        element = _moved_element(first)
        assert element is not None
        size = item_size(self._program.dtype_of(element.tensor))
        width = math.gcd(lanes, VECTOR_BYTES // size)
        if size == 1 or offset_of(element.args[-1]) % width:
            return ()
        run: dict[Expr, Statement] = {}
        for each in later:
            other = _moved_element(each)
            if type(each) is not type(first) or other is None:
                break
            run.setdefault(other, each)
            # Stores to one tensor keep their order, as two indices may be one element.
            if isinstance(first, Store) and len(run) == width - 1:
                break
        *outer, last = element.args
        wanted = [load(element.tensor, element.type, [*outer, last + i]) for i in range(1, width)]
        return tuple(run[x] for x in wanted) if all(x in run for x in wanted) else ()


def _moved_element(statement: Statement) -> Expr | None:
    """The element that it only copies to or from a local, if that is surely in bounds."""
    match statement:
        case Assign(value=element) if element.op == "load":
            pass
        case Store(element=element) if statement.value.op == "local":
            pass
        case _:
            return None
    return element if element.args and not any(element.data[1]) else None


def _first_stored(body: Iterable[Statement], axis: Expr) -> int:
    """The index at which the axis starts. Warps are shifted by it, to start on cache lines."""
    stores = (x for x in stores_in(body) if is_contiguous(x, axis))
    return next((offset_of(element.args[-1]) for element in stores), 0)
