"""Gradients that are derived from a kernel's loops."""

import dataclasses
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from examples import python_kernels as examples
from tests.support.accuracy import assert_accurate
from tests.support.loop_kernels import ALSO_ON_OPENCL, HOPPER, define, raises_at, variant_of
from tvm_bridge import KernelError, kernel, precision
from tvm_bridge.loops._build import build
from tvm_bridge.loops._compiled import shapes_and_scalars
from tvm_bridge.loops._op_gradient import prepare
from tvm_bridge.loops._statements import Barrier, Nest, walk
from tvm_bridge.loops.frontend._operators import FUNCTIONS
from tvm_bridge.runtime._targets import resolve_target

_NUMBERS = itertools.count()


def op_of(compiled, outputs=lambda x, *others: x):
    return compiled.as_op(f"test_loops::derived{next(_NUMBERS)}", outputs)


def randn(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def assert_same_gradients(ours, theirs, *inputs):
    found, wanted = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(found, wanted, equal_nan=True)
    grad, inputs = torch.randn_like(wanted), [x for x in inputs if x.requires_grad]
    gradients = (torch.autograd.grad(y, inputs, grad) for y in (found, wanted))
    torch.testing.assert_close(*gradients, equal_nan=True)


def from_body(path, body, parameters="x, out"):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    return kernel(define(path / "body.py", f"def f({parameters}):\n{lines}"))


fused = op_of(examples.scaled_silu_add)
depthwise = op_of(examples.depthwise_forward)
stencil = op_of(examples.stencil)


def test_the_examples_pass_gradcheck(device):
    assert torch.autograd.gradcheck(fused, (randn(9, device=device), randn(9, device=device), 0.5))
    assert torch.autograd.gradcheck(stencil, (randn(3, 4, 5, device=device), -6.0, 1.5))
    for op, size in (depthwise, (2, 3)), (examples.depthwise_conv, (3, 3)):
        inputs = randn(2, 2, 3, 4, device=device), randn(2, *size, device=device)
        assert torch.autograd.gradcheck(op, inputs)
    for example in examples.softmax, examples.prefix_sums:
        assert torch.autograd.gradcheck(op_of(example), randn(2, 70, device=device))
    assert torch.autograd.gradcheck(op_of(examples.total, lambda x: x[:1]), randn(9, device=device))
    segments = torch.tensor([2, 0, 2, 1], device=device)
    op = op_of(examples.segment_sums, lambda x, segments: x[:3])
    assert torch.autograd.gradcheck(op, (randn(4, 5, device=device), segments))


@pytest.mark.parametrize(
    ("op", "inputs", "position", "depth"),
    [
        (stencil, (torch.ones(5, 5, 5), 1.0, 2.0), 0, 3),
        (depthwise, (torch.ones(2, 2, 5, 5), torch.ones(2, 3, 3)), 0, 4),
        (depthwise, (torch.ones(2, 2, 5, 5), torch.ones(2, 3, 3)), 1, 3),
    ],
)
def test_a_shifted_read_becomes_one_parallel_nest_with_proven_bounds(op, inputs, position, depth):
    variant, call = prepare(op.default.python_kernel, position, inputs, inputs[:1], ["out"])
    assert [len(x.axes) for x in walk(variant.with_nests().body) if isinstance(x, Nest)] == [depth]
    verdict = variant.judge("cuda")(shapes_and_scalars(call))
    assert verdict.is_fast
    assert not verdict.may_fail


@kernel
def softmax(x, out):
    for i in range(x.shape[0]):
        largest = -math.inf
        for j in range(x.shape[1]):
            largest = max(largest, x[i, j])
        total = 0
        for j in range(x.shape[1]):
            total += math.exp(x[i, j] - largest)
        for j in range(x.shape[1]):
            out[i, j] = math.exp(x[i, j] - largest) / total


@kernel
def layer_norm(x, weight, out):
    rows, width = x.shape
    for i in range(rows):
        mean = 0.0
        for j in range(width):
            mean += x[i, j]
        mean /= width
        variance = 0.0
        for j in range(width):
            variance += (x[i, j] - mean) ** 2 / width
        for j in range(width):
            out[i, j] = (x[i, j] - mean) / math.sqrt(variance + 1e-5) * weight[j]


@kernel
def dense_relu(x, weight, out):
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = 1
            for k in range(len(weight)):
                out[i, j] += x[i, k] * weight[k, j]
            out[i, j] = max(out[i, j], 0)


@kernel
def max_pool(x, out):
    for h in range(out.shape[0]):
        for w in range(out.shape[1]):
            best = -math.inf
            for kh in range(3):
                for kw in range(3):
                    row, column = 2 * h + kh - 1, 2 * w + kw - 1
                    if 0 <= row < x.shape[0] and 0 <= column < x.shape[1]:
                        value = x[row, column]
                        if value > best:
                            best = value
            out[h, w] = best


@kernel
def strided(x, weight, out):
    for k in range(len(weight)):
        for i in range(len(out)):
            out[i] += x[2 * i + k] * weight[len(weight) - 1 - k]


softmax_op = op_of(softmax)
LAYERS = {
    "softmax": (softmax_op, lambda x: x.softmax(1), [(3, 70)]),
    "layer_norm": (op_of(layer_norm), lambda x, w: F.layer_norm(x, w.shape, w), [(3, 5), (5,)]),
    "dense_relu": (op_of(dense_relu), lambda x, w: F.relu(x @ w + 1), [(5, 4), (4, 4)]),
    "max_pool": (
        op_of(max_pool, lambda x: x[::2, ::2]),
        lambda x: F.max_pool2d(x[None], 3, 2, 1)[0],
        [(5, 6)],
    ),
    "strided": (
        op_of(strided, lambda x, weight: x[:4]),
        lambda x, w: F.conv1d(x[None], w.flip(0)[None, None], stride=2)[0],
        [(10,), (3,)],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@ALSO_ON_OPENCL
def test_layers_have_pytorchs_gradients(name, device):
    ours, theirs, shapes = LAYERS[name]
    assert_same_gradients(ours, theirs, *(randn(*shape, device=device) for shape in shapes))


def test_a_running_maximum_gives_a_tie_to_the_first_and_is_gathered(device):
    ours, theirs, _ = LAYERS["max_pool"]
    x = torch.ones(5, 6, device=device, dtype=torch.float64)
    variant, _ = prepare(ours.default.python_kernel, 0, [x], [x], ["out"])
    assert [type(each) for each in variant.with_nests().body] == [Nest]
    assert_same_gradients(ours, theirs, x.requires_grad_())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_rounded_once(dtype, device):
    x, grad = (randn(4, 300, device=device, dtype=dtype) for _ in range(2))
    runs = (softmax_op, x), (LAYERS["softmax"][1], x), (LAYERS["softmax"][1], x.double())
    assert_accurate(*(torch.autograd.grad(f(y), y, grad.to(y))[0] for f, y in runs))


def test_an_output_that_is_read_again_has_its_rounded_value(tmp_path):
    op = op_of(from_body(tmp_path, "out[0] = x[0] + x[1]\nout[0] = max(out[0], 1)"))
    x = torch.tensor([1, 2**-10], dtype=torch.bfloat16, requires_grad=True)
    assert torch.autograd.grad(op(x)[0], x)[0].tolist() == [0, 0]


def test_precision_rounds_the_inputs_but_not_the_gradient(tmp_path):
    square = from_body(tmp_path, "out[0] = x[0] * x[0]")
    x, grad = torch.tensor([1.001], requires_grad=True), torch.tensor([1.001])
    op_of(precision({"input": "bf16"})(square))(x).backward(grad)
    assert x.grad == 2 * grad


def elementwise(path, formulas):
    """An op that gives a row for each formula, from the same row of its input."""
    lines = [f"if i == {i}: out[i, j] += {y}" for i, y in enumerate(formulas)]
    head = "for i in range(len(x)):\n for j in range(x.shape[1]):\n  a, b = x[i, j, 0], x[i, j, 1]"
    body = "\n  ".join([head, *lines])
    return op_of(from_body(path, body), lambda x: x[..., 0])


def test_every_operator_and_function(tmp_path, device):
    special = {"acosh": "math.acosh(a + 1)", "ldexp": "math.ldexp(a, 3)"}
    formulas = [f"a {op} b" for op in ("+", "-", "*", "/", "//", "%", "**", "and", "or")]
    formulas += ["-a", "a ** 3", "2 ** a", "math.log(a, b)", "math.gamma(-5 * a)", "b % -a"]
    for function, (count, _, _) in FUNCTIONS.items():
        name = function.__name__
        call = f"{'math.' * (function.__module__ == 'math')}{name}({', '.join('aba'[:count])})"
        formulas.append(special.get(name, call))
    x = torch.tensor([[0.31, 0.83], [0.77, 0.23]], dtype=torch.float64, device=device)
    x = x.repeat(len(formulas), 1, 1).requires_grad_()
    assert torch.autograd.gradcheck(elementwise(tmp_path, formulas), x, atol=1e-7, rtol=1e-6)


def test_kinks_are_as_in_pytorch(tmp_path, device):
    meanings = {
        "abs(a)": lambda a, b: a.abs(),
        "max(a, 0)": lambda a, b: a.relu(),
        "min(max(a, -1), 1)": lambda a, b: F.hardtanh(a),
        "max(a, b)": torch.maximum,
        "min(a, b)": torch.minimum,
        "a ** b": torch.pow,
        "math.copysign(a, b)": torch.copysign,
        "math.sqrt(a)": lambda a, b: a.sqrt(),
        "math.log(a) if a > 0 else b": lambda a, b: torch.where(a > 0, a.clamp(0.5).log(), b),
    }

    def reference(x):
        return torch.stack([f(*row.T) for f, row in zip(meanings.values(), x, strict=True)])

    x = torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1], device=device)] * 2)
    x = x.repeat(len(meanings), 1, 1).requires_grad_()
    assert_same_gradients(elementwise(tmp_path, meanings), reference, x)


@kernel
def gathered(table, rows, scale, picked, logs, counts):
    for i in range(len(rows)):
        picked[i] = table[rows[i]] * scale[i]
        logs[rows[i]] += math.log(scale[i])
        counts[rows[i]] += 1


@ALSO_ON_OPENCL
def test_gathers_several_outputs_and_gradients_that_are_not_needed(device, builds):
    outputs = [lambda t, rows, s: s, lambda t, rows, s: t, lambda t, rows, s: t.long()]
    op, table = op_of(gathered, outputs), randn(3, device=device)
    rows = torch.tensor([2, -1, 0, 2], device=device)
    scale = table.new_tensor([1, 0, 2, 3])
    op(table, rows, scale)[0].sum().backward()
    assert table.grad.tolist() == [2, 0, 4]
    assert len(builds) == 2
    # The logarithm's derivative is infinite, but its output is unused.
    (grad,) = torch.autograd.grad(op(table, rows, scale.requires_grad_())[0].sum(), scale)
    assert grad.equal(table[rows])
    assert torch.autograd.gradcheck(lambda t, s: op(t, rows, s + 1)[:2], (table, scale))


CARRIED = """t = x[0]
for i in range(len(x)):
    t = {}
    out[i] = t"""


@pytest.mark.parametrize(
    "body",
    [
        CARRIED.format("0.5 * t + math.sin(x[i])"),
        "for i in range(len(x)):\n    out[i] = x[i - 1] * x[-1]",
        "for i in range(2):\n    for j in range(2):\n        out[2 * i + j] = x[i] * x[i + j]",
        "for i in range(len(x)):\n  for j in range(i):\n    out[0] = max(out[0], x[i] * x[j])",
    ],
    ids=["a linear recurrence", "negative indices", "a flat index", "a maximum in an output"],
)
@ALSO_ON_OPENCL
def test_other_forms(body, tmp_path, device):
    assert torch.autograd.gradcheck(op_of(from_body(tmp_path, body)), randn(5, device=device))


@pytest.mark.parametrize(
    ("body", "text", "reason"),
    [
        (CARRIED.format("t * x[i]"), "for i", "each value of t that the loop over i carries"),
        (CARRIED.format("max(t, x[i])"), "for i", "each value of t"),
        ("for i in range(1, 4):\n    out[i] = out[i - 1] + x[i]", "out[i]", "reads its output out"),
        ("for i in range(4):\n    out[i] = x[i]\n    if x[i] > 0: break", "for i", "control flow"),
        ("out[0] = x[0]\nt = out[0]\nout[1] = t", "t = out", "reads its output out"),
        ("for i in range(4):\n    out[i // 2] = x[i]", "out[i", "out may be assigned twice"),
        ("for i in range(4):\n    out[int(x[i] > 0)] = x[i]", "out[int", "assigned twice"),
        ("for i in range(4):\n    out[i] += x[i]\nout[-1] = 0", "out[-1]", "assigned twice"),
    ],
)
def test_what_is_not_proved_is_refused_when_a_gradient_is_needed(body, text, reason, tmp_path):
    compiled = from_body(tmp_path, body)
    out = op_of(compiled)(randn(4))
    with raises_at(KernelError, compiled.function, text, reason):
        out.sum().backward()


def test_an_unused_output_that_carries_values_is_refused(tmp_path):
    body = "for k in range(2):\n  for i in range(2):\n    sums[i] += x[k]\n    out[k] += sums[i]"
    out, _ = op_of(from_body(tmp_path, body, "x, out, sums"), [lambda x: x] * 2)(randn(2))
    with pytest.raises(KernelError, match="reads its output sums"):
        out.sum().backward()


def test_an_unknown_statement_is_refused(tmp_path):
    compiled, x = from_body(tmp_path, "out[0] = x[0]"), randn(1)
    out = op_of(compiled)(x)
    variant = variant_of(compiled, x.detach(), out.detach())
    variant.program = dataclasses.replace(variant.program, body=(Barrier(),))
    with raises_at(KernelError, compiled.function, "def f", "control flow"):
        out.backward()


def test_a_second_derivative_is_refused():
    x = randn(3, 70)
    (grad,) = torch.autograd.grad(softmax_op(x)[0, 0], x, create_graph=True)
    with raises_at(KernelError, softmax.function, "def softmax", "second derivative"):
        grad.sum().backward()


def test_a_constant_that_changes_after_the_call_is_refused():
    factor = 2

    @kernel
    def scaled(x, out, shift=1.0):
        out[0] = factor * x[0] + shift

    op, x = op_of(scaled), randn(1)
    early = op(x)
    factor = 3
    assert torch.autograd.grad(op(x), x)[0].item() == 3
    with pytest.raises(KernelError, match="has changed since the call"):
        early.backward()


@pytest.mark.slow
def test_under_torch_compile(device):
    compiled = torch.compile(depthwise, backend="aot_eager", dynamic=True, fullgraph=True)
    for batch in 2, 5:
        inputs = randn(batch, 4, 6, 7, device=device), randn(4, 3, 3, device=device)
        assert_same_gradients(compiled, examples.depthwise_by_conv2d, *inputs)
    torch.library.opcheck(fused, (randn(9, device=device), randn(9, device=device), 0.5))


@pytest.mark.slow
def test_it_compiles_for_a_gpu():
    x, target = torch.ones(2, 3, dtype=torch.float16), resolve_target(HOPPER)
    variant, _ = prepare(softmax_op.default.python_kernel, 0, [x], [x], ["out"])
    assert "__global__" in build(variant.lowered(target)[0], target).imports[0].inspect_source()
