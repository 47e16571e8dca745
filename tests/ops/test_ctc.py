"""`ctc_loss` against PyTorch's."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db

import torch_kernels as tk
from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.op_table.images import wide
from tests.support.differentiation import assert_trains_alike, our_backward, values_and_gradients


def functions(*args, **options):
    def ours(logits):
        return tk.ctc_loss(logits, *args, **options, from_logits=True)

    return ours, lambda logits: F.ctc_loss(wide(logits).log_softmax(-1), *args, **options)


def problem(device, dtype, frames, classes, most_labels, count=4):
    make = Maker(device, dtype)
    targets = make.targets(classes - 1, count, most_labels, ignored=0) + 1
    shares = torch.linspace(1, 0, count, device=device)
    lengths = (shares * 0.5 + 0.5) * frames, shares * most_labels
    return make(frames, count, classes, scale=2), targets, *(each.long() for each in lengths)


def test_opinfo_samples(device):
    (info,) = (each for each in op_db if each.name == "nn.functional.ctc_loss")
    for sample in info.sample_inputs(device, torch.float32):
        args, kwargs = sample.args, sample.kwargs
        ours, pytorch = (lambda x, f=f: f(x, *args, **kwargs) for f in (tk.ctc_loss, F.ctc_loss))  # noqa: B023
        with our_backward(device):
            assert_trains_alike(ours, pytorch, sample.input)


@pytest.mark.parametrize("sizes", [(1, 2, 1), (9, 3, 4), (130, 40, 33), (300, 700, 64)], ids=str)
@dtypes(*HALF_DTYPES, torch.float32)
def test_values_and_gradients(sizes, dtype, device):
    logits, targets, frames, labels = problem(device, dtype, *sizes)
    joined = targets[torch.arange(sizes[2], device=device) < labels.unsqueeze(1)]
    for given, reduction in (targets, "none"), (joined, "mean"):
        pair = functions(
            given, frames.clamp(min=1), labels, reduction=reduction, zero_infinity=True
        )
        with our_backward(device):
            assert_trains_alike(*pair, logits)


@pytest.mark.gpu
@pytest.mark.parametrize("labels", [1023, 1024, 4095, 4096])
def test_long_targets(labels):
    logits, *args = problem("cuda", torch.float32, 2 * labels + 50, 30, labels, count=3)
    assert_trains_alike(*functions(*args), logits)


def test_one_sequence_without_its_batch_and_lengths_on_the_host(device):
    logits, targets, frames, labels = problem(device, torch.float32, 20, 6, 5)
    with our_backward(device):
        assert_trains_alike(
            *functions(targets.cpu(), frames.tolist(), labels.tolist(), 0, "sum"), logits
        )
        assert_trains_alike(*functions(targets[0], frames[0], labels[0], 0, "none"), logits[:, 0])


def test_a_target_that_fits_no_path(device):
    logits, targets, frames, labels = problem(device, torch.float32, 8, 2, 6, count=3)
    for zero_infinity in False, True:
        pair = functions(targets, frames, labels, 0, "none", zero_infinity)
        with our_backward(device):
            (losses, grad), _ = values_and_gradients(pair[0], [logits])
        assert losses[0] == (0 if zero_infinity else math.inf)
        assert (grad[:, 0] == 0).all() if zero_infinity else grad[:, 0].isnan().all()
        assert grad[:, 2].isfinite().all()


@pytest.mark.gpu
def test_a_masked_class_and_a_forced_path():
    logits, *args = problem("cuda", torch.float32, 30, 6, 5)
    masked = F.pad(logits, (0, 1), value=-math.inf)
    (loss, grad), grads = values_and_gradients(functions(*args)[0], [masked])
    expected, _ = values_and_gradients(functions(*args)[0], [logits], grads)
    torch.testing.assert_close((loss, grad), (expected[0], F.pad(expected[1], (0, 1))))
    logits[:, :, 1:] -= 1e9
    torch.testing.assert_close(*(each(logits) for each in functions(*args)))


@pytest.mark.parametrize("value", [-1, 31, 2**40, -(2**63)])
@pytest.mark.parametrize("position", [1, 2, 3], ids=["label", "frames", "labels"])
@pytest.mark.parametrize("is_joined", [False, True])
def test_bad_data_spoils_only_its_own_sequence(position, value, is_joined, device):
    args = [*problem(device, torch.float32, 30, 6, 5, count=2)]
    args[3] = torch.tensor([5, 5], device=device)

    def losses(logits):
        targets = args[1].flatten() if is_joined else args[1]
        return torch.ops.Kernels.ctc_loss(logits, targets, *args[2:], 0, True, True)

    with our_backward(device):
        expected, grads = values_and_gradients(losses, args[:1])
        args[position][1] = value
        (loss, grad), _ = values_and_gradients(losses, args[:1], grads)
    assert loss[1].isnan()
    assert grad[:, 1].isnan().all()
    torch.testing.assert_close((loss[0], grad[:, 0]), (expected[0][0], expected[1][:, 0]))


@pytest.mark.gpu
def test_it_never_waits_and_repeats_in_a_graph():
    logits, *args = problem("cuda", torch.float32, 200, 8, 50, count=8)
    ours, _ = functions(*args)
    _, grads = values_and_gradients(ours, [logits])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed, _ = values_and_gradients(ours, [logits], grads)
    args[2].copy_(args[2].flip(0))
    graph.replay()
    expected, _ = values_and_gradients(ours, [logits], grads)
    torch.testing.assert_close(replayed, expected, rtol=0, atol=0)


def test_it_compiles_whole(device):
    logits, *args = problem(device, torch.float32, 20, 6, 5)
    ours, pytorch = functions(*args)
    assert_trains_alike(
        torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True), pytorch, logits
    )


def test_a_second_derivative_is_refused(device):
    logits, *args = problem(device, torch.float32, 20, 6, 5)
    with our_backward(device):
        loss = functions(*args)[0](logits.requires_grad_())
        (grad,) = torch.autograd.grad(loss, logits, create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented"):
        grad.square().sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blank": 6}, "blank is 6, but needs to be one of the 6 classes"),
        ({"reduction": "all"}, "reduction is 'all'"),
        ({"input_lengths": [21, 1, 1, 1]}, "input_lengths is .* 0 to 20"),
        ({"target_lengths": [1, 1]}, r"target_lengths has shape \[2\], but needs \[4\]"),
        ({"target_lengths": torch.ones(4)}, "needs integers"),
    ],
)
def test_bad_arguments_are_named(change, message, device):
    names = "log_probs", "targets", "input_lengths", "target_lengths"
    args = dict(zip(names, problem(device, torch.float32, 20, 6, 5), strict=True))
    with pytest.raises((RuntimeError, ValueError), match=message):
        tk.ctc_loss(**args | change)
