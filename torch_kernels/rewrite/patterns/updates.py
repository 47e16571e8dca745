"""Running statistics and counters are updated together at the end, not by a launch for each."""

import collections
from typing import Any

from torch import fx
from torch.fx import Node

from torch_kernels._torch_compat import FakeTensor
from torch_kernels.rewrite.graph._effects import storages, written_by
from torch_kernels.rewrite.graph._layout import same_kind
from torch_kernels.rewrite.graph._nodes import aten, is_tensor, needs_gradient, rank, source, value

_LEAST_UPDATES = 4
_LIST_FORMS: dict[Any, Any] = {
    aten.copy_.default: aten._foreach_copy_.default,
    aten.add_.Tensor: aten._foreach_add_.ScalarList,
}


def gather_updates(module: fx.GraphModule) -> None:
    graph, groups = module.graph, collections.defaultdict(list)
    if sum(node.target in _LIST_FORMS for node in graph.nodes) < _LEAST_UPDATES:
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
            with graph.inserting_before(graph.output_node()):
                graph.call_function(
                    _LIST_FORMS[target], tuple([x.args[i] for x in nodes] for i in (0, 1))
                )
            for node in nodes:
                graph.erase_node(node)
    module.recompile()


def _is_small_update(node: Node) -> bool:
    if node.target not in _LIST_FORMS or node.users or node.kwargs or len(node.args) > 2:
        return False
    buffer, new = source(node), node.args[1]
    is_vector = type(value(buffer)) is FakeTensor and rank(buffer) <= 1
    is_trained = any(map(needs_gradient, filter(is_tensor, node.all_input_nodes)))
    if buffer.op != "placeholder" or not is_vector or is_trained:
        return False
    if node.target is aten.add_.Tensor:
        return isinstance(new, int)
    return isinstance(new, Node) and same_kind(value(new), value(buffer))
