"""Removes what would stand between the nodes of a pattern without changing its result."""

import contextlib
import operator
from typing import Any

import torch
from torch.fx import Node

from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite.graph._effects import is_pure, is_random, storages
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._layout import same_kind, same_strides
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    arguments,
    aten,
    calls,
    number,
    operands,
    source,
    value,
)

_OUT_OF_PLACE: dict[Any, Any] = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.sub_.Tensor: aten.sub.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
    aten.div_.Tensor: aten.div.Tensor,
    aten.relu_.default: aten.relu.default,
    aten.silu_.default: aten.silu.default,
    aten.relu6_.default: aten.relu6.default,
    aten.hardtanh_.default: aten.hardtanh.default,
    aten.hardswish_.default: aten.hardswish.default,
    aten.hardsigmoid_.default: aten.hardsigmoid.default,
    aten.leaky_relu_.default: aten.leaky_relu.default,
    aten.dropout_.default: aten.dropout.default,
    aten.masked_fill_.Scalar: aten.masked_fill.Scalar,
    aten.tril_.default: aten.tril.default,
    aten.triu_.default: aten.triu.default,
}


def tidy(graph: Graph) -> None:
    nodes = graph.module.graph.nodes
    sizes: dict[str, Node] = {}
    for node in list(nodes):
        if calls(node, aten._assert_tensor_metadata):
            graph.erase(node)
        elif isinstance(value(node), torch.SymInt):
            # Taken from the first tensor that has it, a size keeps no later tensor alive.
            first = sizes.setdefault(str(value(node)), node)
            if first is not node and is_pure(node):
                node.replace_all_uses_with(first, lambda user: user.op != "output")
        elif _is_identity(graph, node):
            # A graph's outputs stay distinct from each other and from its inputs.
            node.replace_all_uses_with(source(node), lambda user: user.op != "output")
            if not node.users:
                graph.erase(node)
    for node in reversed(nodes):
        if not node.users and is_pure(node) and not is_random(node):
            graph.erase(node)
    for node in list(nodes):
        if node.target in _OUT_OF_PLACE:
            with contextlib.suppress(Declined):  # No pattern takes such a tensor either.
                _stop_writing(graph, node)


def _is_identity(graph: Graph, node: Node) -> bool:
    if calls(node, aten.dropout, aten.dropout_):
        _, probability, is_training = operands(node)
        return not is_training or number(probability) == 0
    if not calls(node, aten.alias, aten.to, aten.type_as, aten.expand, aten.slice, *RESHAPES):
        return False
    before, after = value(source(node)), value(node)
    if arguments(node).get("copy") or graph.modes[node].has_grad < before.requires_grad:
        return False
    return same_kind(before, after) and same_strides(before, after)


def _stop_writing(graph: Graph, node: Node) -> None:
    """Makes `x += y` a plain sum, if nothing else can see that `x` has changed."""
    x: Any = source(node)
    memory = storages(x)
    others = [each for each in node.all_input_nodes if each is not x]
    if any(user.op == "output" for user in x.users):  # It would become the same as the node.
        return
    if graph.modes[node] != graph.modes[x] or storages(*others) & memory:
        return
    # From x back to the node that allocated it, each has no user but the next, or earlier readers.
    owner, user = x, node
    while True:
        earlier = [each for each in owner.users if each is not user and each < node]
        later = [each for each in owner.users if each > node]
        if not all(map(is_pure, earlier)):  # Code that we cannot see may keep an alias.
            return
        # A batch norm writes its statistics, but its result is new.
        is_known = is_pure(owner) or calls(owner, aten.batch_norm)
        if not is_known or storages(*earlier) & memory or (later and owner is not x):
            return
        viewed = [each for each in owner.all_input_nodes if storages(each) & memory]
        if not viewed or owner.target in _OUT_OF_PLACE.values() or _is_own_item(owner):
            break
        if not calls(owner, *RESHAPES):
            return
        owner, user = viewed[0], owner
    graph.make_pure(node, _OUT_OF_PLACE[node.target])


def _is_own_item(node: Node) -> bool:
    """Whether it is one of an op's several results, and all that has its memory."""
    if node.target is not operator.getitem or not is_pure(maker := source(node)):
        return False
    others = [each for each in (*maker.all_input_nodes, *maker.users) if each is not node]
    return not storages(*others) & storages(node)
