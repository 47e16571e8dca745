"""One nest as a GPU kernel."""

import math
from collections.abc import Iterable

from tvm_bridge.loops._expressions import (
    ONE,
    ZERO,
    Expr,
    all_of,
    at_most,
    constant,
    equal,
    less,
)
from tvm_bridge.loops._statements import (
    Axes,
    Block,
    Define,
    Launch,
    Nest,
    Statement,
    guarded,
    stores_in,
    substitute_in,
)
from tvm_bridge.loops.codegen._gpu_tile import RegisterTiles
from tvm_bridge.loops.codegen._gpu_tiling import (
    WARP,
    Tiling,
    choose_tiling,
    window_sizes,
)
from tvm_bridge.loops.codegen._registers import offset_of, unroll
from tvm_bridge.loops.codegen._tiles import (
    derived,
    is_contiguous,
    ordered_axes,
    split_number,
    tile_count,
)

_THREADS = 256
# Each has a kernel of its own, in which the window's loops are unrolled.
_COMMON_WINDOWS = (3, 5)


class NestScheduler:
    def __init__(self, tiles: RegisterTiles) -> None:
        self._tiles = tiles

    def launches(self, nest: Nest, prologue: Block) -> Block:
        """Host code that runs the nest. Each thread starts with `prologue`."""
        axes = ordered_axes(nest, self._tiles.hints)
        if not self._tiles.is_fast:
            return self._launch(axes, Tiling({axis: 1 for axis, _ in axes}), prologue, nest.body)
        tiling = choose_tiling(nest, axes, self._tiles.hints, self._tiles.program)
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
        if tiling.threads and tiling.threads[last] % WARP == 0 and per_thread[last] == 1:
            idle[last] = _first_stored(body, last) % WARP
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
        work = guarded(is_inside, [*prologue, *self._tiles.code(axes, firsts, per_thread, body)])
        launch = Launch(block, blocks, thread, threads, (*locate, *work))
        return guarded(all_of(less(ZERO, extent) for _, extent in axes), [launch])


def _first_stored(body: Iterable[Statement], axis: Expr) -> int:
    """The index at which the axis starts. Warps are shifted by it, to start on cache lines."""
    stores = (x for x in stores_in(body) if is_contiguous(x, axis))
    return next((offset_of(element.args[-1]) for element in stores), 0)
