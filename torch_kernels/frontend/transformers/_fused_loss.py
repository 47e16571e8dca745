"""A language model's loss without its logits.

The model's own forward runs, on a twin whose head returns `PendingLogits` instead of a tensor.
If the model only reshapes, scales and caps them, their cross entropy is `linear_cross_entropy`. Any
other use forms them after all. So the shift and any other terms are the model's own.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torch_kernels.frontend.optimize._hooks import global_hook_ids, hook_ids
from torch_kernels.frontend.transformers._pending_logits import DeferringHead, PendingLogits
from torch_kernels.frontend.transformers._wanted import LossCall, during


class FusedLoss:
    """Runs the calls of one model that are given labels in training mode."""

    _has_formed_logits = False

    def __init__(self, model: Any) -> None:
        name = type(model).__name__
        parameters = list(inspect.signature(type(model).forward).parameters)[1:]
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        names = [child for child, module in model.named_children() if module is head]
        if "labels" not in parameters or not names:
            raise ValueError(
                "optimize: fused_loss needs a transformers language model that takes labels and "
                f"whose head is its own child, such as LlamaForCausalLM, but got a {name}"
            )
        self._head_name: str = names[0]
        self._labels_position = parameters.index("labels")
        self._has_warned = False

    def is_asked(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not model.training:  # Metrics need the logits.
            return False
        position = self._labels_position
        if (args[position] if len(args) > position else kwargs.get("labels")) is not None:
            return True
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._warn(model, "it is trained without labels")
        return False

    def run(
        self,
        model: nn.Module,
        forward: Callable[[nn.Module], tuple[Any, str | None]],
        kwargs: dict[str, Any],
    ) -> Any:
        """`forward` runs the model that it is given, and returns what `settle` does."""
        head = getattr(model, self._head_name)
        obstacle = _why_not_plain(head)
        if obstacle is None:
            # Another thread may be using the model itself.
            attributes = vars(model) | {self._head_name: DeferringHead(head)}
            twin = object.__new__(type(model))
            vars(twin).update(attributes)
            # Layers skip nothing in their first call, which shows whether logits are formed.
            with during(None if self._has_formed_logits else LossCall(model, kwargs)):
                output, obstacle = forward(twin)
            self._has_formed_logits |= obstacle is not None
            for name, value in vars(twin).items():
                if name not in attributes or attributes[name] is not value:
                    vars(model)[name] = value
        else:
            output, _ = forward(model)
        if obstacle is not None:
            self._warn(model, obstacle)
        return output

    def _warn(self, model: nn.Module, obstacle: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"torch_kernels.optimize: fused_loss saves nothing in {type(model).__name__}, "
                f"because {obstacle}. The model forms its logits and its loss as usual.",
                stacklevel=1,
            )


def _why_not_plain(head: nn.Module) -> str | None:
    if type(head) is not nn.Linear:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not an nn.Linear"
    if type(head.weight) not in (nn.Parameter, Tensor):
        return f"its head's weight is a {type(head.weight).__name__}"
    if "forward" in vars(head):
        return "its head's forward has been replaced"
    if hook_ids(head) or global_hook_ids():
        return "its head has hooks"
    return None


def settle(output: Any) -> tuple[Any, str | None]:
    """The output with None for logits that were never formed; and if they were, why."""
    values = output.values() if isinstance(output, dict) else output
    pending = [value for value in values if isinstance(value, PendingLogits)]
    if not pending:
        return output, "it changes its logits between the head and the loss"
    product = pending[0].product
    is_fused = product.has_loss and not product.tensors

    def final(value: Any) -> Any:
        if not isinstance(value, PendingLogits):
            return value
        return None if is_fused else value.form()

    if isinstance(output, dict):
        output = type(output)(**{name: final(value) for name, value in output.items()})
    else:
        output = tuple(final(value) for value in output)
    return output, None if is_fused else "it needs its logits for more than a plain cross entropy"
