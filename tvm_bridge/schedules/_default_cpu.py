"""A default schedule for the CPU, where TVM has none: threads, vectors and register tiles."""

import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm.s_tir import Schedule
from tvm.s_tir.dlight import normalize_prim_func
from tvm.target import Target

# A tile of accumulators fills 8 of AVX2's 16 registers.
_TILE_ELEMENTS = 64
_TILE_ROWS = 8
_TILE_COLUMNS = 16

# A long sum is cut into pieces, as a BLAS does, or its rounding errors would be larger than theirs.
_SUMMED_AT_ONCE = 64

# Fewer iterations than this take less time than waking the threads.
_PARALLEL_WORK = 2**15


def schedule_for_cpu(function: Any, target: Target) -> Any:
    schedule = Schedule(function)
    blocks = normalize_prim_func(schedule)
    if blocks is None:
        return function
    for block in blocks:
        kinds = block.dom_kind()
        if set(kinds) - {"S", "R"} or len(schedule.get_loops(block.block_rv)) != len(kinds):
            continue
        if "R" in kinds:
            _schedule_reduction(schedule, block.block_rv, kinds)
        elif not _try_inline(schedule, block.block_rv):
            _schedule_map(schedule, block.block_rv)
    return schedule.mod["main"]


def _try_inline(schedule: Schedule, block: Any) -> bool:
    """Not into a reduction, which would compute each element, or test its padding, many times."""
    consumers = schedule.get_consumers(block)
    if len(consumers) != 1 or schedule.get(consumers[0]).init is not None:
        return False
    try:
        schedule.compute_inline(block)
    except tvm.s_tir.ScheduleError:
        return False
    return True


def _schedule_map(schedule: Schedule, block: Any) -> None:
    """LLVM vectorises the innermost loop."""
    loops = schedule.get_loops(block)
    if loops and _is_worth_threads(schedule, loops):
        schedule.parallel(schedule.fuse(*loops[:-1] or loops))


def _schedule_reduction(schedule: Schedule, block: Any, kinds: str) -> None:
    loops = schedule.get_loops(block)
    spatial = [loop for loop, kind in zip(loops, kinds, strict=True) if kind == "S"]
    reduced = [loop for loop, kind in zip(loops, kinds, strict=True) if kind == "R"]
    if not spatial:
        return
    is_parallel = _is_worth_threads(schedule, loops)
    if len(schedule.get(block).reads) > 1:
        _tile_product(schedule, block, spatial, reduced, is_parallel)
    elif is_parallel:
        schedule.reorder(*spatial, *reduced)
        schedule.parallel(schedule.fuse(*spatial))


def _tile_product(
    schedule: Schedule, block: Any, spatial: list[Any], reduced: list[Any], is_parallel: bool
) -> None:
    """Keeps a tile of a product or a convolution in registers. The latter's rows are filters."""
    rows, tile = 1, []
    if len(spatial) > 1:
        row = max(len(spatial) - (3 if len(reduced) > 1 else 2), 0)
        columns = _largest_divisor(schedule, spatial[-1], _TILE_COLUMNS)
        rows = _largest_divisor(schedule, spatial[row], min(_TILE_ELEMENTS // columns, _TILE_ROWS))
        spatial[row], inner = schedule.split(spatial[row], [None, rows])
        tile.append(inner)
    columns = _largest_divisor(schedule, spatial[-1], _TILE_ELEMENTS // rows)
    spatial[-1], lanes = schedule.split(spatial[-1], [None, columns])
    schedule.reorder(*spatial, *reduced, *tile, lanes)

    depth = len(spatial)
    if len(reduced) == 1 and (_extent(schedule, reduced[0]) or 0) > 2 * _SUMMED_AT_ONCE:
        chunk, _ = schedule.split(reduced[0], [None, _SUMMED_AT_ONCE])
        total, block = block, schedule.rfactor(chunk, 0)
        schedule.reverse_compute_at(total, schedule.get_loops(block)[depth - 1])
        depth += 1

    loops = schedule.get_loops(block)
    schedule.reverse_compute_at(schedule.cache_write(block, 0, "local"), loops[depth - 1])
    if is_parallel:
        schedule.parallel(schedule.fuse(*loops[: len(spatial)]))
    if tile:
        schedule.unroll(loops[-2])
    schedule.vectorize(loops[-1])
    schedule.decompose_reduction(block, loops[depth])


def _extent(schedule: Schedule, loop: Any) -> int | None:
    extent = schedule.get(loop).extent
    return int(extent) if isinstance(extent, tvm.tirx.IntImm) else None


def _largest_divisor(schedule: Schedule, loop: Any, limit: int) -> int:
    extent = _extent(schedule, loop) or 1
    return max(size for size in range(1, limit + 1) if extent % size == 0)


def _is_worth_threads(schedule: Schedule, loops: Sequence[Any]) -> bool:
    extents = [_extent(schedule, loop) for loop in loops]
    known = [extent for extent in extents if extent is not None]
    return len(known) < len(extents) or math.prod(known) >= _PARALLEL_WORK
