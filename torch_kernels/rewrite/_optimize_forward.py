"""The `forward` that `optimize` gives an instance."""

import copy
import functools
import inspect
import itertools
import types
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from torch_kernels.ops.fp8_linear import Precision
from torch_kernels.rewrite import _optimize_transformers as transformers
from torch_kernels.rewrite._backend import Backend, backend, fp8_backend
from torch_kernels.rewrite._fused_loss import FusedLoss, settle
from torch_kernels.rewrite._optimize_hooks import has_global_hook_since, has_inner_hook_since
from torch_kernels.rewrite._optimize_options import without_cuda_graphs
from torch_kernels.rewrite._optimize_tracing import TracingSettings, is_in_optimized_call

Function = Callable[..., Any]

_serial_numbers = itertools.count()


@dataclass
class Compilation:
    """What the forwards from one call of `optimize` share."""

    backend: Backend
    must_report: bool = True

    def report(self, model: nn.Module) -> None:
        """Warns if nothing has been replaced."""
        self.must_report = False
        reasons = Counter(finding.reason for graph in self.backend.graphs for finding in graph)
        if None in reasons:
            return
        if reasons:
            why = f"The main reason: {reasons.most_common(1)[0][0]}."
        elif self.backend.graphs:
            why = "It has no computation that torch_kernels has a kernel for."
        else:
            why = "torch.compile captured no graph; TORCH_LOGS=graph_breaks shows why."
        if all(parameter.is_cpu for parameter in model.parameters()):
            why += " On the CPU that is expected."
        warnings.warn(
            f"torch_kernels.optimize replaced nothing in {type(model).__name__}. {why} "
            "torch_kernels.explain gives the details.",
            stacklevel=1,
        )


class OptimizedForward:
    """Stands in for a bound method, which pickle would turn back into the class's forward."""

    def __init__(
        self,
        model: nn.Module,
        compilation: Compilation,
        options: dict[str, Any],
        loss: FusedLoss | None = None,
    ) -> None:
        previous = vars(model).get("forward")
        if isinstance(previous, OptimizedForward):
            previous = previous.previous
        elif isinstance(previous, types.MethodType) and previous.__self__ is not model:
            previous = functools.partial(previous)  # so that it is never bound to this model
        self.__self__ = model
        self.__name__ = "forward"
        self.previous: Function | None = previous
        self.runner = _Runner(compilation, options, loss)
        if previous is not None:
            self.__wrapped__ = previous

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.runner.run(self.__self__, self.previous, args, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        model = self.__self__
        return inspect.signature(self.previous or types.MethodType(type(model).forward, model))

    @property
    def __code__(self) -> Any:
        """torch.export reads the forward's place in the source."""
        return type(self.__self__).forward.__code__

    @property
    def __func__(self) -> Function:
        """What accelerate wraps and binds again, so that a copy of its model uses its own weights.

        It has no `__wrapped__`, because accelerate unwraps as far as those lead.
        """
        runner, previous = self.runner, self.previous

        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return runner.run(model, previous, args, kwargs)

        signature = self.__signature__
        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        parameters = [first, *signature.parameters.values()]
        vars(forward)["__signature__"] = signature.replace(parameters=parameters)
        return forward


class _Runner:
    """Compiles a forward at its first call, and runs it. It keeps no reference to the model."""

    def __init__(
        self, compilation: Compilation, options: dict[str, Any], loss: FusedLoss | None
    ) -> None:
        self.compilation = compilation
        self.options = options
        self.loss = loss
        self._next_hook_id = -1
        self._guards_hooks = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Runner, (self.compilation, self.options, self.loss)

    def run(
        self,
        model: nn.Module,
        previous: Function | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        loss = self.loss if self.loss is not None and self.loss.is_asked(args, kwargs) else None
        if torch.compiler.is_compiling():
            if _is_exporting():
                return _stock_forward(model, previous, args, kwargs)
            if loss is not None:
                return self._run_outside_graph(model, previous, args, kwargs)
            _warn_if_compiled_again(type(model).__name__)
            return _stock_forward(model, previous, args, kwargs)
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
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
            return _stock_forward(model, previous, args, kwargs)

        call = self._settings.call
        if loss is None:
            output = call(compiled, model, previous, args, kwargs, False)
        else:
            output = loss.run(
                model, lambda twin: call(compiled, twin, previous, args, kwargs, True)
            )
        if self.compilation.must_report:
            self.compilation.report(model)
        return output

    def _prepare(self, model: nn.Module) -> None:
        """Runs before the first call, and whenever a hook was registered anywhere."""
        next_hook_id = RemovableHandle.next_id
        is_first = self._next_hook_id < 0
        is_hooked = not is_first and has_inner_hook_since(model, self._next_hook_id)
        # Dynamo can guard on each module's hooks, but not on there being no global ones.
        is_stale = has_global_hook_since(self._next_hook_id) or (
            is_hooked and not self._guards_hooks
        )
        if is_first or is_stale:
            self._compile()
        if is_first or is_hooked:
            self._guards_hooks = is_hooked
            # For good: an eager checkpoint must find the same flags when it recomputes.
            for attention in transformers.flagged_t5_attentions(model):
                attention.gradient_checkpointing = False
            self._settings = TracingSettings(
                model, guard_hooks=self._guards_hooks, fullgraph=bool(self.options.get("fullgraph"))
            )
        self._next_hook_id = next_hook_id

    def _compile(self) -> None:
        # Dynamo reuses no graph, even of an inner frame, that another backend object compiled.
        anew = copy.copy(self.compilation.backend)  # It shares the list of findings.
        self._compiled = torch.compile(_own_copy(_entry), backend=anew, **self.options)
        self._without_cuda_graphs = self._compiled
        if (options := without_cuda_graphs(self.options)) != self.options:
            self._without_cuda_graphs = torch.compile(_own_copy(_entry), backend=anew, **options)

    @torch.compiler.disable(reason="fused_loss compiles itself")  # type: ignore[untyped-decorator]
    def _run_outside_graph(self, *args: Any) -> Any:
        return self.run(*args)


def get_compiled_call(
    model: Any, compile_config: Any = None, *, precision: Precision | None = None
) -> Function:
    """`generate` compiles its steps over a static cache itself, by default without our backend."""
    config = compile_config or transformers.default_compile_config()
    if config.backend == "inductor":
        config = replace(config, backend=fp8_backend if precision else backend)
    settings = TracingSettings(model, guard_hooks=True, fullgraph=False)
    return functools.partial(settings.call, type(model).get_compiled_call(model, config))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Were Dynamo to trace this, it would say yes under torch.compile too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_if_compiled_again(name: str) -> None:
    """Runs while Dynamo traces, and leaves nothing in the graph."""
    if not is_in_optimized_call():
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
) -> Any:
    """The frame that Dynamo compiles. It would start none in a forward of torch.nn's own."""
    output = _stock_forward(self, previous, args, kwargs)
    return settle(output) if defers_logits else output


def _stock_forward(
    self: nn.Module, previous: Function | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if previous is None:
        return type(self).forward(self, *args, **kwargs)
    if isinstance(previous, types.MethodType):
        return previous.__func__(self, *args, **kwargs)
    return previous(*args, **kwargs)


def _own_copy(function: Any) -> Function:
    """Dynamo counts recompilations by code object, and remembers dynamic sizes by its name."""
    name = f"optimized_forward_{next(_serial_numbers)}"
    return types.FunctionType(function.__code__.replace(co_name=name), function.__globals__, name)
