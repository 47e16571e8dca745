"""Arrays with a tiling, and the decorator that takes them to the GPU and back."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from torch_kernels._torch_compat import tree_leaves, tree_map, tree_map_only

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_DEFAULT_TILE_SIDE = 128


class TileArray:
    """A NumPy array or a torch tensor, not copied, and the shape of the tiles to cut it into.

    Attributes:
        data: The array.
        tile_shape: One positive size per dimension; tiles need not divide the array. By default
            each side is the array's, rounded up to a power of two and at most 128.
    """

    def __init__(
        self, data: NDArray[Any] | Tensor, tile_shape: Sequence[int] | None = None
    ) -> None:
        if not isinstance(data, np.ndarray | Tensor):
            raise TypeError(
                f"TileArray: data is a {type(data).__name__}, but needs a NumPy array or a tensor"
            )
        self.data = data
        if tile_shape is None:
            tile_shape = [
                min(1 << max(n - 1, 0).bit_length(), _DEFAULT_TILE_SIDE) for n in data.shape
            ]
        problem = (
            f"TileArray: tile_shape is {tile_shape!r}, but needs one positive integer for each "
            f"dimension of {self.shape}"
        )
        try:
            self.tile_shape = tuple(map(operator.index, tile_shape))
        except TypeError as error:
            raise ValueError(problem) from error
        if len(self.tile_shape) != data.ndim or any(side < 1 for side in self.tile_shape):
            raise ValueError(problem)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    def to_tensor(self) -> Tensor:
        """The data as a tensor, which shares its memory where torch can describe it."""
        data = self.data
        if isinstance(data, Tensor):
            return data
        has_plain_strides = all(step >= 0 and step % data.itemsize == 0 for step in data.strides)
        if not (
            data.flags.writeable
            and data.flags.aligned
            and data.dtype.isnative
            and has_plain_strides
        ):
            data = data.astype(data.dtype.newbyteorder("="), order="C")
        return torch.from_numpy(data)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        data = self.data.numpy(force=True) if isinstance(self.data, Tensor) else self.data
        return np.array(data, dtype) if copy else np.asarray(data, dtype)

    def __repr__(self) -> str:
        return (
            f"TileArray(shape={self.shape}, tile_shape={self.tile_shape}, dtype={self.data.dtype})"
        )


def tile_kernel(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Runs `function` with its `TileArray` arguments on the GPU, and brings its result back.

    The function sees each array's `data` as a tensor: on the GPU of the first that is on one, or
    else the current GPU, or the CPU if there is none. Each `TileArray` or tensor that it returns,
    in lists, tuples and dicts too, comes back as the kind of array that the first argument held.
    What it writes into an argument reaches the caller's array.
    """

    @functools.wraps(function)
    def on_gpu(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        arrays = [x for x in tree_leaves((args, kwargs)) if isinstance(x, TileArray)]
        if not arrays:
            return function(*args, **kwargs)
        device, home = _working_device(arrays), arrays[0].data

        # An array that is passed twice is sent once, so that both names see a write.
        sent = {id(array.data): array.to_tensor().to(device) for array in arrays}
        copies = [
            (array, tensor, _bytes(tensor))
            for array in arrays
            if not _is_memory_of(array, tensor := sent[id(array.data)])
        ]

        def send(array: TileArray) -> TileArray:
            return TileArray(sent[id(array.data)], array.tile_shape)

        def fetch(value: Any) -> Any:
            if isinstance(value, TileArray):
                return TileArray(fetch(value.to_tensor()), value.tile_shape)
            if not isinstance(value, Tensor):
                return value
            return value.to(home.device) if isinstance(home, Tensor) else value.numpy(force=True)

        args, kwargs = tree_map_only(TileArray, send, (args, kwargs))
        with torch.cuda.device(device if device.type == "cuda" else -1):
            result = function(*args, **kwargs)
            for array, tensor, before in copies:
                # A kernel's writes leave no trace but the bytes.
                if not torch.equal(_bytes(tensor), before):
                    _write(array, tensor)
            return cast("_Result", tree_map(fetch, result))

    return on_gpu


def _is_memory_of(array: TileArray, tensor: Tensor) -> bool:
    data = array.data
    return data is tensor if isinstance(data, Tensor) else data.ctypes.data == tensor.data_ptr()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def _write(array: TileArray, values: Tensor) -> None:
    if isinstance(array.data, Tensor):
        array.data.copy_(values)
    else:
        np.copyto(array.data, values.numpy(force=True))


def _working_device(arrays: Sequence[TileArray]) -> torch.device:
    for array in arrays:
        if isinstance(array.data, Tensor) and array.data.is_cuda:
            return array.data.device
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
