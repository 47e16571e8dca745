"""`batch_norm`'s running statistics, and its modules. The op table has the rest."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.op_table import Case, Maker
from tests.op_table import batch_norm as table
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.differentiation import RecordOps, our_backward, values_and_gradients, with_grad
from torch_kernels import batch_norm, nn

ours = functools.partial(batch_norm, activation="silu")


def pytorch(*args, **options):
    return F.silu(F.batch_norm(*args, **options))


def training_step(norm, x, mean, var, weight, bias):
    """The output, the updated running statistics and the gradients."""
    (x, weight, bias), running = with_grad((x, weight, bias)), (mean.clone(), var.clone())
    out = norm(x, *running, weight, bias, True, 0.25)
    out.backward(Maker(x.device, torch.bfloat16)(*out.shape).to(out.dtype))
    return out, *running, x.grad, weight.grad, bias.grad


def step_args(device, dtype, batch=6, parameter_dtype=None):
    make = Maker(device, dtype)
    mean, var, weight, bias = (make(24, dtype=parameter_dtype) for _ in range(4))
    return make(batch, 5, 24).mT + 1, mean, var.abs(), weight, bias


@pytest.mark.parametrize("batch", [6, 0])
@pytest.mark.parametrize("parameter_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_training_step(batch, parameter_dtype, device):
    args = step_args(device, torch.bfloat16, batch, parameter_dtype)
    with our_backward(device):
        actual = training_step(ours, *args)
    exact = training_step(pytorch, *map(to_float64, args))
    assert_accurate(actual, training_step(pytorch, *args), exact)


def _checkpointed(use_reentrant):
    return lambda norm: lambda *args: checkpoint(norm, *args, use_reentrant=use_reentrant)


def _compiled(norm):
    return torch.compile(norm, backend="aot_eager", fullgraph=True)


WRAPPERS = {
    "reentrant": _checkpointed(True),
    "checkpoint": _checkpointed(False),
    "compile": _compiled,
    "compiled checkpoint": lambda norm: _compiled(_checkpointed(False)(norm)),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_statistics_are_updated_as_often_as_pytorchs(name):
    torch.compiler.reset()
    args, wrap = step_args("cpu", torch.float64), WRAPPERS[name]
    expected = training_step(wrap(pytorch), *args)
    torch.testing.assert_close(training_step(wrap(ours), *args), expected)
    if "compile" not in name:
        with RecordOps():
            torch.testing.assert_close(training_step(wrap(ours), *args), expected)


def test_the_training_row_passes_opcheck():
    x, mean, var, *rest = Case(table.OPS[1], "channels_last").args("cpu", torch.bfloat16)
    args = *with_grad([x]), mean, var, *with_grad(rest)
    results = torch.library.opcheck(torch.ops.Kernels._batch_norm_training.default, args)
    assert set(results.values()) == {"SUCCESS"}


def test_one_graph_serves_any_batch():
    torch.compiler.reset()
    layer, twin = nn.BatchNorm2d(4, activation="relu"), torch.nn.BatchNorm2d(4)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, stance in ((2, "default"), (7, "fail_on_recompile")):
        x = torch.randn(batch, 4, batch + 3, 3)
        expected, grads = values_and_gradients(lambda x: twin(x).relu(), [x])
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(values_and_gradients(compiled, [x], grads)[0], expected)
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())


@pytest.mark.parametrize("mode", [torch.enable_grad, RecordOps])
def test_a_later_update_does_not_reach_an_earlier_call(mode):
    x, mean, var, weight, bias = step_args("cpu", torch.float64)
    x.requires_grad_()
    expected = torch.autograd.grad(pytorch(x, mean, var, weight, bias).sum(), x)
    with mode():
        out = ours(x, mean, var, weight, bias)
        ours(x, mean, var, weight, bias, training=True)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected)


def test_transforms_update_the_statistics_as_with_pytorch():
    def run(norm):
        x, mean, var, weight, _ = step_args("cpu", torch.float64)
        grad = torch.func.grad(lambda x: norm(x, mean, var, weight, training=True).sum())(x)
        means, variances = torch.stack([mean, var]), torch.stack([var, var])
        out = torch.vmap(lambda *args: norm(*args, training=True))(
            torch.stack([x, 2 * x]), means, variances
        )
        return grad, mean, var, out, means, variances

    torch.testing.assert_close(run(ours), run(pytorch))


X, V = torch.ones(2, 3), torch.ones(3)
TRAINED = torch.ones(3, requires_grad=True)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((X[:1], None, None, V, V, True), ValueError, "more than 1 value per channel"),
        ((X, V, V, V, V, False, 0.1, 0.0), ValueError, "eps is 0.0"),
        ((X, None, None), RuntimeError, "inference needs running_mean and running_var"),
        ((X, V, None, V, V, True), RuntimeError, "running_var is missing"),
        ((V, None, None, V, V, True), RuntimeError, r"x has shape \[3\]"),
        ((X, V, TRAINED), RuntimeError, "running_var requires a gradient"),
        ((X, TRAINED, V, V, V, True), RuntimeError, "running_mean requires a gradient"),
    ],
)
def test_a_bad_call_is_explained(args, error, message):
    with pytest.raises(error, match=f"batch_norm.*{message}"):
        batch_norm(*args)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("BatchNorm1d", (5, 4), {"momentum": None}),
        ("BatchNorm1d", (5, 4, 3), {"track_running_stats": False}),
        ("BatchNorm2d", (2, 4, 3, 3), {"eps": 1e-2, "momentum": 0.5}),
        ("BatchNorm3d", (2, 4, 3, 1, 2), {"affine": False}),
    ],
)
def test_the_modules_are_pytorchs(name, shape, options):
    twin = getattr(torch.nn, name)(4, **options)
    made = getattr(nn, name)(4, **options, activation="relu")
    source = copy.deepcopy(twin)
    shared = getattr(nn, name).from_torch(source, activation="relu")
    assert isinstance(made, type(twin))
    for training in (True, True, False):
        x = torch.randn(shape) + 2
        expected = twin.train(training)(x).relu()
        for layer in (made, shared):
            torch.testing.assert_close(layer.train(training)(x), expected)
    for layer in (made, source):
        torch.testing.assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="got 1D input"):
        made(torch.ones(4))
