"""One batch being decoded: its cache, and the CUDA graph of its step."""

import functools
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_kernels._torch_compat import below_autograd
from torch_kernels.decode._cache import Cache, Layout, Prompt
from torch_kernels.decode._program import Program
from torch_kernels.decode._trace import Inputs

_LEAST_CAPACITY = 256
# A larger cache is freed after its call: beside such a call, a new graph costs little.
_MOST_IDLE_BYTES = 512 << 20

# While a thread captures a graph, no other may draw random numbers on that GPU.
capture_lock = threading.Lock()


def capacity_for(length: int) -> int:
    """Rounded up, so that similar calls share a cache and a graph."""
    step = max(_LEAST_CAPACITY, 1 << max(length.bit_length() - 3, 0))
    return -(-length // step) * step


def layout_for(prompt: Prompt, new_tokens: int | None, *, keeps_all: bool) -> Layout:
    room = min(new_tokens or _LEAST_CAPACITY, _LEAST_CAPACITY) - 1
    source = 0 if prompt.source is None else capacity_for(prompt.source.shape[1])
    return Layout(len(prompt.tokens), capacity_for(prompt.length + room), source, keeps_all)


@functools.cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Session:
    """Serves one call at a time. Between calls it holds no weight, only their addresses."""

    def __init__(self) -> None:
        self.length = 0
        self._program: Program | None = None
        self._cache: Cache | None = None
        self._weights: Sequence[Tensor] = ()
        self._addresses: list[int] = []
        # A graph that is out of date has no logits. It still holds the memory for the next one.
        self._graph: torch.cuda.CUDAGraph | None = None
        self._logits: Tensor | None = None
        self._last_use: torch.cuda.Event | None = None

    @property
    def cache(self) -> Cache:
        assert self._cache is not None
        return self._cache

    def begin(
        self, program: Program, layout: Layout, weights: Sequence[Tensor], prompt: Prompt
    ) -> Tensor:
        """Returns the logits of the first new token."""
        if self._last_use is not None:
            self._last_use.synchronize()  # It may have been on another stream.
        if self._program is not None and self._program.device != program.device:
            self._graph = None
        if program is not self._program or not self._has_cache_for(layout):
            self._program, self._cache, self._logits = program, None, None
            with torch.inference_mode(False):
                self._cache = Cache(program.sites, layout, program.device)
        addresses = [weight.data_ptr() for weight in weights]
        if addresses != self._addresses:
            self._addresses, self._logits = addresses, None
        self._weights, self.length = weights, prompt.length
        self.cache.begin(prompt)
        tokens, offset = prompt.tokens, self.cache.offset.new_full((), prompt.past_length)
        positions = tokens if prompt.positions is None else prompt.positions
        source = tokens if prompt.source is None else prompt.source
        inputs = Inputs(tokens, positions, offset, offset.expand(prompt.length), source)
        starts = None if prompt.starts is None else prompt.starts - prompt.past_length
        with below_autograd():
            return program.run_prompt(self.cache, weights, inputs, starts)

    def step(self, tokens: Tensor) -> Tensor:
        """The next step overwrites the logits."""
        assert self._program is not None
        if self.length == self.cache.layout.capacity:
            self._logits = None
            with torch.inference_mode(False):
                self.cache.grow(capacity_for(self.length + 1))
        self.length += 1
        self.cache.tokens.copy_(tokens[:, None])
        if self._graph is not None and self._logits is not None:
            self._graph.replay()
            return self._logits
        logits = self._run_step(self._program)
        if self._program.is_capturable:
            self._capture(self._program)
        return logits

    def end(self) -> None:
        self._weights = ()
        if self._cache is None:
            return
        self._cache.prompt = None
        if self._cache.tokens.is_cuda:
            self._last_use = torch.cuda.current_stream().record_event()
        if self._cache.nbytes > _MOST_IDLE_BYTES:
            self._cache = self._logits = None

    def _has_cache_for(self, layout: Layout) -> bool:
        if self._cache is None:
            return False
        own = self._cache.layout
        has_room = layout.capacity <= own.capacity <= 2 * layout.capacity
        return has_room and own._replace(capacity=layout.capacity) == layout

    def _run_step(self, program: Program) -> Tensor:
        cache, layout = self.cache, self.cache.layout
        cache.counters.add_(1)
        slots = cache.offset.expand(layout.capacity)
        # A step reads only the sizes of the source.
        source = cache.offset.expand(layout.batch, layout.source_capacity, 1)
        inputs = Inputs(cache.tokens, cache.positions, cache.offset, slots, source)
        with below_autograd():
            return program.step(layout.batch)(cache, *self._weights, *inputs)

    def _capture(self, program: Program) -> None:
        # Not `torch.cuda.graph`, which first empties the allocator's cache.
        graph, pool = torch.cuda.CUDAGraph(), None if self._graph is None else self._graph.pool()
        stream = torch.cuda.stream(side_stream(program.device, "capture"))
        with capture_lock, stream, torch.inference_mode(False), torch.no_grad():
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                logits = self._run_step(program)
            finally:
                graph.capture_end()
            self._graph, self._logits = graph, logits
