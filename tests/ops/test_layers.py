"""What the op table cannot say of the MLPs and `multi_linear`, and a block of all fused layers."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_kernels
from tests.op_table import ACTIVATIONS, GELU, HALF_DTYPES, RELU, SILU, Maker, dtypes
from tests.op_table.layers import (
    GATED_MLP_SAMPLES,
    MLP_SAMPLES,
    pytorch_gated_mlp,
    pytorch_loss,
    pytorch_mlp,
)
from tests.support import c_api
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import (
    RecordOps,
    assert_trains_alike,
    backward_ops,
    floating,
    is_floating,
    our_backward,
    values_and_gradients,
    with_grad,
)
from tests.support.memory import peak_bytes, saved_bytes
from torch_kernels import nn

K = torch.ops.Kernels
MLPS = {
    "mlp": (K.mlp, pytorch_mlp, MLP_SAMPLES),
    "gated_mlp": (K.gated_mlp, pytorch_gated_mlp, GATED_MLP_SAMPLES),
}
both_mlps = pytest.mark.parametrize("name", MLPS)


def mlp_args(name, make, rows, features, hidden):
    first, second = make.weight(hidden, features), make.weight(features, hidden)
    if name == "mlp":
        return make(rows, features), first, make(hidden), second, make(features)
    return make(rows, features), first, make.weight(hidden, features), second


def training_only(args, positions):
    return [arg.requires_grad_() if i in positions else arg for i, arg in enumerate(args)]


def short_names(ops):
    return [name.split("::")[1] for name in ops]


@both_mlps
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(name, activation, device):
    ours, pytorch, _ = MLPS[name]
    args = mlp_args(name, Maker(device, torch.bfloat16), 70, 24, 136)
    assert_trains_alike(ours, pytorch, *args, None, activation)


@pytest.mark.gpu
@both_mlps
@dtypes(*HALF_DTYPES)
def test_several_rounds_of_tiles(name, dtype):
    ours, pytorch, _ = MLPS[name]
    assert_trains_alike(ours, pytorch, *mlp_args(name, Maker("cuda", dtype), 4099, 264, 1544))


@both_mlps
@dtypes(torch.bfloat16, torch.float32)
def test_only_the_preactivations_are_saved(name, dtype, device):
    args = with_grad(mlp_args(name, Maker(device, dtype), 18, 24, 40))
    planes = 1 if name == "mlp" else 2
    assert saved_bytes(MLPS[name][0], *args) == planes * 18 * 40 * dtype.itemsize


@pytest.mark.hopper
@pytest.mark.parametrize(("name", "planes"), [("mlp", 3), ("gated_mlp", 5)])
def test_backward_holds_the_preactivations_their_gradients_and_one_hidden_layer(name, planes):
    args = with_grad(mlp_args(name, Maker("cuda", torch.bfloat16), 16384, 64, 4096))
    peak = peak_bytes(lambda: values_and_gradients(MLPS[name][0], args), "cuda")
    assert peak < (planes + 0.5) * 16384 * 4096 * 2


@pytest.mark.parametrize(
    ("name", "trained", "expected"),
    [
        ("mlp", range(5), "_mlp_backward _linear_weight_backward gemm _linear_weight_backward"),
        ("mlp", [0], "_mlp_backward gemm"),
        ("mlp", [1, 3], "_mlp_backward gemm gemm"),
        ("mlp", [2], "_mlp_backward sum.dim_IntList"),
        ("mlp", [3], "gelu gemm"),
        ("mlp", [4], "sum.dim_IntList"),
        ("gated_mlp", range(4), "_gated_mlp_backward gemm _multi_linear_backward gemm"),
        ("gated_mlp", [0], "_gated_mlp_backward _multi_linear_backward"),
        ("gated_mlp", [2], "_gated_mlp_backward gemm"),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_backward_computes_what_is_needed_and_copies_nothing(name, trained, expected, transposed):
    x, *parameters = mlp_args(name, Maker("cpu", torch.float32), 18, 24, 40)
    parameters = [p.t().contiguous().t() if transposed else p for p in parameters]
    args = training_only([x, *parameters], trained)
    assert short_names(backward_ops(MLPS[name][0], *args)) == expected.split()


@both_mlps
def test_nothing_is_saved_for_the_residual(name):
    args = MLPS[name][2]["everything"](Maker("cpu", torch.float32))
    assert saved_bytes(MLPS[name][0], *training_only(args, [len(args) - 1])) == 0


@both_mlps
def test_second_order_with_frozen_first_layers(name):
    ours, pytorch, _ = MLPS[name]
    args = training_only(mlp_args(name, Maker("cpu", torch.float64), 6, 4, 8), [3])
    assert torch.autograd.gradgradcheck(ours, args)
    assert torch.equal(ours(*args), pytorch(*args))


@both_mlps
@dtypes(*HALF_DTYPES)
def test_a_float32_residual_stream_stays_float32_under_autocast(name, dtype, device):
    ours, pytorch = map(torch.autocast(device, dtype), MLPS[name][:2])
    args = mlp_args(name, Maker(device, torch.float32), 18, 24, 40)
    assert ours(*args).dtype == dtype
    assert ours(*args, args[0]).dtype == torch.float32
    assert_trains_alike(lambda *a: ours(*a, a[0]), lambda *a: pytorch(*a, a[0]), *args)


def test_the_functions_take_names():
    make = Maker("cpu", torch.bfloat16)
    for name, function, default in (
        ("mlp", torch_kernels.mlp, GELU),
        ("gated_mlp", torch_kernels.gated_mlp, SILU),
    ):
        args, op = mlp_args(name, make, 18, 24, 40), MLPS[name][0]
        assert torch.equal(function(*args), op(*args, None, default))
        assert torch.equal(function(*args, "relu", args[0]), op(*args, args[0], RELU))


def projections(make, count):
    sizes = range(8, 8 * count + 1, 8)
    biases = [make(size) if size % 16 else None for size in sizes]
    return make(2, 9, 24), *(make.weight(size, 24) for size in sizes), *biases


def on_lists(function):
    def run(x, *parameters):
        count = len(parameters) // 2
        return function(x, parameters[:count], parameters[count:])

    return run


def separate_layers(x, weights, biases):
    return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


@pytest.mark.parametrize("function", [torch_kernels.multi_linear, K.multi_linear], ids=["py", "op"])
@pytest.mark.parametrize("count", [1, 2, 5, 7])
def test_any_number_of_projections(function, count, device):
    args = projections(Maker(device, torch.bfloat16), count)
    assert isinstance(on_lists(function)(*args), list)
    with our_backward(device):
        assert_trains_alike(on_lists(function), on_lists(separate_layers), *args)


def test_the_list_op_can_be_mapped_and_compiled():
    args = projections(Maker("cpu", torch.float32), 3)
    ours, pytorch = on_lists(K.multi_linear), on_lists(separate_layers)
    assert_matches(torch.vmap(ours, (0, *[None] * 6)), pytorch, *args)
    assert_trains_alike(torch.compile(ours, backend="aot_eager", fullgraph=True), pytorch, *args)


def test_biases_must_match_the_weights():
    x = torch.ones(4, 4)
    assert torch_kernels.multi_linear(x, []) == []
    assert len(torch_kernels.multi_linear(x, [x, x])) == 2
    with pytest.raises(RuntimeError, match="multi_linear: biases has 1 entries, but needs 2"):
        torch_kernels.multi_linear(x, [x, x], [None])


@pytest.mark.parametrize("used", [[1], [0, 2]])
def test_unused_projections_get_no_gradient(used, device):
    def gradients(function, args):
        args = with_grad(args)
        outputs = on_lists(function)(*args)
        loss = sum(outputs[i].sum() for i in used)
        return torch.autograd.grad(loss, floating(args), allow_unused=True)

    args = projections(Maker(device, torch.bfloat16), 3)
    with our_backward(device):
        ours = gradients(torch_kernels.multi_linear, args)
    exact = gradients(separate_layers, map(to_float64, args))
    assert_accurate(ours, gradients(separate_layers, args), exact)


def test_a_frozen_projection_of_a_frozen_input_needs_no_gradient():
    args = training_only(projections(Maker("cpu", torch.float32), 3), [2, 6])
    with RecordOps():
        outputs = K.multi_linear_3(*args)
    assert [out.requires_grad for out in outputs] == [False, True, True]


def test_the_input_gradient_is_one_sum():
    args = with_grad(projections(Maker("cpu", torch.float32), 3))
    with RecordOps():
        outputs = K.multi_linear_3(*args)
    grads = [torch.ones_like(out) for out in outputs]
    with RecordOps() as record:
        torch.autograd.backward(outputs, grads)
    expected = "_multi_linear_backward _linear_weight_backward gemm _linear_weight_backward"
    assert short_names(record.computing()) == expected.split()


def block(multi_linear, mlp, gated_mlp, loss, x, target, square, wide, narrow, bias):
    """All the layers, with shared weights, and skips that share each one's incoming gradient."""
    q, k = multi_linear(x, [square, square.T], [bias, None])
    x = q * k.sigmoid() + x
    x = mlp(x, wide, None, narrow, bias, residual=x) + x
    x = gated_mlp(x, wide, narrow.T, narrow) + x
    return loss(x, wide, target)


def our_block(*args):
    tk = torch_kernels
    return block(tk.multi_linear, tk.mlp, tk.gated_mlp, tk.linear_cross_entropy, *args)


def pytorch_block(*args):
    return block(separate_layers, pytorch_mlp, pytorch_gated_mlp, pytorch_loss, *args)


def block_args(device, batch=4, dtype=torch.bfloat16):
    make = Maker(device, dtype)
    weights = make.weight(24, 24), make.weight(40, 24), make.weight(24, 40)
    return (
        make(batch, 19, 24, scale=0.5),
        make.targets(40, batch, 19),
        *weights,
        make(24, scale=0.1),
    )


@pytest.fixture
def _fresh_compiler():
    torch.compiler.reset()
    # A cached backward graph would hide a change to our formulas.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def test_a_block_trains_alike(device):
    with our_backward(device):
        assert_trains_alike(our_block, pytorch_block, *block_args(device))


def test_backward_twice_gives_the_same_bits(device):
    args = with_grad(block_args(device))
    with our_backward(device):
        loss = 3 * our_block(*args)
        first = torch.autograd.grad(loss, floating(args), retain_graph=True)
        second = torch.autograd.grad(loss, floating(args))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(use_reentrant, device):
    plain, checkpointed = with_grad(block_args(device)), with_grad(block_args(device))
    with our_backward(device):
        our_block(*plain).backward()
        checkpoint(our_block, *checkpointed, use_reentrant=use_reentrant).backward()
    pairs = zip(plain, checkpointed, strict=True)
    assert all(torch.equal(a.grad, b.grad) for a, b in pairs if is_floating(a))


@pytest.mark.parametrize("backward_inside", [False, True])
def test_a_block_under_autocast(backward_inside, device):
    autocast = torch.autocast(device, torch.bfloat16)
    region = torch.autocast(device, torch.bfloat16) if backward_inside else contextlib.nullcontext()
    args = block_args(device, dtype=torch.float32)

    def gradients(function, args):
        args = with_grad(args)
        loss = autocast(function)(*args)
        with region:
            return torch.autograd.grad(loss, floating(args))

    exact = gradients(pytorch_block, map(to_float64, args))
    assert_accurate(gradients(our_block, args), gradients(pytorch_block, args), exact)


@pytest.mark.usefixtures("_fresh_compiler")
def test_ten_batch_sizes_make_one_graph(device):
    compiled = torch.compile(our_block, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch in range(2, 12):
        args = block_args(device, batch, torch.float64)
        expected, grads = values_and_gradients(pytorch_block, args)
        with torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile"):
            torch.testing.assert_close(values_and_gradients(compiled, args, grads)[0], expected)


@pytest.mark.usefixtures("_fresh_compiler")
def test_compiled_autograd():
    args = with_grad(block_args("cpu", dtype=torch.float64))
    loss = our_block(*args)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    expected = torch.autograd.grad(pytorch_block(*args), floating(args))
    torch.testing.assert_close([arg.grad for arg in floating(args)], expected)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.usefixtures("_fresh_compiler")
def test_inductor_with_dynamic_shapes():
    compiled = torch.compile(our_block, fullgraph=True, dynamic=True)
    for batch in (3, 7):
        assert_trains_alike(compiled, pytorch_block, *block_args("cuda", batch))


@pytest.mark.gpu
@dtypes(torch.bfloat16, torch.float32)
def test_a_step_never_waits_for_the_gpu(dtype):
    args = with_grad(block_args("cuda", dtype=dtype))
    torch.cuda.set_sync_debug_mode("error")
    try:
        our_block(*args).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(arg.grad.isfinite().all() for arg in floating(args))


@pytest.mark.hopper
@both_mlps
def test_backward_runs_our_kernels(name):
    args = with_grad(mlp_args(name, Maker("cuda", torch.bfloat16), 18, 24, 40))
    out = MLPS[name][0](*args)
    assert c_api.kernel_launched_by(out.sum().backward).startswith("gemm_sm90")


def test_mlp_module():
    module, x = nn.MLP(8, 16, 4, activation="silu"), torch.randn(5, 8)
    assert list(module.state_dict()) == ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]
    expected = module.fc2(F.silu(module.fc1(x))) + x[:, :4]
    assert torch.equal(module(x, x[:, :4]), expected)
    shared = nn.MLP.from_torch(module.fc1, module.fc2, activation="silu")
    assert [*map(id, shared.parameters())] == [*map(id, module.parameters())]
    assert torch.equal(shared(x, residual=x[:, :4]), expected)


def test_gated_mlp_module():
    module, x = nn.GatedMLP(8, 16), torch.randn(5, 8)
    assert list(module.state_dict()) == ["gate_proj.weight", "up_proj.weight", "down_proj.weight"]
    expected = module.down_proj(F.silu(module.gate_proj(x)) * module.up_proj(x)) + x
    assert torch.equal(module(x, x), expected)
    shared = nn.GatedMLP.from_torch(*module.children())
    assert [*map(id, shared.parameters())] == [*map(id, module.parameters())]
    assert torch.equal(shared(x, residual=x), expected)


def test_multi_linear_module():
    module, x = nn.MultiLinear(8, {"q": 16, "k": 4}), torch.randn(5, 8)
    assert list(module.state_dict()) == ["q.weight", "q.bias", "k.weight", "k.bias"]
    assert list(nn.MultiLinear(8, [4, 4], bias=False).state_dict()) == ["0.weight", "1.weight"]
    torch.testing.assert_close(module(x), [module.q(x), module.k(x)])
    tied = nn.MultiLinear.from_torch([module.q, module.k, module.k])
    torch.testing.assert_close(tied(x), [module.q(x), module.k(x), module.k(x)])


def test_from_torch_refuses_what_it_would_drop():
    plain, fused = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, activation="relu")
    with pytest.raises(TypeError, match="MLP: fc2 is a Linear that computes more"):
        nn.MLP.from_torch(plain, fused)


def test_a_gated_module_takes_biases():
    gate, up, down = torch.nn.Linear(4, 8, bias=False), torch.nn.Linear(4, 8), torch.nn.Linear(8, 4)
    x = torch.randn(3, 4)
    torch.testing.assert_close(
        nn.GatedMLP.from_torch(gate, up, down)(x), down(F.silu(gate(x)) * up(x))
    )


def test_modules_can_be_copied_and_pickled():
    model = torch.nn.Sequential(nn.MLP(8, 16), nn.GatedMLP(8, 16), nn.MultiLinear(8, [4, 2]))
    x = torch.randn(4, 8)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert all(map(torch.equal, clone(x), model(x)))
