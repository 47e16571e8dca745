"""The settings under which an optimised model is traced. They hold only during its calls."""

from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch import nn

from torch_kernels.rewrite._optimize_transformers import logger_methods, needless_hooks

_config: Any = torch._dynamo.config

_IGNORED = "ignore_logging_functions"
if not hasattr(_config, _IGNORED):  # torch 2.10
    _IGNORED = "ignore_logger_methods"
# Training and evaluation, batches of one, prefill and decoding soon need more than Dynamo's 8.
_RECOMPILE_LIMIT = 64


class TracingSettings:
    """What keeps `model`, as it is now, in one graph."""

    def __init__(self, model: nn.Module, *, guard_hooks: bool, fullgraph: bool) -> None:
        ignored = logger_methods() | needless_hooks(model, may_run_eagerly=not fullgraph)
        ours = _Ours(ignored | getattr(_config, _IGNORED))
        # config.patch takes several times as long, and this runs at every call.
        self._apply = _config._make_closure_patcher(
            **{_IGNORED: ours},
            recompile_limit=max(_config.recompile_limit, _RECOMPILE_LIMIT),
            skip_nnmodule_hook_guards=_config.skip_nnmodule_hook_guards and not guard_hooks,
            # Llama's attention sets a Python variable, which a checkpoint could not otherwise hold.
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        )
        self._has_fast_path = any(isinstance(m, nn.MultiheadAttention) for m in model.modules())

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Where threads share the settings, a call that ended last would restore another's.
        if is_in_optimized_call():
            return function(*args, **kwargs)
        # That path is one opaque op for a whole layer.
        hides_layers = self._has_fast_path and torch.backends.mha.get_fastpath_enabled()
        revert = self._apply()
        try:
            if hides_layers:
                torch.backends.mha.set_fastpath_enabled(False)
            return function(*args, **kwargs)
        finally:
            revert()
            if hides_layers:
                torch.backends.mha.set_fastpath_enabled(True)


class _Ours(set[Any]):
    """Ignored functions, which show that an optimised call is in progress."""

    def __deepcopy__(self, memo: Any) -> set[str]:
        # torch 2.11 logs a copy of its settings as JSON, and prints an error if it has functions.
        return {repr(function) for function in self}


def is_in_optimized_call() -> bool:
    return isinstance(getattr(_config, _IGNORED), _Ours)
