"""What a traced model depends on, and a twin of it that tracing may change."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_kernels.frontend.optimize._binding import InstanceMethod
from torch_kernels.rewrite._finding import Declined

_PLAIN = {bool, int, float, str, type(None)}
_SEQUENCES = {list, tuple, set}
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
# Attributes that a forward does not depend on.
_IGNORED = {"generation_config", "_cache", "_compiled_call", "_last_compile_config"} | (
    vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules", *_HOOKS}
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
        self.summary = self._summarise([model, vars(model.config)])

    def _summarise(self, value: Any) -> Any:
        kind, summarise = type(value), self._summarise
        if isinstance(value, dict):
            return [
                (name, each if type(each) in _PLAIN else summarise(each))
                for name, each in value.items()
                if name not in _IGNORED and not (isinstance(each, dict) and not each)
            ]
        if kind in _SEQUENCES:
            return [each if type(each) in _PLAIN else summarise(each) for each in value]
        if not isinstance(value, (nn.Module, Tensor)):
            return None if isinstance(value, InstanceMethod) else id(value)
        if id(value) in self._places:
            return self._places[id(value)]
        self._places[id(value)] = len(self._places)
        if isinstance(value, nn.Module):
            return kind, kind.forward, summarise(vars(value))
        self.weights.append(value)
        strides = value.layout == torch.strided and value.stride()
        return kind, value.dtype, value.device, value.shape, strides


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


def twin_of(model: nn.Module, weights: Iterable[tuple[Tensor, Tensor]], config_class: type) -> Any:
    """A copy with other weights and its own configurations, and without our methods."""
    others: dict[int, Any] = {id(old): new for old, new in weights}
    modules = {module: object.__new__(type(module)) for module in model.modules()}
    others |= {id(old): new for old, new in modules.items()}

    def replaced(value: Any) -> Any:
        if isinstance(value, config_class):
            return copy.deepcopy(value, others)
        if isinstance(value, dict):
            own = copy.copy(value)
            own.update({key: replaced(each) for key, each in value.items()})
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
