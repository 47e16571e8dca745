"""A mixture of experts that sorts its choices, from the gather of tokens to the weighted sum."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_kernels.ops.activation import NONE
from torch_kernels.ops.moe._mixture import HALVES, INTERLEAVED, NO_GATE, Gate
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite._sorted_region import LOOKUPS, SortedRegion
from torch_kernels.rewrite.graph._effects import is_pure
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    arguments,
    aten,
    before_casts,
    both_orders,
    calls,
    columns_of,
    dtype,
    equal,
    is_cast,
    is_tensor,
    number,
    operands,
    ours,
    rank,
    shape,
    sole_user,
    source,
    value,
)
from torch_kernels.rewrite.padding._layouts import NotPerToken
from torch_kernels.rewrite.patterns.activation import activation_of

_INDICES = torch.int32, torch.int64


class _Mismatch(Exception):
    """The region computes something else."""


class _Layer(NamedTuple):
    x: Node
    matrices: Node  # (experts, in, out)
    bias: Node | None


def moe(graph: Graph, node: Node) -> None:
    if not calls(node, aten.sort) or rank(source(node)) != 1:
        return
    try:
        found = _Mixture(SortedRegion(node))
    except (NotPerToken, _Mismatch):
        return
    last, (first, second) = found.nodes[-1], found.layers
    if any(graph.modes[each] != graph.mode for each in found.nodes):
        raise Declined("its parts run on different streams, or under different modes")
    inputs = found.x, source(node), found.weights, *first[1:], *second[1:]
    if any(x and graph.is_written(x) for x in inputs):
        raise Declined("one of its tensors is changed in place")
    if dtype(source(node)) not in _INDICES or not dtype(found.weights).is_floating_point:
        raise Declined("the op takes indices of 32 or 64 bits, and floating weights")
    narrow = dtype(first.matrices)
    if set(graph.mode.autocast) - {None, narrow}:
        raise Declined("autocast would round its experts to another dtype")

    def step(op: Any, *args: Any) -> Node:
        return graph.insert(last, last, op, *args)

    def in_dtype(x: Node, wanted: torch.dtype) -> Node:
        return x if dtype(x) == wanted else step(aten.to.dtype, x, wanted)

    def transposed(x: Node) -> Node:
        is_undone = calls(x, aten.transpose) and {dim % 3 for dim in operands(x)[1:]} == {1, 2}
        return source(x) if is_undone or calls(x, aten.mT) else step(aten.transpose.int, x, 1, 2)

    choices = (
        step(aten.reshape.default, x, [-1, found.choices]) for x in (source(node), found.weights)
    )
    parameters = transposed(first.matrices), transposed(second.matrices), first.bias, second.bias
    new = step(ours.moe.default, in_dtype(found.x, narrow), *choices, *parameters, *found.gate)
    graph.added.add(new)
    new = in_dtype(new, dtype(last))
    new.meta["val"] = value(last)
    last.replace_all_uses_with(new)
    for each in reversed(found.nodes):
        graph.erase(each)


class _Mixture:
    """Reads the region from its end. `nodes` are the region's, and those up to the sum."""

    def __init__(self, region: SortedRegion) -> None:
        self._kinds, self.nodes = region.kinds, list(region.nodes)
        self._writers = {x for x in self.nodes[:-1] if not is_pure(x) and self._kinds[x] == "rows"}
        products = [x for x in self.nodes if calls(x, ours.grouped_gemm)]
        _require(len(products) == 2)
        self._count = shape(operands(products[0])[1])[0]
        self._check_groups()
        result = self.nodes[-1]
        rows, self.weights = self._weighted(
            source(result) if calls(result, *LOOKUPS) else operands(result)[3]
        )
        second = self._layer(rows)
        hidden, self.gate = _gate_of(self._plain(second.x))
        first = self._layer(hidden)
        self.layers = first, second
        gathered = self._plain(first.x)
        self.x, self.choices = self._table(gathered, "tokens"), _index(gathered).args[1]
        _require(rank(self.x) == 2 and not self._writers)
        _require(dtype(first.matrices) == dtype(second.matrices))
        _require(equal(shape(self.nodes[-1]), (shape(self.x)[0], shape(result)[1])))

    def _check_groups(self) -> None:
        """The groups must be those of the indices as they were given."""
        is_clamped = False
        for node in self.nodes:
            if calls(node, aten.histc, aten.le, aten.ge):
                _require(not is_clamped)
            if calls(node, aten.histc):
                _require(equal(operands(node)[3], self._count - 1))
            if calls(node, aten.cumsum):
                _require(dtype(node) in (torch.int32, torch.int64))
            if calls(node, aten.clamp_) and self._kinds[node] == "choices":
                _require(equal(operands(node)[2], self._count - 1))
                is_clamped = True

    def _weighted(self, rows: Node) -> tuple[Node, Node]:
        """The sorted rows and their weights, which come before the sort is undone, or after."""
        by_token = self._take(RESHAPES)
        _require(rank(by_token) == 3 and equal(shape(by_token)[2], shape(rows)[1]))
        is_late = calls(sole_user(by_token), aten.mul)
        product = self._take([aten.mul]) if is_late else rows
        total = self._take([aten.sum])
        _require(arguments(total).get("dim") in ([1], [-2]) and rank(total) == 2)
        for terms, column in both_orders(product, aten.mul):
            if calls(column, aten.unsqueeze) and equal(shape(column), (*shape(product)[:-1], 1)):
                if is_late and terms is by_token:
                    return rows, source(column)
                if not is_late:
                    return terms, self._table(source(column), "order")
        raise _Mismatch

    def _take(self, ops: Any) -> Node:
        user = sole_user(self.nodes[-1])
        if user is None or not calls(user, *ops):
            raise _Mismatch
        self.nodes.append(user)
        return user

    def _layer(self, node: Node) -> _Layer:
        node, bias = self._plain(node), None
        # A sum in place leaves the product as the node that later ones read.
        added = min(node.users) if calls(min(node.users), aten.add_) else node
        if calls(added, aten.add, aten.add_):
            node, rows, alpha = operands(added)
            _require(
                alpha == 1 and is_tensor(node) and (not is_pure(added) or sole_user(node) is added)
            )
            bias = self._table(rows, "choices")
            self._writers.discard(added)
        _require(calls(node, ours.grouped_gemm) and operands(node)[3:] == (None, NONE))
        x, matrices = operands(node)[:2]
        _require(matrices not in self._kinds)
        if bias is not None:
            _require(dtype(bias) == dtype(node) and equal(shape(bias), shape(matrices)[::2]))
        return _Layer(x, matrices, bias)

    def _plain(self, node: Node) -> Node:
        """Before casts, and before the rows of no expert were cleared, as the op clears them."""
        self._writers -= {each for each in (node, *node.users) if self._clears_unused_rows(each)}
        is_plain = not is_cast(node) and not self._clears_unused_rows(node)
        return node if is_plain else self._plain(source(node))

    def _clears_unused_rows(self, node: Node) -> bool:
        if not calls(node, aten.masked_fill, aten.masked_fill_):
            return False
        _, mask, filler = operands(node)
        test = source(mask) if calls(mask, aten.unsqueeze) else None
        if test is None or test.target is not aten.ge.Scalar or number(filler) != 0:
            return False
        return self._kinds.get(source(test)) == "choices" and equal(test.args[1], self._count)

    def _table(self, node: Any, index_kind: str) -> Node:
        """The tensor from outside the region in which `node` looks up."""
        _require(calls(node, *LOOKUPS) and self._kinds.get(_index(node)) == index_kind)
        return source(node)


def _gate_of(hidden: Node) -> tuple[Node, Gate]:
    """The first layer's result, and how `hidden` comes from it."""
    if code := activation_of(hidden):
        return source(hidden), Gate(code, NO_GATE)
    for left, right in both_orders(hidden, aten.mul):
        code = activation_of(before_casts(left)) if is_tensor(left) and is_tensor(right) else None
        if code is None:
            continue
        up, offset = before_casts(right), 0.0
        for term, constant in both_orders(up, aten.add):
            if is_tensor(term) and (found := number(constant)) is not None:
                up, offset = term, found
        gate, lowest, limit = _unclamped(source(before_casts(left)))
        up, *bounds = _unclamped(up)
        _require(
            lowest is None and bounds == [limit and -limit, limit] and (limit is None or limit > 0)
        )
        of_gate, of_up, width = columns_of(gate), columns_of(up), shape(gate)[-1]
        if of_gate and of_up and of_gate[0] is of_up[0] and equal(shape(of_up[0])[-1], 2 * width):
            for pairing, starts in ((HALVES, (0, 1, width, 1)), (INTERLEAVED, (0, 2, 1, 2))):
                if equal((*of_gate[1:], *of_up[1:]), starts) and equal(shape(up), shape(gate)):
                    return of_gate[0], Gate(code, pairing, limit, offset)
    raise _Mismatch


def _unclamped(node: Node) -> tuple[Node, Any, Any]:
    node = before_casts(node)
    if node.target is not aten.clamp.default:
        return node, None, None
    bounds = operands(node)[1:]
    _require(all(each is None or number(each) is not None for each in bounds))
    return before_casts(source(node)), number(bounds[0]), number(bounds[1])


def _index(lookup: Node) -> Node:
    found: Node = lookup.all_input_nodes[-1]
    return found


def _require(condition: Any) -> None:
    if not condition:
        raise _Mismatch
