"""`gemm`, `linear` and the activations."""

import torch
import torch.nn.functional as F

from tests.op_table.base import ACTIVATIONS, GELU, GELU_TANH, HALF_DTYPES, NONE, RELU, SILU, Op


def _widened_matmul(a, b):
    """Half operands, a float32 result, and the half-precision backward of mixed precision."""
    narrow = a @ b
    a, b = a.detach(), b.detach()
    if a.is_cuda and a.dim() == b.dim() and a.shape[:-2] == b.shape[:-2] and a.dim() in (2, 3):
        wide = (torch.mm if a.dim() == 2 else torch.bmm)(a, b, out_dtype=torch.float32)
    else:
        wide = a.float() @ b.float()
    return wide + (narrow - narrow.detach())


def pytorch_gemm(a, b, c=None, alpha=1.0, beta=1.0, out_dtype=None):
    widens = out_dtype == torch.float32 and a.dtype in HALF_DTYPES
    if c is not None and c.dtype == a.dtype and a.dim() == b.dim() == 2 and not widens:
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    out = alpha * (_widened_matmul(a, b) if widens else a @ b)
    if c is not None:
        out = out + beta * c.expand_as(out)
    return out if out_dtype is None or a.dtype == torch.float64 else out.to(out_dtype)


def pytorch_linear_forward(x, weight, bias=None, residual=None, activation=NONE):
    if bias is None or (bias.dim() == 1 and weight.dim() == 2):
        preactivation = F.linear(x, weight, bias)
    else:
        preactivation = F.linear(x, weight) + bias
    out = ACTIVATIONS[activation](preactivation)
    return out if residual is None else out + residual.expand_as(out), preactivation


def pytorch_linear(*args):
    return pytorch_linear_forward(*args)[0]


def pytorch_gelu(x, approximate=False):
    return ACTIVATIONS[GELU_TANH if approximate else GELU](x)


@torch.enable_grad()  # Otherwise PyTorch picks a backward of SiLU that has no derivative.
def pytorch_activation_backward(grad, x, activation):
    return torch.func.vjp(ACTIVATIONS[activation], x)[1](grad)[0]


def _channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


GEMM_SAMPLES = {
    "mm": lambda t: (t(136, 72), t(72, 200)),
    "mm_nt": lambda t: (t(136, 72), t(200, 72).T),
    "mm_tn": lambda t: (t(72, 136).T, t(72, 200)),
    "mm_tt": lambda t: (t(72, 136).T, t(200, 72).T),
    "odd": lambda t: (t(131, 67), t(67, 259)),
    "odd_tt": lambda t: (t(67, 131).T, t(259, 67).T, t(131, 259)),
    "tiny": lambda t: (t(2, 3), t(3, 4)),
    "k_of_1": lambda t: (t(9, 1), t(1, 17)),
    "deep_and_thin": lambda t: (t(3, 2048), t(136, 2048).T, t(136)),
    "offset": lambda t: (t(24, 41)[:, 1:], t(41, 32)[1:], t(33)[1:]),
    "no_unit_stride": lambda t: (t(24, 80)[:, ::2], t(80, 96)[::2, ::3]),
    "stride_0": lambda t: (t(1, 16).expand(24, 16), t(16, 1).expand(16, 32)),
    "alpha": lambda t: (t(24, 16), t(16, 32), None, 0.3),
    "addmm": lambda t: (t(24, 16), t(16, 32), t(24, 32), 0.5, -1.5),
    "transposed_c": lambda t: (t(24, 16), t(16, 32), t(32, 24).T),
    "column_c": lambda t: (t(24, 16), t(16, 32), t(24, 1)),
    "scalar_c": lambda t: (t(24, 16), t(16, 32), t()),
    "beta_of_0": lambda t: (t(24, 16), t(16, 32), t(24, 32), 1.0, 0.0),
    "bmm": lambda t: (t(3, 40, 24), t(3, 24, 56)),
    "batched_bias": lambda t: (t(3, 10, 24), t(3, 16, 24).mT, t(3, 1, 16), 2.0, 0.5),
    "shared_b": lambda t: (t(2, 3, 10, 24), t(24, 16), t(16)),
    "shared_b_batched_c": lambda t: (t(3, 10, 24), t(16, 24).T, t(10, 16)),
    "shared_a": lambda t: (t(10, 24), t(3, 24, 16)),
    "broadcast_batches": lambda t: (t(2, 1, 10, 24), t(3, 24, 16), t(2, 1, 1, 16)),
    "attention_heads": lambda t: (t(2, 9, 3, 8).transpose(1, 2), t(2, 9, 3, 8).permute(0, 2, 3, 1)),
    "dot": lambda t: (t(24), t(24)),
    "matrix_vector": lambda t: (t(40, 24), t(24), t(40)),
    "vector_matrix": lambda t: (t(24), t(24, 40), t(40)),
    "batch_vector": lambda t: (t(3, 10, 24), t(24), t(3, 1)),
    "vector_batch": lambda t: (t(24), t(3, 24, 16), t(3, 16)),
    "wide_c": lambda t: (t(24, 16), t(16, 32), t(24, 32, dtype=t.wide)),
    "wide_c_narrow_out": lambda t: (t(24, 16), t(16, 32), t(32, dtype=t.wide), 1.0, 1.0, t.dtype),
    "wide_out": lambda t: (t(72, 16), t(16, 88), None, 1.0, 1.0, t.wide),
    "wide_out_batched": lambda t: (t(2, 40, 16), t(2, 16, 56), t(56), 0.5, 2.0, t.wide),
    "empty_m": lambda t: (t(0, 16), t(16, 8), t(8)),
    "empty_n": lambda t: (t(8, 16), t(16, 0)),
    "empty_k": lambda t: (t(8, 0), t(0, 16), t(16), 1.0, 2.0),
    "empty_batch": lambda t: (t(0, 4, 16), t(16, 8), t(4, 8)),
}

LINEAR_SAMPLES = {
    "plain": lambda t: (t(136, 72), t.weight(200, 72)),
    "bias": lambda t: (t(2, 9, 24), t.weight(40, 24), t(40)),
    "gelu": lambda t: (t(2, 68, 72), t.weight(200, 72), t(200), None, GELU),
    "gelu_tanh": lambda t: (t(18, 24), t.weight(40, 24), None, None, GELU_TANH),
    "relu": lambda t: (t(18, 24), t.weight(40, 24), t(40), None, RELU),
    "relu_residual": lambda t: (t(18, 24), t.weight(40, 24), t(40), t(18, 40), RELU),
    "silu": lambda t: (t(18, 24), t.weight(40, 24), t(40), None, SILU),
    "residual": lambda t: (t(18, 24), t.weight(40, 24), None, t(18, 40)),
    "everything": lambda t: (t(2, 9, 24), t.weight(40, 24), t(40), t(2, 9, 40), GELU),
    "odd": lambda t: (t(131, 67), t.weight(259, 67), t(259), t(131, 259), SILU),
    "decode": lambda t: (t(1, 2048), t.weight(264, 2048), t(264), t(1, 264), GELU),
    "offset": lambda t: (t(18, 25)[:, 1:], t.weight(41, 24)[1:], t(41)[1:], t(18, 41)[:, 1:]),
    "transposed": lambda t: (t(24, 16).T, t.weight(24, 40).T, t(40), t(40, 16).T, GELU_TANH),
    "sequence_first": lambda t: (t(9, 2, 24).transpose(0, 1), t.weight(40, 24), t(40)),
    "broadcast_residual": lambda t: (t(2, 9, 24), t.weight(40, 24), t(40), t(9, 1), GELU),
    "wide_residual": lambda t: (t(18, 24), t.weight(40, 24), t(40), t(18, 40, dtype=t.wide), GELU),
    "matrix_bias": lambda t: (t(2, 9, 24), t.weight(40, 24), t(9, 40), None, SILU),
    "vector_x": lambda t: (t(24), t.weight(40, 24), t(40), t(40), GELU),
    "vector_weight": lambda t: (t(2, 9, 24), t.weight(24), t(), t(9)),
    "empty_rows": lambda t: (t(0, 24), t.weight(40, 24), t(40), None, GELU),
    "empty_batch": lambda t: (t(0, 9, 24), t.weight(40, 24), t(40), t(9, 40)),
    "empty_features": lambda t: (t(9, 0), t.weight(40, 0), t(40), None, GELU),
}

GELU_SAMPLES = {
    "erf": lambda t: (t(33, 1031, scale=2),),
    "tanh": lambda t: (t(33, 1031, scale=2), True),
    "scalar": lambda t: (t(),),
    "offset": lambda t: (t(1032)[1:],),
    "sliced": lambda t: (t(9, 25)[:, 1:], True),
    "transposed": lambda t: (t(24, 9).T,),
    "channels_last": lambda t: (_channels_last(t(2, 8, 3, 5)),),
    "permuted_slice": lambda t: (t(4, 6, 10).permute(2, 0, 1)[::2],),
    "stride_0": lambda t: (t(9, 1).expand(9, 24),),
    "empty": lambda t: (t(0, 8),),
}

ACTIVATION_BACKWARD_SAMPLES = {
    "gelu": lambda t: (t(33, 1031), t(33, 1031, scale=2), GELU),
    "gelu_tanh": lambda t: (t(33, 1031), t(33, 1031, scale=2), GELU_TANH),
    "relu": lambda t: (t(9, 24), t(9, 24), RELU),
    "silu": lambda t: (t(9, 24), t(9, 24, scale=2), SILU),
    "offset": lambda t: (t(1032)[1:], t(1033)[2:], GELU),
    "transposed_grad": lambda t: (t(24, 9).T, t(9, 24), RELU),
    "transposed_x": lambda t: (t(9, 24), t(24, 9).T, SILU),
    "stride_0_grad": lambda t: (t().expand(2, 8, 3, 5), _channels_last(t(2, 8, 3, 5)), GELU),
    "empty": lambda t: (t(0, 8), t(0, 8), GELU),
}


OPS = (
    Op("gemm", pytorch_gemm, "gemm_sm90", GEMM_SAMPLES, ("batched_bias", "wide_c")),
    Op(
        "linear",
        pytorch_linear,
        "gemm_sm90",
        LINEAR_SAMPLES,
        ("bias", "everything"),
        ("matrix_bias",),
    ),
    Op("gelu", pytorch_gelu, "activation", GELU_SAMPLES, ("channels_last",)),
    Op(
        "_linear_forward",
        pytorch_linear_forward,
        "gemm_sm90",
        {name: LINEAR_SAMPLES[name] for name in ("bias", "gelu", "odd", "decode", "wide_residual")},
        ("wide_residual",),
    ),
    Op(
        "_activation_backward",
        pytorch_activation_backward,
        "activation",
        ACTIVATION_BACKWARD_SAMPLES,
        ("transposed_x",),
    ),
    *(
        Op(f"gemm_{name}", pytorch_gemm, f"gemm_{name}", GEMM_SAMPLES, ("batched_bias",), (), name)
        for name in ("triton", "cutile")
    ),
)
