"""Tensors that PyTorch and TVM share, and the stream on which both work."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import tvm
import tvm_ffi
from torch import Tensor

from torch_kernels import _torch_compat
from tvm_bridge.runtime._capture import Capture

# TVM's kernels are compiled for it, and do not check.
_ALIGNMENT = 64


def to_tvm(tensor: Tensor, *, copy: bool | None = None) -> Any:
    """A TVM tensor that shares `tensor`'s memory and keeps it alive, without autograd history.

    Args:
        tensor: On the CPU or a GPU.
        copy: By default a layout that TVM rejects is copied. False refuses it; True always copies.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"to_tvm: tensor is a {type(tensor).__name__}, but needs a torch.Tensor")
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"to_tvm: tensor is {tensor.layout} on {tensor.device}, but needs to be dense and on "
            "the CPU or a GPU"
        )
    tensor = tensor.detach()
    reason = _why_not_shared(tensor)
    if reason and copy is False:
        raise ValueError(f"to_tvm: copy is False, but TVM cannot share this tensor: {reason}")
    if reason or copy:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tvm.runtime.from_dlpack(tensor)


def to_torch(array: Any) -> Tensor:
    """A torch tensor that shares the memory of a TVM tensor and keeps it alive."""
    if not isinstance(array, tvm_ffi.Tensor):
        raise TypeError(f"to_torch: array is a {type(array).__name__}, but needs a TVM tensor")
    return torch.utils.dlpack.from_dlpack(array)


def write_back(updates: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Gives inputs their new values, where the model has not written those in place."""
    # Copies, since the new value of one may be the old value of another.
    moved = [
        (old, new.clone())
        for old, new in updates
        if new.data_ptr() != old.data_ptr() or not old.is_contiguous()
    ]
    torch.autograd.graph.increment_version([old for old, _ in updates])
    for old, new in moved:
        old.copy_(new)


@contextlib.contextmanager
def on_current_stream(device: torch.device) -> Iterator[None]:
    """Makes TVM queue its work for `device` on PyTorch's current stream there."""
    if device.type != "cuda":
        yield
        return
    stream = torch.cuda.current_stream(device)
    # TVM selects a device for each kernel and leaves it current; PyTorch's guard restores it.
    with (
        torch.cuda.device(stream.device),
        tvm_ffi.use_raw_stream(tvm.cuda(stream.device.index), stream.cuda_stream),
    ):
        yield


def capture_on(device: torch.device) -> Capture:
    """The graph's own pool holds its memory, and a bad input trips an assertion, as in PyTorch."""

    def require_zeros(words: Any) -> None:
        message = "a TVM model got an index that is out of bounds, or another bad input"
        _torch_compat.assert_async(~to_torch(words).any(), message)

    return Capture(
        lambda size: to_tvm(torch.empty(size, dtype=torch.uint8, device=device)), require_zeros
    )


def _why_not_shared(tensor: Tensor) -> str | None:
    if tensor.is_neg() or tensor.is_conj():
        return "it is a lazily negated or conjugated view"
    if not tensor.is_contiguous():
        return f"its strides {tensor.stride()} are not those of a contiguous {tuple(tensor.shape)}"
    if tensor.data_ptr() % _ALIGNMENT:
        return f"its address is not a multiple of {_ALIGNMENT} bytes"
    return None
