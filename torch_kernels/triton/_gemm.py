"""Launches the Triton GEMM."""

import torch
from torch import Tensor

from torch_kernels import _gpu
from torch_kernels.ops._core._operands import as_stored, ceil_div, tma_can_address
from torch_kernels.ops.gemm._product import Product
from torch_kernels.triton._gemm_kernels import persistent_gemm, plain_gemm
from torch_kernels.triton._gemm_tiles import GemmConfig
from torch_kernels.triton._launch import Tiled, wrap_triton

_STORE_COLUMNS = 128


def launch_gemm(product: Product, config: GemmConfig) -> None:
    a, b, c, out, alpha, beta, _ = product
    batches, m, n, k = product.extents
    tiles = batches * ceil_div(m, config.block_m) * ceil_div(n, config.block_n)
    common = c, alpha, beta, m, n, k, *_broadcast_strides(c)
    options = {
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "BLOCK_K": config.block_k,
        "SWIZZLE": config.swizzle,
        "num_warps": config.warps,
        "num_stages": config.stages,
    }
    if not config.programs_per_sm:
        strides = *_broadcast_strides(a), *_broadcast_strides(b)
        # Asking a symbolic k would tie the graph to the answer.
        even_k = isinstance(k, int) and k % config.block_k == 0
        wrap_triton(plain_gemm, out, tiles)(a, b, out, *common, *strides, EVEN_K=even_k, **options)
        return

    tiled_a, a_is_transposed = _tile(a, config.block_m, config.block_k)
    tiled_b, b_is_transposed = _tile(b, config.block_k, config.block_n)
    store_n = min(config.block_n, _STORE_COLUMNS)
    # With a float32 block there is no room for the staging memory.
    tma_stores = all(x is None or x.element_size() == 2 for x in (out, c)) and tma_can_address(out)
    target = Tiled(out, [1, config.block_m, store_n]) if tma_stores else out
    if c is not None or not tma_stores:
        options["num_stages"] -= 1  # Blocks read or written through pointers need its memory.
    programs = torch.sym_min(tiles, config.programs_per_sm * _gpu.usable_sms(out.device))
    wrap_triton(persistent_gemm, out, programs)(
        *(tiled_a, tiled_b, target, *common, batches, a.shape[0], b.shape[0]),
        A_TRANSPOSED=a_is_transposed,
        B_TRANSPOSED=b_is_transposed,
        STORE_N=store_n,
        **options,
    )


def _tile(matrices: Tensor, rows: int, columns: int) -> tuple[Tiled, bool]:
    stored, transposed = as_stored(matrices)
    return Tiled(stored, [1, columns, rows] if transposed else [1, rows, columns]), transposed


def _broadcast_strides(matrices: Tensor | None) -> tuple[int, ...]:
    if matrices is None:
        return 0, 0, 0
    return 0 if matrices.shape[0] == 1 else matrices.stride(0), *matrices.stride()[1:]
