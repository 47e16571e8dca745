"""What the op table cannot say of `linear_cross_entropy`: chunks, memory, scaling, bad targets."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import torch_kernels
from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.op_table.layers import MEAN, NO_REDUCTION, REDUCTIONS, SUM, pytorch_loss
from tests.support import c_api
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import (
    RecordOps,
    assert_trains_alike,
    floating,
    values_and_gradients,
    with_grad,
)
from tests.support.memory import peak_bytes, saved_bytes
from torch_kernels import nn
from torch_kernels.ops.loss import _chunked

loss_op = torch.ops.Kernels.linear_cross_entropy
every_reduction = pytest.mark.parametrize("reduction", range(3), ids=REDUCTIONS)


def head(make, rows, features, classes, transposed=False):
    weight = make.weight(classes, features)
    weight = weight.T.contiguous().T if transposed else weight
    return make(rows, features), weight, make.targets(classes, rows), make(classes)


@pytest.fixture
def _small_chunks(monkeypatch):
    """Makes the fallback take 256 rows at a time, however few the classes are."""
    monkeypatch.setattr(_chunked, "_FEW_LOGITS", 0)


@pytest.mark.usefixtures("_small_chunks")
@every_reduction
@pytest.mark.parametrize("transposed", [False, True])
@dtypes(*HALF_DTYPES, torch.float32)
def test_several_chunks(reduction, transposed, dtype, device):
    args = head(Maker(device, dtype), 1100, 24, 67, transposed)
    # With smoothing, PyTorch's own float16 loss overflows.
    args = *args, -100, reduction, 0.1 * (transposed and dtype != torch.float16)
    assert_matches(loss_op, pytorch_loss, *args)
    assert_trains_alike(loss_op, pytorch_loss, *args)


@pytest.mark.parametrize("reduction", [NO_REDUCTION, MEAN], ids=["none", "mean"])
@dtypes(*HALF_DTYPES)
def test_a_vocabulary_of_50257(reduction, dtype, device):
    rows, features = (4500, 72) if device == "cuda" else (5, 8)
    x, weight, target, bias = head(Maker(device, dtype), rows, features, 50257)
    target[:2] = torch.tensor([0, 50256])
    assert_trains_alike(loss_op, pytorch_loss, x, weight, target, bias, -100, reduction)


@every_reduction
@pytest.mark.parametrize("rows", [0, 18], ids=["no_rows", "all_ignored"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_no_counted_row_gives_pytorchs_loss_and_zero_gradients(reduction, rows, smoothing, device):
    x, weight, target, bias = head(Maker(device, torch.bfloat16), rows, 24, 40)
    args = x, weight, target.fill_(-100), bias, -100, reduction, smoothing
    (loss, *gradients), _ = values_and_gradients(loss_op, args)
    torch.testing.assert_close(loss, pytorch_loss(*args), equal_nan=True)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("counted", [1, 128, 129, 400, 512, 513, 1025, 1099])
@pytest.mark.parametrize("features", [24, 21])
def test_any_number_of_counted_rows(counted, features, device):
    x, weight, _, bias = head(Maker(device, torch.bfloat16), 1100, features, 67)
    target = torch.randint(67, (1100,)).index_fill(0, torch.randperm(1100)[counted:], -100)
    for reduction in (NO_REDUCTION, MEAN):
        assert_trains_alike(
            loss_op, pytorch_loss, x, weight, target.to(device), bias, -100, reduction
        )


@dtypes(torch.bfloat16, torch.float32)
def test_an_ignored_row_is_in_no_product(dtype, device, monkeypatch):
    monkeypatch.setattr("torch_kernels.ops.loss._chunked._WORTH_A_WAIT", 0)
    x, weight, target, bias = head(Maker(device, dtype), 700, 24, 67)
    target[::2] = -100
    spoilt = x.masked_fill((target == -100).unsqueeze(1), torch.nan)
    one = [x.new_ones(())]
    found = [
        values_and_gradients(loss_op, (rows, weight, target, bias), one)[0] for rows in (x, spoilt)
    ]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.hopper
def test_a_cuda_graph_follows_the_labels():
    x, weight, target, _ = head(Maker("cuda", torch.bfloat16), 2048, 64, 1000)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = loss_op(x, weight, target)
    for ignored in 100, 1500:
        target[:ignored] = -100
        graph.replay()
        assert torch.equal(loss, loss_op(x, weight, target))


def test_a_sum_divided_by_a_given_token_count(device):
    def per_token(function):
        return lambda *args: function(*args, -100, SUM) / 1000

    args = head(Maker(device, torch.bfloat16), 18, 24, 40)
    assert_trains_alike(per_token(loss_op), per_token(pytorch_loss), *args)


@dtypes(*HALF_DTYPES, torch.float32)
def test_classes_masked_by_the_bias(dtype, device):
    x, weight, target, bias = head(Maker(device, dtype), 18, 24, 40)
    bias[:9] = float("-inf")
    target = torch.where(target < 0, target, target.clamp(min=9))
    assert_trains_alike(loss_op, pytorch_loss, x, weight, target, bias, -100, NO_REDUCTION)


def test_logits_whose_exponentials_overflow(device):
    x, *rest = head(Maker(device, torch.float16), 18, 24, 40)
    assert_trains_alike(loss_op, pytorch_loss, 300 * x, *rest)


def test_a_float16_mean_stays_finite_where_its_sum_would_not(device):
    x, weight, target, _ = head(Maker(device, torch.float16), 40000, 8, 16)
    ours = loss_op(x, weight, target)
    widened = pytorch_loss(x, weight, target, out_dtype=torch.float32).half()
    assert_accurate(ours, widened, pytorch_loss(x.double(), weight.double(), target))


def test_an_ignore_index_that_int32_cannot_hold_ignores_nothing(device):
    x, weight, target, _ = head(Maker(device, torch.bfloat16), 18, 24, 40)
    assert_trains_alike(loss_op, pytorch_loss, x, weight, target.clamp(min=0).int(), None, 2**32)


@dtypes(*HALF_DTYPES)
def test_autocast_gives_a_float32_loss_of_half_precision_logits(dtype, device):
    x, weight, target, bias = args = head(Maker(device, torch.float32), 18, 24, 40)
    with torch.autocast(device, dtype):
        ours = loss_op(*args)
        assert ours.dtype == pytorch_loss(*args).dtype
        assert loss_op(*map(to_float64, args)).dtype == torch.float64
    lowered = x.to(dtype), weight.to(dtype), target, bias.to(dtype)
    assert torch.equal(ours, loss_op(*lowered, out_dtype=torch.float32))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_gradients_under_a_grad_scaler(reduction, device):
    """Unscaled, nearly every logit's gradient is too small for float16."""

    def gradients(function, *args):
        args = with_grad(args)
        optimizer = torch.optim.SGD(floating(args), lr=0.0)
        scaler = torch.amp.GradScaler(device)
        with torch.autocast(device, torch.float16):
            loss = function(*args, -100, REDUCTIONS.index(reduction)).mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        return [arg.grad for arg in floating(args)]

    rows, classes = (2048, 32000) if device == "cuda" else (256, 2000)
    x, weight, target, bias = head(Maker(device, torch.float32), rows, 16, classes)
    # These classes are never a target, so their gradients consist of the small probabilities.
    rare = slice(classes // 2, None)
    target.clamp_(max=classes // 2 - 1)
    bias[rare] -= 4
    args = x, weight, target, bias
    ours, theirs = gradients(loss_op, *args), gradients(pytorch_loss, *args)
    exact, _ = values_and_gradients(
        lambda *args: pytorch_loss(*args, -100, REDUCTIONS.index(reduction)).mean(),
        map(to_float64, args),
        [torch.ones((), dtype=torch.float64, device=device)],
    )
    assert_accurate(ours, theirs, exact[1:])
    assert_accurate(ours[1][rare], theirs[1][rare], exact[2][rare], "the rare classes' gradient")


@pytest.mark.usefixtures("_small_chunks")
@pytest.mark.parametrize("mode", ["inference", "mean", "none"])
@dtypes(torch.bfloat16, torch.float32)
def test_all_the_logits_are_never_held(mode, dtype, device):
    rows, classes = (16384, 16384) if device == "cuda" else (8192, 256)
    args = *head(Maker(device, dtype), rows, 2, classes), -100, int(mode != "none")

    def step():
        return loss_op(*args) if mode == "inference" else values_and_gradients(loss_op, args)

    # The fallback holds a chunk's logits and log-probabilities in float32. PyTorch holds three
    # times all the logits.
    assert peak_bytes(step, device) < 1.5 * rows * classes


@pytest.mark.parametrize(
    ("trained", "floats"), [((0,), 18 * 24), ((1,), 40 * 24), ((3,), 40), ((0, 1), 58 * 24)]
)
def test_only_the_gradients_that_are_needed_are_formed(trained, floats, device):
    args = head(Maker(device, torch.bfloat16), 18, 24, 40)
    for index in trained:
        args[index].requires_grad_()
    assert saved_bytes(loss_op, *args) == 4 * floats
    assert saved_bytes(loss_op, *args, -100, NO_REDUCTION) == 0


@every_reduction
@pytest.mark.parametrize("transposed", [False, True])
def test_the_weight_gradient_has_the_weights_layout(reduction, transposed, device):
    args = head(Maker(device, torch.bfloat16), 18, 24, 40, transposed)
    (_, _, grad_weight, _), _ = values_and_gradients(loss_op, (*args, -100, reduction))
    assert grad_weight.stride() == args[1].stride()


def test_no_gradient_is_formed_without_grad_mode():
    args = with_grad(head(Maker("cpu", torch.float32), 18, 24, 40))
    with torch.no_grad(), RecordOps() as record:
        loss_op(*args)
    assert record.computing() == ["Kernels::linear_cross_entropy"]


@pytest.mark.hopper
def test_training_runs_our_kernels():
    args = with_grad(head(Maker("cuda", torch.bfloat16), 18, 24, 40))
    assert c_api.kernel_launched_by(lambda: loss_op(*args)).startswith("cross_entropy")
    assert c_api.kernel_launched_by(loss_op(*args).backward).startswith("scale")


@pytest.mark.parametrize("bad", [-1, 40])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_target_out_of_range_is_an_error_on_the_cpu(bad, mode):
    args = with_grad(head(Maker("cpu", torch.float32), 18, 24, 40))
    args[2][5] = bad
    message = f"linear_cross_entropy: a target is {bad}, but needs to be from 0 to 39"
    with mode(), pytest.raises(IndexError, match=message):
        loss_op(*args)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("bad", "dtype"), [(40, "bfloat16"), (-1, "float32")])
def test_a_target_out_of_range_is_a_device_side_assertion(bad, dtype):
    # The assertion ends the CUDA context.
    program = f"""
import torch, torch_kernels
x = torch.ones(40, 8, device="cuda", dtype=torch.{dtype})
torch_kernels.linear_cross_entropy(x, x, torch.full((40,), {bad}, device="cuda"))
torch.cuda.synchronize()
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert result.returncode != 0
    assert re.search("Assertion .*linear_cross_entropy: .*target", result.stdout + result.stderr)


def test_torch_func_checks_the_targets_shape():
    x, weight, target, _ = head(Maker("cpu", torch.float32), 18, 24, 40)
    with pytest.raises(RuntimeError, match=r"linear_cross_entropy: target .* shape \[17\]"):
        torch.func.grad(loss_op)(x, weight, target[1:])


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_function_and_the_module(reduction):
    options = {"ignore_index": 3, "reduction": reduction, "label_smoothing": 0.2}
    original, x, target = torch.nn.Linear(8, 5), torch.randn(12, 8), torch.arange(12) % 5
    expected = F.cross_entropy(original(x), target, **options)
    function = torch_kernels.linear_cross_entropy
    torch.testing.assert_close(
        function(x, original.weight, target, original.bias, **options), expected
    )
    module = nn.LinearCrossEntropy.from_torch(original, **options)
    assert module.weight is original.weight
    assert module.bias is original.bias
    torch.testing.assert_close(module(x, target), expected)


@pytest.mark.parametrize("bias", [False, True])
def test_initial_weights_and_state_dict_are_a_linear_layers(bias):
    torch.manual_seed(1)
    ours = nn.LinearCrossEntropy(8, 5, bias, dtype=torch.bfloat16, out_dtype=torch.float32)
    torch.manual_seed(1)
    pytorch = torch.nn.Linear(8, 5, bias, dtype=torch.bfloat16)
    torch.testing.assert_close(ours.state_dict(), pytorch.state_dict(), rtol=0, atol=0)
    assert ours(torch.ones(2, 8).bfloat16(), torch.arange(2)).dtype == torch.float32
