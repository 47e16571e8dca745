"""A row of the native op table, and the path to its reference when no kernel serves a call."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torch_kernels import _native


def _find(name: str) -> Any:
    return getattr(torch.ops.Kernels, name).default


class Row:
    """The three operators that the binding defines for one op, and the op's meaning.

    `reference` is plain, differentiable PyTorch with the op's parameters and defaults: the
    dispatcher drops trailing arguments that equal their defaults before it calls Python.
    """

    def __init__(self, name: str, reference: Callable[..., Any]) -> None:
        stem = name.removeprefix("_")
        self.reference = reference
        self.op = _find(name)
        self.reference_op = _find(f"_{stem}_reference")
        self.supported_op = _find(f"_{stem}_supported")
        # `op.redispatch`, less one Python frame.
        self.redispatch: Callable[..., Any] = self.op._handle.redispatch_boxed

    def check(self, *args: Any) -> bool:
        """Raises on bad arguments, and tells whether one of our kernels serves the call."""
        if self.supported_op(*args):
            return True
        warn_if_cuda_is_unusable(args[0])
        return False

    def run_reference(self, *args: Any) -> Any:
        """The reference as a kernel below autograd."""
        # An op's output must not be known as a view of one of the reference's temporaries:
        # autograd would refuse to let it be modified in place.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self.reference(*args)


def warn_if_cuda_is_unusable(tensor: torch.Tensor) -> None:
    """Warns, once per process, when a CUDA tensor meets a build whose kernels cannot run."""
    if tensor.is_cuda:
        _warn_once()


@functools.cache
def _warn_once() -> None:
    reason = _native.cuda_unavailable_reason()
    if reason is not None:
        message = f"torch_kernels runs PyTorch's kernels instead of its own: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
