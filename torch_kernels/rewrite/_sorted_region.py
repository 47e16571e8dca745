"""The nodes between the sort of a mixture's choices by expert and the step that undoes it."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from torch_kernels._torch_compat import OpOverload
from torch_kernels.rewrite.graph._effects import is_pure
from torch_kernels.rewrite.graph._nodes import (
    arguments,
    aten,
    calls,
    equal,
    is_tensor,
    op_of,
    operands,
    ours,
    rank,
    shape,
    source,
)
from torch_kernels.rewrite.padding._independence import labelled
from torch_kernels.rewrite.padding._layouts import NotPerToken

LOOKUPS = aten.index, aten._unsafe_index, aten.index_select


def is_stock_product(node: Node) -> bool:
    """PyTorch's grouped product, or the op that transformers traces for its other dtypes."""
    return calls(node, aten._grouped_mm) or str(op_of(node)) == "transformers.grouped_mm_fallback"


class SortedRegion:
    """From a sort of the choices to the node that undoes it. Raises unless all between is known."""

    def __init__(self, sort: Node) -> None:
        items: Any = {user.args[1]: user for user in sort.users if user.target is operator.getitem}
        if len(items) != len(sort.users) or len(items) != 2 or arguments(sort)["descending"]:
            raise NotPerToken
        self.order: Node = items[1]
        self.rows = [source(sort)]
        # What each node holds: sorted choices, their tokens, the groups' sizes or ends, and so on.
        self.kinds: dict[Node, str] = {sort: "sort", items[0]: "choices", self.order: "order"}
        node = sort
        while self.kinds.get(node) != "result":
            if (node := node.next).op == "output":
                raise NotPerToken
            if node in self.kinds:
                continue
            if not self.kinds.keys().isdisjoint(node.all_input_nodes):
                self.kinds[node] = self._kind_of(node)
            elif not is_pure(node):
                raise NotPerToken
        self.nodes = sorted(self.kinds)
        if any(user not in self.kinds for x in self.nodes[:-1] for user in x.users):
            raise NotPerToken

    def _kind_of(self, node: Node) -> str:
        if calls(node, *LOOKUPS):
            return self._looked_up(node)
        if calls(node, aten.empty_like, torch.empty_like):
            return "empty"
        given = operands(node) if isinstance(node.target, OpOverload) else node.args
        args: Any = map_arg(given, lambda x: self.kinds.get(x, x))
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
                self.kinds[source(node)] = "inverse"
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
        return self.kinds[source(source(node))] == "choices" and _is_range(node.args[1])

    def _looked_up(self, node: Node) -> str:
        x, *rest = operands(node)
        is_first = rest[0] == 0 if calls(node, aten.index_select) else len(rest[0]) == 1
        index = rest[1] if calls(node, aten.index_select) else rest[0][0]
        kinds = self.kinds.get(x), self.kinds.get(index)
        if is_first and kinds == ("rows", "inverse"):
            return "result"
        if is_first and kinds == (None, "choices"):
            return "rows"
        if not is_first or kinds not in ((None, "order"), (None, "tokens")):
            raise NotPerToken
        choices = 1 if index is self.order else index.args[1]
        if not equal(shape(x)[0] * choices, shape(index)[0]):
            raise NotPerToken
        self.rows += [x] * (x not in self.rows)
        return "rows"

    def _is_grouped_product(self, node: Node) -> bool:
        if not is_stock_product(node) and not calls(node, ours.grouped_gemm, ours.quantized_linear):
            return False
        x, weight, *_ = operands(node)
        kinds = [self.kinds[each] for each in node.all_input_nodes if each in self.kinds]
        return self.kinds.get(x) == "rows" and rank(weight) == 3 and kinds == ["rows", "ends"]

    def _is_by_row(self, node: Node) -> bool:
        inside = [x for x in node.all_input_nodes if x in self.kinds]
        if any(self.kinds[x] not in ("rows", "choices") for x in inside):
            return False
        if node.target is operator.getitem:
            return not is_tensor(source(node))
        if calls(node, aten.unsqueeze):
            return bool(operands(node)[1] % rank(node) > 0)
        inputs, outputs = labelled(node)
        row = outputs[0][0] if outputs and outputs[0] else None
        return (
            row is not None
            and all(x in dict(inputs) for x in inside)
            and all([*labels[:1]] == [row] for x, labels in inputs if x in inside)
            and all(row not in labels for x, labels in inputs if x not in inside)
        )


def _is_range(arg: Any) -> bool:
    return calls(arg, aten.arange) and len(arg.args) == 1
