"""Runs a function with and without the rewrite pass, and compares values and gradients."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tests.support.accuracy import assert_accurate, to_float64
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._pass import rewrite
from torch_kernels.rewrite._target import Target


class Case(NamedTuple):
    """`inputs` are shapes of random tensors, or tensors. `replaced` is as `summary` gives it."""

    function: object
    inputs: tuple
    replaced: list
    left: str | None = None


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def summary(findings):
    replaced = (each for each in findings if each.reason is None)
    return sorted(f"{each.pattern}: {each.detail}".removesuffix(": ") for each in replaced)


def make_inputs(inputs, dtype=torch.float64, device="cpu"):
    def make(given):
        if isinstance(given, torch.Tensor):
            return given.to(device, dtype if given.is_floating_point() else given.dtype)
        scale = given[-1] ** -0.5 if len(given) == 2 else 1
        return (torch.randn(given, device=device) * scale).to(dtype).requires_grad_()

    return [make(each) for each in inputs]


def outputs_and_gradients(function, inputs):
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    torch.manual_seed(1)
    outputs = tree_leaves(function(*inputs))
    generator = torch.Generator().manual_seed(2)
    trained = [out for out in outputs if out.requires_grad]
    # Rounded, so that every dtype gets the same ones.
    grads = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in trained]
    torch.autograd.backward(trained, grads)
    return [*outputs, *(x.grad for x in inputs if x.requires_grad)]


def compiled(function, target=Target.ANY_DTYPE, compiler="eager", **options):
    torch.compiler.reset()
    backend = Backend(target, compiler)
    return torch.compile(function, backend=backend, fullgraph=True, **options), backend


def assert_findings(findings, case):
    assert summary(findings) == sorted(case.replaced), findings
    if case.left is not None:
        assert any(case.left in (each.reason or "") for each in findings), findings


def check_compiled(case, compiler="eager", **options):
    inputs = make_inputs(case.inputs)
    function, backend = compiled(case.function, compiler=compiler, **options)
    ours, theirs = (outputs_and_gradients(each, inputs) for each in (function, case.function))
    torch.testing.assert_close(ours, theirs)
    assert_findings(backend.graphs[0], case)


def check_exported(case):
    """A graph from torch.export, where nothing needs a gradient."""
    inputs = [x.detach() for x in make_inputs(case.inputs)]
    program = torch.export.export(Wrapper(case.function), tuple(x.clone() for x in inputs))
    findings = rewrite(program.graph_module, Target.ANY_DTYPE)
    program.validate()
    ours, theirs = (outputs_and_gradients(f, inputs) for f in (program.module(), case.function))
    torch.testing.assert_close(ours, theirs)
    return findings


def check_on_kernels(case, dtype=torch.bfloat16):
    inputs = make_inputs(case.inputs, dtype, "cuda")
    wide = [to_float64(x).requires_grad_(x.requires_grad) for x in inputs]
    function, backend = compiled(case.function, compiler="aot_eager")
    ours, theirs = (outputs_and_gradients(each, inputs) for each in (function, case.function))
    assert_accurate(ours, theirs, outputs_and_gradients(case.function, wide))
    assert_findings(backend.graphs[0], case)
