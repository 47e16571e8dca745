"""The settings under which an optimised model is traced. They hold only during its calls."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_kernels._torch_compat import dynamo_config, maybe_mark_dynamic
from torch_kernels.frontend.optimize._ctc import computes_ctc, restore_ctc, use_our_ctc
from torch_kernels.frontend.optimize._encoder import has_fast_path, hide_fast_path
from torch_kernels.frontend.optimize._replay import Replay
from torch_kernels.frontend.transformers._models import logger_methods, needless_hooks
from torch_kernels.frontend.transformers._recurrences import recurrences
from torch_kernels.rewrite._buckets import deferred_split

_IGNORED = "ignore_logging_functions"
if not hasattr(dynamo_config, _IGNORED):  # torch 2.10
    _IGNORED = "ignore_logger_methods"
# Training and evaluation, batches of one, prefill and decoding soon need more than Dynamo's 8.
_RECOMPILE_LIMIT = 64

_guard_hooks = dynamo_config._make_closure_patcher(skip_nnmodule_hook_guards=False)


class _Thread(threading.local):
    is_in_optimized_call = False


this_thread = _Thread()


class TracingSettings:
    """What keeps `model`, as it is now, in one graph.

    `layers` is how many modules share its graphs, if it is a layer of an optimised model.
    """

    def __init__(
        self, model: nn.Module, *, guard_hooks: bool, fullgraph: bool, layers: int = 0
    ) -> None:
        ignored = logger_methods() | needless_hooks(model, may_run_eagerly=not fullgraph)
        ours = _Ours(ignored | getattr(dynamo_config, _IGNORED))
        # Layers that look themselves up in a cache each need graphs of their own.
        limit = _RECOMPILE_LIMIT + 4 * layers
        # config.patch takes several times as long, and this runs at every call.
        self._apply = dynamo_config._make_closure_patcher(
            **{_IGNORED: ours},
            # DDP's all-reduces overlap the backward pass between two layers as it is.
            optimize_ddp=False if layers > 1 else deferred_split(),
            **({"accumulated_recompile_limit": limit} if _exceeds_total(limit) else {}),
            recompile_limit=max(dynamo_config.recompile_limit, limit),
            skip_nnmodule_hook_guards=dynamo_config.skip_nnmodule_hook_guards and not guard_hooks,
            # Its marks for the profiler cost every call 7 us.
            record_runtime_overhead=False,
            # Llama's attention sets a Python variable, which a checkpoint could not otherwise hold.
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,
        )
        self._guards_hooks = guard_hooks
        self._has_fast_path = has_fast_path(model)
        self._computes_ctc = computes_ctc(model)
        self._recurrences = {
            each: each.stock if each.has_kernel else Replay(each.stock)
            for each in ([] if fullgraph else recurrences(model))
        }

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Threads share the settings, so a call that ended last would restore another's.
        if not isinstance(getattr(dynamo_config, _IGNORED), _Ours):
            revert = self._apply()
        elif self._guards_hooks and dynamo_config.skip_nnmodule_hook_guards:
            revert = _guard_hooks()
        else:
            revert = None
        hides_layers = self._has_fast_path and torch.backends.mha.get_fastpath_enabled()
        was_in_call, this_thread.is_in_optimized_call = this_thread.is_in_optimized_call, True
        hidden = [each for each, runs in self._recurrences.items() if each.hide(runs)]
        has_our_ctc = self._computes_ctc and use_our_ctc()
        try:
            if hides_layers:
                hide_fast_path(True)
            return function(*args, **kwargs)
        finally:
            this_thread.is_in_optimized_call = was_in_call
            if revert is not None:
                revert()
            if hides_layers:
                hide_fast_path(False)
            if has_our_ctc:
                restore_ctc()
            for recurrence in hidden:
                recurrence.restore()


def with_dynamic_tokens(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Batches that come with a mask differ in size, so Dynamo need not wait to see that."""
    mask = kwargs.get("attention_mask")
    if type(mask) is not Tensor or mask.dim() != 2 or kwargs.get("past_key_values") is not None:
        return kwargs
    marked: dict[int, Tensor] = {}
    for x in kwargs.values():
        if type(x) is Tensor and x.shape[:1] == mask.shape[:1] and not x.is_floating_point():
            # On an alias, or the mark would stay on the caller's tensor.
            alias = marked[id(x)] = x.detach()
            for dim in range(2 if x.shape[:2] == mask.shape else 1):
                maybe_mark_dynamic(alias, dim)
    return {name: marked.get(id(x), x) for name, x in kwargs.items()}


def _exceeds_total(limit: int) -> bool:
    return bool(limit > dynamo_config.accumulated_recompile_limit)


class _Ours(set[Any]):
    """Ignored functions, which show that some thread is in an optimised call."""

    def __deepcopy__(self, memo: Any) -> set[str]:
        # torch 2.11 logs a copy of its settings as JSON, and prints an error if it has functions.
        return {repr(function) for function in self}
