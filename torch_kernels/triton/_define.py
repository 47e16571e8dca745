"""Defines the Triton ops, also where Triton is not installed."""

from collections.abc import Callable
from typing import Any

import torch

from torch_kernels.ops.backends import HAS_TRITON, TRITON_IS_INTERPRETED


def triton_op(name: str) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that defines `Kernels::name`, which torch.compile sees inside."""
    # Interpreted kernels cannot be traced.
    is_traceable = HAS_TRITON and not TRITON_IS_INTERPRETED
    define = torch.library.triton_op if is_traceable else torch.library.custom_op
    decorator: Callable[[Callable[..., Any]], Any] = define(f"Kernels::{name}", mutates_args=())
    return decorator
