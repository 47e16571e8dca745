"""What the op table's tests leave out of the norms: widths, launches, dtypes and hard numbers."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import torch_kernels
from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.op_table.norms import (
    pytorch_add_layer_norm,
    pytorch_add_rms_norm,
    pytorch_layer_norm,
    pytorch_norm_backward,
    pytorch_rms_norm,
)
from tests.support import c_api
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import (
    RecordOps,
    assert_trains_alike,
    our_backward,
    values_and_gradients,
    with_grad,
)
from torch_kernels._tuning import forced

K = torch.ops.Kernels
BF16, FP32 = torch.bfloat16, torch.float32
PYTORCH = {
    "layer_norm": pytorch_layer_norm,
    "rms_norm": pytorch_rms_norm,
    "add_layer_norm": pytorch_add_layer_norm,
    "add_rms_norm": pytorch_add_rms_norm,
}
every_norm = pytest.mark.parametrize("name", PYTORCH)
add_forms = pytest.mark.parametrize("name", ["add_layer_norm", "add_rms_norm"])


def arguments(name, make, *shape, residual=None, parameters=None, eps=1e-5):
    """`residual` and `parameters` are their dtypes, by default that of x."""
    inputs = [make(*shape), *[make(*shape, dtype=residual) for _ in range("add" in name)]]
    affine = [make(shape[-1], dtype=parameters) for _ in range(1 + ("layer" in name))]
    return *inputs, *affine, 1, eps


def check_training(name, args):
    with our_backward(args[0].device.type):
        assert_trains_alike(getattr(K, name), PYTORCH[name], *args)


@pytest.mark.gpu
@every_norm
@dtypes(BF16, FP32)
@pytest.mark.parametrize(
    "width", [1, 3, 8, 24, 128, 384, 768, 1000, 1023, 3072, 5120, 8192, 16384, 16392, 131072]
)
def test_widths(name, width, dtype):
    # With a tiny eps, the gradient of a very narrow row is nothing but rounding error.
    eps = 0.5 if width < 8 else 1e-5
    check_training(name, arguments(name, Maker("cuda", dtype), 19, width, eps=eps))


@every_norm
def test_rows_of_one_column(name, device):
    check_training(name, arguments(name, Maker(device, BF16), 19, 1, eps=0.5))


@pytest.mark.gpu
@every_norm
@pytest.mark.parametrize("shape", [(70000, 40), (70000, 7), (9001, 768), (2100, 4096)], ids=str)
def test_many_rows(name, shape):
    check_training(name, arguments(name, Maker("cuda", BF16), *shape))


LAUNCHES = [
    *({"threads": threads} for threads in (1, 2, 8, 32, 64, 96, 512)),
    *({"stages": stages, "blocks": 2, "rows": 3, "threads": 64} for stages in (1, 2, 3, 4)),
    {"threads": 16, "rows": 6, "blocks": 1},
    {"threads": 64, "rows": 8, "blocks": 1},
    {"rows": 1, "blocks": 300},
    *({"general": general, "threads": n} for general in (1, 2) for n in (4, 32, 96)),
]


@pytest.mark.gpu
@pytest.mark.parametrize("launch", LAUNCHES, ids=lambda launch: "-".join(map(str, launch.items())))
@pytest.mark.parametrize("width", [24, 392])
@dtypes(torch.float16, FP32)
def test_every_launch_is_right_and_stays_in_bounds(launch, width, dtype):
    make = Maker("cuda", dtype)
    kernel = ("one_pass", "packed", "strided")[launch.get("general", 0)]
    if kernel == "one_pass" and width * dtype.itemsize > 64 * launch.get("threads", 512):
        kernel = "packed"
    for name, pytorch in PYTORCH.items():
        args = arguments(name, make, 203, width)
        with forced("norm", **launch):
            assert_matches(functools.partial(c_api.run, name), pytorch, *args)
        assert c_api.last_kernel().startswith(f"norm forward {kernel}")

    grad, x, grad_sum = (make(203, width) for _ in range(3))
    for centered in (False, True):
        args = grad, x, make(width), grad_sum if centered else None, 1, 1e-5, 1.0, centered
        with forced("norm", **launch):
            ours = c_api.run("_norm_backward", *args, True, None, True, dtype if centered else None)
        assert c_api.last_kernel().startswith(f"norm backward {kernel}")
        everything = True, dtype, True, dtype
        theirs = pytorch_norm_backward(*args, *everything)
        exact = pytorch_norm_backward(*map(to_float64, args), *everything)
        for index in (0, 2, 3) if centered else (0, 2):
            assert_accurate(ours[index], theirs[index], exact[index], f"output {index}")


@pytest.mark.gpu
@every_norm
@pytest.mark.parametrize("width", [384, 768, 1024, 2048, 3072, 4096, 5120, 8192])
def test_common_widths_take_one_pass(name, width):
    args = with_grad(arguments(name, Maker("cuda", BF16), 5, width, parameters=FP32))

    def train():
        return values_and_gradients(getattr(K, name), args)

    assert "forward one_pass" in c_api.kernel_launched_by(lambda: getattr(K, name)(*args))
    assert "backward one_pass" in c_api.kernel_launched_by(train)


@every_norm
@pytest.mark.parametrize("width", [264, 131])
@pytest.mark.parametrize(
    ("dtype", "residual", "parameters"),
    [
        (torch.float16, None, FP32),
        (BF16, FP32, FP32),
        (BF16, FP32, BF16),
        (FP32, torch.float16, FP32),
        (BF16, torch.float16, FP32),
    ],
    ids=str,
)
def test_mixed_dtypes(name, width, dtype, residual, parameters, device):
    make = Maker(device, dtype)
    check_training(name, arguments(name, make, 37, width, residual=residual, parameters=parameters))


LAYOUTS = {
    "offset": lambda t: t(4, 6, 73)[..., 1:],
    "padded_rows": lambda t: t(4, 6, 144)[..., 72:],
    "heads_of_a_projection": lambda t: t(4, 18, 72)[:, 6:12],
    "transposed": lambda t: t(72, 6, 4).permute(2, 1, 0),
    "shared_row": lambda t: t(72).expand(4, 6, 72),
    "every_other": lambda t: t(4, 6, 144)[..., ::2],
}


@add_forms
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dims", [1, 2])
def test_strided_inputs_and_incoming_gradients(name, layout, dims, device):
    make = Maker(device, BF16)
    x, residual, *grads = (LAYOUTS[layout](make) for _ in range(4))
    affine = [make(*x.shape[-dims:]) for _ in range(1 + ("layer" in name))]
    args = x, residual, *affine, dims, 1e-5
    with our_backward(device):
        ours, _ = values_and_gradients(getattr(K, name), args, grads)
    theirs, _ = values_and_gradients(PYTORCH[name], args, grads)
    exact, _ = values_and_gradients(PYTORCH[name], map(to_float64, args), [*map(to_float64, grads)])
    assert_accurate(ours, theirs, exact)


@pytest.mark.parametrize("width", [768, 1023])
def test_rows_far_from_zero_do_not_cancel(width, device):
    make = Maker(device, FP32)
    check_training("layer_norm", (1e4 + make(16, width), make(width), make(width)))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_squares_do_not_overflow_float16(name, device):
    x, *rest = arguments(name, Maker(device, torch.float16), 16, 1024)
    check_training(name, (300 + 8 * x, *rest))


@every_norm
@pytest.mark.parametrize("width", [64, 67])
def test_a_special_value_stays_in_its_row(name, width, device):
    x, *rest = arguments(name, Maker(device, BF16), 9, width)
    x[1, 3], x[4, 0], x[6] = torch.nan, torch.inf, 0

    # At odd widths PyTorch's CUDA RMSNorm, unlike its others, makes a row with an infinity all NaN.
    def on_cpu(*args):
        outputs = PYTORCH[name](*tree_map_only(torch.Tensor, torch.Tensor.cpu, args))
        return tree_map_only(torch.Tensor, lambda out: out.to(device), outputs)

    assert_matches(getattr(K, name), on_cpu, x, *rest)


@add_forms
@pytest.mark.parametrize("width", [264, 131])
def test_the_norm_is_that_of_the_rounded_sum(name, width, device):
    x, residual, *rest = arguments(name, Maker(device, BF16), 9, width)
    # The sum keeps only a few bits of x.
    residual = torch.full_like(residual, 64)
    out, total = getattr(K, name)(x, residual, *rest)
    assert torch.equal(total, x + residual)
    assert_matches(lambda *_: out, PYTORCH[name.removeprefix("add_")], total, *rest)


@pytest.mark.parametrize("width", [64, 67])
def test_a_bias_without_a_weight(width, device):
    make = Maker(device, BF16)
    x, bias = make(9, width), make(width)
    with our_backward(device):
        assert_trains_alike(
            lambda x, bias: K.layer_norm(x, None, bias),
            lambda x, bias: pytorch_layer_norm(x, x.new_ones(width), bias),
            x,
            bias,
        )


def test_the_weight_offset_is_added_in_float32(device):
    make = Maker(device, FP32)
    x, weight = make(9, 64), make(64, dtype=BF16, scale=1e-3)
    ours = torch_kernels.rms_norm(x, 64, weight, 1e-6, weight_offset=1.0)
    assert_matches(lambda *_: ours, F.rms_norm, x, (64,), 1 + weight.float(), 1e-6)


@dtypes(*HALF_DTYPES, FP32, torch.float64)
def test_the_default_eps_is_pytorchs(dtype, device):
    x = Maker(device, dtype)(9, 64, scale=1e-8 if dtype == torch.float64 else 3e-4)
    expected = F.rms_norm(x, (64,))
    torch.testing.assert_close(torch_kernels.rms_norm(x, 64), expected)
    torch.testing.assert_close(torch_kernels.add_rms_norm(x, 0 * x, [64])[0], expected)


@every_norm
def test_no_rows_give_zero_weight_gradients(name, device):
    args = arguments(name, Maker(device, BF16), 0, 24)
    with our_backward(device):
        results, _ = values_and_gradients(getattr(K, name), args)
    for gradient in results[-1 - ("layer" in name) :]:
        assert torch.equal(gradient, torch.zeros(24, dtype=BF16, device=device))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("width", [4096, 4095, 32768])
def test_more_than_2_to_the_31_elements(width):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    make, tail = Maker("cuda", BF16), slice(-8, None)
    x = torch.randn(2**31 // width + 9, width, device="cuda", dtype=BF16)
    weight, bias = make(width), make(width)
    out = K.layer_norm(x, weight, bias)
    assert_matches(lambda *_: out[tail], pytorch_layer_norm, x[tail], weight, bias)

    # Only the last rows have a gradient, so they alone decide those of the parameters.
    grad = out.zero_()
    grad[tail] = make(8, width)
    options = None, 1, 1e-5, 0.0, True, True
    grad_x, _, *others = K._norm_backward(grad, x, weight, *options, None, True, BF16)
    ours = grad_x[tail], grad_x[tail], *others
    args = grad[tail], x[tail], weight, *options, BF16, True, BF16
    assert_matches(lambda *_: ours, pytorch_norm_backward, *args)


class RecordBackward(RecordOps):
    """Also keeps the arguments and the outputs of the norms' backward."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        outputs = super().__torch_dispatch__(op, types, args, kwargs)
        if op is K._norm_backward.default:
            self.args, self.outputs = args, outputs
        return outputs


@pytest.mark.parametrize("residual", [BF16, FP32], ids=str)
@pytest.mark.parametrize("width", [40, 41])
@pytest.mark.parametrize("trained", range(4), ids=["x", "residual", "weight", "bias"])
def test_only_the_gradients_that_are_needed_exist(trained, width, residual, device):
    args = arguments("add_layer_norm", Maker(device, BF16), 9, width, residual=residual)
    grad = Maker(device, residual, seed=1)(9, width)

    def gradient(function, *args):
        leaf = args[trained].detach().requires_grad_()
        out, _ = function(*args[:trained], leaf, *args[trained + 1 :])
        return torch.autograd.grad(out, leaf, grad.to(out.dtype))[0]

    with RecordBackward() as record:
        ours = gradient(K.add_layer_norm, *args)
    assert_matches(lambda *_: ours, functools.partial(gradient, pytorch_add_layer_norm), *args)
    assert record.computing() == ["Kernels::add_layer_norm", "Kernels::_norm_backward"]
    assert record.args[3] is None, "the unused sum was given a gradient"
    assert sum(output.numel() for output in record.outputs) == ours.numel()


def test_a_gradient_of_the_sum_alone_is_passed_through(device):
    x, residual, weight, *rest = with_grad(arguments("add_rms_norm", Maker(device, BF16), 9, 40))
    grad = torch.randn_like(x)
    with RecordOps() as record:
        _, total = K.add_rms_norm(x, residual, weight, *rest)
        found = torch.autograd.grad(total, (x, residual, weight), grad, allow_unused=True)
    assert record.computing() == ["Kernels::add_rms_norm"]
    assert torch.equal(found[0], grad)
    assert torch.equal(found[1], grad)
    assert found[2] is None


def ours(x, residual, weight, bias):
    """All four, with skip connections that share the incoming gradients."""
    shape = x.shape[-1:]
    x = torch_kernels.layer_norm(x, shape, weight, bias) + x
    x, residual = torch_kernels.add_rms_norm(x, residual, shape, weight, weight_offset=1.0)
    x, residual = torch_kernels.add_layer_norm(x, residual, shape, weight, bias)
    return torch_kernels.rms_norm(x, shape, weight) + residual


def pytorch(x, residual, weight, bias):
    eps = torch.finfo(FP32).eps
    x = pytorch_layer_norm(x, weight, bias) + x
    x, residual = pytorch_add_rms_norm(x, residual, weight, 1, eps, 1.0)
    x, residual = pytorch_add_layer_norm(x, residual, weight, bias)
    return pytorch_rms_norm(x, weight, 1, eps) + residual


def block_args(device, *shape):
    return arguments("add_layer_norm", Maker(device, BF16), *shape)[:4]


@pytest.mark.parametrize("width", [72, 73])
def test_backward_twice_gives_the_same_bits_and_overwrites_nothing(width, device):
    args = with_grad(block_args(device, 3000, width))
    with our_backward(device):
        out = ours(*args)
        grad = torch.randn_like(out)
        untouched = grad.clone()
        first = torch.autograd.grad(out, args, grad, retain_graph=True)
        second = torch.autograd.grad(out, args, grad)
    assert all(map(torch.equal, first, second))
    assert torch.equal(grad, untouched)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(use_reentrant, device):
    plain, checkpointed = (with_grad(block_args(device, 18, 72)) for _ in range(2))
    with our_backward(device):
        ours(*plain).sum().backward()
        checkpoint(ours, *checkpointed, use_reentrant=use_reentrant).sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(plain, checkpointed, strict=True))


def test_ten_batch_sizes_make_one_graph(device):
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_trains_alike(compiled, pytorch, *block_args(device, 2, 24, 40))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch in range(3, 12):
            assert_trains_alike(compiled, pytorch, *block_args(device, batch, 24, 40))


@pytest.mark.gpu
@pytest.mark.slow
def test_inductor_with_dynamic_shapes():
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    for batch in (3, 7):
        assert_trains_alike(compiled, pytorch, *block_args("cuda", batch, 24, 40))


@every_norm
@dtypes(*HALF_DTYPES)
@pytest.mark.parametrize("wide", ["nothing", "residual", "both"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_autocast_gives_the_dtypes_of_the_unfused_code(name, dtype, wide, device):
    make = Maker(device, FP32 if wide == "both" else dtype)
    residual = None if wide == "nothing" else FP32
    args = arguments(name, make, 18, 72, residual=residual, parameters=FP32)

    def unfused(*args):
        total = args[0] + args[1] if "add" in name else args[0]
        norm = F.layer_norm if "layer" in name else F.rms_norm
        out = norm(total, (72,), *args[1 + ("add" in name) : -2], args[-1])
        return (out, total) if "add" in name else out

    autocast = torch.autocast(device, dtype)
    with our_backward(device):
        assert_trains_alike(autocast(getattr(K, name)), autocast(unfused), *args)


BAD_CALLS = {
    r"layer_norm: normalized_shape is \[5\].*\[3, 4\]": lambda t: torch_kernels.layer_norm(
        t(3, 4), 5
    ),
    r"rms_norm: normalized_shape is \[\]": lambda t: torch_kernels.rms_norm(t(3, 4), ()),
    r"layer_norm: weight has shape \[5\].*\[4\]": lambda t: K.layer_norm(t(3, 4), t(5)),
    r"layer_norm: bias has shape \[1, 4\]": lambda t: K.layer_norm(t(3, 4), None, t(1, 4)),
    r"rms_norm: dims is 3": lambda t: K.rms_norm(t(3, 4), None, 3, 1e-6),
    r"rms_norm: x has dtype int64": lambda t: K.rms_norm(t(3, 4).long(), None, 1, 1e-6),
    r"add_layer_norm: residual has shape \[2, 4\]": lambda t: K.add_layer_norm(t(3, 4), t(2, 4)),
    r"layer_norm: weight has shape \[1\]": lambda t: torch.vmap(K.layer_norm)(t(3, 4), t(3, 1)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments(message, device):
    with pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message](Maker(device, BF16))


@pytest.mark.gpu
def test_mixed_devices_are_an_error():
    x, weight, bias, *_ = arguments("layer_norm", Maker("cuda", BF16), 3, 8)
    with pytest.raises(RuntimeError, match="layer_norm: bias is on cpu"):
        K.layer_norm(x, weight, bias.cpu())


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("affine", [False, True])
def test_modules_are_drop_ins(kind, affine, device):
    make = Maker(device, FP32)
    options = {"eps": 1e-3, "elementwise_affine": affine, "device": device}
    theirs = getattr(torch.nn, kind)([3, 8], **options)
    module = getattr(torch_kernels.nn, kind)([3, 8], **options)
    torch.testing.assert_close(module.state_dict(), theirs.state_dict(), rtol=0, atol=0)

    theirs.load_state_dict({key: make(3, 8) for key in theirs.state_dict()})
    module.load_state_dict(theirs.state_dict())
    sharing = type(module).from_torch(theirs)
    assert [*map(id, sharing.parameters())] == [*map(id, theirs.parameters())]
    x, residual = make(5, 3, 8), make(5, 3, 8)
    for layer in (module, sharing):
        torch.testing.assert_close(layer(x), theirs(x))
        torch.testing.assert_close(layer(x, residual), (theirs(x + residual), x + residual))


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_a_module_with_a_weight_offset_starts_with_a_scale_of_one(kind):
    module, x = getattr(torch_kernels.nn, kind)(8, weight_offset=1.0), Maker("cpu", FP32)(5, 8)
    assert not module.weight.any()
    assert "weight_offset=1.0" in repr(module)
    torch.testing.assert_close(module(x), getattr(torch.nn, kind)(8)(x))
