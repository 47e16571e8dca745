"""`write_cache` and `write_cache_`: new keys or values into a cache of fixed length."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_kernels.ops._core._batching import batch_first
from torch_kernels.ops._core._in_place import register_in_place
from torch_kernels.ops._core._registration import register
from torch_kernels.ops._core._row import NativeRow
from torch_kernels.ops._core._sharding import broadcast_labels, sharding_rule
from torch_kernels.ops._core._sharding_plan import Rule


def write_cache(cache: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    """A contiguous copy of `cache`, after `write_cache_`."""
    out: Tensor = _row.op(cache, values, starts)
    return out


def write_cache_(cache: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    """Sets `cache[b, :, (starts[b] + i) % length] = values[b, :, i]`, and returns `cache`.

    Args:
        cache: (batch, heads, length, head size), with any strides. It is a ring buffer.
        values: (batch, heads, count, head size), with a count of at most `length`.
        starts: int32 or int64, on the same device. One for each sequence, or one for all.
    """
    _in_place.op(cache, values, starts)
    return cache


def rows_from(starts: Tensor, cache: Tensor, values: Tensor) -> Tensor:
    """The index by which `scatter` writes `values` into the ring."""
    steps = torch.arange(values.shape[2], device=cache.device)
    # As a tensor, because ONNX's exporter takes no remainder by a dynamic size.
    positions = (starts.long().view(-1, 1) + steps) % steps.new_full((), cache.shape[2])
    return positions[:, None, :, None].expand(values.shape)


def _reference(cache: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    return cache.contiguous().scatter(2, rows_from(starts, cache, values), values)


def _write(cache: Tensor, values: Tensor, starts: Tensor) -> None:
    # `values` may be a part of the cache.
    cache.scatter_(2, rows_from(starts, cache, values), values.clone())


def _fake(cache: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    return cache.new_empty(cache.shape)


def _vmap(info: Any, dims: Sequence[int | None], *args: Tensor) -> tuple[Tensor, int]:
    cache, values, starts = map(batch_first, args, dims, [info.batch_size] * 3)
    starts = (starts[:, None] if starts.dim() == 1 else starts).expand(cache.shape[:2])
    out = write_cache(*(x.flatten(0, 1) for x in (cache, values, starts)))
    return out.unflatten(0, cache.shape[:2]), 0


_row = NativeRow("write_cache", _reference, is_opaque=True)
register(_row, vmap=_vmap, fake=_fake)
_in_place = register_in_place(_row, _write)


@sharding_rule("write_cache")
def _rule(cache: Tensor, values: Tensor, starts: Tensor) -> Rule:
    rows = "batch", "heads", None, "features"
    ways = ["heads", "batch", "features"]
    return Rule([rows, rows, broadcast_labels(starts, ("batch",))], [rows], ways)
