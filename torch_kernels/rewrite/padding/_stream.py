"""A layer that is compiled apart, in a stack of whose last result only some tokens are read.

A layer is closed if it reads none of the others in its own input. Where all are, each may leave
zeros there.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from torch_kernels._torch_compat import tree_leaves
from torch_kernels.rewrite.graph._nodes import source

# In a node's `meta`. The output is traced as `where(wanted[..., None], result, 0)`, which makes an
# input of `wanted`.
STREAM_INPUT, STREAM_OUTPUT = "is_stream_input", "is_stream_output"


class Stream(NamedTuple):
    """Positions among a graph's inputs."""

    input: int
    wanted: int


class _Runs(threading.local):
    count = 0


closed_runs = _Runs()


def run_closed(graph: Callable[..., Any], *args: Any) -> Any:
    closed_runs.count += 1
    return graph(*args)


def take_stream(module: fx.GraphModule) -> tuple[Stream | None, set[int]]:
    """Takes that `where` out of Dynamo's graph. Also returns the positions of the output."""
    graph = module.graph
    outputs = tree_leaves(graph.output_node().args)
    last = next((x for x in outputs if isinstance(x, fx.Node) and STREAM_OUTPUT in x.meta), None)
    if last is None:
        return None, set()
    flags, result = last.all_input_nodes
    wanted = source(flags)
    last.replace_all_uses_with(result)
    for node in last, flags:
        graph.erase_node(node)
    module.recompile()
    inputs = graph.find_nodes(op="placeholder")
    # After a graph break, it is another graph's.
    first = next((index for index, x in enumerate(inputs) if STREAM_INPUT in x.meta), None)
    if first is None:
        return None, set()
    return Stream(first, inputs.index(wanted)), {i for i, x in enumerate(outputs) if x is last}
