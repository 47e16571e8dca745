"""The pattern of a batch norm that is not folded, and its near misses."""

import copy

import pytest
import torch
from torch import nn

from tests.support.accuracy import assert_accurate
from tests.support.rewriting import Case, assert_findings, compiled, summary
from torch_kernels.rewrite._pass import rewrite
from torch_kernels.rewrite._target import Target

C = 8
TRAINED = "batch_norm: training + relu"


class Twice(nn.Sequential):
    def forward(self, x):
        return super().forward(super().forward(x).flip(0))


class Residual(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + x


def after_convolution(bias=False, memory_format=torch.channels_last):
    layers = nn.Conv2d(C, C, 3, bias=bias), nn.BatchNorm2d(C), nn.ReLU(inplace=True)
    return nn.Sequential(*layers).to(memory_format=memory_format)


def normed(container=nn.Sequential, activation=nn.ReLU, **options):
    return container(nn.BatchNorm1d(C, **options), activation())


ROWS, IMAGES = (6, C, 5), (4, C, 6, 6)
CASES = {
    "running statistics": Case(lambda: normed(momentum=0.3), ROWS, [TRAINED]),
    "no buffers or parameters": Case(
        lambda: normed(activation=nn.SiLU, affine=False, track_running_stats=False),
        ROWS,
        ["batch_norm: training + silu"],
    ),
    "frozen statistics": Case(lambda: normed().eval(), ROWS, ["batch_norm: relu"]),
    "after a convolution": Case(after_convolution, IMAGES, [TRAINED]),
}
NEAR_MISSES = {
    "no activation": Case(lambda: normed(activation=nn.Tanh), ROWS, [], "no activation"),
    "before a sum": Case(lambda: normed(Residual), ROWS, [], "Inductor fuses"),
    "after a bias": Case(lambda: after_convolution(bias=True), IMAGES, [], "Inductor fuses"),
    "contiguous convolutions": Case(
        lambda: after_convolution(memory_format=torch.contiguous_format),
        IMAGES,
        [],
        "channels-last",
    ),
    "called twice": Case(lambda: normed(Twice), ROWS, [], "also used elsewhere"),
}


def after_two_steps(model, function, shape):
    """The outputs, the gradients and the buffers."""
    like = next(iter(model.state_dict().values()), torch.empty(0, dtype=torch.float64))
    generator, results = torch.Generator().manual_seed(1), []
    for _ in range(2):
        x = torch.randn(shape, generator=generator).bfloat16().to(like).requires_grad_()
        out = function(x)
        out.backward(torch.randn(out.shape, generator=generator).bfloat16().to(out))
        results += out, x.grad
    return [*results, *(parameter.grad for parameter in model.parameters()), *model.buffers()]


def check(case, compiler="eager", **options):
    stock = case.function().double()
    model = copy.deepcopy(stock)
    function, backend = compiled(model, compiler=compiler, **options)
    actual = after_two_steps(model, function, case.inputs)
    expected = after_two_steps(stock, stock, case.inputs)
    torch.testing.assert_close(actual, expected)
    assert actual[0].stride() == expected[0].stride()
    assert not any(buffer.requires_grad for buffer in model.buffers())
    assert_findings(backend.graphs[0], case)


@pytest.mark.parametrize("name", CASES | NEAR_MISSES)
def test_values_gradients_buffers_and_counts(name):
    check((CASES | NEAR_MISSES)[name])


@pytest.mark.parametrize("name", ["running statistics", "after a convolution"])
def test_through_aot_autograd_with_dynamic_shapes(name):
    check(CASES[name], "aot_eager", dynamic=True)


@pytest.mark.parametrize(
    ("model", "shape", "replaced"),
    [(normed, ROWS, ["batch_norm: relu"]), (after_convolution, IMAGES, [])],
)
def test_the_exporters_leave_what_their_runtimes_fold(model, shape, replaced):
    model, x = model().eval(), torch.randn(shape)
    program = torch.export.export(model, (x,))
    assert summary(rewrite(program.graph_module, Target.EXPORT)) == replaced
    torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["running statistics", "frozen statistics"])
def test_on_the_kernels(name):
    case = CASES[name]
    stock = case.function().cuda().bfloat16()
    model, exact = copy.deepcopy(stock), copy.deepcopy(stock).double()
    function, backend = compiled(model, Target.DEVICE, "aot_eager")
    pairs = (model, function), (stock, stock), (exact, exact)
    results = [after_two_steps(*pair, case.inputs) for pair in pairs]
    assert_accurate(*(each[:-1] for each in results))
    assert results[0][-1] == results[1][-1]  # num_batches_tracked
    assert_findings(backend.graphs[0], case)


@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_statistics_are_updated_together(compiler, device):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = torch.nn.ModuleList(torch.nn.BatchNorm1d(8) for _ in range(6))
            self.layer = torch.nn.Linear(8, 8)

        def forward(self, x):
            for norm in self.norms:
                x = self.layer(norm(x).relu())
            return x * self.norms[0].num_batches_tracked

    def compile_after_looking(module, inputs):
        gathered.extend(len(x.args[0]) for x in module.graph.nodes if "foreach" in str(x.target))
        return torch._dynamo.lookup_backend(compiler)(module, inputs)

    stock, gathered, x = Network().to(device), [], torch.randn(16, 8, device=device)
    ours, _ = compiled(model := copy.deepcopy(stock), compiler=compile_after_looking)
    for _ in range(2):
        torch.testing.assert_close(ours(x), stock(x), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert sorted(gathered) == [5, 12]
