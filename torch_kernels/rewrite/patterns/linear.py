"""Linear layers, with their bias, activation and residual."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_kernels.ops.activation import NONE
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite._target import FLOATS, Target
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    arguments,
    aten,
    before_widening,
    both_orders,
    broadcasts,
    calls,
    dtype,
    equal,
    is_fusable,
    is_tensor,
    needs_gradient,
    operands,
    ours,
    rank,
    scaled,
    shape,
    sole_user,
    source,
)
from torch_kernels.rewrite.patterns.activation import activation_of

_DEQUANTISATION_STEPS = 6
_FAKE_QUANTISERS = ("fake_quantize", "fused_moving_avg_obs", "dequantize", "aten.round")


class Layer(NamedTuple):
    """The arguments of our op `linear`."""

    x: Node
    weight: Node
    bias: Node | None = None
    residual: Node | None = None
    activation: int = NONE

    @property
    def is_plain(self) -> bool:
        return self.residual is None and self.activation == NONE


def layer_of(arg: Any) -> Layer | None:
    """For a call of our `linear` with a matrix, and with a bias per column or none."""
    if not calls(arg, ours.linear):
        return None
    layer = Layer(*operands(arg))
    has_simple_bias = layer.bias is None or equal(shape(layer.bias), shape(layer.weight)[:1])
    return layer if rank(layer.weight) == 2 and has_simple_bias else None


def private_layer(arg: Any) -> Layer | None:
    """As `layer_of`, if the result has one user and no residual, so that more can be fused."""
    layer = layer_of(arg)
    return layer if layer and layer.residual is None and sole_user(arg) else None


def stock_layer(graph: Graph, node: Node) -> tuple[Node, Layer] | None:
    """`F.linear`, `x @ matrix` and `addmm`, also on rows that are flattened just for it.

    The node that has the layer's result comes first.
    """
    if calls(node, aten.linear):
        x, matrix, bias = operands(node)
    elif calls(node, aten.matmul, aten.mm) and len(operands(node)) == 2:
        (x, matrix), bias = operands(node), None
    elif node.target is aten.addmm.default and operands(node)[3:] == (1, 1):
        bias, x, matrix = operands(node)[:3]
    else:
        return None
    if rank(matrix) != 2 or not dtype(node).is_floating_point:
        return None

    result, user = node, sole_user(node)
    is_reshaped = calls(x, *RESHAPES) and user is not None and calls(user, *RESHAPES)
    if is_reshaped and user and (bias is None or rank(bias) == 1):
        rows = shape(source(x))[:-1]
        if equal(shape(source(x)), (*rows, shape(x)[-1])) and equal(shape(user)[:-1], rows):
            x, result = source(x), user
    weight = matrix if calls(node, aten.linear) else _transposed(graph, matrix)
    if dtype(before_widening(x)) == dtype(node):
        x = before_widening(x)
    return result, Layer(x, weight, bias)


def product(graph: Graph, node: Node) -> None:
    if found := stock_layer(graph, node):
        result, layer = found
        graph.require("linear", node)
        check_unquantised(layer.weight)
        graph.replace({result: graph.call(ours.linear.default, *layer[:3])})


def outer_product(graph: Graph, node: Node) -> None:
    """Rotary angles are made so. As a plain product they fuse, and need no cuBLAS workspace."""
    if node.target is not aten.matmul.default or not graph.target.has_inductor:
        return
    a, b = operands(node)
    if min(rank(a), rank(b)) > 2 and equal(shape(a)[-1], 1) and dtype(a) == dtype(b) == dtype(node):
        graph.replace({node: graph.call(aten.mul.Tensor, a, b)})


def bias(graph: Graph, node: Node) -> None:
    """A vector that is added to a product."""
    for left, vector in both_orders(node, aten.add):
        layer = private_layer(left)
        if not layer or not layer.is_plain or layer.bias is not None or not is_tensor(vector):
            continue
        if equal(shape(vector), shape(left)[-1:]) and dtype(vector) == dtype(left):
            graph.replace({node: graph.call(ours.linear.default, *layer._replace(bias=vector))})
            return


def activation(graph: Graph, node: Node) -> None:
    code = activation_of(node)
    if code is not None and (layer := private_layer(source(node))) and layer.is_plain:
        graph.require("linear", node)
        graph.replace({node: graph.call(ours.linear.default, *layer._replace(activation=code))})


def dequantized(graph: Graph, node: Node) -> None:
    """Outside PyTorch, float32 has no kernel for stored weights, but cuBLASLt for plain ones."""
    if graph.target is not Target.EXPORT or not calls(node, ours.quantized_linear):
        return
    x, *stored, bias, residual, offsets, code = operands(node)
    if dtype(x) == torch.float32 and offsets is None:
        weight = graph.call(ours.dequantize.default, *stored, torch.float32)
        graph.replace({node: graph.call(ours.linear.default, x, weight, bias, residual, code)})


def quantized_activation(graph: Graph, node: Node) -> None:
    code = activation_of(node)
    if code is None or not calls(source(node), ours.quantized_linear) or needs_gradient(node):
        return
    given = arguments(source(node))
    if sole_user(source(node)) and given["activation"] == NONE and given["residual"] is None:
        fused = graph.call(ours.quantized_linear.default, *(given | {"activation": code}).values())
        graph.replace({node: fused})


def scaled_update(graph: Graph, node: Node) -> None:
    """`base + scale * layer(x)`, as in LoRA. Neither pass then scales a tensor of that width."""
    for base, update in both_orders(node, aten.add):
        if not is_tensor(base) or not is_tensor(update) or not sole_user(update):
            continue
        found = scaled(update) if any(map(private_layer, update.all_input_nodes)) else None
        if found is None or not (layer := private_layer(found[0])):
            continue
        if layer.is_plain and layer.bias is None and _is_addend(base, found[0]):
            matrix = _transposed(graph, layer.weight)
            graph.replace({node: graph.call(ours.gemm.default, layer.x, matrix, base, found[1])})
            return


def residual(graph: Graph, node: Node) -> None:
    """A tensor that is added to the result of `linear` or of an MLP."""
    found = product_and_residual(node)
    if found is None or (graph.target.has_inductor and _is_better_fused_later(node, found[1])):
        return
    given = arguments(found[0]) | {"residual": found[1]}
    graph.replace({node: graph.call(found[0].target, *given.values())})


def product_and_residual(total: Node) -> tuple[Node, Node] | None:
    """The terms of a sum, if the first is an op that can add the second."""
    pairs = [pair for pair in both_orders(total, aten.add) if all(map(is_tensor, pair))]
    # The later product first: the other one may share its input with more layers.
    for left, addend in sorted(pairs, reverse=True):
        kinds = ours.linear, ours.mlp, ours.gated_mlp, ours.quantized_linear
        if not calls(left, *kinds) or not sole_user(left) or not _is_addend(addend, left):
            continue
        if arguments(left)["residual"] is None and arguments(left).get("offsets") is None:
            return left, addend
    return None


def check_unquantised(weight: Node) -> None:
    matrix = source(weight) if calls(weight, aten.t) else weight
    if _is_dequantised(matrix, _DEQUANTISATION_STEPS):
        raise Declined("its weight is quantised")


def _is_addend(addend: Node, product: Node) -> bool:
    fits = addend is not product and broadcasts(shape(addend), shape(product))
    return fits and dtype(addend) == dtype(product)


def _is_better_fused_later(total: Node, addend: Node) -> bool:
    if is_fusable(addend) and sole_user(addend):
        return True  # Inductor would never store the addend.
    # The backward pass of add + norm also adds the gradient that bypasses the norm.
    is_normalised = any(calls(user, ours.layer_norm, ours.rms_norm) for user in total.users)
    return is_normalised and needs_gradient(total) and len(total.users) > 1


def _transposed(graph: Graph, matrix: Node) -> Node:
    if calls(matrix, aten.t, aten.mT, aten.numpy_T):
        return source(matrix)
    if calls(matrix, aten.transpose) and (operands(matrix)[1] - operands(matrix)[2]) % 2:
        return source(matrix)
    return graph.call(aten.t.default, matrix)


def _is_dequantised(node: Node, steps: int) -> bool:
    """Whether a weight is computed from integers or 8-bit floats, or is rounded to them."""
    if dtype(node) not in FLOATS or any(name in str(node.target) for name in _FAKE_QUANTISERS):
        return True
    if steps == 0 or calls(node, aten.embedding, aten.index, aten.index_select, aten.where):
        return False
    return any(_is_dequantised(each, steps - 1) for each in node.all_input_nodes if is_tensor(each))
