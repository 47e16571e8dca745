"""TORCH_KERNELS_LOG for the ops whose kernels are written in Python, in the core's format."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch

ENABLED = os.environ.get("TORCH_KERNELS_LOG", "") not in ("", "0")

_printed: set[str] = set()


def log_call(op: Any, args: Sequence[Any], outcome: str) -> None:
    """Prints what a call of `op` ran, once per distinct problem."""
    named = zip(op._schema.arguments, args, strict=False)
    text = ", ".join(f"{name.name}={_show(value)}" for name, value in named if value is not None)
    line = f"[torch_kernels] {op.name().removeprefix('Kernels::')}({text}) -> {outcome}\n"
    if line not in _printed:
        _printed.add(line)
        sys.stderr.write(line)


def _show(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return str(value).removeprefix("torch.")
    strides = "" if value.is_contiguous() else f" strides {list(value.stride())}"
    return f"{_show(value.dtype)}{list(value.shape)}{strides}"
