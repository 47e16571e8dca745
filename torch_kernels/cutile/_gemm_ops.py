"""The op `gemm_cutile`, and the same kernel on arrays."""

import logging
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_kernels import _gpu
from torch_kernels.cutile._arrays import TileArray, tile_kernel
from torch_kernels.cutile._gemm_tiles import Block, choose_block
from torch_kernels.ops import backends
from torch_kernels.ops.gemm._product import Product, check_product, describe_product
from torch_kernels.ops.gemm.matmul import register_backend

_logger = logging.getLogger("torch_kernels.cutile")

_BLOCK_SIDES = (16, 32, 64, 128, 256)
_MAX_BLOCK_OUTPUTS = 128 * 256
_MAX_BLOCK_OPERAND_BYTES = 2**16


def _launch(product: Product, block: Block) -> Tensor:
    # Imported here, since cuda.tile is optional.
    from torch_kernels.cutile._gemm import launch_gemm

    launch_gemm(product, block)
    return product.result()


@torch.library.custom_op("Kernels::gemm_cutile", mutates_args=())
def _gemm_cutile(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    args = a, b, c, alpha, beta, out_dtype
    if not _row.check(*args):
        expected: Tensor = _row.run_reference(*args)
        return expected
    product = describe_product(*args)
    block = choose_block(product, _gpu.describe(a.device))
    out = _launch(product, block)
    _row.report(f"gemm_cutile {block}", *args)
    return out


_row = register_backend("gemm_cutile", "cutile")


@tile_kernel
def tiled_gemm(
    A: TileArray, B: TileArray, block_shape: Sequence[int] = (128, 128, 32)
) -> TileArray:
    """`A @ B` in cuTile. With no GPU it runs the reference, and logs that.

    Args:
        A: The left operand; batches broadcast as in `torch.matmul`.
        B: The right operand, of A's floating dtype.
        block_shape: The tile along M, N and K: powers of two from 16 to 256.

    Returns:
        The product, as the kind of array that A holds. It has no autograd history.
    """
    for name, array in (("A", A), ("B", B)):
        if not isinstance(array, TileArray):
            raise TypeError(
                f"tiled_gemm: {name} is a {type(array).__name__}, but needs a TileArray"
            )
    a, b = (array.to_tensor().detach().resolve_neg() for array in (A, B))
    unserved_sizes = check_product("tiled_gemm", a, b, None, None)
    block = _check_block(block_shape, a.dtype)
    backends.require("tiled_gemm", "cutile", a.device)

    reason = unserved_sizes if a.is_cuda else "there is no GPU"
    if reason is None:
        out = _launch(describe_product(a, b, None, 1.0, 0.0, None), block)
        _row.report(f"gemm_cutile {block}", a, b)
    else:
        _logger.warning("tiled_gemm runs PyTorch's reference, not cuTile: %s", reason)
        with torch.autocast(a.device.type, enabled=False):
            out = torch.matmul(a, b)
    return TileArray(out, (*[1] * (out.dim() - 2), block.m, block.n) if out.dim() > 1 else None)


def _check_block(block_shape: Sequence[int], dtype: torch.dtype) -> Block:
    problem = f"tiled_gemm: block_shape is {block_shape!r}, but"
    try:
        block = Block(*map(operator.index, block_shape))
    except TypeError as error:
        raise ValueError(f"{problem} needs three integers: M, N and K") from error
    if not all(side in _BLOCK_SIDES for side in block):
        raise ValueError(f"{problem} each side needs to be one of {_BLOCK_SIDES}")
    if block.m * block.n > _MAX_BLOCK_OUTPUTS:
        raise ValueError(f"{problem} M * N needs to be at most {_MAX_BLOCK_OUTPUTS}")
    if (block.m + block.n) * block.k * dtype.itemsize > _MAX_BLOCK_OPERAND_BYTES:
        raise ValueError(f"{problem} (M + N) * K of {dtype} needs to fit into 64 KiB")
    return block
