"""Several linear layers as one op."""

from torch.fx import Node

from torch_kernels.ops.activation import NONE
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    aten,
    both_orders,
    columns_of,
    dtype,
    equal,
    is_tensor,
    ours,
    shape,
    sole_user,
    source,
    value,
)
from torch_kernels.rewrite.patterns.activation import activation_of
from torch_kernels.rewrite.patterns.linear import Layer, layer_of, private_layer

_GROUPS = {2: ours.multi_linear_2, 3: ours.multi_linear_3, 4: ours.multi_linear_4}


def mlp(graph: Graph, node: Node) -> None:
    second = layer_of(node)
    if not second or second.activation != NONE or not (first := private_layer(second.x)):
        return
    if first.activation != NONE and second.x is not second.residual and _is_served(graph, node):
        layers = first.weight, first.bias, second.weight, second.bias
        fused = graph.call(ours.mlp.default, first.x, *layers, second.residual, first.activation)
        graph.replace({node: fused}, absorbed=[second.x])


def gated_mlp(graph: Graph, node: Node) -> None:
    down = layer_of(node)
    if not down or down.activation != NONE:
        return
    if not sole_user(down.x) or not _is_served(graph, node):
        return
    for left, right in both_orders(down.x, aten.mul):
        if is_tensor(left) and is_tensor(right) and equal(shape(left), shape(right)):
            found = _separate_gate(left, right) or _packed_gate(graph, left, right)
            if found is not None:
                gate, up = found
                args = gate.x, gate.weight, up.weight, down.weight, down.residual, gate.activation
                fused = graph.call(ours.gated_mlp.default, *args, gate.bias, up.bias, down.bias)
                graph.replace({node: fused}, absorbed=[left, right])
                return


def multi_linear(graph: Graph, node: Node) -> None:
    """This layer, and the next three that have its input."""
    layer = layer_of(node)
    if not layer or not layer.is_plain or not _is_served(graph, node):
        return
    group = {
        user: other
        for user in sorted(layer.x.users)
        if (other := layer_of(user)) and other.is_plain and other.x is layer.x and user >= node
        if graph.modes[user] == graph.modes[node] and dtype(user) == dtype(node)
    }
    members = list(group)[: max(_GROUPS)]
    if len(members) > 1:
        weights, biases = zip(*((group[n].weight, group[n].bias) for n in members), strict=True)
        fused = graph.call(_GROUPS[len(members)].default, layer.x, *weights, *biases)
        graph.replace(dict(zip(members, graph.unpack(fused), strict=True)))


def _is_served(graph: Graph, node: Node) -> bool:
    return not graph.target.why_unserved("mlp", dtype(node), value(node).device)


def _separate_gate(left: Node, right: Node) -> tuple[Layer, Layer] | None:
    gate, up = private_layer(left), private_layer(right)
    if not gate or not up or gate.x is not up.x or not up.is_plain or left is right:
        return None
    return gate, up


def _packed_gate(graph: Graph, left: Node, right: Node) -> tuple[Layer, Layer] | None:
    """The gate and `up` as the halves of one layer."""
    code = activation_of(left)
    gate, up = columns_of(source(left)) if code else None, columns_of(right)
    if not code or not gate or not up or gate[0] is not up[0] or (gate[2], up[2]) != (1, 1):
        return None
    layer, width = layer_of(gate[0]), shape(right)[-1]
    if not layer or not layer.is_plain:
        return None
    is_gate_first = equal((gate[1], up[1]), (0, width))
    is_up_first = equal((gate[1], up[1]), (width, 0))
    if not equal(shape(gate[0])[-1], 2 * width) or not (is_gate_first or is_up_first):
        return None
    weights, biases = (
        graph.unpack(graph.call(aten.chunk.default, x, 2)) if x else [None, None]
        for x in (layer.weight, layer.bias)
    )
    halves = [Layer(layer.x, *each) for each in zip(weights, biases, strict=True)]  # type: ignore[arg-type]
    return halves[is_up_first]._replace(activation=code), halves[is_gate_first]
