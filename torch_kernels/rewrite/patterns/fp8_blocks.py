"""Under `precision="fp8"`, large layers run in blocks of FP8, in training and in inference.

The pass only marks them. They are lowered after the padding has been taken out, which sees that
they treat tokens apart only while they are ordinary layers.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_true

from torch_kernels.ops._core._operands import typical
from torch_kernels.ops.activation import NONE
from torch_kernels.ops.fp8._blocks import BLOCK
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite._target import HALVES, Target
from torch_kernels.rewrite.graph._graph import IN_FP8, Graph
from torch_kernels.rewrite.graph._nodes import (
    arguments,
    aten,
    calls,
    dtype,
    equal,
    operands,
    ours,
    rank,
    shape,
    source,
    value,
)
from torch_kernels.rewrite.patterns import fp8
from torch_kernels.rewrite.patterns.linear import check_unquantised, layer_of, stock_layer

_GROUPS = ours.multi_linear_2, ours.multi_linear_3, ours.multi_linear_4
_NORMS = ours.layer_norm, ours.rms_norm, ours.add_layer_norm, ours.add_rms_norm
_WIDEST_NORM = 16384
_MOST_EXPERTS = 1024

# The products save time in proportion to M * N * K, and rounding costs it for each matrix. They
# break even where 1 / M + 1 / N + 1 / K is about the inverse of these.
_BREAK_EVEN, _BREAK_EVEN_OF_EXPERTS = 400, 800


class _Layers(NamedTuple):
    """With an activation they are an MLP, and otherwise they all read x."""

    weights: Sequence[Node]
    biases: Sequence[Node | None]
    activation: int | None = None


def large_layer(graph: Graph, node: Node) -> None:
    """Leaves a large layer for `mark`, and in inference rounds any other by rows."""
    if graph.precision != "fp8":
        return
    own = layer_of(node)
    if (found := (node, own) if own else stock_layer(graph, node)) is None:
        return
    result, layer = found
    try:
        readers = (x for x in source(node).users if calls(x, aten.linear, ours.linear))
        siblings = [x.args[1] for x in readers if x is not node and rank(x.args[1]) == 2]  # type: ignore[arg-type]
        _require_worth(graph, node, layer.x, [layer.weight], siblings)  # type: ignore[arg-type]
    except Declined:
        if not fp8.may_train(graph):
            fp8.quantised_layer(graph, node, result, layer)
        elif graph.target.why_unserved("linear", dtype(node), value(node).device):
            raise  # Otherwise `mark` will say why.
        return
    if not own and graph.target.why_unserved("linear", dtype(node), value(node).device):
        graph.replace({result: graph.call(ours.linear.default, *layer[:3])})


def mark(graph: Graph, node: Node) -> None:
    if graph.precision != "fp8" or graph.target is Target.DECODE:
        return
    if calls(node, ours.moe):
        (x, experts), weights = operands(node)[:2], list(operands(node)[3:5])
        count, _, features = shape(weights[0])
        fp8.require_kernel(graph, node, is_asked=True)
        if dtype(node) not in HALVES or not 0 < count <= _MOST_EXPERTS:
            raise Declined("the kernel takes up to 1024 experts in float16 or bfloat16")
        _require_plain(weights)
        least = _least_rows(features, shape(weights[1])[2], _BREAK_EVEN_OF_EXPERTS)
        _require_rows(math.prod(shape(experts)), least * typical(count))
    elif layers := _layers_of(node):
        x, weights = source(node), list(layers.weights)
        if layers.activation is None:
            weights = list(filter(_is_wide, weights)) or weights
            _require_worth(
                graph, next(iter(node.users)) if calls(node, *_GROUPS) else node, x, weights
            )
        else:
            _require_plain(weights)
            _require_worth(graph, node, x, weights[:-1])
    else:
        return
    node.meta[IN_FP8] = True


def is_read_in_blocks(graph: Graph, x: Node) -> bool:
    """Whether only large layers read it, so that a norm that makes it can round it for them."""
    weights: list[Node] = []
    for user in x.users:
        if graph.precision != "fp8" or not (layers := _layers_of(user)) or source(user) is not x:
            return False
        weights += layers.weights if layers.activation is None else layers.weights[:-1]
    try:
        _require_worth(graph, next(iter(x.users)), x, weights)
    except Declined:
        return False
    return True


def lower(module: fx.GraphModule) -> None:
    """Puts the ops on blocks in the place of the marked ones."""
    # Copies of every layer's gathered weights would undo FSDP's sharding.
    sources = (
        getattr(x, "_dynamo_source", None) for x in module.graph.find_nodes(op="placeholder")
    )
    keeps_weights = not any(x is not None and _is_fsdp(x) for x in sources)
    for each in [x for x in module.modules() if isinstance(x, fx.GraphModule)]:
        for node in [x for x in each.graph.nodes if x.meta.get(IN_FP8)]:
            with each.graph.inserting_before(node):
                if calls(node, ours.moe):
                    args = dtype(node), keeps_weights, *operands(node)
                    node.target, node.args, node.kwargs = ours._fp8_moe.default, args, {}
                elif layers := _layers_of(node):
                    _lower_layers(node, layers, keeps_weights)
        each.recompile()


def _is_fsdp(origin: Any) -> bool:
    kind = origin.guard_source  # A method before torch 2.11.
    return bool((kind() if callable(kind) else kind).is_fsdp_module())


def _layers_of(node: Node) -> _Layers | None:
    if layer := layer_of(node):
        return _Layers([layer.weight], [layer.bias])
    if calls(node, *_GROUPS):
        parameters = operands(node)[1:]
        return _Layers(parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :])
    if not calls(node, ours.mlp, ours.gated_mlp):
        return None
    given = arguments(node)
    weights, biases = ([given[name] for name in given if name[0] == x] for x in "wb")
    return _Layers(weights, biases, given["activation"])


def _is_wide(weight: Node) -> bool:
    """An adapter and a router are not, and stay as they are beside the layers that are."""
    return typical(shape(weight)[0]) > BLOCK


def _require_worth(
    graph: Graph, node: Node, x: Node, weights: Sequence[Node], siblings: Sequence[Node] = ()
) -> None:
    if not graph.target.may_train or not all(map(_is_wide, weights)):
        raise Declined("it is too small to gain from FP8")
    fp8.require_kernel(graph, node, is_asked=True)
    _require_plain(weights)
    fp8.require_not_head(node)
    outputs = sum(shape(each)[0] for each in (*weights, *filter(_is_wide, siblings)))
    _require_rows(math.prod(shape(x)[:-1]), _least_rows(shape(x)[-1], outputs, _BREAK_EVEN))


def _require_plain(weights: Sequence[Node]) -> None:
    for weight in weights:
        check_unquantised(weight)
        if hasattr(value(weight), "placements"):
            raise Declined("its weight is sharded")
        if any(typical(size) % 8 for size in shape(weight)[-2:]):
            raise Declined("FP8 needs features in multiples of 8")


def _least_rows(inputs: int, outputs: int, break_even: int) -> int:
    spare = 1 / break_even - sum(1 / max(typical(each), 1) for each in (inputs, outputs))
    if spare <= 0:
        raise Declined("it is too small to gain from FP8")
    return math.ceil(1 / spare)


def _require_rows(rows: int, least: int) -> None:
    if not guard_or_true(rows >= least):
        raise Declined("it has too few tokens to gain from FP8")


def _lower_layers(node: Node, layers: _Layers, keeps_weights: bool) -> None:
    graph, given, x = node.graph, arguments(node), source(node)

    def call(op: Any, *args: Any, like: Node | None = None) -> Node:
        new = graph.call_function(op, args)
        new.meta = dict((like or node).meta)
        for key in IN_FP8, *["val", "example_value"] * (like is None):
            new.meta.pop(key, None)
        return new

    is_group = calls(node, *_GROUPS)
    results: dict[Any, Node] = {y.args[1]: y for y in node.users} if is_group else {0: node}
    narrow = [i for i, each in enumerate(layers.weights) if is_group and not _is_wide(each)]
    wide = [i for i in range(len(layers.weights)) if i not in narrow]
    out_dtype = (value(node)[0] if is_group else value(node)).dtype
    activation = given["activation"] if calls(node, ours.linear) else NONE

    weights, biases = [layers.weights[i] for i in wide], [layers.biases[i] for i in wide]
    readers = weights if layers.activation is None else weights[:-1]
    copies: list[Node] = []
    if not narrow and x is not given.get("residual"):
        x, *copies = _lower_norm(x, any(value(each).requires_grad for each in readers))
    residual = arguments(node).get("residual")  # It may be that norm's sum.
    args = x, copies, weights, biases, None if activation else residual, out_dtype, keeps_weights
    outputs = call(ours._fp8_layers.default, *args, layers.activation)
    for index, old in results.items():
        if index in narrow:
            new = call(
                ours.linear.default, x, layers.weights[index], layers.biases[index], like=old
            )
        else:
            new = call(operator.getitem, outputs, wide.index(index), like=old)
        if activation:
            new = call(ours._activate.default, new, activation, like=old)
            new = new if residual is None else call(aten.add.Tensor, new, residual, like=old)
        old.replace_all_uses_with(new)
    for old in [*node.users, node]:
        graph.erase_node(old)


def _lower_norm(result: Node, is_for_training: bool) -> list[Node]:
    """The layer's input; or, if that is a norm with no other reader, a stand-in and two copies."""
    is_item = calls(result, operator.getitem) and result.args[1] == 0
    norm = source(result) if is_item else result
    if not calls(norm, *_NORMS) or len(result.users) > 1:
        return [result]
    given = arguments(norm)
    x, residual = given["x"], given.get("residual")
    is_broadcast = residual is not None and not equal(shape(residual), shape(x))
    if given["dims"] != 1 or is_broadcast or typical(shape(x)[-1]) > _WIDEST_NORM:
        return [result]
    args = x, residual, given["weight"], given.get("bias"), given["eps"]
    graph = norm.graph
    with graph.inserting_before(norm):
        fused = graph.call_function(
            ours._fp8_norm.default,
            (*args, given["weight_offset"], "bias" in given, is_for_training),
        )
        items = [graph.call_function(operator.getitem, (fused, i)) for i in range(3 + is_item)]
    for old in list(norm.users) if is_item else [norm]:
        new = items[0 if old is result else 3]
        new.meta = {} if old is result else old.meta
        old.replace_all_uses_with(new)
        graph.erase_node(old)
    if is_item:
        graph.erase_node(norm)
    return items[:3]
