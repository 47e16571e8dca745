"""Experts sort the tokens, and yet treat each on its own. For the stage they become one node."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.fx.node import map_arg

from torch_kernels._torch_compat import OpOverload
from torch_kernels.rewrite.graph._effects import Mode, is_pure, modes_of
from torch_kernels.rewrite.graph._nodes import (
    arguments,
    aten,
    calls,
    dtype,
    equal,
    is_tensor,
    op_of,
    operands,
    ours,
    rank,
    shape,
    source,
)
from torch_kernels.rewrite.padding._builder import Builder
from torch_kernels.rewrite.padding._independence import labelled
from torch_kernels.rewrite.padding._layouts import NotPerToken

_library = torch.library.Library("torch_kernels", "FRAGMENT")
_library.define(
    "experts(Tensor[] rows, Tensor[] weights, int[] features, ScalarType dtype, int body) -> Tensor"
)
torch.library.register_fake(
    "torch_kernels::experts",
    lambda rows, _, features, dtype, body: rows[0].new_empty(
        rows[0].shape[0], *features, dtype=dtype
    ),
    lib=_library,
)
# The first of `rows` has each token's choices in a row. The result has a row for each choice, and
# so have the others of `rows`, or else one for each token.
experts = torch.ops.torch_kernels.experts.default

_LOOKUPS = aten.index, aten._unsafe_index, aten.index_select


def fold_experts(graph: fx.Graph) -> list[fx.GraphModule]:
    """Returns the bodies of the new nodes."""
    bodies: list[fx.GraphModule] = []
    sorts = [node for node in graph.nodes if calls(node, aten.sort) and rank(source(node)) == 1]
    modes = modes_of(graph, Mode.current()) if sorts else {}
    for sort in sorts:
        try:
            region = _Region(sort)
        except NotPerToken:
            continue
        if len({modes[node] for node in region.nodes}) == 1:
            bodies.append(region.fold(len(bodies)))
    return bodies


def unfold_experts(builder: Builder, bodies: list[fx.GraphModule]) -> None:
    graph = builder.graph.module.graph
    for node in graph.find_nodes(op="call_function", target=experts):
        rows, weights, *_, body = operands(node)
        with builder.before(node, node):
            node.replace_all_uses_with(builder.trace(bodies[body].forward, *rows, *weights))
        graph.erase_node(node)


class _Region:
    """From a sort of the choices to the node that undoes it. Raises unless all between is known."""

    def __init__(self, sort: Node) -> None:
        items: Any = {user.args[1]: user for user in sort.users if user.target is operator.getitem}
        if len(items) != len(sort.users) or len(items) != 2 or arguments(sort)["descending"]:
            raise NotPerToken
        self._order: Node = items[1]
        self._rows = [source(sort)]
        # What each node holds: sorted choices, their tokens, the groups' sizes or ends, and so on.
        self._kinds: dict[Node, str] = {sort: "sort", items[0]: "choices", self._order: "order"}
        node = sort
        while self._kinds.get(node) != "result":
            if (node := node.next).op == "output":
                raise NotPerToken
            if node in self._kinds:
                continue
            if not self._kinds.keys().isdisjoint(node.all_input_nodes):
                self._kinds[node] = self._kind_of(node)
            elif not is_pure(node):
                raise NotPerToken
        self.nodes = sorted(self._kinds)
        if any(user not in self._kinds for x in self.nodes[:-1] for user in x.users):
            raise NotPerToken

    def fold(self, number: int) -> fx.GraphModule:
        *inner, last = self.nodes
        steps = [x for x in inner if self._kinds[x] not in ("empty", "inverse", "scatter")]
        given = dict.fromkeys(x for node in steps for x in node.all_input_nodes)
        weights = [x for x in given if x not in self._kinds and x not in self._rows]
        sorted_result = source(last) if calls(last, *_LOOKUPS) else operands(last)[3]
        body = fx.Graph()
        copies = {x: body.placeholder(x.name) for x in (*self._rows, *weights)}
        for node in steps:
            copies[node] = body.node_copy(node, copies.__getitem__)
        body.output(body.call_function(_unsorted, (copies[sorted_result], copies[self._order])))
        with last.graph.inserting_before(last):
            args = self._rows, weights, shape(last)[1:], dtype(last), number
            folded = last.graph.call_function(experts, args)
        folded.meta = last.meta
        last.replace_all_uses_with(folded)
        for node in reversed(self.nodes):
            last.graph.erase_node(node)
        return fx.GraphModule(nn.Module(), body)

    def _kind_of(self, node: Node) -> str:
        if calls(node, *_LOOKUPS):
            return self._looked_up(node)
        if calls(node, aten.empty_like, torch.empty_like):
            return "empty"
        given = operands(node) if isinstance(node.target, OpOverload) else node.args
        args: Any = map_arg(given, lambda x: self._kinds.get(x, x))
        match getattr(op_of(node), "__name__", None), *args:
            case "floor_divide", "order", int():
                return "tokens"
            case "clamp_", "choices", None, int():
                return "choices"
            case "to", "choices", torch.float32 | torch.int32, *_:
                return "choices"
            case "histc", "choices", _, 0, int(last) if last > 0:
                return "sizes"
            case "cumsum", "sizes", *_:
                return "ends"
            case "sum", "rows", [0], False, _ if self._is_comparison(source(node)):
                return "ends"
            case "setitem", "empty", "order", Node() as places if _is_range(places):
                self._kinds[source(node)] = "inverse"
                return "scatter"
            case "index_put_", "empty", ["order"], Node() as places, False if _is_range(places):
                return "inverse"
            case "scatter", "order", 0, "order", Node() as places if _is_range(places):
                return "inverse"
            case "index_copy_", "empty", 0, "order", "rows":
                return "result"
        if self._is_grouped_product(node) or self._is_by_row(node):
            return "rows"
        raise NotPerToken

    def _is_comparison(self, node: Node) -> bool:
        """`choices[:, None] <= arange(experts)`"""
        if not calls(node, aten.le) or not calls(source(node), aten.unsqueeze):
            return False
        return self._kinds[source(source(node))] == "choices" and _is_range(node.args[1])

    def _looked_up(self, node: Node) -> str:
        x, *rest = operands(node)
        is_first = rest[0] == 0 if calls(node, aten.index_select) else len(rest[0]) == 1
        index = rest[1] if calls(node, aten.index_select) else rest[0][0]
        kinds = self._kinds.get(x), self._kinds.get(index)
        if is_first and kinds == ("rows", "inverse"):
            return "result"
        if is_first and kinds == (None, "choices"):
            return "rows"
        if not is_first or kinds not in ((None, "order"), (None, "tokens")):
            raise NotPerToken
        choices = 1 if index is self._order else index.args[1]
        if not equal(shape(x)[0] * choices, shape(index)[0]):
            raise NotPerToken
        self._rows += [x] * (x not in self._rows)
        return "rows"

    def _is_grouped_product(self, node: Node) -> bool:
        is_fallback = str(op_of(node)) == "transformers.grouped_mm_fallback"
        if not is_fallback and not calls(
            node, ours.grouped_gemm, ours.quantized_linear, aten._grouped_mm
        ):
            return False
        x, weight, *_ = operands(node)
        kinds = [self._kinds[each] for each in node.all_input_nodes if each in self._kinds]
        return self._kinds.get(x) == "rows" and rank(weight) == 3 and kinds == ["rows", "ends"]

    def _is_by_row(self, node: Node) -> bool:
        inside = [x for x in node.all_input_nodes if x in self._kinds]
        if any(self._kinds[x] not in ("rows", "choices") for x in inside):
            return False
        if node.target is operator.getitem:
            return not is_tensor(source(node))
        if calls(node, aten.unsqueeze):
            return bool(operands(node)[1] % rank(node) > 0)
        inputs, outputs = labelled(node)
        row = outputs[0][0]
        return (
            row is not None
            and all(x in dict(inputs) for x in inside)
            and all([*labels[:1]] == [row] for x, labels in inputs if x in inside)
            and all(row not in labels for x, labels in inputs if x not in inside)
        )


def _is_range(arg: Any) -> bool:
    return calls(arg, aten.arange) and len(arg.args) == 1


def _unsorted(rows: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(rows).index_copy(0, order, rows)
