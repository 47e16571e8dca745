"""Opens a graph's checkpoints for an edit that spans them, and closes them again."""

import itertools
import operator
from typing import Any

from torch import fx, nn
from torch.fx import Node
from torch.fx.node import map_arg

from torch_kernels.rewrite.graph._effects import bodies_of
from torch_kernels.rewrite.graph._nodes import value

# In a node's `meta`: the call of the checkpoint that holds it.
REGION = "region"
CHECKPOINTS = "tag_activation_checkpoint", "wrap_activation_checkpoint"


def opened(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that has the nodes of the checkpoints in the place of their calls."""
    graph = fx.Graph()
    copies: dict[Node, Any] = {}
    for node in module.graph.nodes:
        if body := _body(node):
            inputs = map_arg(node.args[1:], copies.__getitem__)
            inner: Any = dict(zip(body.find_nodes(op="placeholder"), inputs, strict=True))
            results: Any = graph.graph_copy(body, inner)
            for original, copy in inner.items():
                if original.op != "placeholder":
                    copy.meta[REGION] = node
            copies |= {user: results[user.args[1]] for user in node.users}
        elif node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if hasattr(node, "_dynamo_source"):
                copies[node]._dynamo_source = node._dynamo_source
    return fx.GraphModule(module, graph)


def close(copy: fx.GraphModule, module: fx.GraphModule) -> None:
    """Gives `module` the graph of its edited `copy`."""
    graph = copy.graph
    runs = itertools.groupby(list(graph.nodes), lambda node: node.meta.pop(REGION, None))
    for index, (call, run) in enumerate(runs):
        nodes = list(run)
        if call is not None:
            name = f"checkpoint_body_{index}"
            module.add_submodule(name, _outline(nodes, call, name))
    module.graph = graph
    module.delete_all_unused_submodules()


def _body(node: Node) -> fx.Graph | None:
    if getattr(node.target, "__name__", "") not in CHECKPOINTS:
        return None
    (body,) = bodies_of(node)
    is_plain = "_checkpoint_context_fn" not in body.meta and not body.graph.find_nodes(
        op="get_attr"
    )
    is_unpacked = all(user.target is operator.getitem for user in node.users)
    return body.graph if is_plain and is_unpacked else None


def _outline(nodes: list[Node], call: Node, name: str) -> fx.GraphModule:
    graph, body, inside = nodes[0].graph, fx.Graph(), set(nodes)
    inputs = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    results = [node for node in nodes if not inside.issuperset(node.users)]
    copies = {x: body.placeholder(x.name) for x in inputs}
    for x, copy in copies.items():
        copy.meta["example_value"] = value(x)
    for node in nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output(tuple(copies[node] for node in results))

    with graph.inserting_before(nodes[0]):
        args = graph.create_node("get_attr", name), *inputs
        new = graph.create_node(call.op, call.target, args, call.kwargs)
        new.meta = call.meta | {"example_value": tuple(map(value, results))}
        for index, node in enumerate(results):
            item = graph.call_function(operator.getitem, (new, index))
            item.meta["example_value"] = value(node)
            node.replace_all_uses_with(item, lambda user: user not in inside)
    for node in reversed(nodes):
        graph.erase_node(node)
    return fx.GraphModule(nn.Module(), body)
