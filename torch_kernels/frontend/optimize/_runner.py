"""Compiles a module's calls, and runs them."""

import functools
import itertools
import types
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from torch_kernels._torch_compat import is_fx_symbolic_tracing, is_jit_tracing, tree_map_only
from torch_kernels.frontend.optimize._binding import Function
from torch_kernels.frontend.optimize._cuda_graphs import release_outputs_with
from torch_kernels.frontend.optimize._encoder import with_padding_cleared
from torch_kernels.frontend.optimize._hooks import has_global_hook_since, has_inner_hook_since
from torch_kernels.frontend.optimize._options import without_cuda_graphs
from torch_kernels.frontend.optimize._record import Compilation, RecordingBackend
from torch_kernels.frontend.optimize._tracing import (
    TracingSettings,
    this_thread,
    with_dynamic_tokens,
)
from torch_kernels.frontend.optimize._unseen import mark_stream_input, mark_unseen, with_stream_mark
from torch_kernels.frontend.transformers import _models as transformers
from torch_kernels.frontend.transformers._fused_loss import FusedLoss, settle
from torch_kernels.frontend.transformers._wanted import Stack

_serial_numbers = itertools.count()


class Runner:
    """Compiles at the first call. It keeps no reference to a module.

    `layers` is how many modules share it, if they are layers of an optimised model.
    """

    def __init__(
        self,
        compilation: Compilation,
        options: dict[str, Any],
        loss: FusedLoss | None = None,
        layers: int = 0,
    ) -> None:
        self.compilation = compilation
        self.options = options
        self.loss = loss
        self.layers = layers
        self._next_hook_id = -1
        self._guards_hooks = False
        self._clones_outputs = (
            compilation.clones_outputs and without_cuda_graphs(options) != options
        )
        self._stack = Stack(layers)
        self._variants: dict[str, Runner] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.compilation, self.options, self.loss, self.layers)

    def with_options(self, options: dict[str, Any]) -> "Runner":
        return self._variants.setdefault(repr(options), Runner(self.compilation, options))

    def run(
        self,
        model: nn.Module,
        previous: Function | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Calls `previous`, or else the forward of the model's class."""
        loss = self.loss
        if loss is not None and not loss.is_asked(model, args, kwargs):
            loss = None
        if torch.compiler.is_compiling():
            if _is_exporting():
                return _stock_forward(model, previous, args, kwargs)
            if loss is not None:
                return self._run_outside_graph(model, previous, args, kwargs)
            _warn_if_compiled_again(type(model).__name__)
            return _stock_forward(model, previous, args, kwargs)
        if is_jit_tracing() or is_fx_symbolic_tracing():
            return _stock_forward(model, previous, args, kwargs)
        if previous is not None and transformers.asks_for_chunked_head(kwargs):
            return _stock_forward(model, previous, args, kwargs)

        # Dynamo's guards on every module's empty hooks are slow, but one counter shows new hooks.
        if self._next_hook_id != RemovableHandle.next_id:
            self._prepare(model)
        compiled = self._compiled
        if (cache := transformers.given_cache(kwargs)) is None:
            kwargs = transformers.with_t5_cache(model, args, kwargs)
        elif not cache.is_compileable:
            # A CUDA graph would be recorded for each length, and its replay overwrite the cache.
            compiled = self._without_cuda_graphs
        elif transformers.is_unallocated(cache) and loss is None:
            compiled = _entry

        call, tally = self._settings.call, self._tally
        if not tally.compiled_calls and not self.layers and _may_vary(self.options):
            kwargs = with_dynamic_tokens(kwargs)
        graph_runs = tally.graph_runs
        # A layer's results go to code that we do not see.
        skips = False if self.layers else self.compilation.backend.skips_padding
        if self.layers > 1 and self.compilation.backend.skips_padding is not False:
            run = functools.partial(call, compiled, model, previous, args, kwargs, False, skips)
            output = self._stack.run(run, model, args, kwargs)
        elif loss is None:
            output = call(compiled, model, previous, args, kwargs, False, skips, None)
        else:
            output = loss.run(
                model,
                lambda twin: call(compiled, twin, previous, args, kwargs, True, skips, None),
                kwargs,
            )
        if tally.graph_runs != graph_runs:
            tally.compiled_calls += 1
        else:
            tally.eager_calls += 1
        compilation = self.compilation
        if compilation.has_left_garbage:
            compilation.collect_garbage()
        if compilation.must_report and not self.layers and compiled is not _entry:
            compilation.report(model)
        return tree_map_only(Tensor, Tensor.clone, output) if self._clones_outputs else output

    def _prepare(self, model: nn.Module) -> None:
        """Runs before the first call, and whenever a hook was registered anywhere."""
        next_hook_id = RemovableHandle.next_id
        is_first = self._next_hook_id < 0
        is_hooked = has_inner_hook_since(model, self._next_hook_id)
        # Dynamo can guard on each module's hooks, but not on there being no global ones.
        is_stale = has_global_hook_since(self._next_hook_id) or (
            is_hooked and not self._guards_hooks
        )
        if is_first or is_stale:
            self._compile(type(model).__name__, "the first call" if is_first else "a new hook")
        if is_first or is_hooked:
            # Layers that share a graph may differ in their hooks.
            self._guards_hooks = is_hooked or self.layers > 0
            # For good: an eager checkpoint must find the same flags when it recomputes.
            for attention in transformers.flagged_t5_attentions(model):
                attention.gradient_checkpointing = False
            self._settings = TracingSettings(
                model,
                guard_hooks=self._guards_hooks,
                fullgraph=bool(self.options.get("fullgraph")),
                layers=self.layers,
            )
        self._next_hook_id = next_hook_id

    def _compile(self, name: str, cause: str) -> None:
        # A reentrant checkpoint may run a layer eagerly, and then recompute it by a graph.
        backend = RecordingBackend(self.compilation, name, cause, draws_as_eager=self.layers > 0)
        compile_with = functools.partial(torch.compile, backend=backend)
        self.compilation.has_left_garbage = True  # Even if no graph comes of it.
        self._tally = self.compilation.tallies[name]
        self._compiled = compile_with(_own_copy(_entry), **self.options)
        self._without_cuda_graphs = self._compiled
        if (options := without_cuda_graphs(self.options)) != self.options:
            self._without_cuda_graphs = compile_with(_own_copy(_entry), **options)
            release_outputs_with(self, backend.compile_ids)

    @torch.compiler.disable(reason="fused_loss compiles itself")  # type: ignore[untyped-decorator]
    def _run_outside_graph(self, *args: Any) -> Any:
        return self.run(*args)


def _may_vary(options: dict[str, Any]) -> bool:
    """A CUDA graph gains nothing from a dynamic size."""
    return options.get("dynamic") is None and without_cuda_graphs(options) == options


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Were Dynamo to trace this, it would say yes under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_if_compiled_again(name: str) -> None:
    """Runs while Dynamo traces, and leaves nothing in the graph."""
    if not this_thread.is_in_optimized_call:
        warnings.warn(
            f"torch.compile is compiling an optimised {name}, and its backend and options take the "
            "place of those of torch_kernels.optimize. Use only optimize, or only torch.compile "
            'with backend="torch_kernels".',
            stacklevel=1,
        )


def _entry(
    self: nn.Module,
    previous: Function | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    defers_logits: bool,
    skips_padding: bool | None,
    wanted: Tensor | None,
) -> Any:
    """The frame that Dynamo compiles. It would start none in a forward of torch.nn's own."""
    if wanted is not None and torch.compiler.is_compiling():
        mark_stream_input(args[0])
        return with_stream_mark(_stock_forward(self, previous, args, kwargs), wanted)
    output = _stock_forward(self, previous, args, kwargs)
    result = settle(output) if defers_logits else output
    if skips_padding is not False:
        mark_unseen(result[0] if defers_logits else result, only_caches=not skips_padding)
    return result


def _stock_forward(
    self: nn.Module, previous: Function | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if previous is None:
        output = type(self).forward(self, *args, **kwargs)
        if type(self).forward is nn.TransformerEncoder.forward:
            return with_padding_cleared(self, output, *args, **kwargs)
        return output
    if isinstance(previous, types.MethodType):
        return previous.__func__(self, *args, **kwargs)
    return previous(*args, **kwargs)


def _own_copy(function: Any) -> Function:
    """Dynamo counts recompilations by code object, and remembers dynamic sizes by its name."""
    name = f"optimized_forward_{next(_serial_numbers)}"
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)
