"""Tells the backend, while Dynamo traces, of which results the caller reads no padding.

Only the graph that makes a result as the call ends learns of it. What an earlier one returns at a
graph break may yet be read anywhere.
"""

from collections import UserDict
from typing import Any

import torch
from torch import Tensor

from torch_kernels._torch_compat import comptime
from torch_kernels.frontend.transformers._models import cached_tensors
from torch_kernels.rewrite._backend import UNSEEN
from torch_kernels.rewrite.padding._stream import STREAM_INPUT, STREAM_OUTPUT


def mark_unseen(output: Any, *, only_caches: bool) -> None:
    """A cache is read under the same mask that it was made with."""
    if isinstance(output, Tensor):
        if not only_caches:
            _mark(output)
    elif isinstance(output, UserDict):
        mark_unseen(output.data, only_caches=only_caches)
    elif isinstance(output, (dict, list, tuple)):
        for item in output.values() if isinstance(output, dict) else output:
            mark_unseen(item, only_caches=only_caches)
    else:
        for tensor in cached_tensors(output):
            _mark(tensor)


def mark_stream_input(hidden: Tensor) -> None:
    _mark(hidden, STREAM_INPUT)


def with_stream_mark(output: Any, wanted: Tensor) -> Any:
    """The backend takes these nodes out again."""
    if not isinstance(output, Tensor) or output.dim() != 3 or output.shape[:2] != wanted.shape:
        return output
    return _mark(torch.where(wanted.unsqueeze(2), output, 0), STREAM_OUTPUT)[0]


def _mark(tensor: Tensor, key: str = UNSEEN) -> tuple[Tensor, str]:
    comptime(_mark_node)
    return tensor, key  # Or Dynamo would drop the variables as unused.


def _mark_node(context: Any) -> None:
    key = context.get_local("key").as_python_constant()
    context.get_local("tensor").as_proxy().node.meta[key] = True
