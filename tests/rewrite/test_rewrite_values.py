"""Numbers that the pass reads from a graph: finite masks, and constants that change."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.accuracy import assert_accurate
from tests.support.rewriting import Case, Wrapper, check_compiled, check_exported, compiled, summary
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.export._program import rewritten

Q, X, W = (2, 4, 10, 16), (3, 10, 64), (64, 64)


def causal(q):
    positions = torch.arange(q.shape[-2], device=q.device)
    return positions <= positions[:, None]


def first_key(q):
    return torch.arange(q.shape[-2], device=q.device)[None] < 1


def as_bias(visible, hidden, q):
    return torch.where(visible, torch.tensor(0.0, dtype=q.dtype, device=q.device), hidden)


MASKINGS = {
    "sdpa": lambda q, k, v, m, c: F.scaled_dot_product_attention(
        q, k, v, as_bias(m, c, q), scale=1
    ),
    "added": lambda q, k, v, m, c: (q @ k.mT + as_bias(m, c, q)).softmax(-1) @ v,
    "filled": lambda q, k, v, m, c: (q @ k.mT).masked_fill(~m, c).softmax(-1) @ v,
    "where": lambda q, k, v, m, c: torch.where(m, q @ k.mT, c).softmax(-1) @ v,
}


def outweighed(masking, visible, hidden, dtype, device="cpu"):
    """A call in which the first query sees only the first key, but the second key wins."""
    q, k = torch.zeros(2, 1, 1, 2, 64, dtype=dtype, device=device)
    v = torch.arange(2.0).to(q).expand(1, 1, 64, 2).mT.contiguous()
    root = 2.0 ** math.ceil(math.log2(-hidden) / 2 + 0.1)
    q[..., 0] = root
    if masking in ("sdpa", "added"):
        k[..., 1, 0] = root
    else:
        k[..., 0, 0] = -root
    return lambda q, k, v: MASKINGS[masking](q, k, v, visible(q), hidden), (q, k, v)


@pytest.mark.parametrize("hidden", [-1e4, torch.finfo(torch.float16).min, -1e9])
@pytest.mark.parametrize("visible", [causal, first_key])
@pytest.mark.parametrize("masking", MASKINGS)
def test_scores_can_outweigh_a_finite_mask(masking, visible, hidden):
    attend, inputs = outweighed(masking, visible, hidden, torch.float32)
    assert attend(*inputs)[0, 0, 0, 0] == 1
    for target in (Target.DEVICE, Target.ANY_DTYPE):
        function, backend = compiled(attend, target)
        torch.testing.assert_close(function(*inputs), attend(*inputs))
    assert summary(backend.graphs[0]) == ["attention: mask"]


@pytest.mark.parametrize("masking", MASKINGS)
def test_scores_can_outweigh_a_finite_mask_in_an_export(masking):
    attend, inputs = outweighed(masking, causal, -1e4, torch.bfloat16)
    program = rewritten(torch.export.export(Wrapper(attend), inputs))
    assert "Kernels" in program.graph_module.code
    torch.testing.assert_close(program.module()(*inputs), attend(*inputs))


@pytest.mark.hopper
@pytest.mark.parametrize("hidden", [-1e4, -1e9])
@pytest.mark.parametrize("visible", [causal, first_key])
@pytest.mark.parametrize("masking", MASKINGS)
def test_scores_can_outweigh_a_finite_mask_on_the_kernels(masking, visible, hidden):
    attend, inputs = outweighed(masking, visible, hidden, torch.bfloat16, "cuda")
    function, backend = compiled(attend, Target.DEVICE)
    assert_accurate([function(*inputs)], [attend(*inputs)], [attend(*(x.double() for x in inputs))])
    assert summary(backend.graphs[0]) == ["attention: mask"]


def test_a_fill_is_rounded_as_the_scores_are():
    attend, (q, k, v) = outweighed("filled", causal, -1e4, torch.bfloat16)
    k[..., 0, 0] = -9984 / q[..., 0, 0]  # What bfloat16 makes of the fill.
    assert compiled(attend)[0](q, k, v)[0, 0, 0, 0] == attend(q, k, v)[0, 0, 0, 0] == 0.5


WRITES = {
    "fill_": lambda d: d.fill_(8),
    "sum": lambda d: d.add_(7),
    "view": lambda d: d.view(1).mul_(8),
    "item": lambda d: d[None].__setitem__(0, 8),
    "detach": lambda d: d.detach().fill_(8),
    "out": lambda d: torch.full((), 8.0, out=d),
}
FACTORIES = {
    "tensor": lambda: torch.tensor(1.0),
    "full": lambda: torch.full((), 1.0),
}


def divided_attention(q, k, v, d):
    return (q @ k.mT / d).softmax(-1) @ v


def with_changed(function, make, write):
    def run(*args):
        constant = make()
        write(constant)
        return function(*args, constant)

    return run


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("make", FACTORIES)
def test_a_divisor_that_is_written(make, write):
    case = Case(with_changed(divided_attention, FACTORIES[make], WRITES[write]), (Q, Q, Q), [])
    check_compiled(case)
    check_exported(case)


READERS = {
    "attention": (divided_attention, (Q, Q, Q), "attention"),
    "mask": (lambda q, d: MASKINGS["filled"](q, q, q, causal(q), d), (Q,), "attention: mask"),
    "eps": (lambda x, d: x * (x.square().mean(-1, True) + d).rsqrt(), (X,), "rms_norm"),
    "silu": (lambda x, w, d: (h := F.linear(x, w)) * (d * h).sigmoid(), (X, W), "linear: silu"),
    "lora": (lambda x, w, d: x + d * F.linear(x, w), (X, W), "gemm: scale + residual"),
}


@pytest.mark.parametrize("name", READERS)
def test_a_constant_is_read_only_if_nothing_writes_it(name):
    function, inputs, replaced = READERS[name]
    for write, is_read in ((lambda d: None, True), (WRITES["fill_"], False)):
        case = Case(with_changed(function, lambda: torch.tensor(1), write), inputs, [])
        findings = check_exported(case)
        assert (replaced in summary(findings)) == is_read
        check_compiled(case._replace(replaced=summary(findings)))


def test_an_export_stores_no_weight_that_is_written_through_a_view():
    class Pruned(torch.nn.Conv2d):
        def forward(self, x):
            weight = self.weight * 2
            weight[0].zero_()
            return F.conv2d(x, weight).relu()

    model, x = Pruned(8, 8, 1, dtype=torch.bfloat16), torch.randn(1, 8, 4, 4).bfloat16()
    program = rewritten(torch.export.export(model, (x,)))
    assert "Kernels.conv2d" in program.graph_module.code
    torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, c: F.layer_norm(x, (16,), eps=c),
        lambda x, c: F.rms_norm(x, (16,), eps=c),
        lambda x, c: F.scaled_dot_product_attention(x, x, x, scale=c),
    ],
)
def test_a_float_argument_that_changes(function):
    ours, x = compiled(function)[0], torch.randn(Q)
    for constant in (0.1, 0.5, 2.0):
        torch.testing.assert_close(ours(x, constant), function(x, constant))
