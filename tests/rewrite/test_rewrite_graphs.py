"""What the pass must respect in any graph: writes, modes, subgraphs, dtypes and targets."""

import functools
import random
from importlib.metadata import entry_points

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_kernels
from tests.support.accuracy import assert_accurate
from tests.support.rewriting import (
    Case,
    check_compiled,
    check_exported,
    compiled,
    make_inputs,
    outputs_and_gradients,
    summary,
)
from torch_kernels.rewrite._backend import backend
from torch_kernels.rewrite._target import Target

X, W = (3, 10, 64), (64, 64)
FROZEN = torch.randn(X), torch.randn(W) / 8
SAVE_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


def block(x, up, down):
    return x + F.linear(F.gelu(F.linear(F.layer_norm(x, (64,)), up)), down)


def input_changes_between_layers(x, weight):
    first = F.linear(x, weight)
    x.mul_(2)
    return first, F.linear(x, weight)


def input_changes_before_the_activation(x, weight):
    product = F.linear(x, weight)
    x[0] = 0
    return F.relu(product)


def alias_sees_the_activation(x, weight):
    product = F.linear(x, weight)
    alias = product[0]
    product.relu_()
    return alias + 1


def result_changes_afterwards(x, weight):
    out = F.relu(F.linear(x, weight))
    out[:, 0] = 1
    return out


def frozen_first_layer(x, up, down):
    with torch.no_grad():
        hidden = F.gelu(F.linear(x, up))
    return F.linear(hidden, down)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.relu(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def hooked(x, weight):
    product = F.linear(x, weight)
    product.register_hook(lambda grad: grad * 3)
    return F.relu(product)


def transposed_in_place(x, weight):
    out = F.linear(x, weight)
    out.transpose_(0, 1)
    return out + 1


def into_out(x, weight):
    out = torch.empty_like(x)
    torch.add(F.linear(x, weight), x, out=out)
    return torch.cat((out, x), -1, out=x.new_empty(3, 10, 128))


def statistics_only(x):
    mean, variance = x.new_zeros(10), x.new_ones(10)
    F.batch_norm(x, mean, variance, training=True)
    return mean + 0


def weight_changes_afterwards(x, first, second):
    product = x @ first @ second
    second.mul_(2)
    return F.relu(product)


def returned_twice(x):
    doubled = x * 2
    return doubled, F.relu(doubled, inplace=True)


def frozen_layer_then_write(x, weight):
    x = x * 2
    x[0] += F.gelu(F.linear(x, weight))[0]
    return x


def recurrence(h, a):
    for _ in range(60):
        h = torch.tanh(h * a + 1)
    return h


CASES = {
    "input changes between layers": Case(input_changes_between_layers, FROZEN, ["linear"] * 2),
    "input changes before the activation": Case(
        input_changes_before_the_activation, FROZEN, ["linear"]
    ),
    "alias sees the activation": Case(alias_sees_the_activation, FROZEN, ["linear"]),
    "result changes afterwards": Case(result_changes_afterwards, FROZEN, ["linear: relu"]),
    "no_grad": Case(frozen_first_layer, (X, W, W), ["linear: gelu", "linear"]),
    "detach": Case(lambda x, w: F.linear(x, w).detach().relu() + x, (X, W), ["linear"]),
    "custom backward": Case(lambda x, w: Reversed.apply(F.linear(x, w)), (X, W), ["linear"]),
    "checkpoint": Case(
        lambda *args: checkpoint(block, *args, use_reentrant=False),
        (X, W, W),
        ["layer_norm", "mlp: gelu + residual"],
    ),
    "selective checkpoint": Case(
        lambda *args: checkpoint(block, *args, use_reentrant=False, context_fn=SAVE_PRODUCTS),
        (X, W, W),
        ["layer_norm", "mlp: gelu + residual"],
    ),
    "out": Case(into_out, FROZEN, ["linear"]),
    "running statistics": Case(statistics_only, FROZEN[:1], []),
    "weight changes": Case(weight_changes_afterwards, (*FROZEN, FROZEN[1]), ["linear"] * 2),
    "returned twice": Case(returned_twice, FROZEN[:1], []),
    "write before backward": Case(frozen_layer_then_write, (X, FROZEN[1]), ["gelu"], "backward"),
    "list index": Case(lambda x, w: F.linear(x[:, [0, 2]], w), (X, W), ["linear"]),
    "recurrence": Case(recurrence, (W, W), []),
    "vmap": Case(torch.vmap(F.linear, (0, None)), (X, W), [], "torch.func"),
    "transposed in place": Case(transposed_in_place, FROZEN, [], "shape in place"),
}


@pytest.mark.parametrize("name", CASES)
def test_values_gradients_and_counts(name):
    check_compiled(CASES[name], "aot_eager")


@pytest.mark.parametrize("name", list(CASES)[:5])
def test_exported_graphs(name):
    assert summary(check_exported(CASES[name])) == sorted(CASES[name].replaced)


def test_a_hook_on_an_intermediate_still_runs():
    inputs = make_inputs((X, W))
    torch.compiler.reset()
    ours = torch.compile(hooked, backend=compiled(hooked)[1])
    torch.testing.assert_close(*(outputs_and_gradients(f, inputs) for f in (ours, hooked)))


def test_a_float_that_varies_compiles_no_more_often():
    function, found = compiled(lambda x, w, rate: x + rate * F.linear(x, w) / len(x) ** 0.5)
    for rows, rate in enumerate((0.1, 0.2, 0.3, 0.4), 2):
        function(torch.randn(rows, 64), FROZEN[1], rate)
    assert len(found.graphs) == 2


def test_autocast_does_not_round_a_bias_that_the_model_adds_in_float32():
    function, found = compiled(lambda x, bias: (x @ x.mT + bias).softmax(-1) @ x, Target.HOPPER)
    with torch.autocast("cpu", torch.bfloat16):
        function(FROZEN[0], torch.randn(10, 10))
    assert [each.reason for each in found.graphs[0]] == ["autocast would round its float32 mask"]


def random_program(seed):
    """A chain of steps that patterns look for, on tensors that are shared and changed at random."""
    rng = random.Random(seed)
    steps = [
        *[lambda a, b, w: F.linear(a, w)] * 4,
        lambda a, b, w: a @ w,
        lambda a, b, w: F.gelu(a),
        lambda a, b, w: F.silu(a) * b,
        lambda a, b, w: a + b,
        lambda a, b, w: a + w[0],
        lambda a, b, w: F.layer_norm(a, (64,), w[1]),
        lambda a, b, w: a * (a.square().mean(-1, True) + 1).rsqrt(),
        lambda a, b, w: (a @ b.mT / 64).softmax(-1) @ b,
        lambda a, b, w: a.add_(b.sin()),
        lambda a, b, w: a.relu_(),
        lambda a, b, w: a.view(30, 64).mul_(0.5).view(3, 10, 64),
        lambda a, b, w: F.dropout(a, 0.1, False),
    ]
    plan = [(rng.choice(steps), rng.choice((1, 1, 1, 2, 3)), rng.randint(1, 3)) for _ in range(12)]
    kept = rng.randrange(12)

    def program(x, weight):
        tensors = [x, x.cos(), x.sin()]
        for step, a, b in plan:
            tensors.append(step(tensors[-a], tensors[-b], weight))
        return tensors[-1].clone(), tensors[kept].clone()

    return program


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_keep_their_results(seed):
    program, inputs = random_program(seed), make_inputs(FROZEN)
    ours = outputs_and_gradients(compiled(program)[0], inputs)
    torch.testing.assert_close(ours, outputs_and_gradients(program, inputs))


def test_autocast_keeps_its_dtypes_and_its_borders(device):
    def mixed(x, up, down, head):
        with torch.autocast(device, torch.bfloat16):
            x = block(x, up, down)
            hidden = F.linear(x, head)
        return x, F.linear(F.silu(hidden).to(head), head)

    inputs = make_inputs((X, W, W, W), torch.float32, device)
    function, found = compiled(mixed, Target.HOPPER, "aot_eager")
    ours, theirs = (outputs_and_gradients(each, inputs) for each in (function, mixed))
    wide = [x.detach().double().requires_grad_() for x in inputs]
    assert_accurate(ours, theirs, outputs_and_gradients(mixed, wide))
    assert summary(found.graphs[0]) == ["linear", "mlp: gelu"]


@pytest.mark.parametrize(
    ("target", "dtype", "width", "replaced", "reason"),
    [
        (Target.DEVICE, torch.bfloat16, 64, [], "NVIDIA GPU"),
        (Target.HOPPER, torch.bfloat16, 64, ["layer_norm", "mlp: gelu + residual"], None),
        (Target.HOPPER, torch.float32, 64, ["gelu", "layer_norm"], "float32"),
        (Target.HOPPER, torch.float64, 64, [], "float64"),
        (
            Target.EXPORT,
            torch.float32,
            64,
            ["layer_norm", "linear: gelu", "linear: residual"],
            None,
        ),
    ],
)
def test_only_what_the_target_serves_is_replaced(target, dtype, width, replaced, reason):
    function, found = compiled(block, target)
    function(*make_inputs((X, (width, 64), (64, width)), dtype))
    assert summary(found.graphs[0]) == replaced
    reasons = [each.reason for each in found.graphs[0] if each.reason]
    assert bool(reasons) == bool(reason)
    assert all(reason in each for each in reasons)


def test_a_weight_of_a_tensor_subclass_is_left_alone():
    from torch.testing._internal.two_tensor import TwoTensor

    x, weight = FROZEN
    function, found = compiled(lambda x, weight: F.linear(x, weight, None))
    function(x, TwoTensor(weight, weight.clone()))
    assert [each.reason for each in found.graphs[0]] == [
        "it takes a TwoTensor, which may be quantised or sparse"
    ]


def test_findings_name_their_modules():
    layers = torch.nn.ModuleDict({"odd name": torch.nn.Sequential(torch.nn.Linear(64, 64))})

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def forward(self, x):
            return self.layers["odd name"](x)

    function, found = compiled(Model())
    function(FROZEN[0])
    assert [each.module for each in found.graphs[0]] == ["layers.odd name.0"]


def test_the_compiler_gets_the_references_of_ops_that_no_kernel_serves():
    def layers(x, up, down, target):
        q, k = torch_kernels.multi_linear(torch_kernels.rms_norm(x, 64), (up, down))
        x = torch_kernels.mlp(torch_kernels.attention(q, k, k), up, None, down, None)
        return torch_kernels.linear_cross_entropy(torch_kernels.gemm(x, up), down, target)

    seen = []

    def note_our_ops(module, inputs):
        seen.extend(str(n.target) for n in module.graph.nodes if "Kernels" in str(n.target))
        return module

    inputs = make_inputs((X, W, W, torch.zeros(3, 10, dtype=torch.long)))
    function, _ = compiled(layers, Target.DEVICE, note_our_ops)
    torch.testing.assert_close(*(outputs_and_gradients(f, inputs) for f in (function, layers)))
    assert seen == ["Kernels.linear_cross_entropy.default"]


def test_an_unknown_option_is_refused():
    torch.compiler.reset()
    with pytest.raises(Exception, match="no_such_option"):
        torch.compile(block, backend=backend, options={"no_such_option": 1})(*FROZEN, FROZEN[1])


@pytest.mark.slow
def test_the_entry_point_compiles_with_inductor(device):
    if not entry_points(group="torch_dynamo_backends", name="torch_kernels"):
        pytest.skip("the package is not installed, so it has no entry point")
    torch.compiler.reset()
    inputs = make_inputs((X, W, W), torch.bfloat16, device)
    function = torch.compile(block, backend="torch_kernels")
    ours, theirs = (outputs_and_gradients(each, inputs) for each in (function, block))
    wide = [x.detach().double().requires_grad_() for x in inputs]
    assert_accurate(ours, theirs, outputs_and_gradients(block, wide))


@pytest.mark.slow
def test_a_large_embeddings_gradient_sums_repeated_tokens_and_skips_padding(device):
    def look_up(table, tokens):
        return F.embedding(tokens, table, padding_idx=2)

    torch.compiler.reset()
    tokens = torch.tensor([[5, 0, 5, 2], [99, 5, 2, 0]], dtype=torch.int32)
    inputs = make_inputs(((100, 16), tokens), torch.bfloat16, device)
    function = torch.compile(look_up, backend=backend)
    ours, theirs = (outputs_and_gradients(each, inputs) for each in (function, look_up))
    wide = inputs[0].detach().double().requires_grad_(), inputs[1]
    assert_accurate(ours, theirs, outputs_and_gradients(look_up, wide))
    assert ours[1].any(1).nonzero().flatten().tolist() == [0, 5, 99]
