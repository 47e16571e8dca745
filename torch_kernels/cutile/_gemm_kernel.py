"""`out = alpha * (a @ b) + beta * c` in cuTile, on arrays of shape (batches, rows, columns)."""

import cuda.tile as ct

_SWIZZLE = 8


def _locate(tile: int, tiles_m: int, tiles_n: int) -> tuple[int, int, int]:
    """A tile's batch, row and column. Bands of rows keep operands in L2."""
    batch, tile = tile // (tiles_m * tiles_n), tile % (tiles_m * tiles_n)
    band_start, tile = tile // (_SWIZZLE * tiles_n) * _SWIZZLE, tile % (_SWIZZLE * tiles_n)
    band_rows = min(_SWIZZLE, tiles_m - band_start)
    return batch, band_start + tile % band_rows, tile // band_rows


def _load_block(
    operand: ct.Array, index: tuple[int, int, int], shape: tuple[int, int], transposed: bool
) -> ct.Tile:
    batch, row, column = index
    block = ct.load(
        operand,
        (min(batch, operand.shape[0] - 1), row, column),
        (1, *shape),
        order=(0, 2, 1) if transposed else (0, 1, 2),
        padding_mode=ct.PaddingMode.ZERO,
    )
    return block.reshape(shape)


@ct.kernel
def gemm(
    a: ct.Array,
    b: ct.Array,
    c: ct.Array,
    out: ct.Array,
    alpha: float,
    beta: float,
    has_c: ct.Constant[bool],
    a_transposed: ct.Constant[bool],
    b_transposed: ct.Constant[bool],
    overlap: ct.Constant[bool],
    block_m: ct.Constant[int],
    block_n: ct.Constant[int],
    block_k: ct.Constant[int],
) -> None:
    """Persistent. A transposed operand is passed as it lies in memory; one batch is broadcast."""
    batches, m, n = out.shape
    k = a.shape[1] if a_transposed else a.shape[2]
    tiles_m, tiles_n = ct.cdiv(m, block_m), ct.cdiv(n, block_n)
    wide = ct.float64 if a.dtype == ct.float64 else ct.float32
    if overlap:
        ct.grid_dependency_control_wait()
        ct.grid_dependency_control_launch_dependents()
    for tile in range(ct.bid(0), batches * tiles_m * tiles_n, ct.num_blocks(0)):
        batch, row, column = _locate(tile, tiles_m, tiles_n)
        product = ct.zeros((block_m, block_n), wide)
        lost = ct.zeros((block_m, block_n), wide)
        for step in range(ct.cdiv(k, block_k)):
            left = _load_block(a, (batch, row, step), (block_m, block_k), a_transposed)
            right = _load_block(b, (batch, step, column), (block_k, block_n), b_transposed)
            if a.dtype == ct.float32:
                # Kahan's sum: one long chain is less accurate than cuBLAS's split ones.
                addition = ct.mma(left, right, lost)
                total = product + addition
                lost = ct.where(ct.abs(total) < float("inf"), addition - (total - product), 0.0)
                product = total
            else:
                product = ct.mma(left, right, product)

        result = product.reshape((1, block_m, block_n)) * alpha
        if has_c:
            # TMA does not take the strides of a broadcast.
            addend = ct.load(c, (batch, row, column), result.shape, allow_tma=False)
            result = result + addend.astype(wide) * beta
        ct.store(out, (batch, row, column), result.astype(out.dtype))
