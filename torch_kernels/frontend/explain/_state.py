"""Lets a model be called and leave no trace."""

import contextlib
import random
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_kernels.frontend.optimize._optimize import ATTRIBUTES

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)

# Of each module, those of its attributes that `optimize` may change.
Entries = dict[nn.Module, dict[str, Any]]


def entries_of(model: nn.Module) -> Entries:
    return {module: _entries(module) for module in model.modules()}


@contextlib.contextmanager
def with_entries(entries: Entries) -> Iterator[None]:
    """Until the block ends, the modules have those. Then they have what they had."""
    before = {module: _entries(module) for module in entries}
    try:
        _set_entries(entries)
        yield
    finally:
        _set_entries(before)


def _entries(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name in ATTRIBUTES}


def _set_entries(entries: Entries) -> None:
    for module, attributes in entries.items():
        for name in _entries(module).keys() - attributes.keys():
            del vars(module)[name]
        vars(module).update(attributes)


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, gpus: Sequence[torch.device]) -> Iterator[None]:
    """Restores the random generators, and the modules' attributes, buffers and parameters."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        clones: dict[int, Tensor] = {}
        for module in model.modules():
            attributes = vars(module)
            # FSDP swaps the parameters itself, and keeps track of that.
            owned = [value for name, value in attributes.items() if name != "_parameters"]
            for container in (attributes, *owned):
                if type(container) in _CONTAINERS:
                    stack.callback(_refill, container, container.copy())
            # Writing the old values back would invalidate a backward pass that has saved them.
            for tensors in (attributes, module._buffers):
                _swap_in_clones(tensors, clones)
        for parameter in model.parameters():
            data = parameter.data
            if type(data) is Tensor and data.layout == torch.strided and not data.is_meta:
                # Kept on the host, since the weights may fill most of the GPU.
                stack.callback(_restore, parameter, data, data.to("cpu", copy=True))
        yield


def random_states(gpus: Sequence[torch.device]) -> Tensor:
    return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])


def _swap_in_clones(tensors: dict[str, Any], clones: dict[int, Tensor]) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and not tensor.requires_grad:
            if id(tensor) not in clones:
                clones[id(tensor)] = tensor.clone()
            tensors[name] = clones[id(tensor)]


def _restore(parameter: nn.Parameter, data: Tensor, values: Tensor) -> None:
    if not parameter.is_set_to(data):
        parameter.data = data
    if not torch.equal(data.cpu(), values):
        data.copy_(values)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)
