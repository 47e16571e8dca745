"""Parts of vmap rules. `dim` is a tensor's mapped dimension, or None if it has none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_kernels._torch_compat import DispatchKey, functorch, setting_key_excluded
from torch_kernels.ops._core._row import Row


def map_reference(row: Row, info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    """The rule for a batch that the op cannot take in one call, such as one of weights."""
    # A rule cannot call torch.vmap, so it goes back into the one that called it.
    level = functorch.current_level()
    batched = [
        arg if dim is None else functorch._add_batch_dim(arg, dim, level)
        for arg, dim in zip(args, dims, strict=True)
    ]
    with setting_key_excluded(DispatchKey.FuncTorchBatched, False):
        outputs = row.reference(*batched)
    if isinstance(outputs, Tensor):
        value, out_dim = functorch._unwrap_batched(outputs, level)
        return value, out_dim
    values, out_dims = zip(*(functorch._unwrap_batched(out, level) for out in outputs), strict=True)
    return values, out_dims


def is_any_mapped(dims: Sequence[int | None]) -> bool:
    return any(dim is not None for dim in dims)


def mapped_rows(op_name: str, x: Tensor, dim: int | None, batch_size: int) -> Tensor:
    """A layer's input, with the mapped dimension as one more dimension of rows."""
    if sample_rank(x, dim) == 0:
        raise RuntimeError(f"{op_name}: x has rank 0, but needs at least 1")
    return batch_first(x, dim, batch_size)


def sample_rank(tensor: Tensor, dim: int | None) -> int:
    """The rank that the mapped function sees."""
    return tensor.dim() - (dim is not None)


def batch_first(tensor: Tensor, dim: int | None, batch_size: int) -> Tensor:
    """A view with the mapped dimension first; an unmapped tensor is expanded to have one."""
    return tensor.expand(batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def broadcastable(tensor: Tensor, dim: int | None, rank: int) -> Tensor:
    """A view that broadcasts against a batch of samples of rank `rank`."""
    missing = rank - sample_rank(tensor, dim)
    if missing < 0:
        # The extra dimension would be mistaken for the mapped one.
        raise RuntimeError(
            f"vmap: an argument of rank {rank - missing} cannot broadcast to rank {rank}"
        )
    if dim is None:
        return tensor
    return tensor.movedim(dim, 0)[(slice(None), *[None] * missing)]


def map_samples(row: Row, info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, int]:
    """The rule of an op whose reference cannot be mapped: a call for each sample."""

    def sample(index: int) -> list[Any]:
        pairs = zip(args, dims, strict=False)
        return [arg if dim is None else arg.select(dim, index) for arg, dim in pairs]

    results = [row.op(*sample(index)) for index in range(info.batch_size)]
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), 0
