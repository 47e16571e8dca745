"""What the ops on `(batch, channels, height, width)` share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_kernels._torch_compat import suggest_memory_format
from torch_kernels.ops._core._batching import batch_first, map_reference, sample_rank
from torch_kernels.ops._core._row import Row
from torch_kernels.ops._core._sharding_plan import Rule
from torch_kernels.ops.vision._channels import laid_out

Sizes = int | Sequence[int]
IMAGES = "batch", "channels", None, None


class Sliding(NamedTuple):
    """A pooling's window along one side."""

    size: int
    stride: int
    padding: int
    dilation: int
    rounds_up: bool

    def positions(self, length: int) -> Any:
        """Unlike PyTorch's formula, it does not tie a traced graph to the length's remainder."""
        room = length + 2 * self.padding - (self.size - 1) * self.dilation - 1
        if not self.rounds_up:
            return room // self.stride + 1
        # The last window may not start in the padding.
        return torch.sym_min(room + self.stride - 1, length + self.padding - 1) // self.stride + 1


def pair(op_name: str, name: str, sizes: Sizes) -> tuple[int, int]:
    if not isinstance(sizes, Sequence):
        return sizes, sizes
    if len(sizes) not in (1, 2):
        raise RuntimeError(f"{op_name}: {name} is {list(sizes)}, but needs one number or two")
    return sizes[0], sizes[-1]


def code_of(op_name: str, name: str, given: str, choices: Sequence[str]) -> int:
    if given not in choices:
        raise ValueError(f"{op_name}: {name} is {given!r}, but needs one of {list(choices)}")
    return choices.index(given)


def is_channels_last(x: Tensor) -> bool:
    return bool(suggest_memory_format(x) == torch.channels_last)


def in_format_of(x: Tensor, out: Tensor) -> Tensor:
    return laid_out(out.to(x.dtype), is_channels_last(x))


def pooled_like(x: Tensor, windows: Sequence[Sliding], dtype: torch.dtype | None = None) -> Tensor:
    """An output without its values."""
    sides = (window.positions(side) for window, side in zip(windows, x.shape[2:], strict=True))
    return laid_out(x.new_empty(*x.shape[:2], *sides, dtype=dtype), is_channels_last(x))


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def size_tensor(like: Tensor, sides: Sequence[int]) -> Tensor:
    """Passes sides to an op, where an int would become a constant of a traced graph."""
    return like.new_empty(0, *sides)


def size_arguments(like: Tensor, sides: Sequence[int]) -> tuple[Tensor | None, int, int]:
    """An op's `size`, `height` and `width`."""
    from_trace = any(isinstance(each, torch.SymInt) for each in sides)
    if from_trace or torch.compiler.is_dynamo_compiling():  # Dynamo shows a symbol as an int.
        return size_tensor(like, sides), 0, 0
    return None, sides[0], sides[1]


def given_sides(size: Tensor | None, height: int, width: int) -> list[int]:
    return [height, width] if size is None else list(size.shape[-2:])


def on_batch(op: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    """For a function that also takes one image without its batch."""
    return op(x.unsqueeze(0), *args).squeeze(0) if x.dim() == 3 else op(x, *args)


def vmap_rule(row: Row, *per_image: int) -> Callable[..., Any]:
    """The mapped dimension joins the batch of the arguments at those positions."""
    return functools.partial(_map_images, row, per_image)


def _map_images(row: Row, per_image: Sequence[int], info: Any, dims: Any, *args: Any) -> Any:
    def join(position: int, arg: Any, dim: int | None) -> Any:
        if position in per_image and arg is not None:
            return batch_first(arg, dim, info.batch_size).flatten(0, 1)
        return arg if dim is None else arg.movedim(dim, 0)  # A size.

    mapped = (i for i, dim in enumerate(dims) if dim is not None and i not in per_image)
    if any(args[i].numel() for i in mapped) or sample_rank(args[0], dims[0]) != 4:
        return map_reference(row, info, dims, *args)
    joined = map(join, range(len(args)), args, dims)
    batch = batch_first(args[0], dims[0], info.batch_size).shape[:2]

    def apart(out: Tensor) -> Tensor:
        return out.unflatten(0, batch) if out.dim() > 1 else out.expand(info.batch_size, 0)

    outputs = row.op(*joined)
    return apart(outputs) if isinstance(outputs, Tensor) else tuple(map(apart, outputs)), 0


def planes_rule(x: Tensor, *options: Any) -> Rule:
    """For an op that treats each channel of each image apart."""
    return Rule([IMAGES], [IMAGES], IMAGES[:2], layouts=[x if is_channels_last(x) else None])
