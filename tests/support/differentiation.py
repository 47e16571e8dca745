"""Compares two functions' values and gradients through the accuracy helper."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.op_table import Maker
from tests.support.accuracy import assert_accurate, to_float64


class RecordOps(TorchDispatchMode):
    """Lists the ops that reach a backend.

    Like any dispatch mode, it also keeps our ops whole, so that on the CPU their own backward
    formulas run instead of PyTorch's.
    """

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))

    def computing(self):
        """The names of the ops that are not views."""
        return [op.name() for op in self.ops if not op.is_view and "view" not in op.name()]


def our_backward(device):
    """A context in which half-precision calls are differentiated by our formulas."""
    return RecordOps() if device == "cpu" else contextlib.nullcontext()


def as_tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def tensors(args):
    return [arg for arg in args if isinstance(arg, torch.Tensor)]


def is_floating(arg):
    return isinstance(arg, torch.Tensor) and arg.is_floating_point()


def floating(args):
    """The tensors that can have a gradient."""
    return [*filter(is_floating, args)]


def with_grad(args):
    """The arguments, each floating tensor as a leaf with the same strides that requires grad."""
    return tuple(arg.detach().requires_grad_() if is_floating(arg) else arg for arg in args)


def is_absent(output):
    """Whether `output` stands for one that was not wanted."""
    return output.shape == (0,) and not output.requires_grad


def random_like(outputs):
    make = Maker(outputs[0].device, outputs[0].dtype, seed=1)
    return [make.like(output) for output in outputs]


def values_and_gradients(function, args, grads=None):
    """Returns the outputs followed by each tensor's gradient, and the incoming gradients."""
    args = with_grad(args)
    outputs = as_tuple(function(*args))
    grads = grads or random_like(outputs)
    present = [pair for pair in zip(outputs, grads, strict=True) if not is_absent(pair[0])]
    roots, incoming = zip(*present, strict=True)
    return (*outputs, *torch.autograd.grad(roots, floating(args), incoming)), grads


def assert_trains_alike(ours, pytorch, *args):
    """Asserts that the outputs and all gradients of `ours` are as accurate as PyTorch's."""
    theirs, grads = values_and_gradients(pytorch, args)
    exact, _ = values_and_gradients(pytorch, map(to_float64, args), [*map(to_float64, grads)])
    actual, _ = values_and_gradients(ours, args, grads)
    assert_accurate(actual, theirs, exact, "outputs, then gradients")


def backward_ops(function, *args):
    """What `.backward()` computes, including any copy on the way into `.grad`."""
    with RecordOps():
        out = function(*args)
    grad = torch.ones_like(out)
    with RecordOps() as record:
        out.backward(grad)
    return record.computing()
