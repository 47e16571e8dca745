"""What the ONNX Runtime and TVM bridges make of the op table."""

import torch

from tests.op_table import (
    OPS,
    Case,
    attention,
    batch_norm,
    convolution,
    ctc,
    fp8,
    grouped,
    images,
    layers,
    moe,
    norms,
    products,
)
from tests.support.differentiation import as_tuple
from torch_kernels.ops._core._registration import ROWS

OPS_BY_NAME = {op.name: op for op in OPS}
NATIVE_TWIN = {
    "gemm_triton": "gemm",
    "gemm_cutile": "gemm",
    "flash_attention": "attention",
    "flash_attention_triton": "attention",
}
HALF_ONLY = (
    "decode_linear",
    "decode_attention",
    "cached_attention",
    "quantized_linear",
    "dequantize",
)

# An export or a compilation takes seconds. So on the CPU the fused layers share one model per
# family, with a few samples each, where any other op has a model of all its samples.
FAMILIES = {
    "layers": layers.OPS,
    "norms": norms.OPS,
    "attention": attention.OPS,
    "matrices": (*grouped.OPS, *moe.OPS, *fp8.OPS, *convolution.OPS, *batch_norm.OPS),
    "images": images.OPS,
    "ctc": ctc.OPS,
}
BASIC_OPS = products.OPS
FUSED_OPS = tuple(op for op in OPS if op not in BASIC_OPS)
FAMILIES["others"] = tuple(op for op in FUSED_OPS if not any(op in x for x in FAMILIES.values()))

# Beside the typical samples: absent tensors, mixed dtypes, options, and no rows.
_MORE_SAMPLES = {
    "mlp": ("no_biases", "empty_rows"),
    "gated_mlp": ("odd", "one_bias"),
    "multi_linear_2": ("mixed_layouts",),
    "multi_linear_4": ("odd",),
    "linear_cross_entropy": ("odd", "wide_out", "byte_targets", "capped_per_row", "empty_rows"),
    "layer_norm": ("plain", "two_dims", "odd_wide_parameters", "empty"),
    "rms_norm": ("one_plus_weight", "transposed"),
    "add_layer_norm": ("broadcast_residual",),
    "add_rms_norm": ("wide_residual",),
    "rope": ("wide_tables", "packed_interleaved", "empty"),
    "rms_norm_rope": ("partial_one_plus_weight",),
    "modulated_norm": ("per_token_rms",),
    "moe": ("gpt_oss",),
    "write_cache": ("ring", "one_start", "no_values"),
    "decode_linear": ("gate", "everything"),
    "cached_attention": ("growing_step", "first_prompt"),
    "place_tokens": ("unused_columns",),
    "quantized_linear": ("int8", "fp8_blocks", "experts"),
    "dequantize": ("ragged",),
    "decode_attention": ("ring", "cross"),
    "sample": ("greedy", "ties"),
    "unpad_indices": ("all_padding",),
    "gather_rows": ("outside",),
    "attention": ("wide_bias", "capped_with_wide_sinks", "empty_keys"),
    "multi_head_attention": ("packed_bounds", "empty_keys"),
    "flash_attention": ("unaligned_head_size", "negative_scale"),
    "grouped_gemm": ("bad_offsets",),
    "scaled_gemm": ("per_tensor", "odd"),
    "quantize": ("per_tensor", "zero_row"),
    "conv2d": ("resnet", "odd_dilated", "empty_batch"),
    "batch_norm": ("wide_parameters", "plain", "odd_volume"),
    "max_pool2d": ("dilated", "empty"),
    "avg_pool2d": ("counted", "gaps"),
    "adaptive_avg_pool2d": ("wide",),
    "interpolate": ("nearest", "nearest_exact", "bicubic_corners", "smooth_bicubic", "empty"),
    "grid_sample": ("reflected", "nearest_border", "no_points"),
    "warp_affine": ("sized",),
    "deform_conv2d": ("grouped", "plain"),
    "ctc_loss": ("impossible", "concatenated"),
}


def native_name(op):
    return NATIVE_TWIN.get(op.name, op.name)


def is_in_library(op):
    """Whether a stored model may call the native library for it."""
    return not op.name.startswith("_") and OPS_BY_NAME[native_name(op)].backend is None


def has_route(op, dtype, on_hopper):
    """Whether the library serves any of its samples. cuBLASLt stands in for none of these."""
    if op.name in HALF_ONLY:
        return dtype != torch.float32
    if op.name == "scaled_gemm":
        return on_hopper
    return op.name not in ("grouped_gemm", "moe", "conv2d", "conv2d_nhwc", "linear_norm") or (
        on_hopper and dtype != torch.float32
    )


def few_cases(family):
    """Of the family's public ops."""
    return [
        Case(op, sample)
        for op in filter(is_in_library, FAMILIES[family])
        for sample in dict.fromkeys((*op.typical, *_MORE_SAMPLES.get(op.name, ())))
    ]


def contiguous(args):
    """Both runtimes have only such tensors."""
    return tuple(
        arg.clone(memory_format=torch.contiguous_format) if torch.is_tensor(arg) else arg
        for arg in args
    )


def _defaults(op):
    return [parameter.default_value for parameter in op._schema.arguments]


def _comparable(tensor):
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


def count_served(cases, arguments, results):
    """How many calls launch our kernels in PyTorch. Asserts that `results` has their bits."""
    count = 0
    for case, strided, result in zip(cases, arguments, results, strict=True):
        # The layout chooses the kernel.
        name, args = native_name(case.op), contiguous(strided)
        if case.op.name in NATIVE_TWIN:
            args = ROWS[case.ours].twin_arguments(*args, *_defaults(case.ours)[len(args) :])
        if getattr(torch.ops.Kernels, f"_{name}_supported")(*args):
            expected = as_tuple(getattr(torch.ops.Kernels, name)(*args))
            torch.testing.assert_close(
                [*map(_comparable, as_tuple(result))],
                [*map(_comparable, expected)],
                rtol=0,
                atol=0,
                equal_nan=True,
                msg=f"{case.sample} has other bits than in PyTorch: {{}}".format,
            )
            count += any(out.numel() for out in expected)
    return count
