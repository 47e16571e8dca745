"""Which tokens a language model's loss reads, for its layers where those are compiled apart."""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_kernels.frontend.optimize._hooks import global_hook_ids
from torch_kernels.rewrite.padding._stream import closed_runs

_IGNORED = -100
_EXTRA_OUTPUTS = "output_hidden_states", "output_attentions", "output_router_logits"
# Of hooks that pass their tensors on unread, unless one of those outputs is asked for.
_HARMLESS_HOOKS = "torch.distributed.fsdp.", "transformers.utils."

# By the memory of a call's mask, which is how a checkpoint finds them again in the backward pass.
_by_mask: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor | None] = (
    weakref.WeakKeyDictionary()
)


class LossCall(NamedTuple):
    """One that returns nothing of the last layer's result but its labels' losses."""

    model: Any
    kwargs: dict[str, Any]


class _Thread(threading.local):
    call: LossCall | None = None


this_thread = _Thread()


@contextlib.contextmanager
def during(call: LossCall | None) -> Iterator[None]:
    outer, this_thread.call = this_thread.call, call
    try:
        yield
    finally:
        this_thread.call = outer


class Stack:
    """Layers that share a runner. The first call wants every token, to see if all are closed."""

    def __init__(self, layers: int) -> None:
        self._unproven, self._is_open = layers, False

    def run(
        self,
        forward: Callable[[Tensor | None], Any],
        layer: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """`forward` takes the `(batch, length)` tokens that are wanted, or None for all."""
        wanted, runs = self._wanted(layer, args, kwargs), closed_runs.count
        output = forward(wanted)
        if wanted is not None:
            self._unproven -= 1
            self._is_open |= closed_runs.count == runs
        return output

    def _wanted(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tensor | None:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        masks = [x for x in tensors if x.dim() == 4 and x.dtype == torch.bool]
        if len(masks) != 1 or not args or args[0] is not tensors[0] or args[0].dim() != 3:
            return None
        key = masks[0].untyped_storage()
        if key not in _by_mask:
            if (call := this_thread.call or _call_of_trl()) is None:
                return None
            found = None if self._is_open else _tokens_of(call, layer)
            _by_mask[key] = found if found is None else found | (self._unproven > 0)
        wanted = _by_mask[key]
        if wanted is None or (wanted.shape, wanted.device) != (args[0].shape[:2], args[0].device):
            return None
        return wanted


def _call_of_trl() -> LossCall | None:
    """Its forward takes the place of ours, and keeps the labels from all that it calls."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_fused_forward":
        frame = frame.f_back
    if frame is None or not frame.f_globals["__name__"].startswith("trl."):
        return None
    given = frame.f_locals
    if not given.get("fused_lm_head") or not {"self", "kwargs"} <= given.keys():
        return None
    labels = {name: given.get(name) for name in ("labels", "shift_labels")}
    return LossCall(given["self"], given["kwargs"] | labels)


def _tokens_of(call: LossCall, layer: nn.Module) -> Tensor | None:
    model, given = call.model, call.kwargs
    mask, labels, shifted = map(given.get, ("attention_mask", "labels", "shift_labels"))
    if not isinstance(mask, Tensor) or mask.dim() != 2 or not _is_plain_stack(model, layer):
        return None
    config = model.config.get_text_config()
    if any(given.get(name) or getattr(config, name, False) for name in _EXTRA_OUTPUTS):
        return None
    if given.get("ignore_index", _IGNORED) != _IGNORED or "logits_to_keep" in given:
        return None
    given_labels = [x for x in (labels, shifted) if x is not None]
    if not given_labels or any(
        (x.shape, x.device) != (mask.shape, mask.device) for x in given_labels
    ):
        return None
    wanted = mask != 0
    for each in given_labels:
        wanted |= each != _IGNORED
    # Most models score a label at the position before it, and some at its own.
    return wanted if labels is None else wanted | F.pad(labels[:, 1:] != _IGNORED, (0, 1))


def _is_plain_stack(model: Any, layer: nn.Module) -> bool:
    """Whether a causal model is embeddings, such layers, a norm and a head, with no hooks."""
    if not type(model).__name__.endswith(("ForCausalLM", "LMHeadModel")):
        return False
    decoder = model.get_decoder()
    decoder = model.base_model if decoder is model else decoder
    parts = [x for x in decoder.children() if not isinstance(x, nn.Embedding)]
    stack = next((x for x in parts if isinstance(x, nn.ModuleList) and layer in x), None)
    others = [x for x in parts if x is not stack]
    if stack is None or any(weight.dim() > 1 for x in others for weight in x.parameters()):
        return False
    if len({getattr(x._compiled_call_impl, "runner", x) for x in stack}) > 1:
        return False
    watched = model.base_model, decoder, *stack, *others
    hooks = (
        h for x in watched for h in (*x._forward_hooks.values(), *x._forward_pre_hooks.values())
    )
    modules = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return not global_hook_ids() and all(name.startswith(_HARMLESS_HOOKS) for name in modules)
