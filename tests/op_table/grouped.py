"""`grouped_gemm`."""

import torch
import torch.nn.functional as F

from tests.op_table.base import ACTIVATIONS, GELU, NONE, RELU, SILU, Op


def _rows_of_groups(offsets, tokens):
    """A column of flags per group. Slices would read the offsets, which vmap cannot."""
    row, start = torch.arange(tokens, device=offsets.device)[:, None], offsets.new_zeros(())
    for end in offsets.unbind():
        yield (start <= row) & (row < end)
        start = torch.maximum(start, end)


def pytorch_grouped_gemm_forward(a, b, offsets, bias=None, activation=NONE):
    out = 0.0
    for group, rows in enumerate(_rows_of_groups(offsets, a.shape[0])):
        addend = bias if bias is None or bias.dim() == 1 else bias[group]
        out = torch.where(rows, F.linear(a, b[group].T, addend), out)
    return ACTIVATIONS[activation](out), out


def pytorch_grouped_gemm(*args):
    return pytorch_grouped_gemm_forward(*args)[0]


def pytorch_weight_backward(a, grad, offsets, transposed):
    return torch.stack([(a * rows).T @ grad for rows in _rows_of_groups(offsets, a.shape[0])])


def _ends(t, *values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=t.device)


def _random_ends(t, groups, tokens):
    return t.targets(tokens, groups, ignored=tokens, dtype=torch.int32).sort().values


SAMPLES = {
    "experts": lambda t: (
        t(40, 24),
        t.weight(4, 32, 24).mT,
        _random_ends(t, 4, 40),
        t(4, 32),
        GELU,
    ),
    "empty_groups": lambda t: (t(12, 16), t(4, 16, 24), _ends(t, 0, 5, 5, 9), t(4, 24)),
    "odd": lambda t: (t(301, 67), t.weight(3, 45, 67).mT, _ends(t, 1, 270, 301), t(45), SILU),
    "bad_offsets": lambda t: (
        *(t(20, 16), t(5, 16, 8), _ends(t, -3, 9, 4, 2**40, 11, dtype=torch.int64)),
        *(t(5, 8), RELU),
    ),
    "offset": lambda t: (t(18, 25)[:, 1:], t(2, 25, 17)[:, 1:, 1:], _ends(t, 0, 7, 0, 18)[1::2]),
    "empty_rows": lambda t: (t(0, 16), t(2, 16, 8), _ends(t, 0, 0), t(2, 8)),
    "empty_k": lambda t: (t(6, 0), t(2, 0, 8), _ends(t, 2, 5), t(2, 8), GELU),
}

WEIGHT_BACKWARD_SAMPLES = {
    "empty_groups": lambda t: (t(12, 16), t(12, 24), _ends(t, 0, 5, 5, 9), False),
    "odd_transposed": lambda t: (t(150, 19), t(45, 150).T, _ends(t, 70, 3, 999), True),
}

OPS = (
    Op(
        "grouped_gemm",
        pytorch_grouped_gemm,
        "gemm_sm90",
        SAMPLES,
        ("experts",),
        mapped_in_one_call=(0,),
    ),
    # The costly tests reach these through the first.
    Op(
        "_grouped_gemm_forward",
        pytorch_grouped_gemm_forward,
        "gemm_sm90",
        {"experts": SAMPLES["experts"]},
        (),
    ),
    Op(
        "_grouped_gemm_weight_backward",
        pytorch_weight_backward,
        "gemm_sm90",
        WEIGHT_BACKWARD_SAMPLES,
        (),
    ),
)
