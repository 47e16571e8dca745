"""A product for the GPU, through shared memory and registers."""

import math

from tvm import IRModule
from tvm.s_tir import Schedule

from tvm_bridge.schedules._matmul import check_sizes, stage_through_padding, start_schedule

# CUDA's limits, the same on every GPU.
_MAX_THREADS = 1024
_MAX_STATIC_SHARED_BYTES = 48 * 1024
_MAX_REGISTERS_PER_THREAD = 255
_MAX_REGISTERS_PER_BLOCK = 64 * 1024

_K_TILE = 16
_FLOAT_BYTES = 4


def _check_tiles(block_m: int, block_n: int, thread_tile: int) -> None:
    threads = thread_tile**2
    if threads > _MAX_THREADS:
        raise ValueError(
            f"thread_tile is {thread_tile}, which makes {threads} threads, "
            f"but a block has at most {_MAX_THREADS}"
        )
    for name, size in [("block_m", block_m), ("block_n", block_n)]:
        if size % thread_tile:
            raise ValueError(
                f"{name} is {size}, but must be a multiple of thread_tile, {thread_tile}"
            )
    # TVM may round each copy up to a whole number of elements a thread, and add a row.
    fetches = sum(math.ceil(size * _K_TILE / threads) for size in (block_m, block_n))
    shared_bytes = (fetches * threads + 2 * _K_TILE) * _FLOAT_BYTES
    if shared_bytes > _MAX_STATIC_SHARED_BYTES:
        raise ValueError(
            f"block_m={block_m} and block_n={block_n} need {shared_bytes} bytes of shared memory, "
            f"but a block has at most {_MAX_STATIC_SHARED_BYTES}"
        )
    sums = block_m * block_n // threads
    registers = min(_MAX_REGISTERS_PER_THREAD, _MAX_REGISTERS_PER_BLOCK // threads)
    if sums > registers:
        raise ValueError(
            f"block_m={block_m}, block_n={block_n} and thread_tile={thread_tile} give each thread "
            f"{sums} sums, but it has at most {registers} registers"
        )


def apply_gpu_schedule(
    mod: IRModule, block_m: int = 128, block_n: int = 128, thread_tile: int = 32
) -> Schedule:
    """Schedules the module of `create_matmul_module` for CUDA. `mod` is not changed.

    Args:
        mod: The product. Its sizes need not be multiples of the tiles.
        block_m: The rows of C that one thread block computes.
        block_n: Its columns.
        thread_tile: The side of the block's square of threads. Each thread keeps
            `block_m / thread_tile` by `block_n / thread_tile` sums in registers.
    """
    check_sizes(block_m=block_m, block_n=block_n, thread_tile=thread_tile)
    block_m, block_n, thread_tile = int(block_m), int(block_n), int(thread_tile)
    _check_tiles(block_m, block_n, thread_tile)
    sch, product = start_schedule(mod)
    tile = (block_m, block_n, _K_TILE)
    a_copy, b_copy, c_copy = stage_through_padding(sch, product, tile, ("shared", "shared"))

    i, j, k = sch.get_loops(product)
    i_block, i_thread, row = sch.split(i, [None, thread_tile, block_m // thread_tile])
    j_block, j_thread, column = sch.split(j, [None, thread_tile, block_n // thread_tile])
    k_outer, k_inner = sch.split(k, [None, _K_TILE])
    sch.reorder(i_block, j_block, i_thread, j_thread, k_outer, k_inner, row, column)
    sch.reverse_compute_at(c_copy, j_thread, preserve_unit_loops=True)
    # Bound first: only then does compute_at make a shared copy cover the needs of all threads.
    sch.bind(i_thread, "threadIdx.y")
    sch.bind(j_thread, "threadIdx.x")
    for copy in (a_copy, b_copy):
        sch.compute_at(copy, k_outer, preserve_unit_loops=True)

    # One grid dimension, since the others end at 65535.
    sch.bind(sch.fuse(i_block, j_block), "blockIdx.x")
    for copy in (a_copy, b_copy):
        # Neighbouring threads fetch neighbouring elements, so that their loads coalesce.
        elements = sch.fuse(*sch.get_loops(copy)[-2:])
        _, y, x = sch.split(elements, [None, thread_tile, thread_tile])
        sch.bind(y, "threadIdx.y")
        sch.bind(x, "threadIdx.x")

    # An array stays in registers only if all its indices are constants.
    for loop in (row, column, *sch.get_loops(c_copy)[-2:]):
        sch.unroll(loop)
    sch.decompose_reduction(product, k_outer)
    return sch
