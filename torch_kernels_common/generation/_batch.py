"""The memory of one batch. A CUDA graph knows it by its addresses."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_kernels_common import driver
from torch_kernels_common.generation._arrays import bytes_of, copy, filled
from torch_kernels_common.generation.interface import (
    MASK,
    TOKENS,
    Array,
    Runtime,
    Settings,
    is_cache,
)


class Batch:
    """`sources` are the inputs that no step changes. Only their sizes count here."""

    def __init__(
        self, runtime: Runtime, size: int, capacity: int, sources: Mapping[str, Array]
    ) -> None:
        self._runtime, self._settings = runtime, Settings.from_json(runtime.settings)
        self.size, self.capacity = size, capacity
        self.sources = {name: runtime.allocate(x.shape, x.dtype) for name, x in sources.items()}
        self._caches = {
            name: runtime.allocate((size, port.shape[1], capacity, port.shape[3]), port.dtype)
            for name, port in runtime.inputs.items()
            if is_cache(name)
        }
        self.tokens = runtime.allocate((size, 1), "int64")
        self._mask = runtime.allocate((size, capacity), "int64")
        self._columns = np.zeros((size, capacity), np.int64)
        self.length = 0

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(map(bytes_of, (*self._caches.values(), *self.sources.values())))

    def suits(self, size: int, capacity: int, sources: Mapping[str, Array]) -> bool:
        has_room = capacity <= self.capacity <= 2 * capacity
        are_alike = all(self.sources[name].shape == each.shape for name, each in sources.items())
        return size == self.size and has_room and are_alike

    def begin(self, sources: Mapping[str, Array]) -> None:
        self._columns[:], self.length = 0, 0
        for name, each in sources.items():
            copy(self._runtime, self.sources[name].address, each.address, bytes_of(each))

    def take_over(self, smaller: "Batch") -> None:
        for name, cache in self._caches.items():
            old, heads = smaller._caches[name], self.size * cache.shape[1]
            stride, size = bytes_of(cache) // heads, bytes_of(old) // heads
            for head in range(heads):
                copy(self._runtime, cache.address + head * stride, old.address + head * size, size)
        copy(self._runtime, self.tokens.address, smaller.tokens.address, bytes_of(self.tokens))
        self.extend(smaller._columns[:, : smaller.length])
        if self._runtime.gpu is not None:
            driver.wait()  # `smaller` may be freed next.

    def extend(self, mask: NDArray[Any]) -> None:
        """Announces the tokens of the next run."""
        self._columns[:, self.length : self.length + mask.shape[1]] = mask
        self.length += mask.shape[1]
        copy(self._runtime, self._mask.address, self._columns.ctypes.data, self._columns.nbytes)

    def run_prompt(self, tokens: NDArray[Any]) -> Array:
        return self._run(self._bind(filled(self._runtime, tokens, "int64"), is_repeated=False))

    def run_step(self) -> Array:
        """On `tokens`. The next step may overwrite the logits."""
        return self._run(self._step)

    @functools.cached_property
    def _step(self) -> Callable[[], Array]:
        return self._bind(self.tokens, is_repeated=True)

    def _bind(self, tokens: Array, *, is_repeated: bool) -> Callable[[], Array]:
        inputs = {TOKENS: tokens, MASK: self._mask, **self._caches, **self.sources}
        count = tokens.shape[1] if self._settings.keeps_all_logits else 1
        logits = self.size, count, self._settings.logits_size
        return self._runtime.bind(inputs, logits, is_repeated=is_repeated)

    def _run(self, function: Callable[[], Array]) -> Array:
        if self._runtime.gpu is not None:
            driver.wait()
        return function()
