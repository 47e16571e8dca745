"""The choice of each next token: by our kernel on a GPU, and by NumPy elsewhere."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_kernels_common import c_api
from torch_kernels_common.generation._arrays import item_bytes, read, write
from torch_kernels_common.generation.interface import Array, Runtime

NO_TOKEN = -1


class Filters(NamedTuple):
    """As for `torch_kernels.sample`."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float

    def check(self) -> None:
        c_api.support(
            "sample", {"logits": c_api.View("float32", (1, 1)), **self._asdict()}, c_api.HOPPER
        )


class Sampler:
    """Writes to `tokens`. Without filters it takes the most likely ones."""

    def __init__(self, runtime: Runtime, tokens: Array, filters: Filters | None) -> None:
        self._runtime, self._tokens, self._filters = runtime, tokens, filters
        self._uniform = runtime.allocate(tokens.shape[:1], "float32")
        self._finished = runtime.allocate(tokens.shape[:1], "bool")
        self._call: tuple[Array, Callable[[], None]] | None = None

    def choose(self, logits: Array, uniform: NDArray[np.float32]) -> None:
        """By the logits of the last position."""
        runtime = self._runtime
        if runtime.gpu is None:
            scores = read(runtime, logits)[:, -1].astype(np.float32)
            filters = self._filters
            chosen = scores.argmax(1) if filters is None else draw(scores, uniform, filters)
            write(runtime, self._tokens, chosen[:, None])
            return
        if self._filters is not None:
            write(runtime, self._uniform, uniform)
        if self._call is None or self._call[0] is not logits:
            self._call = logits, self._bind(logits)
        self._call[1]()

    def _bind(self, logits: Array) -> Callable[[], None]:
        def vector(array: Array) -> c_api.View:
            return c_api.View(array.dtype, (batch,), None, array.address, gpu)

        (batch, count, size), gpu = logits.shape, self._runtime.gpu
        last = logits.address + (count - 1) * size * item_bytes(logits)
        given: dict[str, Any] = {
            "logits": c_api.View(logits.dtype, (batch, size), (count * size, 1), last, gpu)
        }
        if self._filters is not None:
            given |= {"uniform": vector(self._uniform), **self._filters._asdict()}
        return c_api.bind("sample", given, vector(self._tokens), vector(self._finished))


def draw(scores: NDArray[Any], uniform: NDArray[Any], filters: Filters) -> NDArray[np.int64]:
    """The first token whose cumulative probability exceeds `uniform`."""
    largest = scores.max(1, keepdims=True)
    if not np.isfinite(largest).all():
        return np.full(len(scores), NO_TOKEN)
    odds = np.exp((scores - largest).astype(np.float64) / filters.temperature)
    if 0 < filters.top_k < scores.shape[1]:
        odds[scores < np.partition(scores, -filters.top_k)[:, -filters.top_k, None]] = 0
    if filters.top_p < 1:
        order = odds.argsort(kind="stable")
        rising = np.take_along_axis(odds, order, 1)
        below = rising.cumsum(1)
        rising[:, :-1] *= below[:, :-1] > (1 - filters.top_p) * below[:, -1:]
        np.put_along_axis(odds, order, rising, 1)
    sums = np.where(odds < filters.min_p, 0, odds).cumsum(1)
    tokens: NDArray[np.int64] = (sums <= uniform[:, None] * sums[:, -1:]).sum(1)
    return tokens
