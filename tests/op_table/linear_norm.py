"""`linear_norm`."""

import torch.nn.functional as F

from tests.op_table.base import Op


def pytorch_linear_norm(x, weight, bias, residual, norm_weight, norm_bias, eps, centered):
    total = F.linear(x, weight, bias) + (0 if residual is None else residual)
    if centered:
        return F.layer_norm(total, total.shape[-1:], norm_weight, norm_bias, eps)
    return F.rms_norm(total, total.shape[-1:], norm_weight, eps)


SAMPLES = {
    "layer_norm": lambda t: (
        *(t(2, 9, 24), t.weight(128, 24), t(128), t(2, 9, 128)),
        *(t(128), t(128), 1e-5, True),
    ),
    "rms_norm": lambda t: (t(7, 5).T, t(7, 11).T, None, None, None, None, 1e-3, False),
    "empty_rows": lambda t: (t(0, 8), t(8, 8), None, None, t(8), None, 1e-5, True),
}

OPS = (
    Op(
        "linear_norm",
        pytorch_linear_norm,
        "gemm_sm90",
        SAMPLES,
        ("layer_norm",),
        mapped_in_one_call=(),
    ),
)
