"""A compiled language model, with its cache among its inputs. Imports no torch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from numpy.typing import NDArray

from torch_kernels_common import driver
from torch_kernels_common.generation._arrays import bytes_of, copy
from torch_kernels_common.generation.interface import (
    LOGITS,
    MASK,
    Array,
    Port,
    is_cache,
    present_for,
)
from torch_kernels_common.generation.loop import Generator, Options
from tvm_bridge.runtime._capture import Capture
from tvm_bridge.runtime._model import Model


class Decoder:
    """Takes the inputs of an exported decoder, and returns its outputs by name.

    Attributes:
        encoder: Of an encoder-decoder. Its outputs are the keys and values of the source.
    """

    def __init__(self, step: Model, settings: str, encoder: Model | None) -> None:
        self.signature, self.encoder = step.signature, encoder
        self._step, self._settings = step, settings

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """A cache as long as the mask is written in place. A shorter one is copied, and grows."""
        names = [each.name for each in self.signature.inputs]
        inputs = dict(zip(names, self.signature.bind(args, kwargs), strict=True))
        caches, length = list(filter(is_cache, names)), inputs[MASK].shape[-1]
        short = [x for x in caches if len(inputs[x].shape) == 4 and inputs[x].shape[2] < length]
        # With a row to spare, columns of padding are not taken for unused room.
        inputs |= {name: _resized(inputs[name], length + 1) for name in short}
        (logits,) = self._step(**inputs)
        inputs |= {name: _resized(inputs[name], length) for name in short}
        return {LOGITS: logits} | {present_for(name): inputs[name] for name in caches}

    @functools.cached_property
    def _runtimes(self) -> tuple["ModelRuntime", "ModelRuntime | None"]:
        encoder = None if self.encoder is None else ModelRuntime(self.encoder)
        return ModelRuntime(self._step, self._settings), encoder

    @functools.cached_property
    def _generator(self) -> Generator:
        return Generator(self._runtimes[0])


def generate(
    model: Decoder, inputs: Any, attention_mask: Any = None, **options: Any
) -> NDArray[np.int64]:
    """The prompts with their continuations. The arguments are those of `ort_bridge.generate`."""
    if not isinstance(model, Decoder):
        raise TypeError(
            f"generate: model is a {type(model).__name__}, but needs to be a stock language model "
            "that was compiled with its cache"
        )
    return model._generator.generate(inputs, attention_mask, model._runtimes[1], Options(**options))


def _resized(cache: Any, length: int) -> Any:
    if isinstance(cache, tvm.runtime.Tensor):
        return tvm.runtime.tensor(_resized(cache.numpy(), length), cache.device)
    shape, kept = (*cache.shape[:2], length, cache.shape[3]), min(length, cache.shape[2])
    new = np.zeros(shape, cache.dtype) if isinstance(cache, np.ndarray) else cache.new_zeros(shape)
    new[:, :, :kept] = cache[:, :, :kept]
    return new


class ModelRuntime:
    """For the generation loop, on the first GPU if the model needs one."""

    def __init__(self, model: Model, settings: str | None = None) -> None:
        model._check_machine()
        self._model, self.settings = model, settings
        self.gpu = None if model._machine.gpu is None else 0
        self.inputs: Mapping[str, Port] = {
            each.name: Port(each.dtype, each.shape) for each in model.signature.inputs
        }
        self._device = tvm.cpu() if self.gpu is None else tvm.cuda(self.gpu)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        return _as_array(tvm.runtime.empty(shape, dtype, self._device))

    def run(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        outputs = self._model(**{name: array.owner for name, array in inputs.items()})
        return {name: _as_array(tensor) for name, tensor in outputs.items()}

    def bind(
        self, inputs: Mapping[str, Array], logits: tuple[int, ...], *, is_repeated: bool
    ) -> Callable[[], Array]:
        tensors = [inputs[name].owner for name in self.inputs]
        if self.gpu is None or not is_repeated:
            return lambda: self._finish(*self._sort(tensors, self._model._queue(tensors)))
        memory, results = [], []

        def allocate(size: int) -> Any:
            memory.append(tvm.runtime.empty([size], "uint8", self._device))
            return memory[-1]

        def queue(stream: int) -> None:
            # The loop has checked the tokens, and the model makes every other index itself.
            with tvm_ffi.use_raw_stream(self._device, stream):
                results.extend(self._model._queue(tensors, Capture(allocate, lambda words: None)))

        graph = driver.Graph(queue)
        return functools.partial(self._replay, graph, memory, *self._sort(tensors, results))

    def _replay(self, graph: driver.Graph, memory: object, *results: Any) -> Array:
        graph.replay()
        return self._finish(*results)

    def _sort(
        self, tensors: Sequence[Any], results: Sequence[Any]
    ) -> tuple[Array, list[tuple[Array, Array]]]:
        """The logits, and the caches that no kernel wrote in place, with their new values."""
        *written, logits = map(_as_array, results)
        caches = (_as_array(tensors[position]) for position in self._model.signature.written)
        pairs = zip(caches, written, strict=True)
        return logits, [(old, new) for old, new in pairs if old.address != new.address]

    def _finish(self, logits: Array, moved: Sequence[tuple[Array, Array]]) -> Array:
        for old, new in moved:
            copy(self, old.address, new.address, bytes_of(old))
        return logits


def _as_array(tensor: Any) -> Array:
    return Array(str(tensor.dtype), tuple(tensor.shape), tensor.data_ptr(), tensor)
