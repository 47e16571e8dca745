"""The pattern of a mixture of experts, on transformers' own modules."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.accuracy import assert_accurate
from tests.support.rewriting import compiled, summary

transformers = pytest.importorskip("transformers")

TOKENS, WIDTH, COUNT = 21, 32, 4
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_local_experts": COUNT,
    "num_experts_per_tok": 2,
}


def experts_of(name, gate=None, **settings):
    config_class = getattr(transformers, f"{name}Config")
    modeling = __import__(
        config_class.__module__.replace("configuration", "modeling"), fromlist="_"
    )
    config = config_class(**SIZES | settings, experts_implementation="grouped_mm")
    module = getattr(modeling, f"{name}Experts")(config)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    if gate is not None:
        module._apply_gate = lambda both: gate(*both.chunk(2, -1))
    return module


def clamped_gate(gate, up):
    """At the limit itself, the gradient of `clamp` depends on the version of torch."""
    if torch.compiler.is_compiling():
        return F.gelu(gate.clamp(max=1)) * up.clamp(-1, 1)
    return F.gelu(gate.masked_fill(gate > 1, 1)) * up.where(up.abs() <= 1, up.detach().sign())


def check(module, dtype, device, expected, *, has_sentinels=False):
    """Against the module in float32, where the CPU has a grouped product."""
    x, grad, weights = (torch.randn(TOKENS, size).to(dtype) for size in (WIDTH, WIDTH, 2))
    chosen = torch.randint(COUNT + has_sentinels, (TOKENS, 2))
    weights = weights.where(chosen < COUNT, 0)

    def results(forward, dtype, device):
        module.to(device, dtype).zero_grad()
        leaves = [each.to(device, dtype, copy=True).requires_grad_() for each in (x, weights)]
        out = forward(leaves[0], chosen.to(device), leaves[1])
        grads = torch.autograd.grad(out, [*leaves, *module.parameters()], grad.to(device, dtype))
        return [each.cpu() for each in (out, *grads)]

    function, backend = compiled(module, compiler="aot_eager")
    ours, stock = results(function, dtype, device), results(module, dtype, device)
    assert_accurate(ours, stock, [each.double() for each in results(module, torch.float32, "cpu")])
    assert summary(backend.graphs[0]) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: experts_of("Mixtral"), "moe: silu"),
        (lambda: experts_of("GptOss"), "moe: bias + quick_gelu + limit"),
        (lambda: experts_of("Mixtral", clamped_gate), "moe: gelu + limit"),
        (
            lambda: experts_of("NemotronH", n_routed_experts=COUNT, moe_intermediate_size=24),
            "moe: squared_relu",
        ),
    ],
    ids=["mixtral", "gpt_oss", "clamped", "no_gate"],
)
def test_the_module_becomes_one_op(make, expected, dtype, device):
    check(make(), dtype, device, [expected])


def test_choices_of_another_ranks_experts():
    module = experts_of("GptOss")
    module._is_expert_parallel = True
    check(module, torch.bfloat16, "cpu", ["moe: bias + quick_gelu + limit"], has_sentinels=True)


@pytest.mark.parametrize(
    "gate",
    [
        lambda gate, up: F.silu(up) * gate,
        lambda gate, up: F.silu(gate).clamp(max=1) * up.clamp(-1, 1),
        lambda gate, up: F.silu(gate.clamp(max=1)) * up,
        lambda gate, up: F.silu(gate.clamp(-1, 1)) * up.clamp(-1, 1),
        lambda gate, up: (F.silu(gate) * up).mul_(2),
    ],
)
def test_another_gate_keeps_its_formula(gate):
    check(experts_of("Mixtral", gate), torch.bfloat16, "cpu", ["grouped_gemm"] * 2)
