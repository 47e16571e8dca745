"""What a traced model depends on, and a twin of it that tracing may change."""

import copy
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from torch_kernels.frontend.optimize._binding import InstanceMethod
from torch_kernels.rewrite._finding import Declined

_PLAIN = {bool, int, float, str, type(None)}
_SEQUENCES = {list, tuple, set}
_SEEN, _END = object(), object()
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_MEMBERS = operator.itemgetter("_parameters", "_buffers", "_modules", *_HOOKS)
# Attributes that a forward does not depend on, or only through its members.
_IGNORED = {"generation_config", "_cache", "_compiled_call", "_last_compile_config"} | (
    vars(nn.Module()).keys() - {"training"}
)


class State:
    """Every call of `generate` takes one, so it visits each value once, and plain ones inline.

    Attributes:
        weights: All the model's tensors.
        summary: All but their values and addresses. While it stays equal, so does the trace.
    """

    def __init__(self, model: nn.Module) -> None:
        self.weights: list[Tensor] = []
        self._places: dict[int, int] = {}
        self.summary: list[Any] = []
        self._add([("model", model), ("config", model.config)])

    def _add(self, items: Iterable[tuple[Any, Any]]) -> None:
        """Flat, because this is several milliseconds of every call for a large model."""
        summary, places = self.summary, self._places
        for name, value in items:
            kind = type(value)
            if kind in _PLAIN:
                summary += name, value
            elif id(value) in places:
                summary += name, _SEEN, places[id(value)]
            elif isinstance(value, nn.Module):
                places[id(value)], own = len(places), vars(value)
                summary += name, kind, kind.forward
                attributes = [(key, own[key]) for key in sorted(own.keys() - _IGNORED)]
                for members in filter(None, _MEMBERS(own)):
                    attributes += members.items()
                self._add(attributes)
            elif isinstance(value, Tensor):
                places[id(value)] = len(places)
                self.weights.append(value)
                strides = value.layout is torch.strided and value.stride()
                summary += name, kind, value.dtype, value.device, value.shape, strides
            elif isinstance(value, PreTrainedConfig):
                places[id(value)] = len(places)
                summary += name, kind
                self._add(vars(value).items())
            elif isinstance(value, dict) or kind in _SEQUENCES:
                summary += name, kind
                # Keys as values too, so that none is kept alive.
                self._add(
                    enumerate((*value, *value.values()) if isinstance(value, dict) else value)
                )
            else:
                summary += name, None if isinstance(value, InstanceMethod) else id(value)
        summary.append(_END)


def require_plain(model: nn.Module, weights: Sequence[Tensor]) -> None:
    """Declines a model whose forward does more than a graph of its tensors can."""
    if unusual := {type(each) for each in weights} - {Tensor, nn.Parameter}:
        raise Declined(f"it has weights of the class {unusual.pop().__name__}")
    if len({parameter.device for parameter in model.parameters()}) > 1:
        raise Declined("its weights are on several devices")
    for module in model.modules():
        hooks = (hook for name in _HOOKS for hook in vars(module)[name].values())
        # transformers' own hooks serve gradients, and outputs that were not asked for.
        if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
            raise Declined(f"a {type(module).__name__} has a forward hook")
        forward = vars(module).get("forward")
        if getattr(forward, "previous", forward) is not None:
            raise Declined(f"the forward of a {type(module).__name__} was replaced")


def twin_of(model: nn.Module, weights: Iterable[tuple[Tensor, Tensor]]) -> Any:
    """A copy with other weights and its own configurations, and without our methods."""
    others: dict[int, Any] = {id(old): new for old, new in weights}
    modules = {module: object.__new__(type(module)) for module in model.modules()}
    others |= {id(old): new for old, new in modules.items()}

    def replaced(value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, others)
        if isinstance(value, dict):
            own = copy.copy(value)
            own.clear()
            own.update({replaced(key): replaced(each) for key, each in value.items()})
            return own
        if type(value) in _SEQUENCES:
            return type(value)(map(replaced, value))
        return others.get(id(value), value)

    for old, new in modules.items():
        attributes = vars(old).items()
        vars(new).update(
            {k: replaced(v) for k, v in attributes if not isinstance(v, InstanceMethod)}
        )
        for name in _HOOKS:
            vars(new)[name].clear()
    return modules[model]
