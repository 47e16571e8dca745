"""Strides. The nodes after a replaced one may rely on them, as `view` does."""

from typing import Any

from torch import Tensor

from torch_kernels.rewrite.graph._nodes import equal


def same_strides(left: Tensor, right: Tensor) -> bool:
    steps = zip(left.shape, left.stride(), right.stride(), strict=True)
    return all(equal(size, 1) or equal(a, b) for size, a, b in steps)


def same_kind(left: Tensor, right: Tensor) -> bool:
    """Whether only their strides can tell two tensors apart."""
    return (
        equal(left.shape, right.shape)
        and (left.dtype, left.device) == (right.dtype, right.device)
        and getattr(left, "placements", None) == getattr(right, "placements", None)
    )


def dim_order(tensor: Tensor) -> list[int]:
    """From the outermost in memory to the innermost, at the traced sizes."""
    return sorted(range(tensor.dim()), key=lambda dim: -_traced(tensor.stride(dim)))


def _traced(size: Any) -> int:
    found: int = size if isinstance(size, int) else size.node.hint
    return found
