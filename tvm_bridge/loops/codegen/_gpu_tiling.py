"""How a nest's iterations are shared among a GPU's blocks and threads."""

import dataclasses
import math

from tvm_bridge.loops._expressions import Expr
from tvm_bridge.loops._statements import (
    Axes,
    Block,
    Loop,
    Nest,
    Program,
    Store,
    axes_of,
    contains,
    item_size,
    loads_in,
    stores_in,
    walk,
)
from tvm_bridge.loops.codegen._registers import offset_of
from tvm_bridge.loops.codegen._tiles import by_axis, is_contiguous
from tvm_bridge.loops.frontend._hints import MAX_PER_THREAD, Hints

VECTOR_BYTES = 16
MAX_THREADS = 1024
WARP = 32

_MAX_LANES = 8
# By the number of outer axes along which neighbouring iterations load the same elements.
_ROWS = {1: (8,), 2: (4, 4)}
# With two such axes, the threads of a block share rows too, through the L1 cache.
_STENCIL_THREADS = (1, 2, 128)


class TilingError(Exception):
    """The scheduler adds the place."""


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Counts by axis. Without `threads`, one number runs through the whole nest: no lane idles."""

    per_thread: dict[Expr, int]
    threads: dict[Expr, int] | None = None


def choose_tiling(nest: Nest, axes: Axes, hints: Hints, program: Program) -> Tiling:
    ones = dict.fromkeys((axis for axis, _ in axes), 1)
    tiling = _automatic(nest.body, axes, hints, program)
    per_thread = ones | (by_axis(nest, hints.per_thread) or tiling.per_thread)
    if not hints.tile:
        return Tiling(per_thread, tiling.threads and ones | tiling.threads)

    tiles = per_thread | by_axis(nest, hints.tile)
    per_thread = {axis: math.gcd(count, tiles[axis]) for axis, count in per_thread.items()}
    for axis in ones:
        while (
            not hints.per_thread
            and math.prod(tiles.values()) > MAX_THREADS * math.prod(per_thread.values())
            and tiles[axis] % (2 * per_thread[axis]) == 0
        ):
            per_thread[axis] *= 2
    threads = {axis: tiles[axis] // per_thread[axis] for axis in ones}
    if math.prod(threads.values()) > MAX_THREADS or math.prod(per_thread.values()) > MAX_PER_THREAD:
        raise TilingError(
            f"the tile {hints.tile} does not fit a GPU's block, of at most {MAX_THREADS} threads "
            f"with at most {MAX_PER_THREAD} iterations each"
        )
    return Tiling(per_thread, threads)


def _automatic(body: Block, axes: Axes, hints: Hints, program: Program) -> Tiling:
    *outer, last = (axis for axis, _ in axes)
    loops = [statement for statement in walk(body) if isinstance(statement, Loop)]
    if any(x.until or not x.extent.is_static or x.extent.leaves & {*outer, last} for x in loops):
        return Tiling({})
    long = [x for x, extent in axes if not (extent.is_constant and extent.data < _MAX_LANES)]
    sliding = [axis for axis in outer if axis in long and slides_along(body, axis)][-2:]
    if sliding:
        threads = dict(zip((*sliding, last), _STENCIL_THREADS, strict=False))
        rows = dict(zip(sliding, _ROWS[len(sliding)], strict=True))
        return Tiling(rows, threads if len(sliding) == 2 else None)
    if loops:
        shared = [x for x in outer if any(x not in y.leaves for y in loads_in(loops))]
        return Tiling({axis: _ROWS[2][0] for axis in shared[-1:] if axis in long})

    stores = stores_in(body)
    moving = [x for x in stores + loads_in(body) if last in x.leaves]
    is_stream = all(is_contiguous(x, last) for x in moving if all(y.is_static for y in x.args))
    if hints.vectorize is False or last not in long or not is_stream:
        return Tiling({})
    narrowest = min((item_size(program.dtype_of(x.tensor)) for x in moving), default=VECTOR_BYTES)
    return Tiling({last: min(VECTOR_BYTES // narrowest, _MAX_LANES)})


def shared_tile(nest: Nest, threads: int, program: Program) -> tuple[dict[Expr, int], int]:
    """For a nest that a block shares out: counts by axis, and the idle iterations that align it."""
    *outer, last = (axis for axis, _ in nest.axes)
    stores = [x for x in walk(nest.body) if isinstance(x, Store)]
    plain = [x.element for x in stores if not x.atomic]
    streams = [x for x in plain + loads_in(nest.body) if is_contiguous(x, last)]
    if contains(nest.body, Loop) or not streams:
        return {}, 0
    if any(x.atomic and is_contiguous(x.element, last) for x in stores):
        # A warp's atomics on neighbours are one request.
        return dict.fromkeys(outer[-1:] if not nest.accumulators else (), _ROWS[1][0]), 0
    # Two vectors are more bytes in flight, but as stores each would fill half of a sector.
    vectors = 2 if threads >= WARP and (nest.is_scan or not plain) else 1
    narrowest = min(item_size(program.dtype_of(x.tensor)) for x in streams)
    lanes = min(vectors * VECTOR_BYTES // narrowest, _MAX_LANES)
    return {last: lanes}, offset_of(streams[0].args[-1]) % lanes


def slides_along(body: Block, axis: Expr) -> bool:
    """Whether an iteration loads elements that its neighbour along `axis` loads too."""
    inner = {counter for statement in walk(body) for counter, _ in axes_of(statement)}
    offsets: dict[tuple[str, int, Expr], set[int]] = {}
    for element in loads_in(body):
        for dimension, index in enumerate(element.args):
            if index.is_static and axis in index.leaves:
                if index.leaves & inner:
                    return True
                key = element.tensor, dimension, index - offset_of(index)
                offsets.setdefault(key, set()).add(offset_of(index))
    return any(len(found) > 1 for found in offsets.values())


def window_sizes(nest: Nest) -> set[Expr]:
    """The sizes and arguments that are the extents of a sliding window's loops."""
    if not contains(nest.body, Loop):
        return set()
    counters = {axis for axis, _ in nest.axes}
    indices = [x for element in loads_in(nest.body) for x in element.args if x.leaves & counters]
    return {
        loop.extent
        for loop in walk(nest.body)
        if isinstance(loop, Loop) and loop.extent.op in ("size", "argument")
        if any(loop.counter in index.leaves for index in indices)
    }
