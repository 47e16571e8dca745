"""Opens up PyTorch's functions that Dynamo keeps as one call, although they hold whole layers."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.nn.attention import sdpa_kernel

from torch_kernels._torch_compat import FakeTensor, enable_python_dispatcher
from torch_kernels.rewrite.graph._effects import Mode, bodies_of, modes_of
from torch_kernels.rewrite.graph._nodes import value

_COMPOSITES = (F.multi_head_attention_forward,)
_PLAIN_VALUES = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool)


def inline_composites(module: fx.GraphModule, mode: Mode) -> None:
    """In place, subgraphs included. `mode` is that of the graph's start."""
    for node, node_mode in modes_of(module.graph, mode).items():
        for body in bodies_of(node):
            inline_composites(body, node_mode)
        if node.target in _COMPOSITES and _is_traceable(node):
            with (
                value(node.all_input_nodes[0]).fake_mode,
                enable_python_dispatcher(),
                torch.set_grad_enabled(node_mode.has_grad),
                node_mode.autocasting(),
                sdpa_kernel(list(node_mode.sdpa_backends)),
            ):
                _splice(node, _trace(node))


def _is_traceable(node: Node) -> bool:
    is_unpacked = all(user.target is operator.getitem for user in node.users)
    return is_unpacked and all(type(value(x)) in _PLAIN_VALUES for x in node.all_input_nodes)


def _trace(node: Node) -> fx.Graph:
    """It takes each input once, because the function asks whether `query is key`."""
    function: Any = node.target

    def call(*values: Any) -> Any:
        given = dict(zip(node.all_input_nodes, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        return function(*args, **kwargs)

    return make_fx(call, pre_dispatch=True)(*map(value, node.all_input_nodes)).graph


def _splice(node: Node, body: fx.Graph) -> None:
    graph = node.graph
    copies = dict(zip(body.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    for each in body.nodes:
        if each.op == "call_function":
            with graph.inserting_before(node):
                copy = copies[each] = graph.node_copy(each, copies.__getitem__)
            # The trace's own values neither share storage nor require gradients.
            args, kwargs = map_arg((copy.args, copy.kwargs), value)
            copy.meta = node.meta | {"example_value": each.target(*args, **kwargs)}

    results: Any = map_arg(body.output_node().args[0], copies.__getitem__)
    for user in list(node.users):
        if user.users:
            result = results[user.args[1]]
            # The values of later views share the storage of this one.
            result.meta["example_value"] = value(user)
            user.replace_all_uses_with(result)
        graph.erase_node(user)
    graph.erase_node(node)
