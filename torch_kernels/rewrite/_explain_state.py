"""Lets a model be called and leave no trace."""

import contextlib
import random
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, gpus: Sequence[torch.device]) -> Iterator[None]:
    """Restores the random generators, and the modules' attributes and buffers."""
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
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
                stack.callback(module.weight.data.copy_, module.weight.data.clone())
        yield


def random_states(gpus: Sequence[torch.device]) -> Tensor:
    return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])


def _swap_in_clones(tensors: dict[str, Any], clones: dict[int, Tensor]) -> None:
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and not tensor.requires_grad:
            if id(tensor) not in clones:
                clones[id(tensor)] = tensor.clone()
            tensors[name] = clones[id(tensor)]


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)
