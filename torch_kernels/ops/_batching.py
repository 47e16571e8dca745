"""Parts of vmap rules. `dim` is a tensor's mapped dimension, or None if it has none."""

from torch import Tensor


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
