"""The patterns of convolutions and batch norms, their near misses, and the layouts around them."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_kernels
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.rewriting import (
    Case,
    assert_findings,
    check_compiled,
    check_exported,
    compiled,
    make_inputs,
    summary,
)
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.graph._nodes import dtype as dtype_of

aten, ours = torch.ops.aten, torch.ops.Kernels

C = 24
GENERATOR = torch.Generator().manual_seed(0)


def weight(*shape):
    return torch.randn(shape, generator=GENERATOR) * torch.Size(shape[1:]).numel() ** -0.5


X, RGB, B = (2, C, 6, 6), (2, 3, 12, 12), (C,)
W, POINT, STEM, DEPTHWISE = (
    weight(C, C, 3, 3),
    weight(C, C, 1, 1),
    weight(C, 3, 5, 5),
    weight(C, 1, 3, 3),
)
# The mean, the variance, the weight and the bias.
NORM = (weight(C), weight(C).abs() + 0.2, B, B)


def conv(x, w, b=None, **options):
    return F.conv2d(x, w, b, padding=w.shape[-1] // 2, **options)


def block(x, w1, w2, *norm):
    out = F.relu(F.batch_norm(conv(x, w1), *norm), inplace=True)
    out = F.batch_norm(conv(out, w2), *norm)
    out += x
    return out.relu_()


def network(x, stem, w1, w2, *norm):
    x = F.max_pool2d(F.batch_norm(conv(x, stem), *norm).relu(), 3, 2, 1)
    return block(block(x, w1, w2, *norm), w1, w2, *norm)


def mobile_block(x, point, depthwise, *norm):
    out = F.relu6(F.batch_norm(conv(x, point), *norm), inplace=True)
    out = F.hardswish(F.batch_norm(conv(out, depthwise, groups=C), *norm), inplace=True)
    return x + F.batch_norm(conv(out, point), *norm)


def pooled_and_spread(x, w):
    pooled = conv(F.adaptive_avg_pool2d(conv(x, w).relu(), 1), w).relu()
    return F.interpolate(pooled, size=(4, 4))


def written_through_a_view(x, w):
    out = conv(x, w).relu()
    out.view(2, -1)[:, ::2].zero_()
    return conv(out, w).relu(), out


def input_written_between(x, w):
    x = x.clone()
    first = conv(x, w).relu()
    x[:, 0] = 1
    return first, conv(x, w).relu()


def input_written_before_the_sum(x, w):
    x = x.clone()
    out = conv(x, w)
    x[:, 0] = 1
    return out + x


def keeps_unnormalised(x, w, *norm):
    out = conv(x, w)
    return F.batch_norm(out, *norm), out


def updates_statistics_first(x, w, mean, variance):
    mean, variance = mean.clone(), variance.clone()
    out = conv(x, w)
    F.batch_norm(x, mean, variance, training=True)
    return F.batch_norm(out, mean, variance)


FOLDED, JOINED = "conv2d: batch_norm + relu", "conv2d: batch_norm + residual + relu"
CASES = {
    "relu": Case(lambda x, w, b: conv(x, w, b).relu(), (X, W, B), ["conv2d: bias + relu"]),
    "window": Case(
        lambda x, w: F.gelu(F.conv2d(x, w, None, (2, 1), (1, 3), (1, 2))), (X, W), ["conv2d: gelu"]
    ),
    "same padding": Case(
        lambda x, w: F.silu(F.conv2d(x, w, padding="same", dilation=2), inplace=True),
        (X, W),
        ["conv2d: silu"],
    ),
    "residual last": Case(lambda x, w: x + conv(x, w).relu(), (X, W), ["conv2d: relu + residual"]),
    "residual in its own layout": Case(
        lambda x, w: (x + conv(x.contiguous(), w)) / 2, (X, W), ["conv2d: residual"]
    ),
    "residual first": Case(
        lambda x, w: (conv(x, w) + x).relu(), (X, W), ["conv2d: residual + relu"]
    ),
    "added bias": Case(
        lambda x, w, b: (conv(x, w) + b[:, None, None]).relu(),
        (X, W, B),
        ["conv2d: residual + relu"],
    ),
    "bias before a convolution": Case(
        lambda x, w, b: conv(conv(x, w, b), w).relu(), (X, W, B), ["conv2d: bias", "conv2d: relu"]
    ),
    "folded bias": Case(
        lambda x, w, b, *norm: F.batch_norm(conv(x, w, b), *norm, eps=0.1),
        (X, W, B, *NORM),
        ["conv2d: batch_norm"],
    ),
    "no affine": Case(
        lambda x, w, *norm: F.batch_norm(conv(x, w), *norm).relu(), (X, W, *NORM[:2]), [FOLDED]
    ),
    "our functions": Case(
        lambda x, w, *norm: torch_kernels.batch_norm(
            torch_kernels.conv2d(x, w), *norm, activation="relu"
        ),
        (X, W, *NORM),
        [FOLDED],
    ),
    "projected shortcut": Case(
        lambda x, w, p, *norm: conv(x, w, stride=2) + F.batch_norm(conv(x, p, stride=2), *norm),
        (X, W, POINT, *NORM),
        ["conv2d: batch_norm + residual"],
    ),
    "network": Case(network, (RGB, STEM, W, POINT, *NORM), [*[FOLDED] * 3, *[JOINED] * 2]),
    "depthwise between": Case(
        mobile_block,
        (X, POINT, DEPTHWISE, *NORM),
        ["conv2d: batch_norm", "conv2d: batch_norm + residual"],
        "groups",
    ),
    "viewed": Case(lambda x, w: conv(x, w).relu().view(2, -1), (X, W), ["conv2d: relu"]),
    "one pixel": Case(pooled_and_spread, (X, W), ["conv2d: relu"] * 2),
    "one channel": Case(
        lambda x, w: conv(x, w).relu(), ((2, 1, 6, 6), DEPTHWISE), ["conv2d: relu"]
    ),
    "written through a view": Case(written_through_a_view, (X, W), ["conv2d: relu"] * 2),
    "input written between": Case(input_written_between, (X, W), ["conv2d: relu"] * 2),
}
NEAR_MISSES = {
    "bare": Case(conv, (X, W, B), [], "nothing after it"),
    "grouped": Case(lambda x, w: conv(x, w, groups=C).relu(), (X, DEPTHWISE), [], "groups"),
    "patches": Case(lambda x, w: F.conv2d(x, w, stride=16).relu(), (RGB, STEM), []),
    "uneven padding": Case(lambda x, w: F.conv2d(x, w[..., :2], padding="same").relu(), (X, W), []),
    "no batch": Case(lambda x, w: conv(x[0], w).relu(), (X, W), []),
    "transposed": Case(lambda x, w: F.conv_transpose2d(x, w).relu(), (X, W), []),
    "scaled sum": Case(lambda x, w: conv(x, w).add(x, alpha=2), (X, W), []),
    "larger addend": Case(lambda x, w: conv(x[:1], w) + x, (X, W), []),
    "addend per column": Case(lambda x, w, b: conv(x, w) + b, (X, W, (6,)), []),
    "both activations": Case(
        lambda x, w: (F.silu(conv(x, w)) + x).relu(), (X, W), ["conv2d: silu + residual"]
    ),
    "norm after the activation": Case(
        lambda x, w, *norm: F.batch_norm(conv(x, w).relu(), *norm), (X, W, *NORM), ["conv2d: relu"]
    ),
    "batch statistics": Case(
        lambda x, w: F.batch_norm(conv(x, w), None, None, training=True), (X, W), []
    ),
    "unnormalised result kept": Case(keeps_unnormalised, (X, W, *NORM), []),
    "input written before the sum": Case(input_written_before_the_sum, (X, W), []),
    "statistics updated between": Case(
        updates_statistics_first, (X, W, *NORM[:2]), ["conv2d: batch_norm"]
    ),
}
FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def inputs_of(case, memory_format=torch.contiguous_format, dtype=torch.float64, device="cpu"):
    inputs = [x.detach() for x in make_inputs(case.inputs, dtype, device)]
    return [x.to(memory_format=memory_format) if x.dim() == 4 else x for x in inputs]


def check_inference(case, inputs, **options):
    function, backend = compiled(case.function, **options)
    actual, expected = function(*inputs), case.function(*inputs)
    torch.testing.assert_close(actual, expected, check_stride=True)
    assert_findings(backend.graphs[0], case)


def traced(function, inputs):
    """The nodes that the compiler gets."""
    graphs = []
    backend = Backend(Target.ANY_DTYPE, lambda module, _: graphs.append(module.graph) or module)
    torch.compiler.reset()
    torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    return list(graphs[0].nodes)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES | NEAR_MISSES)
def test_values_strides_and_counts(name):
    case = (CASES | NEAR_MISSES)[name]
    check_inference(case, inputs_of(case))


@pytest.mark.parametrize(
    "name", ["network", "depthwise between", "one channel", "residual in its own layout"]
)
def test_channels_last_models_and_inputs(name):
    case = CASES[name]
    last, contiguous = inputs_of(case, torch.channels_last), inputs_of(case)
    for inputs in (last, [last[0], *contiguous[1:]], [contiguous[0], *last[1:]]):
        check_inference(case, inputs)


@pytest.mark.parametrize("name", ["same padding", "our functions", "network"])
def test_exported_graphs_get_the_same_ops(name):
    assert summary(check_exported(CASES[name])) == sorted(CASES[name].replaced)


def test_dynamic_sizes_need_one_graph():
    model = torch.nn.Sequential(torch.nn.Conv2d(C, C, 3), torch.nn.BatchNorm2d(C), torch.nn.ReLU())
    function, backend = compiled(model.double().eval().requires_grad_(False), dynamic=True)
    for sizes in ((2, C, 7, 9), (5, C, 11, 6)):
        x = torch.randn(sizes, dtype=torch.float64)
        torch.testing.assert_close(function(x), model(x), check_stride=True)
    assert list(map(summary, backend.graphs)) == [[FOLDED]]


@pytest.mark.parametrize("name", ["relu", "folded bias"])
def test_training_is_left(name):
    check_compiled(CASES[name]._replace(replaced=[], left="gradients"))


def test_a_trained_norm_is_not_folded_into_a_frozen_convolution():
    check_compiled(
        CASES["folded bias"]._replace(inputs=(weight(*X), W, weight(C), *NORM), replaced=[])
    )


@pytest.mark.parametrize("autocast", [False, True])
def test_a_folded_bias_is_rounded_only_under_autocast(autocast):
    case = CASES["folded bias"]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        nodes = traced(case.function, inputs_of(case, dtype=torch.bfloat16))
    (node,) = (node for node in nodes if node.target is ours.conv2d.default)
    dtypes = [dtype_of(each) for each in node.args[1:3]]
    assert dtypes == [torch.bfloat16, torch.bfloat16 if autocast else torch.float32]


def test_the_fold_follows_changes_of_the_weights():
    case = CASES["folded bias"]
    inputs, (function, backend) = inputs_of(case), compiled(case.function)
    function(*inputs)
    for tensor in inputs[1:]:
        tensor.data.mul_(1.5)
    torch.testing.assert_close(function(*inputs), case.function(*inputs))
    assert len(backend.graphs) == 1


def test_the_folds_of_a_deep_network_share_a_few_short_list_ops():
    def deep(x, w, b, *norm):
        for _ in range(15):
            x = F.batch_norm(conv(x, w, b), *norm).relu()
        return x

    inputs = inputs_of(CASES["folded bias"])
    lists = (node for node in traced(deep, inputs) if node.target is aten._foreach_mul.Scalar)
    assert [len(node.args[0]) for node in lists] == [24, 6]
    torch.testing.assert_close(compiled(deep)[0](*inputs), deep(*inputs))


@pytest.mark.parametrize(("name", "copies"), [("contiguous", 1), ("channels-last", 0)])
def test_a_chain_stays_channels_last(name, copies):
    nodes = traced(network, inputs_of(CASES["network"], FORMATS[name]))
    convolutions = [node for node in nodes if node.target is ours.conv2d.default]
    for node in convolutions[1:]:
        for images in filter(None, (node.args[0], node.args[3])):
            assert images.target in (ours.conv2d.default, aten.max_pool2d.default)
            result = images.meta.get("val", images.meta.get("example_value"))
            assert result.is_contiguous(memory_format=torch.channels_last)
    assert len(convolutions) == 5
    assert sum(node.target is aten.contiguous.default for node in nodes) == copies


@pytest.mark.parametrize(
    ("filters", "channels", "dtype", "reason"),
    [
        (C, C, torch.float32, "float16 or bfloat16"),
        (C, 20, torch.bfloat16, "multiple of 8"),
        (3, C, torch.bfloat16, "multiple of 8"),
    ],
)
def test_what_the_kernel_would_not_speed_up_is_left(filters, channels, dtype, reason):
    case = Case(
        lambda x, w: conv(x, w).relu(), ((2, channels, 6, 6), (filters, channels, 3, 3)), [], reason
    )
    check_inference(case, inputs_of(case, dtype=dtype), target=Target.HOPPER)


def test_autocast():
    case = CASES["network"]
    inputs = inputs_of(case, dtype=torch.float32)
    function, backend = compiled(network, Target.HOPPER)
    with torch.autocast("cpu", torch.bfloat16):
        actual, stock = function(*inputs), network(*inputs)
    assert_accurate(actual, stock, network(*map(to_float64, inputs)))
    assert_findings(backend.graphs[0], case)


@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_on_the_kernels(name):
    case = CASES[name]
    inputs = inputs_of(case, dtype=torch.bfloat16, device="cuda")
    function, backend = compiled(case.function, Target.DEVICE)
    actual, stock = function(*inputs), case.function(*inputs)
    assert_accurate(actual, stock, case.function(*map(to_float64, inputs)))
    assert [x.stride() for x in tree_leaves(actual)] == [x.stride() for x in tree_leaves(stock)]
    assert_findings(backend.graphs[0], case)


@pytest.mark.parametrize("kernel", [W, POINT], ids=["3x3", "1x1"])
def test_a_channels_last_convolution_before_a_trained_norm_is_taken(kernel):
    def layer(x, w):
        x = x.contiguous(memory_format=torch.channels_last)
        return F.batch_norm(conv(x, w), None, None, training=True).relu()

    case = Case(layer, (X, kernel.shape), ["batch_norm: training + relu", "conv2d"])
    check_compiled(case, compiler="aot_eager")
