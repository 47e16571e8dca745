"""Launches the cuTile GEMM."""

import functools
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from torch_kernels import _gpu
from torch_kernels.cutile._gemm_kernel import gemm
from torch_kernels.cutile._gemm_tiles import Block
from torch_kernels.ops._core._operands import as_stored, ceil_div
from torch_kernels.ops.gemm._product import Product

_ACCUMULATOR_BYTES_PER_WARPGROUP = 4 * 128 * 128
_MAX_STRIDE = 2**31 - 1


def launch_gemm(product: Product, block: Block) -> None:
    _, _, c, out, alpha, beta, _ = product
    batches, m, n, _ = product.extents
    if batches > 1 and any(x is not None and x.stride(0) > _MAX_STRIDE for x in product[:4]):
        for index in range(batches):
            launch_gemm(_one_of(product, index), block)
        return
    (a, a_transposed), (b, b_transposed) = as_stored(product.a), as_stored(product.b)
    arrays = map(_as_array, (a, b, a if c is None else c, out))
    tiles = batches * ceil_div(m, block.m) * ceil_div(n, block.n)
    overlap = _gpu.describe(out.device).arch == _gpu.HOPPER
    with torch.cuda.device(out.device):
        ct.launch(
            torch.cuda.current_stream(),
            (min(tiles, _gpu.usable_sms(out.device)),),
            kernel_for(block, out.dtype if a.element_size() > 2 else a.dtype),
            (*arrays, alpha, beta, c is not None, a_transposed, b_transposed, overlap, *block),
            programmatic_dependent_launch=overlap,
        )


@functools.cache
def kernel_for(block: Block, dtype: torch.dtype) -> Any:
    # Left to itself the compiler gives a tile to one warpgroup, whose registers then spill.
    bytes_per_output = 4 if dtype.itemsize == 2 else 8
    if block.m * block.n * bytes_per_output > _ACCUMULATOR_BYTES_PER_WARPGROUP:
        return gemm.replace_hints(num_worker_warps=8)
    return gemm


def _one_of(product: Product, index: int) -> Product:
    def pick(matrices: Tensor) -> Tensor:
        return matrices if len(matrices) == 1 else matrices[index : index + 1]

    a, b, c, out, *_ = product
    return product._replace(a=pick(a), b=pick(b), c=None if c is None else pick(c), out=pick(out))


def _as_array(matrices: Tensor) -> Tensor:
    """Without history, and with cuTile's 32-bit strides. Only an input's rows can lie further."""
    matrices = matrices.detach()
    if max(matrices.stride()[1:]) > _MAX_STRIDE:
        matrices = matrices.clone(memory_format=torch.contiguous_format)
    if max(matrices.stride()) <= _MAX_STRIDE:
        return matrices
    layout = zip(matrices.shape, matrices.stride(), strict=True)
    strides = [128 if size == 1 and stride > _MAX_STRIDE else stride for size, stride in layout]
    return matrices.as_strided(matrices.shape, strides)
