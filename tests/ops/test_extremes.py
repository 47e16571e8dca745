"""Huge sizes, special values and precision settings."""

import pytest
import torch
import torch.nn.functional as F

from tests.op_table import (
    ACTIVATIONS,
    GELU,
    GELU_TANH,
    HALF_DTYPES,
    NONE,
    RELU,
    SILU,
    Maker,
    dtypes,
    pytorch_activation_backward,
    pytorch_gelu,
    pytorch_gemm,
    pytorch_linear,
)
from tests.op_table.layers import NO_REDUCTION, SUM, pytorch_gated_mlp, pytorch_loss, pytorch_mlp
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import (
    assert_trains_alike,
    our_backward,
    values_and_gradients,
    with_grad,
)
from tests.support.extreme_values import by_magnitude, every_value

K = torch.ops.Kernels
INF, NAN = float("inf"), float("nan")


@pytest.fixture
def _room_for_large_tensors():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def large(test):
    needs_room = pytest.mark.usefixtures("_room_for_large_tensors")
    return pytest.mark.gpu(pytest.mark.large(needs_room(test)))


def assert_part_matches(part, pytorch, *args):
    assert_matches(lambda *_: part, pytorch, *args)


@large
@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
def test_gelu_over_more_than_2_to_the_31_elements(start):
    x = torch.randn(start + 2**31 + 5, device="cuda", dtype=torch.bfloat16)[start:]
    ends = (slice(4096), slice(-4096, None))
    out = K.gelu(x)
    for end in ends:
        assert_part_matches(out[end], pytorch_gelu, x[end])
    grad = K._activation_backward(out, x, GELU)
    for end in ends:
        assert_part_matches(grad[end], pytorch_activation_backward, out[end], x[end], GELU)


@large
def test_strided_gelu_past_2_to_the_31_elements():
    x = torch.randn(70000, 32769, device="cuda", dtype=torch.bfloat16)[:, 1:]
    assert_part_matches(K.gelu(x)[-2:], pytorch_gelu, x[-2:])


@large
def test_products_with_an_output_or_operand_of_70000_by_32768():
    make = Maker("cuda", torch.bfloat16)
    x, weight, bias = make(70000, 16), make.weight(32768, 16), make(32768)
    out = K.linear(x, weight, bias, None, GELU)
    for rows in (slice(8), slice(65532, 65540), slice(-8, None)):
        assert_part_matches(out[rows], pytorch_linear, x[rows], weight, bias, None, GELU)
    assert_part_matches(K.gemm(out, weight)[-64:], pytorch_gemm, out[-64:], weight)
    assert_part_matches(K.gemm(out.T, x)[-64:], pytorch_gemm, out[:, -64:].T, x)
    summed = K.gemm(x, weight.T, out)
    assert_part_matches(summed[-8:], pytorch_gemm, x[-8:], weight.T, out[-8:])


@large
@pytest.mark.parametrize("gated", [False, True], ids=["mlp", "gated_mlp"])
def test_a_hidden_layer_past_2_to_the_31_elements(gated):
    make = Maker("cuda", torch.bfloat16)
    hidden = 16384 if gated else 32768  # The gated MLP saves two planes.
    x, first, second = make(70000, 16), make.weight(hidden, 16), make.weight(16, hidden)
    ours, pytorch = (K.gated_mlp, pytorch_gated_mlp) if gated else (K.mlp, pytorch_mlp)
    rest = (first, make.like(first), second) if gated else (first, make(hidden), second, make(16))
    # Only the last rows have a gradient, so they alone give the weights' gradients too.
    grad = make(64, 16)
    padded = [F.pad(grad, (0, 0, len(x) - 64, 0))]
    (out, grad_x, *others), _ = values_and_gradients(ours, (x, *rest), padded)
    theirs, _ = values_and_gradients(pytorch, (x[-64:], *rest), [grad])
    exact, _ = values_and_gradients(pytorch, map(to_float64, (x[-64:], *rest)), [grad.double()])
    assert_accurate((out[-64:], grad_x[-64:], *others), theirs, exact)


@large
def test_multi_linear_with_an_output_of_70000_by_32768():
    make = Maker("cuda", torch.bfloat16)
    x, narrow, wide = make(70000, 16), make.weight(24, 16), make.weight(32768, 16)
    first, second = K.multi_linear_2(x, narrow, wide)
    assert_part_matches(first[-8:], F.linear, x[-8:], narrow)
    assert_part_matches(second[-8:], F.linear, x[-8:], wide)
    assert_part_matches(
        K._multi_linear_backward(first, narrow, second, wide)[-64:],
        lambda a, b, c, d: a @ b + c @ d,
        *(first[-64:], narrow, second[-64:], wide),
    )


@large
def test_a_loss_over_more_than_2_to_the_31_logits():
    make = Maker("cuda", torch.bfloat16)
    x, weight, target = make(70000, 16), make.weight(32768, 16), make.targets(32768, 70000)
    losses = K.linear_cross_entropy(x, weight, target, None, -100, NO_REDUCTION)
    tail = x[-64:], weight, target[-64:], None, -100
    assert_part_matches(losses[-64:], pytorch_loss, *tail, NO_REDUCTION)
    target[:-64] = -100
    assert_trains_alike(
        lambda end, weight: K.linear_cross_entropy(
            torch.cat([x[:-64], end]), weight, target, None, -100, SUM
        ),
        lambda end, weight: pytorch_loss(end, weight, *tail[2:], SUM),
        *tail[:2],
    )


def test_a_batch_larger_than_a_grid_dimension(device):
    make = Maker(device, torch.bfloat16)
    assert_matches(K.gemm, pytorch_gemm, make(70000, 4, 4), make(70000, 4, 4), make(70000, 1, 4))


def test_no_rows_give_zero_weight_gradients(device):
    make = Maker(device, torch.bfloat16)
    x, weight, bias = with_grad((make(0, 24), make(40, 24), make(40)))
    with our_backward(device):
        K.linear(x, weight, bias, None, GELU).sum().backward()
    assert torch.equal(weight.grad, torch.zeros_like(weight))
    assert torch.equal(bias.grad, torch.zeros_like(bias))


def test_float32_products_do_not_silently_use_tf32(device):
    make = Maker(device, torch.float32)
    x, weight = make(128, 256), make.weight(192, 256)
    assert_trains_alike(K.linear, F.linear, x, weight)
    # TF32 keeps 11 bits, so it cannot even reproduce x.
    assert torch.equal(K.gemm(x, torch.eye(256, device=device)), x)


@pytest.mark.gpu
@pytest.mark.usefixtures("_allow_tf32")
def test_float32_products_follow_pytorchs_tf32_setting():
    x = Maker("cuda", torch.float32)(256, 256)
    assert torch.equal(K.gemm(x, x), x @ x)


@dtypes(*HALF_DTYPES, torch.float32)
@pytest.mark.parametrize("shape", [(24, 24), (2, 24, 24)], ids=["matrix", "batch"])
def test_c_is_not_read_when_beta_is_0(dtype, shape, device):
    a = Maker(device, torch.bfloat16)(*shape)
    c = torch.full(shape, NAN, device=device, dtype=dtype)
    assert K.gemm(a, a, c, 1.0, 0.0).isfinite().all()


def test_alpha_scales_the_product_before_it_is_rounded(device):
    a = torch.full((16, 64), 64.0, device=device, dtype=torch.float16)
    out = K.gemm(a, a.T, None, 2.0**-10)  # a @ a.T alone overflows float16.
    assert torch.equal(out, torch.full_like(out, 256.0))


def test_a_float32_output_keeps_the_accumulators_bits(device):
    a = torch.ones(16, 1001, device=device, dtype=torch.bfloat16)
    out = K.gemm(a, a.T, out_dtype=torch.float32)
    assert torch.equal(out, torch.full((16, 16), 1001.0, device=device))


@dtypes(*HALF_DTYPES)
def test_nans_and_infinities_stay_in_their_rows_and_columns(dtype, device):
    make = Maker(device, dtype)
    # The operands are views into NaNs, which padding to a tile must not pick up.
    x = torch.full((20, 32), NAN, device=device, dtype=dtype)[:19, :27].copy_(make(19, 27))
    weight = torch.full((24, 32), NAN, device=device, dtype=dtype)[:21, :27].copy_(make(21, 27))
    x[3, 26], x[18, 0], weight[20, 5] = INF, NAN, -INF
    for activation in (NONE, RELU):
        assert_matches(K.linear, pytorch_linear, x, weight, None, None, activation)


@dtypes(*HALF_DTYPES, torch.float32)
@pytest.mark.parametrize("approximate", [False, True], ids=["erf", "tanh"])
def test_gelu_of_every_half_value(dtype, approximate, device):
    x = every_value(dtype if dtype in HALF_DTYPES else torch.float16, device).to(dtype)
    for band in by_magnitude(x):
        assert_matches(K.gelu, pytorch_gelu, x[band], approximate)


@dtypes(*HALF_DTYPES, torch.float32)
@pytest.mark.parametrize("activation", [GELU, GELU_TANH, RELU, SILU])
def test_activation_derivatives_at_every_half_value(dtype, activation, device):
    x = every_value(dtype if dtype in HALF_DTYPES else torch.float16, device).to(dtype)

    def pytorch(grad, x, activation):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(ACTIVATIONS[activation](x), x, grad)[0]

    for band in by_magnitude(x):
        assert_matches(
            K._activation_backward, pytorch, torch.ones_like(x[band]), x[band], activation
        )


@pytest.mark.parametrize("activation", [GELU, GELU_TANH])
def test_each_gelu_keeps_its_own_formula(activation, device):
    # The two differ by up to 5e-4, which float16 resolves only in the negative tail.
    x = torch.linspace(-3.5, -2.5, 64, device=device, dtype=torch.float16).view(8, 8)
    identity = torch.eye(8, device=device, dtype=torch.float16)
    own, other = (
        ACTIVATIONS[form](x.double()) for form in (activation, GELU + GELU_TANH - activation)
    )
    for out in (K.gelu(x, activation == GELU_TANH), K.linear(x, identity, None, None, activation)):
        assert_accurate(out, ACTIVATIONS[activation](x), own)
        assert (out - own).abs().max() < (out - other).abs().max()
