"""A model's inputs and outputs: tensors at any depth of containers and objects, such as caches."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from torch_kernels.frontend.explain._report import Difference

Value = TypeVar("Value")

_OPAQUE = (Tensor, nn.Module, type, ModuleType, FunctionType, MethodType)
# Logits may fill most of the GPU, so they are widened a part at a time.
_CHUNK = 2**22


def leaves(value: Any, path: str, parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """What `value` holds, each with the expression that reaches it."""
    if id(value) in parents:
        return
    if isinstance(value, Mapping):
        parts = [(f"[{key!r}]", part) for key, part in value.items()]
    elif isinstance(value, (tuple, list)):
        parts = [(f"[{index}]", part) for index, part in enumerate(value)]
    elif hasattr(value, "__dict__") and not isinstance(value, _OPAQUE):
        parts = [(f".{name}", part) for name, part in vars(value).items()]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):  # With slots.
        parts = [(f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
    else:
        yield path, value
        return
    for step, part in parts:
        yield from leaves(part, path + step, (*parents, id(value)))


def copied(inputs: Value) -> Value:
    """Inputs that a call may write to. deepcopy alone refuses a tensor that has a history."""
    known: dict[int, Any] = {
        id(leaf): leaf.clone() if isinstance(leaf, Tensor) else leaf
        for _, leaf in leaves(inputs, "")
        if isinstance(leaf, _OPAQUE)
    }
    try:
        return copy.deepcopy(inputs, known)
    except TypeError as error:
        raise TypeError(f"explain: the inputs must be copied, and cannot be: {error}") from error


def numbers_in(output: Any) -> dict[str, Tensor]:
    found = {}
    for path, leaf in leaves(output, "output"):
        if isinstance(leaf, Tensor):
            found[path] = leaf.detach()
        elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            found[path] = torch.from_numpy(leaf.copy())
        elif isinstance(leaf, (int, float)):
            found[path] = torch.tensor(float(leaf), dtype=torch.float64, device="cpu")
    return found


def largest_difference(stock: dict[str, Tensor], ours: dict[str, Tensor]) -> Difference | None:
    differences = (_difference(path, stock.get(path), ours.get(path)) for path in stock | ours)
    return max(differences, key=lambda difference: difference.value, default=None)


def _difference(path: str, stock: Tensor | None, ours: Tensor | None) -> Difference:
    if stock is None or ours is None:
        return Difference(math.inf, path, 0.0)
    stock, ours = _dense(stock), _dense(ours)
    if stock.shape != ours.shape:
        return Difference(math.inf, path, 0.0)
    largest = magnitude = 0.0
    wide = torch.complex128 if stock.is_complex() else torch.float64
    device = stock.device if stock.is_cuda else "cpu"  # Others may lack float64.
    for start in range(0, stock.numel(), _CHUNK):
        a, b = (x.view(-1)[start : start + _CHUNK].to(device).to(wide) for x in (stock, ours))
        agree = (a == b) | (a.isnan() & b.isnan())
        gaps = (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(agree, 0)
        largest = max(largest, gaps.max().item())
        magnitude = max(magnitude, a.abs().nan_to_num(0, 0).max().item())
    return Difference(largest, path, magnitude)


def _dense(tensor: Tensor) -> Tensor:
    if hasattr(tensor, "full_tensor"):  # A DTensor.
        tensor = tensor.full_tensor()
    if tensor.is_nested:
        tensor = torch.nested.to_padded_tensor(tensor, 0.0)
    return tensor.to_dense().contiguous()
