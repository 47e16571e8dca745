"""The cuTile GEMM's tiles, and the heuristic that picks one."""

from typing import NamedTuple

from torch_kernels._gpu import HOPPER, Gpu
from torch_kernels.ops._core._operands import ceil_div
from torch_kernels.ops.gemm._product import Product


class Block(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


# Each with its share of the best one's rate while every SM is busy.
HOPPER_BLOCKS = {
    Block(128, 256, 64): 1.0,
    Block(128, 128, 64): 0.99,
    Block(64, 128, 128): 0.58,
    Block(64, 64, 128): 0.48,
}
OTHER_BLOCKS = {Block(128, 128, 32): 1.0, Block(64, 64, 32): 0.6}
FLOAT32_BLOCKS = {Block(64, 64, 32): 1.0}


def choose_block(product: Product, gpu: Gpu) -> Block:
    """The tile with the least work for the busiest SM."""
    batches, m, n, _ = product.extents
    if product.a.element_size() > 2:
        rates = FLOAT32_BLOCKS
    else:
        rates = HOPPER_BLOCKS if gpu.arch == HOPPER else OTHER_BLOCKS

    if product.c is not None:
        # Beside the largest accumulator, a block of c would spill the registers.
        rates = {block: rate for block, rate in rates.items() if block.n <= 128}

    def cost(block: Block) -> float:
        tiles = batches * ceil_div(m, block.m) * ceil_div(n, block.n)
        return ceil_div(tiles, gpu.sm_count) * block.m * block.n / rates[block]

    return min(rates, key=cost)
