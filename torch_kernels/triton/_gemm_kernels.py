"""`out = alpha * (a @ b) + beta * c` over a batch of matrices, with a contiguous `out`.

Integers are annotated as `tl.tensor`: `int` would make them 32 bits wide and keep Triton from
specialising on a stride of 1.
"""

import triton
import triton.language as tl

from torch_kernels.triton._common_kernels import follow_previous_kernel

# Parameters stay grouped by role.
# fmt: off


@triton.jit
def _locate(
    tile: tl.tensor, m: tl.tensor, n: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SWIZZLE: tl.constexpr,
) -> tl.tuple:
    """A tile's batch, first row and first column. Bands of rows keep operands in L2."""
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    batch, tile = tile // (tiles_m * tiles_n), tile % (tiles_m * tiles_n)
    band_start, tile = tile // (SWIZZLE * tiles_n) * SWIZZLE, tile % (SWIZZLE * tiles_n)
    band_rows = tl.minimum(SWIZZLE, tiles_m - band_start)
    return batch, (band_start + tile % band_rows) * BLOCK_M, tile // band_rows * BLOCK_N


@triton.jit
def _pointers(
    base: tl.tensor, strides: tl.tuple, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor,
) -> tl.tensor:
    base += batch.to(tl.int64) * strides[0]
    base += rows.to(tl.int64)[:, None] * strides[1]
    return base + columns.to(tl.int64)[None, :] * strides[2]


@triton.jit
def _finish(
    product: tl.tensor, epilogue: tl.tuple, batch: tl.tensor, row: tl.tensor, column: tl.tensor,
) -> None:
    """Scales a block of the product, adds c, and stores it through a pointer or a descriptor."""
    out, c, alpha, beta, m, n, c_strides = epilogue
    rows, columns = row + tl.arange(0, product.shape[0]), column + tl.arange(0, product.shape[1])
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    result = product * tl.cast(alpha, tl.float32)  # Inductor passes scalars as float64.
    if c is not None:
        addend = tl.load(_pointers(c, c_strides, batch, rows, columns), inside)
        result += addend.to(tl.float32) * tl.cast(beta, tl.float32)
    if isinstance(out, tl.tensor_descriptor):
        out.store([batch, row, column], result.to(out.dtype).reshape(out.block_shape))
    else:
        strides = tl.cast(m, tl.int64) * n, n, 1
        tl.store(_pointers(out, strides, batch, rows, columns), result, inside)


@triton.jit
def _load_block(
    operand: tl.tensor_descriptor, batch: tl.tensor, row: tl.tensor, column: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        block = operand.load([batch, column, row]).reshape(operand.block_shape[1:]).T
    else:
        block = operand.load([batch, row, column]).reshape(operand.block_shape[1:])
    return block


@triton.jit(do_not_specialize=["m", "k"])
def persistent_gemm(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, c: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor,
    c_batch_stride: tl.tensor, c_row_stride: tl.tensor, c_column_stride: tl.tensor,
    batches: tl.tensor, a_batches: tl.tensor, b_batches: tl.tensor,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SWIZZLE: tl.constexpr,
    STORE_N: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    """Hopper: each program works through many tiles, and TMA pads their edges with zeros."""
    epilogue = out, c, alpha, beta, m, n, (c_batch_stride, c_row_stride, c_column_stride)
    tiles = batches * tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    follow_previous_kernel(OVERLAP)

    # Flattened, the loads of the next tile run under this one's epilogue. That epilogue has its
    # own counter, or its position would have to be carried through every stage of the pipeline.
    finished = tl.program_id(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        batch, row, column = _locate(tile, m, n, BLOCK_M, BLOCK_N, SWIZZLE)
        a_batch, b_batch = tl.minimum(batch, a_batches - 1), tl.minimum(batch, b_batches - 1)
        product = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(k, BLOCK_K)):
            left = _load_block(a, a_batch, row, step * BLOCK_K, A_TRANSPOSED)
            right = _load_block(b, b_batch, step * BLOCK_K, column, B_TRANSPOSED)
            product = tl.dot(left, right, product)

        batch, row, column = _locate(finished, m, n, BLOCK_M, BLOCK_N, SWIZZLE)
        finished += tl.num_programs(0)
        if STORE_N == BLOCK_N:
            _finish(product, epilogue, batch, row, column)
        else:
            # Two halves need half the staging memory, which leaves room for one more stage.
            first, second = product.reshape(BLOCK_M, 2, STORE_N).permute(0, 2, 1).split()
            _finish(first, epilogue, batch, row, column)
            _finish(second, epilogue, batch, row, column + STORE_N)


@triton.jit
def plain_gemm(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, c: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor,
    c_batch_stride: tl.tensor, c_row_stride: tl.tensor, c_column_stride: tl.tensor,
    a_batch_stride: tl.tensor, a_row_stride: tl.tensor, a_column_stride: tl.tensor,
    b_batch_stride: tl.tensor, b_row_stride: tl.tensor, b_column_stride: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SWIZZLE: tl.constexpr,
    EVEN_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    """Any GPU and any strides: one tile per program, read through pointers."""
    batch, row, column = _locate(tl.program_id(0), m, n, BLOCK_M, BLOCK_N, SWIZZLE)
    # Rows and columns past the edge wrap around, so that only the last step along K needs a mask.
    rows, columns = (row + tl.arange(0, BLOCK_M)) % m, (column + tl.arange(0, BLOCK_N)) % n
    depths = tl.arange(0, BLOCK_K)
    a = _pointers(a, (a_batch_stride, a_row_stride, a_column_stride), batch, rows, depths)
    b = _pointers(b, (b_batch_stride, b_row_stride, b_column_stride), batch, depths, columns)
    follow_previous_kernel(OVERLAP)

    product = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    lost = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        a_block = a + tl.cast(start, tl.int64) * a_column_stride
        b_block = b + tl.cast(start, tl.int64) * b_row_stride
        if EVEN_K:
            left, right = tl.load(a_block), tl.load(b_block)
        else:
            inside = depths < k - start
            left, right = tl.load(a_block, inside[None, :], 0), tl.load(b_block, inside[:, None], 0)
        if left.dtype == tl.float32:
            # Kahan's sum: one long chain of additions is less accurate than cuBLAS's split ones.
            step = tl.dot(left, right, lost, input_precision="ieee")
            total = product + step
            lost = tl.where(tl.abs(total) < float("inf"), step - (total - product), 0)
            product = total
        else:
            product = tl.dot(left, right, product)

    epilogue = out, c, alpha, beta, m, n, (c_batch_stride, c_row_stride, c_column_stride)
    _finish(product, epilogue, batch, row, column)
