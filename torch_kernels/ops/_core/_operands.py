"""Layouts and sizes of the tensors that kernels written in Python get, real or traced."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels._torch_compat import FakeTensor, FunctionalTensor, is_functorch_wrapped_tensor

_TMA_ALIGNMENT = 16
_CACHE_LINE = 128
_UNKNOWN_SIZE = 4096


def is_real(tensor: Tensor) -> bool:
    """Whether a kernel that is given `tensor` runs now, as opposed to being traced."""
    return not isinstance(tensor, FakeTensor | FunctionalTensor)


def can_read(tensor: Tensor) -> bool:
    """Whether the host may wait for the tensor's values."""
    if not is_real(tensor) or tensor.is_meta or is_functorch_wrapped_tensor(tensor):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def typical(size: int | torch.SymInt) -> int:
    """A size to choose tiles by. Comparing a symbolic one would tie the graph to the outcome."""
    return size if isinstance(size, int) else size.node.hint or _UNKNOWN_SIZE


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def is_column_major(matrices: Tensor) -> bool:
    return bool(matrices.stride(-2) == 1 and matrices.stride(-1) != 1)


def tma_can_address(tensor: Tensor) -> bool:
    """Whether TMA can read or write `tensor` along its last dimension."""
    step = _TMA_ALIGNMENT // tensor.element_size()
    # A traced tensor has no address, but PyTorch's own storage is aligned.
    start = (
        tensor.data_ptr() // tensor.element_size() if is_real(tensor) else tensor.storage_offset()
    )
    # From the inside out: a traced graph is then tied to widths, and not to numbers of rows.
    last, *outer = reversed(tensor.stride())
    return bool(last == 1 and start % step == 0 and all(s > 0 and s % step == 0 for s in outer))


def as_stored(matrices: Tensor) -> tuple[Tensor, bool]:
    """`matrices` or their transpose, copied if TMA cannot read them; and whether transposed."""
    transposed = is_column_major(matrices)
    stored = matrices.mT if transposed else matrices
    return aligned(stored), transposed


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or if TMA cannot address it, a copy whose rows start on cache lines."""
    if tma_can_address(tensor):
        return tensor
    width, line = tensor.shape[-1], _CACHE_LINE // tensor.element_size()
    # Never a padding of 0: Inductor would drop that copy and keep the unaligned address.
    return F.pad(tensor.contiguous(), (0, line - width % line))[..., :width]
