"""Fused GPU kernels as PyTorch custom ops.

Importing the package registers `torch.ops.Kernels.*`. Without PyTorch, the path functions and
`torch_kernels.dlpack` still work. `import torch_kernels.tensorflow` does not import PyTorch.
"""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING

from torch_kernels import _deferred
from torch_kernels._native import core_library_path, include_dir, library_path

__version__ = "0.1.0"

__all__ = [
    "adaptive_avg_pool2d",
    "add_layer_norm",
    "add_modulated_norm",
    "add_rms_norm",
    "attention",
    "avg_pool2d",
    "batch_norm",
    "cached_attention",
    "conv2d",
    "core_library_path",
    "ctc_loss",
    "cutile",
    "decode_attention_",
    "decode_linear",
    "deform_conv2d",
    "dequantize",
    "explain",
    "flash_attention",
    "gated_mlp",
    "gather_rows",
    "gelu",
    "gemm",
    "grid_sample",
    "grouped_gemm",
    "include_dir",
    "interpolate",
    "layer_norm",
    "library_path",
    "linear",
    "linear_cross_entropy",
    "load_quantized",
    "log_probabilities",
    "max_pool2d",
    "mlp",
    "modulated_norm",
    "moe",
    "multi_linear",
    "nn",
    "optimize",
    "place_tokens",
    "quantize",
    "quantize_weights",
    "quantized_linear",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "sample",
    "scaled_gemm",
    "triton",
    "unpad_indices",
    "warp_affine",
    "write_cache",
    "write_cache_",
]

_has_torch = importlib.util.find_spec("torch") is not None
if _has_torch and _deferred.is_for_tensorflow():
    sys.meta_path.insert(0, _deferred.Finder)
elif TYPE_CHECKING or _has_torch:
    from torch_kernels import cutile, nn, triton
    from torch_kernels.frontend.explain._explain import explain
    from torch_kernels.frontend.optimize._optimize import optimize
    from torch_kernels.frontend.transformers._loading import load_quantized
    from torch_kernels.frontend.weights._quantize import quantize_weights
    from torch_kernels.ops.activation import gelu
    from torch_kernels.ops.attention.function import attention
    from torch_kernels.ops.cache.attend import decode_attention_
    from torch_kernels.ops.cache.cached import cached_attention, place_tokens
    from torch_kernels.ops.cache.write import write_cache, write_cache_
    from torch_kernels.ops.fp8 import _experts  # noqa: F401 (it registers the ops on blocks)
    from torch_kernels.ops.fp8.quantize import quantize
    from torch_kernels.ops.fp8.scaled_gemm import scaled_gemm
    from torch_kernels.ops.gemm import linear_norm  # noqa: F401 (it registers its op)
    from torch_kernels.ops.gemm.gated_mlp import gated_mlp
    from torch_kernels.ops.gemm.linear import linear
    from torch_kernels.ops.gemm.matmul import gemm
    from torch_kernels.ops.gemm.mlp import mlp
    from torch_kernels.ops.gemm.multi_linear import multi_linear
    from torch_kernels.ops.gemv.decode import decode_linear
    from torch_kernels.ops.gemv.dequantize import dequantize
    from torch_kernels.ops.gemv.quantized import quantized_linear
    from torch_kernels.ops.loss.ctc import ctc_loss
    from torch_kernels.ops.loss.function import linear_cross_entropy, log_probabilities
    from torch_kernels.ops.moe.function import moe
    from torch_kernels.ops.moe.grouped_gemm import grouped_gemm
    from torch_kernels.ops.norm.functions import add_layer_norm, add_rms_norm, layer_norm, rms_norm
    from torch_kernels.ops.norm.modulated import add_modulated_norm, modulated_norm
    from torch_kernels.ops.norm.with_rope import rms_norm_rope
    from torch_kernels.ops.padding import gather_rows, unpad_indices
    from torch_kernels.ops.rope import rope
    from torch_kernels.ops.sampling import sample
    from torch_kernels.ops.vision.batch_norm import batch_norm
    from torch_kernels.ops.vision.conv import conv2d
    from torch_kernels.ops.vision.deform_conv import deform_conv2d
    from torch_kernels.ops.vision.grid_sample import grid_sample, warp_affine
    from torch_kernels.ops.vision.max_pool import max_pool2d
    from torch_kernels.ops.vision.resample import adaptive_avg_pool2d, avg_pool2d, interpolate
    from torch_kernels.triton import flash_attention

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "dlpack":
            return importlib.import_module("torch_kernels.dlpack")
        subpackages = "benchmark", "frontend", "ops", "rewrite"
        if _deferred.Finder in sys.meta_path and name in (*__all__, *subpackages):
            importlib.import_module("torch_kernels.ops")  # The finder then imports the rest.
            return globals()[name]
        if name in __all__:
            raise ImportError(
                f"torch_kernels.{name} needs PyTorch, which is not installed. "
                "Install it with `pip install torch`."
            )
        raise AttributeError(f"module 'torch_kernels' has no attribute {name!r}")
