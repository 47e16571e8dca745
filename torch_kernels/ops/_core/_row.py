"""An op, its meaning, and the path to its reference when no kernel serves a call."""

import abc
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torch_kernels import _log, _native
from torch_kernels._torch_compat import below_autograd

# The devices whose tensors get our autograd and autocast rules.
DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


def _find(name: str) -> Any:
    return getattr(torch.ops.Kernels, name).default


def _below_autograd(function: Callable[..., Any], *args: Any) -> Any:
    # An op's output must not be known as a view of one of the function's temporaries: autograd
    # would refuse to let it be modified in place.
    with below_autograd():
        return function(*args)


class Row(abc.ABC):
    """One op of `torch.ops.Kernels`.

    `reference` is plain, differentiable PyTorch with the op's parameters and defaults: the
    dispatcher drops trailing arguments that equal their defaults before it calls Python.

    `fallback` takes its place for real tensors that no kernel serves and no autodiff follows. It
    may loop over sizes and work in place, to save memory.

    `portable` takes its place in ONNX and TVM, where those lack one of its ops or compute another.
    """

    def __init__(
        self, name: str, reference: Callable[..., Any], fallback: Callable[..., Any] | None = None
    ) -> None:
        self.name = name
        self.reference = reference
        self.fallback = fallback or reference
        self.portable = reference
        self.op = _find(name)
        # The positions of the arguments whose new values are its first outputs.
        self.written: list[int] = []
        # `op.redispatch`, less one Python frame.
        self.redispatch: Callable[..., Any] = self.op._handle.redispatch_boxed

    @abc.abstractmethod
    def check(self, *args: Any) -> bool:
        """Raises on bad arguments, and tells whether one of our kernels serves the call."""

    @abc.abstractmethod
    def attach(self, library: torch.library.Library, autograd_kernel: Callable[..., Any]) -> None:
        """Registers the kernels that the op's definition lacks."""

    def run_reference(self, *args: Any) -> Any:
        """The reference as a kernel below autograd."""
        return _below_autograd(self.reference, *args)


class NativeRow(Row):
    """A row of the native op table, for which the binding defines three operators.

    Where no kernel serves a call, the compile backend hands Inductor the fallback to fuse, unless
    the row `is_opaque`: for a fallback that loops over sizes, or whose roundings must stay.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        fallback: Callable[..., Any] | None = None,
        *,
        is_opaque: bool = False,
        portable: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(name, reference, fallback)
        self.portable = portable or reference
        self.is_opaque = is_opaque or name.startswith("_")
        stem = name.removeprefix("_")
        self._reference_op = _find(f"_{stem}_reference")
        self._supported_op = _find(f"_{stem}_supported")

    def check(self, *args: Any) -> bool:
        if self._supported_op(*args):
            return True
        _warn_if_cuda_is_unusable(args[0])
        return False

    def attach(self, library: torch.library.Library, autograd_kernel: Callable[..., Any]) -> None:
        def on_other_devices(*args: Any) -> Any:
            self.check(*args)
            return _below_autograd(self.fallback, *args)

        def when_declined(*args: Any) -> Any:
            try:
                _warn_if_cuda_is_unusable(args[0])
                return _below_autograd(self.fallback, *args)
            except Exception as error:
                _native.pass_to_binding(str(error), isinstance(error, torch.OutOfMemoryError))
                raise

        library.impl(self.op, on_other_devices, "CompositeExplicitAutograd")
        library.impl(self._reference_op, when_declined, "CompositeExplicitAutograd")
        library.impl(self.op, autograd_kernel, "Autograd", with_keyset=True)
        library.impl(self._supported_op, torch.library.fallthrough_kernel, "Autograd")


class JitRow(Row):
    """An op from `triton_op` or `custom_op`, whose kernels are compiled at their first use.

    `why_unserved(*args)` raises on bad arguments, and returns None if a kernel serves the call.
    `native_twin` has the same meaning, and stands in for the op outside PyTorch.
    `twin_arguments` maps all of the op's arguments to all of the twin's, without reading a tensor.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        why_unserved: Callable[..., str | None],
        native_twin: NativeRow | None = None,
        twin_arguments: Callable[..., tuple[Any, ...]] = lambda *args: args,
    ) -> None:
        super().__init__(name, reference)
        self.why_unserved = why_unserved
        self.native_twin = native_twin
        self.twin_arguments = twin_arguments

    def check(self, *args: Any) -> bool:
        reason = self.why_unserved(*args)
        if reason is not None and _log.ENABLED:
            _log.log_call(self.op, args, f"PyTorch ({reason})")
        return reason is None

    def attach(self, library: torch.library.Library, autograd_kernel: Callable[..., Any]) -> None:
        # These take precedence over the kernel that `custom_op` puts on the Autograd alias, which
        # drops tangents silently.
        for backend in ("Meta", *map(str.upper, DEVICE_TYPES)):
            library.impl(self.op, autograd_kernel, f"Autograd{backend}", with_keyset=True)

    def report(self, kernel: str, *args: Any) -> None:
        """Records the kernel that served a call, as the core does for its own."""
        _native.record_kernel(kernel)
        if _log.ENABLED:
            _log.log_call(self.op, args, kernel)


def _warn_if_cuda_is_unusable(tensor: torch.Tensor) -> None:
    """Warns, once per process, when a CUDA tensor meets a build whose kernels cannot run."""
    if tensor.is_cuda:
        _warn_once()


@functools.cache
def _warn_once() -> None:
    reason = _native.cuda_unavailable_reason()
    if reason is not None:
        message = f"torch_kernels runs PyTorch's kernels instead of its own: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
