"""Trains a function of many small kernels as two CUDA graphs, once its sizes repeat.

The backward graph computes the forward pass again. So no call leaves anything in the graphs'
memory, and all layers, and any number of unfinished steps, can share them.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_kernels._torch_compat import (
    TorchDispatchMode,
    top_saved_tensors_default_hooks,
    tree_flatten,
    tree_unflatten,
)
from torch_kernels.ops._core._autograd import is_transformed
from torch_kernels.ops._core._operands import can_read

_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}


class Replay:
    """Keeps the graphs of the last sizes that two steps in a row have had."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._last_trained: Hashable = None
        self._captured: tuple[Hashable, _Graphs | None] = None, None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not _may_replay(leaves, tensors):
            return self._function(*args, **kwargs)
        key = structure, _settings(tensors[0].device), *map(_describe, leaves)
        if key == self._last_trained and key != self._captured[0]:
            self._captured = None, None  # The old memory goes first.
            self._captured = key, _Graphs.capture(self._function, leaves, structure)
        captured_key, graphs = self._captured
        if graphs is not None and key == captured_key:
            self._last_trained = key
            results = _Replayed.apply(graphs, *tensors)  # type: ignore[no-untyped-call]
            return graphs.with_results(results)
        result = self._function(*args, **kwargs)
        first = tree_flatten(result)[0][0]
        if isinstance(first, Tensor) and first.requires_grad:
            first.register_hook(lambda _: setattr(self, "_last_trained", key))
        return result


def _may_replay(leaves: list[Any], tensors: list[Tensor]) -> bool:
    # A checkpoint needs each repetition of a call to save the same tensors.
    if not torch.is_grad_enabled() or is_transformed() or top_saved_tensors_default_hooks(True):
        return False
    is_plain = all(isinstance(x, Tensor | int | float | str | None) for x in leaves)
    are_real = all(x.is_cuda and x.device == tensors[0].device and can_read(x) for x in tensors)
    return is_plain and are_real and any(x.requires_grad for x in tensors)


def _describe(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else repr(leaf)


def _autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def _settings(device: torch.device) -> Hashable:
    """What else chooses the kernels, and the stream that orders the uses of their memory."""
    precision = torch.backends.cuda.matmul.fp32_precision
    is_ordered = torch.are_deterministic_algorithms_enabled()
    return torch.cuda.current_stream(device), _autocast_dtype(), precision, is_ordered


class _Watch(TorchDispatchMode):
    """Finds what a replay would not repeat: a draw, or a value that passes through the host."""

    is_repeatable = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        devices = {x.device.type for x in tree_flatten((args, result))[0] if isinstance(x, Tensor)}
        if not _UNREPEATABLE.isdisjoint(op.tags) or len(devices) > 1:
            self.is_repeatable = False
        return result


class _Graphs:
    def __init__(self, function: Callable[..., Any], leaves: list[Any], structure: Any) -> None:
        self._function, self._structure, self._autocast = function, structure, _autocast_dtype()
        self._constants = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor)}
        self._inputs = [x.detach().clone() for x in leaves if isinstance(x, Tensor)]
        self.is_trained = [x.requires_grad for x in leaves if isinstance(x, Tensor)]
        self._lock = threading.Lock()

    @classmethod
    def capture(
        cls, function: Callable[..., Any], leaves: list[Any], structure: Any
    ) -> "_Graphs | None":
        """None if a replay would not be the same as a call."""
        graphs = cls(function, leaves, structure)
        device = graphs._inputs[0].device
        stream, current = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        stream.wait_stream(current)
        with torch.cuda.device(stream.device), torch.cuda.stream(stream), torch.no_grad():
            is_captured = graphs._capture(stream)
        current.wait_stream(stream)
        return graphs if is_captured else None

    def _capture(self, stream: torch.cuda.Stream) -> bool:
        versions = [x._version for x in self._inputs]
        with _Watch() as watch:  # type: ignore[no-untyped-call]
            self._grads = [torch.zeros_like(x) for x in self.run(self._inputs)]
            if versions != [x._version for x in self._inputs]:
                return False
            self.gradients(self._inputs, self._grads)
        if not watch.is_repeatable:
            return False
        self._graphs = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        options: Any = {"stream": stream, "capture_error_mode": "thread_local"}
        with torch.cuda.graph(self._graphs[0], **options):
            outputs = self.run(self._inputs)
        with torch.cuda.graph(self._graphs[1], self._graphs[0].pool(), **options):
            self._results = outputs, self.gradients(self._inputs, self._grads)
        return True

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        given, count = iter(tensors), len(tensors) + len(self._constants)
        leaves = [self._constants[i] if i in self._constants else next(given) for i in range(count)]
        args, kwargs = tree_unflatten(leaves, self._structure)
        with torch.autocast(
            "cuda", self._autocast, self._autocast is not None, cache_enabled=False
        ):
            results, structure = tree_flatten(self._function(*args, **kwargs))
        self._layout = [None if x is None else True for x in results], structure
        return [x for x in results if x is not None]

    def gradients(
        self, tensors: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        """Of the trained tensors. In grad mode they have a history."""
        keeps_history = torch.is_grad_enabled()
        with torch.enable_grad():
            pairs = zip(tensors, self.is_trained, strict=True)
            own = [
                x.view_as(x) if keeps_history else x.detach().requires_grad_(flag)
                for x, flag in pairs
            ]
            used = [
                pair for pair in zip(self.run(own), grads, strict=True) if pair[0].requires_grad
            ]
        outputs, incoming = zip(*used, strict=True)
        wanted = [x for x, flag in zip(own, self.is_trained, strict=True) if flag]
        with torch.autocast("cuda", enabled=False):
            return torch.autograd.grad(
                outputs, wanted, incoming, create_graph=keeps_history, allow_unused=True
            )

    def replay(self, tensors: Sequence[Tensor], grads: Sequence[Tensor] = ()) -> list[Any]:
        """The backward pass, if it is given the results' gradients."""
        with self._lock:
            for target, source in zip(
                (*self._inputs, *self._grads), (*tensors, *grads), strict=False
            ):
                target.copy_(source)
            self._graphs[bool(grads)].replay()
            return [None if x is None else x.clone() for x in self._results[bool(grads)]]

    def with_results(self, tensors: Sequence[Tensor]) -> Any:
        (slots, structure), given = self._layout, iter(tensors)
        return tree_unflatten([slot and next(given) for slot in slots], structure)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.graphs = graphs
        ctx.save_for_backward(*tensors)
        return tuple(graphs.replay(tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        graphs = ctx.graphs
        is_eager = torch.is_grad_enabled() or not all(map(can_read, grads))
        found = iter((graphs.gradients if is_eager else graphs.replay)(ctx.saved_tensors, grads))
        return None, *(next(found) if flag else None for flag in graphs.is_trained)
