"""The generation loop over a session."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_bridge import _cuda
from ort_bridge._optional import require
from torch_kernels_common.generation.interface import (
    LOGITS,
    SETTINGS,
    Array,
    Port,
    is_cache,
    present_for,
)
from torch_kernels_common.generation.loop import Generator, Options

_ONNX_TYPES = {"float32": 1, "int64": 7, "bool": 9, "float16": 10, "float64": 11, "bfloat16": 16}
_WITHOUT_GRAPH = -1
# A session keeps each graph for as long as it lives.
_MOST_GRAPHS = 1024

_generators: weakref.WeakKeyDictionary[Any, Generator] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def generate(
    session: Any, inputs: Any, attention_mask: Any = None, *, encoder: Any = None, **options: Any
) -> NDArray[np.int64]:
    """The prompts with their continuations, from a decoder that `export` wrote with its cache.

    Args:
        session: On a GPU, one with `enable_cuda_graph=True` replays its steps.
        inputs: A row of token ids for each prompt, or what the encoder takes.
        attention_mask: 0 for padding, on either side.
        encoder: The session of an encoder-decoder's encoder.
        **options: `max_new_tokens`, `do_sample`, `temperature`, `top_k`, `top_p`, `min_p`, `seed`,
            `eos_token_id`, `pad_token_id`, `decoder_input_ids` and `streamer`.
    """
    with _lock:
        if session not in _generators:
            _generators[session] = Generator(SessionRuntime(weakref.proxy(session)))
    source = None if encoder is None else SessionRuntime(encoder)
    return _generators[session].generate(inputs, attention_mask, source, Options(**options))


def encoder_path(decoder_path: Path) -> Path:
    return decoder_path.with_stem(f"{decoder_path.stem}_encoder")


class SessionRuntime:
    def __init__(self, session: Any) -> None:
        self._session, self._ort = session, require("onnxruntime", "ort_bridge.generate")
        cuda = session.get_provider_options().get(_cuda.PROVIDER)
        self.gpu = None if cuda is None else int(cuda["device_id"])
        self.inputs: Mapping[str, Port] = _ports(session.get_inputs())
        self.settings: str | None = session.get_modelmeta().custom_metadata_map.get(SETTINGS)
        # Far from the numbers that callers give their own graphs.
        self._graph_ids = iter(range(1 << 24, (1 << 24) + _MOST_GRAPHS))
        self._outputs = _ports(session.get_outputs())
        self._device = ("cpu", 0) if self.gpu is None else ("cuda", self.gpu)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        value = self._ort.OrtValue.ortvalue_from_shape_and_type(
            shape, _ONNX_TYPES[dtype], *self._device
        )
        return Array(dtype, shape, value.data_ptr(), value)

    def run(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        binding = self._binding(inputs)
        for name in self._outputs:
            binding.bind_output(name, *self._device)
        self._session.run_with_iobinding(binding, self._options(_WITHOUT_GRAPH))
        pairs = zip(self._outputs.items(), binding.get_outputs(), strict=True)
        return {
            name: Array(port.dtype, (*x.shape(),), x.data_ptr(), x) for (name, port), x in pairs
        }

    def bind(
        self, inputs: Mapping[str, Array], logits: tuple[int, ...], *, is_repeated: bool
    ) -> Callable[[], Array]:
        binding, result = self._binding(inputs), self.allocate(logits, self._outputs[LOGITS].dtype)
        binding.bind_ortvalue_output(LOGITS, result.owner)
        for name in filter(is_cache, inputs):
            binding.bind_ortvalue_output(present_for(name), inputs[name].owner)
        graph = next(self._graph_ids, _WITHOUT_GRAPH) if is_repeated else _WITHOUT_GRAPH
        return functools.partial(self._run_bound, binding, self._options(graph), result)

    def _run_bound(self, binding: Any, options: Any, logits: Array) -> Array:
        self._session.run_with_iobinding(binding, options)
        return logits

    def _binding(self, inputs: Mapping[str, Array]) -> Any:
        binding = self._session.io_binding()
        for name, array in inputs.items():
            binding.bind_ortvalue_input(name, array.owner)
        return binding

    def _options(self, graph: int) -> Any:
        options = self._ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(graph))
        return options


def _ports(values: Any) -> dict[str, Port]:
    def dtype(kind: str) -> str:
        name = kind.removeprefix("tensor(").removesuffix(")")
        return {"float": "float32", "double": "float64"}.get(name, name)

    return {value.name: Port(dtype(value.type), value.shape) for value in values}
