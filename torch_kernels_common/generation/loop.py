"""Token after token, for a batch."""

import contextlib
import dataclasses
import itertools
import sys
import threading
from collections.abc import Generator as Resumable
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_kernels_common import driver
from torch_kernels_common.generation._arrays import filled, read
from torch_kernels_common.generation._batch import Batch
from torch_kernels_common.generation._prompts import Prompts, padded
from torch_kernels_common.generation._sampling import NO_TOKEN, Filters, Sampler
from torch_kernels_common.generation.interface import (
    MASK,
    SOURCE_MASK,
    Array,
    Runtime,
    Settings,
    is_source,
    present_for,
)

Steps = Resumable[NDArray[np.int64], None, None]

# Of the caches that wait for a later call.
_MOST_IDLE, _MOST_IDLE_BYTES = 64, 512 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Those that have no default of their own here take the model's.

    Attributes:
        max_new_tokens: A text also ends where the model's positions do.
        do_sample: Draws each token, after the filters of `torch_kernels.sample`.
        seed: Makes the draws repeat.
        eos_token_id: One token or several that end a row. With `()` none does.
        pad_token_id: What follows a row's end, and precedes a short prompt.
        decoder_input_ids: What an encoder-decoder's text starts with.
        streamer: As in transformers, its `put` gets the prompts and then each step's tokens, and
            its `end` is called last.
    """

    max_new_tokens: int = 128
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    eos_token_id: int | Sequence[int] | None = None
    pad_token_id: int | None = None
    decoder_input_ids: Any = None
    streamer: Any = None


class Generator:
    """Serves one call at a time, and keeps the latest caches with their CUDA graphs."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._settings = runtime, Settings.from_json(runtime.settings)
        self._lock = threading.RLock()
        self._idle: list[Batch] = []
        # On the CPU a step costs as much as the cache has room, and a prompt holds its scores.
        self._room, self._chunk = (32, 256) if runtime.gpu is None else (256, 2048)

    def generate(
        self, inputs: Any, attention_mask: Any, encoder: Runtime | None, options: Options
    ) -> NDArray[np.int64]:
        settings, streamer = self._settings, options.streamer
        if not isinstance(options.max_new_tokens, int | np.integer) or options.max_new_tokens < 1:
            raise ValueError(
                f"max_new_tokens is {options.max_new_tokens!r}, but needs to be at least 1"
            )
        filters = Filters(options.temperature, options.top_k, options.top_p, options.min_p)
        filters.check()
        pad = settings.pad_token_id if options.pad_token_id is None else options.pad_token_id
        ends = np.ravel(
            settings.eos_token_id if options.eos_token_id is None else options.eos_token_id
        )
        with self._serving():
            prompts, sources = self._prepare(inputs, attention_mask, encoder, options, pad)
            columns, finished = [prompts.given], np.zeros(len(prompts.given), bool)
            if streamer is not None:
                streamer.put(prompts.given)
            steps = self._steps(prompts, sources, filters if options.do_sample else None, options)
            with contextlib.closing(steps):
                for drawn in steps:
                    if NO_TOKEN in drawn[~finished]:
                        raise RuntimeError(
                            "generate: the logits to sample from have a NaN, or no finite maximum"
                        )
                    tokens = np.where(finished, pad, drawn)
                    finished |= (tokens[:, None] == ends).any(1)
                    columns.append(tokens[:, None])
                    if streamer is not None:
                        streamer.put(tokens)
                    if finished.all():
                        break
        if streamer is not None:
            streamer.end()
        return np.concatenate(columns, 1)

    def logits(
        self, inputs: Any, encoder: Runtime | None, options: Options, steps: int
    ) -> NDArray[np.float32]:
        """For checks: the last `steps` of the text go in one by one, and each run's logits out."""
        runtime = self._runtime
        with self._serving():
            prompts, sources = self._prepare(inputs, None, encoder, options, 0)
            size, length = prompts.tokens.shape
            batch, results = Batch(runtime, size, length, sources), []
            batch.begin(sources)
            for start, end in zip(
                (0, *range(length - steps, length)), range(length - steps, length + 1), strict=True
            ):
                batch.extend(prompts.mask[:, start:end])
                results.append(read(runtime, batch.run_prompt(prompts.tokens[:, start:end]))[:, -1])
        return np.stack(results, 1).astype(np.float32)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        with self._lock, _on_device_of(self._runtime):
            yield

    def _prepare(
        self, inputs: Any, mask: Any, encoder: Runtime | None, options: Options, pad: int
    ) -> tuple[Prompts, dict[str, Array]]:
        runtime, settings, text = self._runtime, self._settings, options.decoder_input_ids
        names = [name for name in runtime.inputs if is_source(name)]
        if not names:
            if encoder is not None or text is not None:
                raise ValueError("generate: encoder and decoder_input_ids are for encoder-decoders")
            return Prompts.of(inputs, mask, pad, settings), {}
        if encoder is None or encoder.gpu != runtime.gpu:
            raise ValueError("generate: this decoder needs its encoder, on the same device")
        name, port = next(iter(encoder.inputs.items()))
        if port.dtype == "int64":
            inputs, mask = padded(inputs, mask, pad, settings.vocab_size, on_left=False)
        given = {name: np.asarray(inputs), MASK: mask}
        if missing := [name for name in encoder.inputs if given[name] is None]:
            raise ValueError(f"generate: the encoder needs {missing[0]}")
        arrays = _inputs_for(encoder, given)
        encoded = encoder.run(arrays)
        sources = {name: encoded[present_for(name)] for name in names}
        if SOURCE_MASK in runtime.inputs:
            sources[SOURCE_MASK] = arrays[MASK]
        text = np.array([settings.decoder_start_token_id] if text is None else text, ndmin=2)
        text = np.broadcast_to(text, (len(given[name]), text.shape[1]))
        return Prompts.of(text, None, pad, settings), sources

    def _steps(
        self,
        prompts: Prompts,
        sources: Mapping[str, Array],
        filters: Filters | None,
        options: Options,
    ) -> Steps:
        runtime, (size, length) = self._runtime, prompts.tokens.shape
        end = min(length + options.max_new_tokens - 1, self._settings.max_length or sys.maxsize)
        batch = self._take(size, min(end, length + self._room - 1), sources)
        random, ones = np.random.default_rng(options.seed), np.ones((size, 1))
        try:
            for start in range(0, length, self._chunk):
                batch.extend(prompts.mask[:, start : start + self._chunk])
                logits = batch.run_prompt(prompts.tokens[:, start : start + self._chunk])
            sampler = Sampler(runtime, batch.tokens, filters)
            while True:
                sampler.choose(logits, random.random((size,), np.float32))
                yield read(runtime, batch.tokens)[:, 0]
                if batch.length == end:
                    return
                if batch.length == batch.capacity:
                    full, batch = batch, self._take(size, min(end, batch.length * 3 // 2), sources)
                    batch.take_over(full)
                    self._keep(full)
                    del full
                    sampler = Sampler(runtime, batch.tokens, filters)
                batch.extend(ones)
                logits = batch.run_step()
        finally:
            self._keep(batch)

    def _take(self, size: int, length: int, sources: Mapping[str, Array]) -> Batch:
        # Rounded up, so that similar calls share a graph.
        capacity = -(-length // self._room) * self._room
        if batch := next((x for x in self._idle if x.suits(size, capacity, sources)), None):
            self._idle.remove(batch)
        else:
            batch = Batch(self._runtime, size, capacity, sources)
        batch.begin(sources)
        return batch

    def _keep(self, batch: Batch) -> None:
        idle = [batch, *self._idle][:_MOST_IDLE] if batch.nbytes <= _MOST_IDLE_BYTES else self._idle
        totals = itertools.accumulate(each.nbytes for each in idle)
        self._idle = [x for x, total in zip(idle, totals, strict=True) if total <= _MOST_IDLE_BYTES]


def evaluate(runtime: Runtime, inputs: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """For checks: any model's outputs, from and to NumPy."""
    with _on_device_of(runtime):
        return {x: read(runtime, y) for x, y in runtime.run(_inputs_for(runtime, inputs)).items()}


def _inputs_for(runtime: Runtime, given: Mapping[str, Any]) -> dict[str, Array]:
    ports = runtime.inputs.items()
    arrays = {name: filled(runtime, np.asarray(given[name]), port.dtype) for name, port in ports}
    if runtime.gpu is not None:
        driver.wait()
    return arrays


def _on_device_of(runtime: Runtime) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if runtime.gpu is None else driver.using(runtime.gpu)
