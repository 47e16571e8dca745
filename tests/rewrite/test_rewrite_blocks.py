"""The patterns of QK-norm, of a diffusion block and of patches, and their near misses."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.support.accuracy import assert_accurate
from tests.support.rewriting import (
    Case,
    check_compiled,
    check_exported,
    check_on_kernels,
    compiled,
    make_inputs,
    summary,
)

aten = torch.ops.aten

X, W, SAMPLE = (3, 10, 16), (16, 16), (3, 1, 16)
HEADS, ANGLES = (2, 5, 3, 32), torch.randn(5, 16, dtype=torch.float64)


def qk_norm(q, k, q_weight, k_weight, angles, k_eps=1e-6):
    cos, sin = (table.repeat(1, 2) for table in (angles.cos(), angles.sin()))
    q, k = F.rms_norm(q, [32], q_weight, 1e-6), F.rms_norm(k, [32], k_weight, k_eps)
    heads = q.transpose(1, 2), k.transpose(1, 2)
    return [x * cos + torch.cat((-x[..., 16:], x[..., :16]), -1) * sin for x in heads]


def complex_rope(q, k, angles):
    wide = torch.promote_types(q.dtype, torch.float32)
    turns = torch.polar(torch.ones_like(angles, dtype=wide), angles.to(wide))
    pairs = (torch.view_as_complex(x.to(wide).reshape(*x.shape[:-1], -1, 2)) for x in (q, k))
    return [torch.view_as_real(x * turns[:, None]).flatten(3).type_as(q) for x in pairs]


def unbound_rope(q, k, angles):
    cos, sin = (
        table.repeat_interleave(2, -1)[None, :, None] for table in (angles.cos(), angles.sin())
    )

    def turn(x):
        real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
        return x * cos + torch.stack([-imaginary, real], -1).flatten(3) * sin

    return turn(q), turn(k)


def partial_rope(q, k, angles):
    cos, sin = (table[:, None] for table in (angles.cos(), angles.sin()))

    def turn(x):
        part = x[..., :16]
        rotated = torch.cat((-part[..., 8:], part[..., :8]), -1)
        return torch.cat((part * cos + rotated * sin, x[..., 16:]), -1)

    return turn(q), turn(k)


def modulated(x, scale, shift, weight):
    return F.linear(F.layer_norm(x, [16]) * (1 + scale) + shift, weight)


def gated_residual(x, update, gate, *rest):
    x = x + gate * update
    return modulated(x, *rest), x


def layer_scale(x, update, gate, scale, weight):
    x = update * gate + x
    return F.linear(F.rms_norm(x, [16], scale), weight), x


def patches(x, filters, bias, **options):
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3]
    return convolve(x, filters, bias, **{"stride": filters.shape[2:]} | options)


def transposed_stream(x, weight, up, down):
    x = x.transpose(1, 2) + weight
    for _ in range(2):
        x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, [16], weight), up)), down)
    return x, x.transpose(1, 2).view(3, -1)


def written_stream(x, weight):
    x = x.transpose(1, 2) + weight
    total = x + F.layer_norm(x, [16])
    total.transpose(1, 2).view(-1)[:20].zero_()
    return total


def copied_heads(q, k, v, *, writes=False):
    k = k.clone()
    heads = [x.view(3, 10, 2, 8).transpose(1, 2).contiguous() for x in (q * 0.3, k, v)]
    if writes:
        k.mul_(2)
    return F.scaled_dot_product_attention(*heads, scale=1.0)


def long_way_to_the_loss(x, weight):
    logits = mixed = F.linear(x[0], weight)
    for _ in range(600):
        mixed = mixed.sin()
    return mixed, F.cross_entropy(logits, torch.arange(10))


CASES = {
    "copied heads": Case(copied_heads, (X, X, X), ["attention"]),
    "qk-norm": Case(qk_norm, (HEADS, HEADS, (32,), (32,), ANGLES), ["rms_norm_rope"]),
    "complex rope": Case(complex_rope, (HEADS, HEADS, ANGLES), ["rope"]),
    "unbound pairs": Case(unbound_rope, (HEADS, HEADS, ANGLES), ["rope"]),
    "partial rope": Case(partial_rope, (HEADS, HEADS, ANGLES), ["rope"]),
    "modulated": Case(modulated, (X, SAMPLE, SAMPLE, W), ["modulated_norm", "linear"]),
    "gated residual": Case(
        gated_residual, (X, X, SAMPLE, SAMPLE, SAMPLE, W), ["add_modulated_norm", "linear"]
    ),
    "layer scale": Case(layer_scale, (X, X, (16,), (16,), W), ["add_modulated_norm", "linear"]),
    "patches": Case(patches, ((2, 3, 30, 17), (16, 3, 7, 4), (16,)), ["linear: bias"]),
    "channels-last patches": Case(
        lambda x, *rest: patches(x.permute(0, 3, 1, 2), *rest),
        ((2, 6, 6, 8), (16, 8, 2, 2), (16,)),
        ["linear: bias"],
    ),
    "video patches": Case(patches, ((2, 3, 4, 9, 9), (8, 3, 2, 3, 3), (8,)), ["linear: bias"]),
    "transposed stream": Case(
        transposed_stream,
        ((3, 16, 10), (16,), W, W),
        ["layer_norm", "add_layer_norm", "mlp: gelu", "mlp: gelu + residual"],
    ),
}

NEAR_MISSES = {
    "heads that change after their copy": Case(
        functools.partial(copied_heads, writes=True), (X, X, X), ["attention"]
    ),
    "a sort of no experts": Case(lambda x: sum(each[4] for each in x.sort()), ((9,),), []),
    "logits with a long way": Case(long_way_to_the_loss, (X, W), ["linear"], "used elsewhere"),
    "an integer scale": Case(
        lambda x, *rest: modulated(x, torch.arange(48).view(SAMPLE), *rest),
        (X, SAMPLE, W),
        ["linear"],
    ),
    "two epsilons": Case(
        functools.partial(qk_norm, k_eps=0.1),
        CASES["qk-norm"].inputs,
        ["rms_norm", "rms_norm", "rope"],
    ),
    "a scale for each token": Case(modulated, (X, (3, 10, 1), SAMPLE, W), ["linear"]),
    "overlapping patches": Case(functools.partial(patches, stride=3), CASES["patches"].inputs, []),
    "padded patches": Case(functools.partial(patches, padding=1), CASES["patches"].inputs, []),
    "a stream that is written": Case(written_stream, ((3, 16, 10), (16,)), []),
}


@pytest.mark.parametrize("name", CASES | NEAR_MISSES)
def test_values_gradients_and_counts(name):
    check_compiled((CASES | NEAR_MISSES)[name])


@pytest.mark.parametrize("name", ["qk-norm", "complex rope", "gated residual", "patches"])
def test_exported_graphs_get_the_same_ops(name):
    assert summary(check_exported(CASES[name])) == sorted(CASES[name].replaced)


@pytest.mark.parametrize("name", ["qk-norm", "gated residual", "transposed stream"])
def test_dynamic_shapes(name):
    check_compiled(CASES[name], dynamic=True)


def test_attention_reads_heads_where_they_lie():
    left = []
    function, _ = compiled(copied_heads, compiler=lambda module, _: left.append(module) or module)
    function(*make_inputs((X, X, X)))
    (attention,) = left[0].graph.find_nodes(
        op="call_function", target=torch.ops.Kernels.attention.default
    )
    assert [x.target for x in attention.args[:3]] == [aten.transpose.int] * 3
    assert not any("mul" in x.name for x in left[0].graph.nodes)


@pytest.mark.parametrize(("name", "frozen"), [("gated residual", (0, 1, 2)), ("qk-norm", (1, 3))])
def test_a_frozen_result_needs_no_gradient(name, frozen):
    inputs = make_inputs(CASES[name].inputs)
    inputs = [x.detach() if index in frozen else x for index, x in enumerate(inputs)]
    function, _ = compiled(CASES[name].function, compiler="aot_eager")
    assert [x.requires_grad for x in function(*inputs)] == [True, False]


def test_a_norm_of_rows_that_the_data_selects():
    def selected(x, mask):
        return F.layer_norm(x[:, mask], [16])

    inputs = torch.randn(X), torch.arange(10) % 3 == 0
    torch.testing.assert_close(compiled(selected)[0](*inputs), selected(*inputs))


@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_on_the_kernels(name):
    check_on_kernels(CASES[name])


@pytest.mark.parametrize(
    ("saved", "recomputed"),
    [
        ([], {"_mlp_forward", "_attention_forward"}),
        ([aten.addmm], {"_attention_forward"}),
        ([aten.addmm, aten._scaled_dot_product_flash_attention], set()),
    ],
)
def test_a_selective_checkpoint_saves_our_ops_as_it_would_pytorchs(
    saved, recomputed, device, on_hopper
):
    def block(x, weight, bias):
        x = F.linear(F.gelu(F.linear(x, weight, bias)), weight, bias)[:, None]
        return F.scaled_dot_product_attention(x, x, x).sin()

    contexts = functools.partial(create_selective_checkpoint_contexts, [op.default for op in saved])
    function, _ = compiled(
        lambda *args: checkpoint(block, *args, use_reentrant=False, context_fn=contexts),
        compiler="aot_eager",
    )
    inputs = make_inputs((X, W, (16,)), torch.bfloat16, device)
    torch._dynamo.mark_dynamic(inputs[0], 1)
    total = function(*inputs).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        grads = torch.autograd.grad(total, inputs)
    ran = {event.name.removeprefix("Kernels::") for event in profile.events()}
    # Without its kernels, attention trains as SDPA.
    visible = {"_mlp_forward", *["_attention_forward"] * (device == "cuda" and on_hopper)}
    assert ran & visible == recomputed & visible
    wide = [x.detach().double().requires_grad_() for x in inputs]
    assert_accurate(
        grads, *(torch.autograd.grad(block(*each).sum(), each) for each in (inputs, wide))
    )
