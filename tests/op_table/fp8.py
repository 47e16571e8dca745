"""`scaled_gemm` and `quantize`."""

import torch

from tests.op_table.base import Op

FP8 = torch.float8_e4m3fn


def pytorch_scaled_gemm(a, b, scale_a, scale_b, bias=None, out_dtype=None):
    is_oracle = a.dtype == torch.float64
    wide = a.dtype if is_oracle else torch.float32
    out = (a.to(wide) @ b.to(wide)) * scale_a * scale_b + (0 if bias is None else bias.to(wide))
    return out if is_oracle else out.to(out_dtype or torch.bfloat16)


def pytorch_quantize(x, per_row=True):
    is_oracle = x.dtype == torch.float64
    x = x if is_oracle else x.float()
    magnitudes = torch.nn.functional.pad(x.abs() if per_row else x.abs().flatten(), (0, 1))
    peak = magnitudes.amax(-1, keepdim=per_row)
    scale = (peak * (1 / 448)).masked_fill(peak == 0, 1)
    scaled = (x * scale.reciprocal()).clamp(-448, 448)
    return scaled if is_oracle else scaled.to(FP8), scale


# Tensor cores add FP8 products with fewer bits than float32 has. On these values no sum is rounded.
def _integers(t, *shape, dtype=FP8):
    return t(*shape, dtype=torch.float32, scale=2).round().to(dtype)


def _scales(t, *shape):
    return (_integers(t, *shape, dtype=torch.float32).abs() + 1) / 16


def _product(t, a, b, scale_a, scale_b, bias_dtype=None):
    bias = None if bias_dtype is None else _integers(t, b.shape[1], dtype=bias_dtype)
    return a, b, _scales(t, *scale_a), _scales(t, *scale_b), bias, t.dtype


SCALED_GEMM_SAMPLES = {
    "rows_and_columns": lambda t: _product(
        t, _integers(t, 2, 9, 160), _integers(t, 40, 160).T, (2, 9, 1), (1, 40), t.dtype
    ),
    "per_tensor": lambda t: (
        *(_integers(t, *shape, dtype=t.wide).abs().to(FP8) for shape in ((24, 32), (32, 16))),
        *(_scales(t), _scales(t, 1)),
    ),
    "odd": lambda t: _product(
        t, _integers(t, 67, 131).T, _integers(t, 67, 45), (131, 1), (45,), torch.float32
    ),
    "offset": lambda t: _product(
        t, _integers(t, 9, 33)[:, 1:], _integers(t, 24, 33)[:, 1:].T, (1, 1), (24,)
    ),
    "empty_rows": lambda t: _product(t, _integers(t, 0, 16), _integers(t, 16, 8), (0, 1), ()),
    "empty_k": lambda t: _product(t, _integers(t, 4, 0), _integers(t, 0, 8), (), (), t.dtype),
}


def _input(t, *shape):
    """Never float64, by which `pytorch_quantize` knows the oracle."""
    return t(*shape, dtype=torch.float32 if t.dtype == torch.float64 else t.dtype, scale=5)


QUANTIZE_SAMPLES = {
    "rows": lambda t: (_input(t, 2, 9, 264),),
    "per_tensor": lambda t: (_input(t, 33, 40).T, False),
    "odd": lambda t: (_input(t, 7, 132)[:, 1:],),
    "zero_row": lambda t: (_input(t, 16, 5).tril(-1).T,),
    "empty_rows": lambda t: (_input(t, 0, 8), False),
    "empty_columns": lambda t: (_input(t, 3, 0),),
}

OPS = (
    Op(
        "scaled_gemm",
        pytorch_scaled_gemm,
        "gemm_sm90",
        SCALED_GEMM_SAMPLES,
        ("rows_and_columns",),
        mapped_in_one_call=(0, 2),
        differentiable=False,
    ),
    Op("quantize", pytorch_quantize, "quantize", QUANTIZE_SAMPLES, ("rows",), differentiable=False),
)
