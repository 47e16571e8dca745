"""opcheck, torch.compile and torch.export."""

import io
import itertools

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.autograd import forward_ad

import torch_kernels
from tests.op_table import (
    GELU,
    Maker,
    distinct_cpu_gradient_cases,
    pytorch_gelu,
    pytorch_linear,
    typical_cases,
)
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import (
    as_tuple,
    assert_trains_alike,
    values_and_gradients,
    with_grad,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A cached backward graph would hide a change to our formulas.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def ours(x, weight, bias):
    hidden = torch_kernels.linear(x, weight, bias, activation="gelu", residual=x)
    return torch_kernels.gelu(torch_kernels.gemm(2 * hidden, weight, bias, alpha=0.5), "tanh") + x


def pytorch(x, weight, bias):
    hidden = pytorch_linear(x, weight, bias, x, GELU)
    return pytorch_gelu(pytorch_linear(hidden, weight.T, bias), True) + x


def model_args(device, batch, dtype=torch.bfloat16):
    make = Maker(device, dtype)
    return make(batch, 24, 40), make.weight(40, 40), make(40)


def our_nodes(graph):
    targets = [
        node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload)
    ]
    return [target.name() for target in targets if target.namespace == "Kernels"]


@typical_cases
def test_opcheck(case, device):
    args = case.args(device, torch.bfloat16)
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    if args[0].dtype != torch.float8_e4m3fn:  # This check does arithmetic on the arguments.
        checks.append("test_schema")
    args = with_grad(args) if case.op.differentiable else args
    results = torch.library.opcheck(case.ours, args, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
@distinct_cpu_gradient_cases
def test_compiled_values_and_gradients(case):
    compiled = torch.compile(Call(case.ours), backend="aot_eager", fullgraph=True)
    assert_trains_alike(compiled, case.pytorch, *case.args("cpu", torch.bfloat16))


def test_ten_batch_sizes_make_one_graph(device):
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_trains_alike(compiled, pytorch, *model_args(device, 2))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in range(3, 12):
            assert_trains_alike(compiled, pytorch, *model_args(device, batch))


def test_traced_graphs_keep_our_ops_whole():
    graphs = []

    def keep(module, _inputs):
        graphs.append([name.removeprefix("Kernels::") for name in our_nodes(module.graph)])
        return make_boxed_func(module)

    compiled = torch.compile(ours, backend=aot_autograd(fw_compiler=keep), fullgraph=True)
    values_and_gradients(compiled, model_args("cpu", 2, torch.float32))
    assert graphs == [
        ["_linear_forward", "gemm", "gelu"],
        [
            *("_activation_backward", "gemm", "gemm"),
            *("_activation_backward", "gemm", "_linear_weight_backward"),
        ],
    ]


@pytest.mark.slow
def test_inductor_with_dynamic_shapes(device):
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    for batch in (3, 7):
        assert_trains_alike(compiled, pytorch, *model_args(device, batch))


@pytest.mark.gpu
@pytest.mark.slow
def test_inductor_with_cuda_graphs():
    compiled = torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    x, weight, bias = model_args("cuda", 3)
    with torch.no_grad():
        for _ in range(4):  # Warm up, record, replay, replay.
            assert_matches(compiled, pytorch, torch.randn_like(x), weight, bias)


def test_autocast_inside_a_compiled_function(device):
    def under_autocast(function):
        return torch.autocast(device, torch.bfloat16)(function)

    compiled = torch.compile(under_autocast(ours), backend="aot_eager", fullgraph=True)
    args = model_args(device, 3, torch.float32)
    assert_trains_alike(compiled, under_autocast(pytorch), *args)


def test_forward_mode_inside_a_compiled_function_is_right_or_an_error():
    x, weight, bias = model_args("cpu", 3, torch.float64)

    def with_jvp(function):
        return torch.func.jvp(lambda x: function(x, weight, bias), (x,), (x.cos(),))

    def with_dual_level():
        with forward_ad.dual_level():
            out = ours(forward_ad.make_dual(x, x.cos()), weight, bias)
            return forward_ad.unpack_dual(out).tangent

    compiled = torch.compile(with_jvp, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(ours), with_jvp(pytorch))
    with pytest.raises(RuntimeError, match=r"Kernels::linear cannot follow .* torch\.func\.jvp"):
        torch.compile(with_dual_level, backend="aot_eager", fullgraph=True)()
    # A compiled graph that raises does not close its dual level.
    torch._C._exit_dual_level(level=0)


@typical_cases
def test_export_keeps_the_op(case, device):
    args = case.args(device, torch.bfloat16)
    # A dtype cannot be an input of a program.
    count = len(list(itertools.takewhile(lambda x: not isinstance(x, torch.dtype), args)))
    module = Call(lambda *inputs: case.ours(*inputs, *args[count:]))
    program = torch.export.export(module, args[:count])
    assert our_nodes(program.graph) == [case.ours.name()]
    exact = as_tuple(case.pytorch(*map(to_float64, args)))
    outputs = as_tuple(program.module()(*args[:count]))
    assert_accurate(outputs, as_tuple(case.pytorch(*args)), exact)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_a_dynamic_batch_and_survives_saving(strict):
    dynamic = (({0: torch.export.Dim("batch")}, None, None),)
    program = torch.export.export(
        Call(ours), model_args("cpu", 2), dynamic_shapes=dynamic, strict=strict
    ).run_decompositions()
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file)
    assert our_nodes(loaded.graph) == ["Kernels::linear", "Kernels::gemm", "Kernels::gelu"]
    for batch in (1, 7):
        assert_matches(loaded.module(), pytorch, *model_args("cpu", batch))


@pytest.mark.slow
def test_inductor_is_not_stalled_by_a_long_chain_of_our_ops():
    def chain(x, weight):
        total = x
        for _ in range(40):
            x, total = torch_kernels.add_rms_norm(x, total, 16)
        return torch.ops.Kernels.multi_linear_4(x, *[weight] * 4)

    args = torch.randn(4, 16), torch.randn(16, 16)
    torch.testing.assert_close(torch.compile(chain, fullgraph=True)(*args), chain(*args))
