"""`conv2d` and `Conv2d`, beyond the op table."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from tests.op_table import Case, convolution
from tests.op_table.convolution import channels_last, pytorch_conv2d
from tests.support.differentiation import RecordOps, backward_ops, values_and_gradients, with_grad
from torch_kernels import conv2d, nn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

K = torch.ops.Kernels


def assert_same_training(ours, pytorch, *args):
    expected, grads = values_and_gradients(pytorch, args)
    torch.testing.assert_close(values_and_gradients(ours, args, grads)[0], expected)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    "options",
    [
        {"padding": "valid", "stride": 2},
        {"padding": "same"},
        {"padding": "same", "dilation": (3, 2)},
        {"stride": [2], "padding": (0, 3), "dilation": np.int64(2)},
    ],
    ids=str,
)
def test_the_arguments_are_pytorchs(batch, options):
    assert_same_training(
        lambda *args: conv2d(*args[:3], **options, activation="silu", residual=args[3]),
        lambda *args: F.silu(F.conv2d(*args[:3], **options)) + args[3],
        *(torch.randn(shape).double() for shape in ((*batch, 3, 9, 8), (5, 3, 2, 4), 5, (5, 1, 1))),
    )


@pytest.mark.parametrize(
    ("dtype", "channels"), [(torch.complex64, 3), (torch.int64, 3), (torch.float32, 0)], ids=str
)
def test_what_the_op_does_not_take_runs_pytorchs(dtype, channels):
    x, weight = (torch.randint(-3, 4, (2, channels, size, size)).to(dtype) for size in (5, 3))
    expected = F.conv2d(x, weight, padding="same")
    torch.testing.assert_close(conv2d(x, weight, padding="same", residual=expected), 2 * expected)


@pytest.mark.parametrize("sizes", [(4, 6, 5, 3), (1, 6, 5, 3), (4, 1, 5, 1), (4, 6, 3, 3)], ids=str)
def test_the_memory_format_is_pytorchs(sizes):
    channels, filters, side, taps = sizes
    formats = (torch.contiguous_format, torch.channels_last)
    for pair in itertools.product(formats, formats):
        shapes = (2, channels, side, side), (filters, channels, taps, taps)
        args = [torch.randn(s).to(memory_format=f) for s, f in zip(shapes, pair, strict=True)]
        expected = F.conv2d(*args).stride()
        # Even a stride along a size of 1 counts: it chooses the next convolution's format.
        assert conv2d(*args, activation="relu").stride() == expected
        with FakeTensorMode() as mode:
            assert conv2d(*map(mode.from_tensor, args), activation="relu").stride() == expected


@pytest.mark.parametrize("sample", ["resnet", "relu_residual", "residual_then_silu"])
def test_each_argument_alone_may_need_a_gradient(sample):
    args = Case(convolution.OPS[0], sample).args("cpu", torch.float64)
    for index in range(4):

        def of_one(function, index=index):
            return lambda leaf: function(*args[:index], leaf, *args[index + 1 :])

        with RecordOps():
            assert_same_training(of_one(K.conv2d), of_one(pytorch_conv2d), args[index])


def test_a_resnet_block_is_one_kernel_and_saves_no_more_than_its_output():
    x, weight, bias, *rest = Case(convolution.OPS[0], "resnet").args("cpu", torch.float32)
    with RecordOps() as record:
        out = K.conv2d(x.requires_grad_(), weight, bias, *rest)
    assert record.computing() == ["Kernels::conv2d"]
    saved = {tensor.data_ptr() for tensor in out.grad_fn.saved_tensors if tensor is not None}
    assert saved == {tensor.data_ptr() for tensor in (x, weight, out)}
    expected = ["aten::threshold_backward", "aten::convolution_backward"]
    assert backward_ops(K.conv2d, x, weight, bias, *rest) == expected


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant):
    args = Case(convolution.OPS[0], "everything").args("cpu", torch.float32)
    plain, checkpointed = with_grad(args), with_grad(args)
    with RecordOps():
        K.conv2d(*plain).sum().backward()
        checkpoint(K.conv2d, *checkpointed, use_reentrant=use_reentrant).sum().backward()
    assert all(torch.equal(plain[i].grad, checkpointed[i].grad) for i in range(4))


def test_one_graph_serves_any_batch_and_any_image():
    def model(x, weight):
        return conv2d(conv2d(x, weight, stride=2, activation="gelu"), weight, padding="same")

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    weight = torch.randn(4, 4, 3, 3).double()
    for batch, side, stance in ((2, 11, "default"), (5, 16, "fail_on_recompile")):
        x = channels_last(torch.randn(batch, 4, side, side + 2).double())
        with torch.compiler.set_stance(stance):
            assert_same_training(compiled, model, x, weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "full"}, "padding is 'full'"),
        ({"padding": "same", "stride": 2}, r"stride is \[2, 2\], but padding='same' needs 1"),
        ({"padding": -1}, "padding_h is -1"),
        ({"dilation": (1, 1, 1)}, r"dilation is \[1, 1, 1\]"),
        ({"groups": 2}, "groups is 2"),
        ({"residual": torch.ones(1, 3, 3, 3)}, "residual has shape .* x has no batch"),
    ],
)
def test_a_bad_call_is_explained(options, message):
    with pytest.raises(RuntimeError, match=f"conv2d: {message}"):
        conv2d(torch.ones(3, 5, 5), torch.ones(3, 3, 3, 3), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": 1, "bias": False},
        {"padding": "same", "padding_mode": "reflect", "dilation": 3},
        {"padding": (1, 2), "padding_mode": "circular", "groups": 2},
    ],
    ids=str,
)
def test_the_module_is_pytorchs(options):
    torch.manual_seed(1)
    ours = nn.Conv2d(4, 6, (2, 3), **options, activation="relu", residual_first=True)
    torch.manual_seed(1)
    pytorch = torch.nn.Conv2d(4, 6, (2, 3), **options)
    torch.testing.assert_close(ours.state_dict(), pytorch.state_dict(), rtol=0, atol=0)
    x, residual = torch.randn(2, 4, 7, 7), torch.randn(6, 1, 1)
    torch.testing.assert_close(ours(x, residual), (pytorch(x) + residual).relu())

    shared = nn.Conv2d.from_torch(pytorch)
    assert shared.weight is pytorch.weight
    assert repr(shared) == repr(pytorch)
    torch.testing.assert_close(shared(x), pytorch(x))
