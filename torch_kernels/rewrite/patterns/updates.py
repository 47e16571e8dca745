"""Running statistics and counters are updated together at the end, not by a launch for each."""

import collections
from typing import Any

from torch import fx
from torch.fx import Node

from torch_kernels._torch_compat import FakeTensor
from torch_kernels.rewrite.graph._effects import storages, written_by
from torch_kernels.rewrite.graph._layout import same_kind
from torch_kernels.rewrite.graph._nodes import aten, is_tensor, source, value

_LEAST_UPDATES = 4


def gather_updates(module: fx.GraphModule) -> None:
    graph, groups = module.graph, collections.defaultdict(list)
    if (
        sum(node.target in (aten.copy_.default, aten.add_.Tensor) for node in graph.nodes)
        < _LEAST_UPDATES
    ):
        return
    read_later: set[int] = set()
    written_later: set[int] = set()
    for node in reversed(graph.nodes):
        if _is_small_update(node) and not (
            storages(source(node)) & read_later or storages(*node.all_input_nodes) & written_later
        ):
            buffer = value(source(node))
            groups[node.target, buffer.dtype, buffer.device].append(node)
        read_later |= storages(*node.all_input_nodes)
        written_later |= written_by(node)
    for (target, *_), nodes in groups.items():
        if len(nodes) >= _LEAST_UPDATES:
            op: Any = (
                aten._foreach_copy_.default
                if target is aten.copy_.default
                else aten._foreach_add_.ScalarList
            )
            with graph.inserting_before(graph.output_node()):
                graph.call_function(op, tuple([x.args[i] for x in nodes] for i in (0, 1)))
            for node in nodes:
                graph.erase_node(node)
    module.recompile()


def _is_small_update(node: Node) -> bool:
    if node.target not in (aten.copy_.default, aten.add_.Tensor) or node.users or node.kwargs:
        return False
    buffer, new = source(node), node.args[1]
    if (
        buffer.op != "placeholder"
        or type(value(buffer)) is not FakeTensor
        or value(buffer).dim() > 1
    ):
        return False
    if len(node.args) > 2 or any(
        value(x).requires_grad for x in node.all_input_nodes if is_tensor(x)
    ):
        return False
    if node.target is aten.add_.Tensor:
        return isinstance(new, int)
    return isinstance(new, Node) and same_kind(value(new), value(buffer))
