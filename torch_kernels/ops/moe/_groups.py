"""Products over groups of rows, in plain PyTorch. `offsets` holds the end of each group.

The tiled forms never read `offsets` on the host, so they can be traced, exported and captured. The
loops do, and serve the CPU.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.ops.gemm.matmul import gemm_row


class _Tiling:
    """Deals the rows of G groups to 2G tiles of one height, each of which lies in one group.

    G tiles would hold all the rows, and each group leaves at most one tile partly empty. Empty
    slots read a row of zeros and are never read back, so no NaN passes from group to group.
    """

    def __init__(self, offsets: Tensor, tokens: int) -> None:
        count, self._device = offsets.shape[0], offsets.device
        # At least 2, or a traced graph would be tied to whether the height is 1.
        self._tokens, self._height = tokens, tokens // count + 2
        group, offsets = self._range(count), offsets.long().clamp(min=0).clamp(max=tokens)
        # Running maxima. ONNX and TVM have neither cummax nor searchsorted.
        self._starts = (offsets * (group < group[:, None])).amax(1)
        self._ends = torch.maximum(self._starts, offsets)
        tiles = (self._ends - self._starts + (self._height - 1)) // self._height
        tile_ends = (tiles * (group <= group[:, None])).sum(1)
        # From a row's index to its slot's, per group.
        self._shifts = (tile_ends - tiles) * self._height - self._starts
        self.groups = _find_groups(self._range(2 * count), tile_ends)

    def to_tiles(self, rows: Tensor) -> Tensor:
        """From `(tokens, width)` to `(tiles, height, width)`."""
        count = self.groups.shape[0]
        slots = self._range(count)[:, None] * self._height + self._range(self._height)
        source = slots - self._shifts[self.groups][:, None]
        source = torch.where(source < self._ends[self.groups][:, None], source, self._tokens)
        return F.pad(rows, (0, 0, 0, 1))[source]

    def to_rows(self, tiles: Tensor) -> Tensor:
        """The inverse, with zeros in the rows that lie in no group."""
        row = self._range(self._tokens)
        group = _find_groups(row, self._ends)
        slot = torch.where(row < self._ends[group], row + self._shifts[group] + 1, 0)
        return F.pad(tiles.flatten(0, 1), (0, 0, 1, 0))[slot]

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)


def _find_groups(indices: Tensor, ends: Tensor) -> Tensor:
    """The group of each index. Those past all ends get the last."""
    return (indices[:, None] >= ends).sum(1).clamp(max=ends.shape[0] - 1)


def check_shapes(a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None) -> None:
    """For traced and transformed calls, which the core does not see. Gathers would hide these."""
    if a.dim() != 2 or b.dim() != 3 or a.shape[1] != b.shape[1] or offsets.shape != b.shape[:1]:
        raise RuntimeError(
            f"grouped_gemm: a, b and offsets have shapes {list(a.shape)}, {list(b.shape)} and "
            f"{list(offsets.shape)}, but need (tokens, K), (groups, K, N) and (groups,)"
        )
    if bias is not None and bias.shape != (b.shape[2:] if bias.dim() == 1 else b.shape[::2]):
        raise RuntimeError(
            f"grouped_gemm: bias has shape {list(bias.shape)}, but needs (groups, N) or (N,) to "
            f"match b of shape {list(b.shape)}"
        )


def tiled_product(a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    """`a[rows] @ b[group] + bias[group]` for the rows of each group."""
    check_shapes(a, b, offsets, bias)
    if b.shape[0] == 0:
        return a[:, :0] @ b.flatten(0, 1)
    tiling = _Tiling(offsets, a.shape[0])
    tiles, matrices = tiling.to_tiles(a), b[tiling.groups]
    if bias is None:
        return tiling.to_rows(torch.bmm(tiles, matrices))
    bias = bias if bias.dim() == 1 else bias[tiling.groups][:, None]
    return tiling.to_rows(torch.baddbmm(bias, tiles, matrices))


def tiled_outer_products(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left[rows].T @ right[rows]` for the rows of each group."""
    shape = offsets.shape[0], left.shape[1], right.shape[1]
    if shape[0] == 0:
        return left[:0, :, None] * right[:0, None]
    tiling, wide = _Tiling(offsets, left.shape[0]), torch.promote_types(left.dtype, torch.float32)
    parts = gemm_row.reference(tiling.to_tiles(left).mT, tiling.to_tiles(right), out_dtype=wide)
    # Unlike index_add, this adds in a fixed order on a GPU.
    sums: Tensor = parts.new_zeros(shape).index_put((tiling.groups,), parts, accumulate=True)
    return sums.to(left.dtype)


def _filled_groups(offsets: Tensor, tokens: int) -> Iterator[tuple[int, slice]]:
    start = 0
    for group, end in enumerate(offsets.clamp(max=tokens).tolist()):
        if end > start:
            yield group, slice(start, end)
            start = end


def looped_product(a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    out = a.new_zeros(a.shape[0], b.shape[2])
    for group, rows in _filled_groups(offsets, a.shape[0]):
        addend = bias if bias is None or bias.dim() == 1 else bias[group]
        out[rows] = F.linear(a[rows], b[group].T, addend)
    return out


def looped_outer_products(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    out = left.new_zeros(offsets.shape[0], left.shape[1], right.shape[1])
    for group, rows in _filled_groups(offsets, left.shape[0]):
        out[group] = left[rows].T @ right[rows]
    return out
