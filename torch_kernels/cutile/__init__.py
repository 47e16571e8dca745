"""A GEMM in NVIDIA's cuTile, for tensors and for arrays. It needs the extra `[cutile]`."""

from torch_kernels.cutile._arrays import TileArray, tile_kernel
from torch_kernels.cutile._gemm_ops import tiled_gemm

__all__ = ["TileArray", "tile_kernel", "tiled_gemm"]
