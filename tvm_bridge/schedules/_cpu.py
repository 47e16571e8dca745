"""A tiled, vectorised and parallel product for the CPU."""

from tvm import IRModule
from tvm.s_tir import Schedule

from tvm_bridge.schedules._matmul import check_sizes, stage_through_padding, start_schedule

# Eight of AVX2's sixteen registers: enough independent sums to hide the latency of two FMA units.
_REGISTER_ROWS, _REGISTER_COLUMNS = 4, 16
# Longer steps are left to LLVM, since its time to compile grows with the unrolled code.
_MAX_UNROLLED_STEPS = 32


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)


def apply_schedule_primitives(mod: IRModule, block_size: int = 32, k_tile: int = 8) -> Schedule:
    """Schedules the module of `create_matmul_module` for the CPU. `mod` is not changed.

    Args:
        mod: The product. Its sizes need not be multiples of the tiles.
        block_size: The side of the square of C that is one parallel task. Multiples of 16 fill
            the vector registers.
        k_tile: How many steps of the sum are unrolled.
    """
    check_sizes(block_size=block_size, k_tile=k_tile)
    block_size, k_tile = int(block_size), int(k_tile)
    rows = _largest_divisor(block_size, _REGISTER_ROWS)
    columns = _largest_divisor(block_size, _REGISTER_COLUMNS)
    sch, product = start_schedule(mod)
    tile = (block_size, block_size, k_tile)
    a_copy, b_copy, c_copy = stage_through_padding(sch, product, tile, ("global", "global"))

    # Packed in panels, both inputs are read in order. A walk down a column of B would otherwise
    # touch a new page at each step and, at power-of-two sizes, always the same cache set.
    sch.transform_layout(product, ("read", 0), lambda i, k: (i // rows, k, i % rows))
    sch.transform_layout(product, ("read", 1), lambda k, j: (j // columns, k, j % columns))
    a_i, a_k = sch.get_loops(a_copy)
    a_panel, a_row = sch.split(a_i, [None, rows])
    sch.reorder(a_panel, a_k, a_row)
    sch.parallel(a_panel)
    b_k, b_j = sch.get_loops(b_copy)
    sch.vectorize(sch.split(b_j, [None, columns])[1])
    sch.parallel(b_k)

    i, j, k = sch.get_loops(product)
    i_block, i_panel, row = sch.split(i, [None, block_size // rows, rows])
    j_block, j_panel, column = sch.split(j, [None, block_size // columns, columns])
    k_outer, k_inner = sch.split(k, [None, k_tile])
    sch.reorder(i_block, j_block, j_panel, i_panel, k_outer, k_inner, row, column)
    sch.reverse_compute_at(c_copy, i_panel, preserve_unit_loops=True)
    sch.vectorize(sch.get_loops(c_copy)[-1])

    sch.parallel(sch.fuse(i_block, j_block))
    if k_tile <= _MAX_UNROLLED_STEPS:
        sch.unroll(k_inner)
    sch.unroll(row)
    sch.vectorize(column)
    sch.decompose_reduction(product, k_outer)
    return sch
