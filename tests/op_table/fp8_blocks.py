"""The rows that make and multiply blocks of FP8. Their counterparts go block by block."""

import itertools

import torch
import torch.nn.functional as F

from tests.op_table import norms
from tests.op_table.base import ACTIVATIONS, GELU, RELU, SILU, SQUARED_RELU, Op

FP8, SIDE = torch.float8_e4m3fn, 128


def _whole(x, dims=2):
    return F.pad(x, [0, -x.shape[-1] % SIDE, 0, -x.shape[-2] % SIDE][: 2 * dims])


def _scales(powers):
    """On a GPU, `ldexp` is not exact."""
    return (powers.long().repeat_interleave(SIDE, -1) + 1023 << 52).view(torch.float64)


def _packed(x, powers, height):
    """`powers` has a row for each run of `height` rows, whose first keeps them."""
    powers = powers.repeat_interleave(height, -2)
    values = (x.double() / _scales(powers)).float().to(FP8)
    scales = _whole((powers + 127).to(torch.uint8), 1)
    scales[..., torch.arange(x.shape[-2]) % height > 0, :] = 0
    return torch.cat([values.view(torch.uint8), scales], -1)


def _powers(matrix):
    count = next(x for x in itertools.count() if x * (SIDE + 1) + -x % SIDE == matrix.shape[-1])
    return matrix[..., count * SIDE :][..., :count].int() - 127


def to_blocks(x, height=1):
    x = _whole(x.float(), 1)
    peaks = x.abs().unflatten(-1, (x.shape[-1] // SIDE, SIDE)).amax(-1)
    peaks = peaks.unflatten(-2, (x.shape[-2] // height, height)).amax(-2)
    return _packed(x, torch.frexp(peaks).exponent.sub(8).where(peaks > 0, -126), height)


def from_blocks(matrix):
    powers = _powers(matrix)
    firsts = powers[..., ::SIDE, :].repeat_interleave(SIDE, -2)[..., : matrix.shape[-2], :]
    scales = _scales(powers.where(powers > -127, firsts))
    return matrix[..., : scales.shape[-1]].view(FP8).double() * scales


def _transposed(matrix):
    matrix = F.pad(matrix, (0, 0, 0, -matrix.shape[-2] % SIDE))
    x, powers = from_blocks(matrix), _powers(matrix).clamp(min=-126)
    powers = powers.unflatten(-2, (x.shape[-2] // SIDE, SIDE)).amax(-2)
    return _packed(x.mT, powers.mT, SIDE)


def _copies(x, is_square, plain, transposed):
    rows = to_blocks(_whole(x), SIDE if is_square else 1)
    absent = x.new_empty(0, dtype=torch.uint8)
    return rows if plain else absent, _transposed(rows) if transposed else absent


def _copies_of_rows(x, transposed):
    return to_blocks(x), _copies(x, False, False, transposed)[1]


def pytorch_quantize(*args):
    *parts, is_weight, plain, transposed = args
    x = torch.cat([_whole(x.float()) for x in parts if x is not None], -2 if is_weight else -1)
    return _copies(x, is_weight, plain, transposed)


def pytorch_transpose(x, sources=None):
    if sources is not None:
        x = torch.stack([x[i] if 0 <= i < len(x) else x.new_zeros(x.shape[1]) for i in sources])
    return _transposed(x)


def pytorch_normalize(x, residual, weight, bias, eps, weight_offset, centered, transposed):
    total = x if residual is None else x + residual
    out = total.double() - total.double().mean(1, keepdim=True) * centered
    out = out * (out.square().mean(1, keepdim=True) + eps).rsqrt()
    out = out * (1 if weight is None else weight.double() + weight_offset)
    copies = _copies_of_rows(out + (0 if bias is None else bias), transposed)
    return *copies, x.new_empty(0) if residual is None else total.contiguous()


def pytorch_norm_backward(*args):
    *operands, _, transposed, _, bias_dtype = args
    of_x, _, *rest = norms.pytorch_norm_backward(*operands, True, args[1].dtype, True, bias_dtype)
    return of_x, *_copies_of_rows(of_x.flatten(0, -2), transposed), torch.stack(rest)


def exact_product(a, b, bias=None, residual=None, ends=None):
    a, b = from_blocks(a), from_blocks(b)
    if ends is None:
        return a @ b.T + sum(each for each in (bias, residual) if each is not None)
    groups = [slice(*each) for each in itertools.pairwise([0, *ends.tolist()])]
    if b.dim() == 2:
        return torch.stack([a[:, each] @ b[:, each].T for each in groups])
    out = a.new_zeros(len(a), b.shape[1])
    for index, each in enumerate(groups):
        out[each] = a[each] @ b[index].T + (0 if bias is None else bias[index])
    return out


def pytorch_gemm(a, b, bias, residual, ends, out_dtype, a_is_square):
    out = exact_product(a, b, bias, residual, ends)
    return out if bias.dtype == torch.float64 else out.to(out_dtype)


def _hidden(layer, activation, is_gated):
    gate, up = layer.tensor_split(2, 1) if is_gated else (layer, 1)
    return ACTIVATIONS[activation](gate) * up


def pytorch_hidden(a, b, bias, activation, is_gated, saves):
    layer = exact_product(a, b, bias).float()
    return to_blocks(_hidden(layer, activation, is_gated)), to_blocks(
        layer
    ) if saves else a.new_empty(0)


def pytorch_hidden_backward(grad, preactivation, activation, is_gated, *wants):
    with torch.enable_grad():
        layer = from_blocks(preactivation).float().clone().requires_grad_()
        hidden = _hidden(layer, activation, is_gated)
        (found,) = torch.autograd.grad(hidden, layer, _whole(grad.float(), 1).clone())
    return *_copies(found, False, *wants[:2]), _copies(hidden.detach(), False, False, wants[2])[1]


def _spread(t, *shape):
    """Its rows differ in scale by more than FP8's range."""
    return (t(*shape) * t(*shape[:-1], 1, scale=4).exp().clamp(max=1000)).to(t.dtype)


def integers(t, *shape, height=1):
    """The tensor cores round no sum of these. Their blocks differ in scale."""
    *batch, rows, columns = shape
    powers = t(*batch, -(-rows // height), -(-columns // SIDE), dtype=torch.float32).round()
    powers = powers.repeat_interleave(height, -2)
    x = t(*shape, dtype=torch.float32, scale=2).round() * _scales(powers)[..., :rows, :columns]
    return to_blocks(_whole(x / 8), height)[..., :rows, :]


def _ends(t, *values):
    return torch.tensor(values, dtype=torch.int32, device=t.device)


def _parts(*tensors):
    return *tensors, *[None] * (4 - len(tensors))


def _whole_numbers(t, *shape, dtype=None):
    return t(*shape, dtype=dtype, scale=2).round()


def _gate_and_up(t, *shape):
    """With a negative factor, the sign of a zero would depend on the order of the products."""
    return to_blocks(torch.cat([_whole_numbers(t, *shape), _whole_numbers(t, *shape).abs()], 1))


def _norm_gradient(t, grad_sum, transposed):
    """Beside `grad_sum`, the norm's own part is too small to decide how a value is rounded."""
    grad, x, weight = t(*grad_sum.shape, scale=1e-3), t(*grad_sum.shape), t(grad_sum.shape[-1])
    return (
        grad,
        x,
        weight,
        grad_sum.abs() * 2 + 5,
        1,
        1e-5,
        1.0,
        True,
        True,
        transposed,
        True,
        t.dtype,
    )


def operands(t, m, n, k, *batch):
    return integers(t, m, k), integers(t, *batch, n, k, height=SIDE)


QUANTIZE_SAMPLES = {
    "activation": lambda t: (*_parts(_spread(t, 131, 136)), False, True, True),
    "side_by_side": lambda t: (
        *_parts(*(_spread(t, 9, size) for size in (8, 256, 136))),
        *(False, True, True),
    ),
    "weights": lambda t: (
        *_parts(_spread(t, 136, 144), _whole_numbers(t, 144, 8).T),
        True,
        True,
        True,
    ),
    "experts": lambda t: (*_parts(_whole_numbers(t, 2, 136, 24).mT), True, False, True),
    "strided": lambda t: (*_parts(_spread(t, 5, 17)[:, 1:]), False, True, False),
    "empty_rows": lambda t: (*_parts(t(0, 8)), False, True, True),
}
TRANSPOSE_SAMPLES = {
    "all": lambda t: (to_blocks(_spread(t, 131, 136)),),
    "chosen": lambda t: (to_blocks(_spread(t, 7, 8)), _ends(t, 3, -1, 0, 7, 3, 6)),
}
NORMALIZE_SAMPLES = {
    "rms": lambda t: (t(5, 136), t(5, 136), t(136), None, 1e-6, 1.0, False, True),
    "layer": lambda t: (
        t(1, 1160) + 3,
        None,
        t(1160),
        t(1160, dtype=t.wide).abs() + 9,
        1e-5,
        0.0,
        True,
        False,
    ),
    "wider_residual": lambda t: (t(3, 8), t(3, 8, dtype=t.wide), None, None, 1e-5, 0.0, True, True),
    "empty_rows": lambda t: (t(0, 8), None, None, None, 1e-5, 0.0, False, True),
}
NORM_BACKWARD_SAMPLES = {
    "layer": lambda t: _norm_gradient(t, _whole_numbers(t, 2, 5, 136), True),
    "strided": lambda t: _norm_gradient(t, _whole_numbers(t, 8, 3).T, False),
}
GEMM_SAMPLES = {
    "layer": lambda t: (*operands(t, 131, 264, 648), t(264), t(131, 264), None, t.dtype, False),
    "square": lambda t: (
        *(integers(t, 131, 136, height=SIDE) for _ in "ab"),
        t(131),
        None,
        None,
        t.dtype,
        True,
    ),
    "odd": lambda t: (*operands(t, 1, 5, 8), t(5), None, None, t.dtype, False),
    "groups": lambda t: (
        *operands(t, 150, 136, 136, 3),
        *(t(3, 136), None, _ends(t, 5, 5, 140), t.dtype, False),
    ),
    "empty_k": lambda t: (*operands(t, 3, 8, 0), t(8), None, None, t.dtype, False),
}
HIDDEN_SAMPLES = {
    "gated": lambda t: (*operands(t, 19, 512, 136), None, SQUARED_RELU, True, True),
    "silu": lambda t: (*operands(t, 3, 256, 8), None, SILU, True, False),
    "plain": lambda t: (*operands(t, 131, 384, 8), None, RELU, False, True),
}
HIDDEN_BACKWARD_SAMPLES = {
    "gated": lambda t: (
        *(_whole_numbers(t, 131, 136).abs(), _gate_and_up(t, 131, 256), SQUARED_RELU),
        *(True, True, True, True),
    ),
    "gelu": lambda t: (t(2, 8), to_blocks(t(2, 8).abs()), GELU, False, True, False, True),
}

OPS = tuple(
    Op(
        f"_fp8_{name}",
        function,
        kernel,
        samples,
        (next(iter(samples)),),
        mapped_in_one_call=(),
        differentiable=False,
    )
    for name, function, kernel, samples in (
        ("quantize", pytorch_quantize, "fp8_blocks", QUANTIZE_SAMPLES),
        ("transpose", pytorch_transpose, "fp8_blocks", TRANSPOSE_SAMPLES),
        ("normalize", pytorch_normalize, "fp8_blocks", NORMALIZE_SAMPLES),
        ("norm_backward", pytorch_norm_backward, "fp8_blocks", NORM_BACKWARD_SAMPLES),
        ("gemm", pytorch_gemm, "gemm_sm90", GEMM_SAMPLES),
        ("hidden", pytorch_hidden, "gemm_sm90", HIDDEN_SAMPLES),
        ("hidden_backward", pytorch_hidden_backward, "fp8_blocks", HIDDEN_BACKWARD_SAMPLES),
    )
)
