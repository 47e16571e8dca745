"""The layers of an optimised model, for callers that reach them without the model's `forward`.

A layer's entry is its `_compiled_call_impl`, as after `Module.compile`. Unlike a `forward` of its
own, that costs the model's graph no guard: Dynamo goes straight to the class's forward.
"""

import functools
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from torch_kernels._torch_compat import (
    eval_frame,
    is_jit_tracing,
    skip_code,
    top_saved_tensors_default_hooks,
)
from torch_kernels.frontend.optimize._binding import (
    Function,
    InstanceMethod,
    methods_of,
    set_method,
)
from torch_kernels.frontend.optimize._hooks import global_hook_ids, hook_ids
from torch_kernels.frontend.optimize._options import without_cuda_graphs
from torch_kernels.frontend.optimize._record import Compilation
from torch_kernels.frontend.optimize._runner import Runner
from torch_kernels.frontend.optimize._tracing import this_thread
from torch_kernels.frontend.transformers import _wanted

# A lookup has no kernel of ours, and a list with a forward computes a parametrised weight.
_NEVER_COMPILED = nn.Embedding, nn.EmbeddingBag, nn.ModuleList, torch.jit.ScriptModule


class LayerCall(InstanceMethod):
    """Compiles the calls of a module that no compiled call around it has taken care of."""

    def __init__(self, layer: nn.Module, runner: Runner) -> None:
        super().__init__(layer)
        self.runner = runner
        self._has_run = False
        # After a graph break, Dynamo starts no graph in a forward of torch.nn's own.
        is_stock = type(layer).forward.__module__.startswith("torch.nn.")
        self._is_stock_block = is_stock and bool(layer._modules)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer: Any = self._module()
        if torch.compiler.is_compiling():
            return layer._call_impl(*args, **kwargs)
        dynamo = eval_frame.get_eval_frame_callback()
        if dynamo:  # It has given up a frame around this one, and will compile the next.
            may_skip = self.runner.layers > 1 and _wanted.this_thread.call is not None
            compiles = (self._is_stock_block or may_skip) and this_thread.is_in_optimized_call
        elif dynamo is None and this_thread.is_in_optimized_call:  # Compiling is disabled.
            # If by a checkpoint, this must save the same tensors as it will in the backward pass.
            compiles = top_saved_tensors_default_hooks(True) is not None
        else:  # The caller is eager code, or past its recompile limit.
            compiles = True
        return self._call(layer, args, kwargs) if compiles else layer._call_impl(*args, **kwargs)

    @torch.compiler.disable(reason="the layer compiles itself")  # type: ignore[untyped-decorator]
    def _call(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_jit_tracing():
            return layer._call_impl(*args, **kwargs)
        forward = _ForwardOnce(layer, self)
        if not hook_ids(layer) and not global_hook_ids():
            return forward(*args, **kwargs)
        # The layer's own hooks stay outside its graph, as the model's do.
        vars(layer)["forward"] = forward
        try:
            return layer._call_impl(*args, **kwargs)
        finally:
            forward.withdraw()

    def run(self, previous: Function | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer, compilation = self.__self__, self.runner.compilation
        # A checkpoint must find the same graph again, though a more general one has come since.
        eval_frame._set_lru_cache(False)
        try:
            output = self.runner.run(layer, previous, args, kwargs)
        finally:
            eval_frame._set_lru_cache(True)
        if self._has_run and compilation.must_report:  # By now the later layers have run too.
            compilation.report(layer)
        self._has_run = True
        return output


class _ForwardOnce:
    """A layer's compiled forward. If the layer has been given it, that ends when it is called."""

    def __init__(self, layer: nn.Module, entry: LayerCall) -> None:
        self._attributes, self._entry = vars(layer), entry
        own = self._attributes.get("forward")
        self._own: Function | None = own._own if isinstance(own, _ForwardOnce) else own

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.withdraw()
        return self._entry.run(self._own and functools.partial(self._own), args, kwargs)

    def withdraw(self) -> None:
        if self._attributes.get("forward") is not self:
            return
        if self._own is None:
            self._attributes.pop("forward", None)
        else:
            self._attributes["forward"] = self._own


# After a graph break Dynamo would compile this frame, for all layers alike, and not their forwards.
skip_code(LayerCall.__call__.__code__)


def layers_of(root: nn.Module) -> dict[nn.Module, Hashable]:
    """The modules to compile when they are called from eager code, each with its kind.

    One that holds repeated layers stays eager. So they are compiled once, not once each, and each
    one's gradients are accumulated and freed before the next one's are computed.
    """
    kinds = {module: _kind(module) for module in root.modules()}
    stacks = {module for module in kinds if _repeats_a_layer(module, kinds)}
    return {
        module: kind
        for module, kind in kinds.items()
        if module is not root
        and has_forward(module)
        and not isinstance(module, _NEVER_COMPILED)
        and next(module.parameters(), None) is not None
        and stacks.isdisjoint(module.modules())
    }


def optimize_layers(root: nn.Module, compilation: Compilation, options: dict[str, Any]) -> None:
    """Gives an entry to each layer that has none."""
    # Their callers keep outputs from call to call, and have not asked for a whole graph.
    options = without_cuda_graphs(options) | {"fullgraph": False}
    layers = {
        layer: kind
        for layer, kind in layers_of(root).items()
        if layer._compiled_call_impl is None and not methods_of(layer).get("forward")
    }
    counts = Counter(layers.values())
    runners = {kind: Runner(compilation, options, layers=count) for kind, count in counts.items()}
    for layer, kind in layers.items():
        set_method("_compiled_call_impl", LayerCall(layer, runners[kind]))
        # TorchScript cannot read that attribute's annotation.
        ignored = {*getattr(layer, "__jit_ignored_attributes__", ()), "_compiled_call_impl"}
        vars(layer)["__jit_ignored_attributes__"] = sorted(ignored)


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _kind(module: nn.Module) -> Hashable:
    shapes = (each.shape for each in module.parameters() if not nn.parameter.is_lazy(each))
    return type(module), *shapes


def _repeats_a_layer(module: nn.Module, kinds: dict[nn.Module, Hashable]) -> bool:
    if not isinstance(module, (nn.ModuleList, nn.Sequential)):
        return False
    blocks = [kinds[child] for child in module.children() if child._modules]
    return len(set(blocks)) < len(blocks)
