"""`unpad_indices` and `gather_rows`: between a padded batch and the rows of its real tokens."""

import functools

import torch
from torch import Tensor

from torch_kernels.ops._core._batching import map_reference
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow


def unpad_indices(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where a batch's tokens go when it is packed. No size depends on data, so nothing waits.

    Args:
        mask: (batch, length), true for the real tokens.

    Returns:
        indices: (batch * length,), into the flattened batch: the real tokens, then the others.
        rows: (batch, length), each real token's place in `indices`, and -1 for the others.
        offsets: (batch + 1,), as `attention` takes them. The last is the number of real tokens.
    """
    out: tuple[Tensor, Tensor, Tensor] = _unpad.op(mask)
    return out


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, with zeros for an index that is negative or past the end.

    Args:
        x: (rows, ...), floating.
        index: int32 or int64, of at most two dimensions.
    """
    out: Tensor = _gather.op(x, index)
    return out


def _unpad_reference(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # By sequence first: ONNX Runtime's sum along an axis takes time as its length squared.
    within, lengths = mask.long().cumsum(1), mask.long().sum(1)
    # It pads no integers on a GPU, and TVM cannot fuse what reads a `cat` of dynamic size.
    numbers = torch.arange(mask.shape[0] + 1, device=mask.device)
    offsets = (numbers * 0).scatter(0, numbers[1:], lengths.cumsum(0))
    seen = (within + offsets[:-1].unsqueeze(1)).flatten()
    tokens, is_real = torch.arange(mask.numel(), device=mask.device), mask.flatten()
    places = torch.where(is_real, seen - 1, offsets[-1:] + tokens - seen)
    rows = torch.where(is_real, places, -1).view(mask.shape)
    return tokens.scatter(0, places, tokens), rows, offsets


def _gather_reference(x: Tensor, index: Tensor) -> Tensor:
    # A row of zeros spares a second pass over the result.
    rows, wide = torch.cat([x.new_zeros((1, *x.shape[1:])), x.contiguous()]), index.long()
    places = (wide + 1) * ((wide >= 0) & (wide < x.shape[0]))
    return rows.index_select(0, places.flatten()).view((*index.shape, *x.shape[1:]))


_unpad = NativeRow("unpad_indices", _unpad_reference)
register(_unpad, vmap=functools.partial(map_reference, _unpad))
_gather = NativeRow("gather_rows", _gather_reference)
register(_gather, vmap=functools.partial(map_reference, _gather), autocast=lambda cast, *args: args)
