"""The Triton GEMM's configurations, and the heuristic that picks one."""

from typing import NamedTuple

import torch

from torch_kernels._gpu import HOPPER, Gpu
from torch_kernels.ops._core._operands import ceil_div, typical
from torch_kernels.ops.gemm._product import Product


class GemmConfig(NamedTuple):
    """`programs_per_sm` is that of the persistent TMA kernel; 0 selects the plain kernel."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    programs_per_sm: int = 0
    swizzle: int = 8

    def __str__(self) -> str:
        kind = f"persistent x{self.programs_per_sm}" if self.programs_per_sm else "plain"
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        return f"{kind} {tile} warps={self.warps} stages={self.stages}"


# Each with its share of the best one's rate while every SM is busy.
_HOPPER = {
    GemmConfig(128, 256, 64, 8, 4, 1): 1.0,
    GemmConfig(128, 128, 64, 4, 5, 1): 0.9,
    GemmConfig(64, 128, 128, 4, 4, 1): 0.77,
    GemmConfig(64, 64, 128, 4, 5, 1): 0.48,
}
# These fit the 99 KB of shared memory of sm_86 and sm_89.
_PLAIN = {
    GemmConfig(128, 128, 32, 4, 4): 1.0,
    GemmConfig(64, 128, 64, 4, 3): 0.8,
    GemmConfig(64, 64, 64, 4, 4): 0.6,
    GemmConfig(16, 64, 128, 4, 4): 0.2,
}
_FLOAT32 = {
    GemmConfig(128, 64, 32, 8, 3): 1.0,
    GemmConfig(32, 32, 32, 4, 3): 0.5,
}


def list_configs(dtype: torch.dtype, gpu: Gpu) -> tuple[GemmConfig, ...]:
    return tuple(_rates(dtype, gpu))


def choose_config(product: Product, gpu: Gpu) -> GemmConfig:
    """The tile with the least work for the busiest SM."""
    batches, m, n, _ = map(typical, product.extents)
    rates = _rates(product.a.dtype, gpu)

    def cost(config: GemmConfig) -> float:
        tiles = batches * ceil_div(m, config.block_m) * ceil_div(n, config.block_n)
        return ceil_div(tiles, gpu.sm_count) * config.block_m * config.block_n / rates[config]

    return min(rates, key=cost)


def _rates(dtype: torch.dtype, gpu: Gpu) -> dict[GemmConfig, float]:
    if dtype == torch.float32:
        return _FLOAT32
    return _HOPPER if gpu.arch == HOPPER else _PLAIN
