"""The ops on the Triton GEMM."""

import torch
from torch import Tensor

from torch_kernels import _gpu
from torch_kernels.ops.backends import HAS_TRITON
from torch_kernels.ops.gemm._product import describe_product
from torch_kernels.ops.gemm.matmul import register_backend
from torch_kernels.triton._define import triton_op
from torch_kernels.triton._gemm_tiles import choose_config

if HAS_TRITON:
    from torch_kernels.triton._autotune import tuned_config
    from torch_kernels.triton._gemm import launch_gemm


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul` in Triton, with tiles from a heuristic. float32 never uses TF32."""
    out: Tensor = _heuristic.op(a, b)
    return out


def matmul_autotuned(a: Tensor, b: Tensor) -> Tensor:
    """`matmul` with the fastest tiles, which are timed once per size bucket and kept on disk."""
    out: Tensor = _autotuned.op(a, b)
    return out


@triton_op("gemm_triton")
def _gemm_triton(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    args = a, b, c, alpha, beta, out_dtype
    if not _heuristic.check(*args):
        out: Tensor = _heuristic.run_reference(*args)
        return out
    product = describe_product(*args)
    config = choose_config(product, _gpu.describe(a.device))
    launch_gemm(product, config)
    _heuristic.report(f"gemm_triton {config}", *args)
    return product.result()


# Opaque to torch.compile, because only real tensors can be timed.
@torch.library.custom_op("Kernels::_gemm_autotuned", mutates_args=())
def _gemm_autotuned(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    args = a, b, c, alpha, beta, out_dtype
    if not _autotuned.check(*args):
        out: Tensor = _autotuned.run_reference(*args)
        return out
    product = describe_product(*args)
    config = tuned_config(product, _gpu.describe(a.device))
    launch_gemm(product, config)
    _autotuned.report(f"gemm_triton {config}", *args)
    return product.result()


_heuristic = register_backend("gemm_triton", "triton")
_autotuned = register_backend("_gemm_autotuned", "triton")
