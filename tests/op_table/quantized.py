"""`quantized_linear` and `dequantize`."""

import torch

from tests.op_table.base import GELU, NONE, SILU, Op
from tests.op_table.grouped import pytorch_grouped_gemm
from tests.op_table.products import pytorch_linear

FORMS = "int4", "int4_symmetric", "int8", "fp8", "fp8_blocks", "fp8_tensor"


def pytorch_dequantize(weight, scale, zero_point=None, group_size=128, out_dtype=None):
    dtype = scale.dtype if scale.dtype == torch.float64 else out_dtype or scale.dtype
    is_packed = weight.dtype == torch.uint8
    values = torch.stack([weight & 15, weight >> 4], -1).flatten(-2) if is_packed else weight

    def spread(per_group):
        for dim, size in zip((-1, -2), values.shape[-2:], strict=True):
            if per_group.shape[dim] not in (1, size):
                per_group = per_group.repeat_interleave(group_size, dim).narrow(dim, 0, size)
        return per_group.mT

    values = values.to(torch.promote_types(dtype, torch.float32))
    if is_packed:
        values = values - (8 if zero_point is None else spread(zero_point))
    return (values * spread(scale)).to(dtype)


def pytorch_quantized_linear(
    x, weight, scale, zero_point, group_size, bias=None, residual=None, offsets=None, code=NONE
):
    plain = pytorch_dequantize(weight, scale, zero_point, group_size, x.dtype)
    if offsets is None:
        return pytorch_linear(x, plain, bias, residual, code)
    return pytorch_grouped_gemm(x, plain.mT, offsets, bias, code)


def stored(t, form, columns, depth, group_size=128, experts=()):
    """The weight, the scale, the zero point and the group size."""

    def codes(*shape):
        return (t(*experts, *shape, dtype=torch.float32, scale=1e4).long() % 256).byte()

    def scales(spread, *shape, dtype=t.dtype):
        steps = t(*experts, *shape, dtype=torch.float32).abs() + 0.5
        return (steps / spread / max(depth, 1) ** 0.5).to(dtype)

    groups, blocks = -(-depth // group_size), -(-columns // group_size)
    if form.startswith("int4"):
        zero_point = codes(groups, columns) % 16 if form == "int4" else None
        return codes(columns, depth // 2), scales(8, groups, columns), zero_point, group_size
    if form == "int8":
        return codes(columns, depth).view(torch.int8), scales(96, 1, columns), None, group_size
    shape = {"fp8": (1, columns), "fp8_blocks": (groups, blocks), "fp8_tensor": (1, 1)}[form]
    values = t(*experts, columns, depth, dtype=torch.float32, scale=16).to(torch.float8_e4m3fn)
    scale = scales(20, *shape, dtype=t.dtype if form == "fp8" else torch.float32)
    return values, scale, None, group_size


def _experts(t, form, tokens, *ends):
    weight = stored(t, form, 24, 64, 64, experts=[len(ends)])
    offsets = torch.tensor(ends, dtype=torch.int32, device=t.device)
    return t(tokens, 64), *weight, t(len(ends), 24), None, offsets, SILU


def _with_transposed_scale(t):
    weight, scale, *others = stored(t, "int4_symmetric", 8, 64, 32)
    return t(2, 64), weight, scale.T.contiguous().T, *others


LINEAR_SAMPLES = {
    "int4": lambda t: (t(2, 3, 96), *stored(t, "int4", 40, 96, 32), t(40), t(2, 3, 40), None, GELU),
    "ragged": lambda t: (t(19, 576), *stored(t, "int4_symmetric", 33, 576)),
    "int8": lambda t: (t(81)[1:], *stored(t, "int8", 17, 80), t(34)[::2]),
    "fp8_blocks": lambda t: (t(144, 9).T, *stored(t, "fp8_blocks", 136, 144)),
    "wide_residual": lambda t: (t(3, 32), *stored(t, "fp8", 8, 32), None, t(8, dtype=t.wide)),
    "many_rows": lambda t: (t(257, 32), *stored(t, "fp8_tensor", 9, 32), t(9)),
    "experts": lambda t: _experts(t, "int4", 12, 0, 5, 3, 9),
    "odd": lambda t: (t(3, 10), *stored(t, "int4", 5, 10)),
    "transposed": _with_transposed_scale,
    "empty_rows": lambda t: (t(0, 32), *stored(t, "int8", 8, 32)),
}

DEQUANTIZE_SAMPLES = {
    "int4": lambda t: stored(t, "int4", 9, 128, 64),
    "ragged": lambda t: (*stored(t, "fp8_blocks", 130, 144), t.dtype),
    "experts": lambda t: stored(t, "int8", 5, 32, experts=[3]),
    "odd": lambda t: stored(t, "int4_symmetric", 3, 6),
    "empty": lambda t: stored(t, "fp8", 0, 16),
}

OPS = (
    Op(
        "quantized_linear",
        pytorch_quantized_linear,
        ("gemv", "gemm_sm90", "cublaslt"),
        LINEAR_SAMPLES,
        ("int4",),
        unserved=("odd", "transposed"),
        mapped_in_one_call=(0,),
        differentiable=False,
    ),
    Op(
        "dequantize",
        pytorch_dequantize,
        "dequantize",
        DEQUANTIZE_SAMPLES,
        ("int4",),
        unserved=("odd",),
        mapped_in_one_call=(),
        differentiable=False,
    ),
)
