"""Tells the backend, while Dynamo traces, of which results the caller reads no padding.

Only the graph that makes a result as the call ends learns of it. What an earlier one returns at a
graph break may yet be read anywhere.
"""

from collections import UserDict
from typing import Any

from torch import Tensor

from torch_kernels._torch_compat import comptime
from torch_kernels.frontend.transformers._models import cached_tensors
from torch_kernels.rewrite._backend import UNSEEN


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


def _mark(tensor: Tensor) -> Tensor:
    comptime(_mark_node)
    return tensor  # Or Dynamo would drop the variable as unused.


def _mark_node(context: Any) -> None:
    context.get_local("tensor").as_proxy().node.meta[UNSEEN] = True
