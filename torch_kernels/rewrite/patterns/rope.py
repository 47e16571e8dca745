"""Rotary embedding. The op turns two tensors at once, so queries and keys are found as a pair."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    arguments,
    aten,
    before_casts,
    before_widening,
    both_orders,
    broadcasts,
    calls,
    columns_of,
    dtype,
    equal,
    is_cast,
    is_last_dim,
    is_tensor,
    needs_gradient,
    operands,
    ours,
    rank,
    shape,
    sole_user,
    source,
)
from torch_kernels.rewrite.patterns._rounding import widened_like

# How many nodes may lie between the rotation of the queries and that of the keys.
_REACH = 64


class _Rotation(NamedTuple):
    """`result` is `x`, turned by tables that have an entry per feature, or else one per pair."""

    result: Node
    x: Node
    cos: Node
    sin: Node
    is_interleaved: bool = False
    has_half_tables: bool = False


def rope(graph: Graph, node: Node) -> None:
    q = _rotation(node)
    if q is None:
        return
    graph.require("rope", q.x)
    k = None
    for _ in range(_REACH):
        node = node.next
        if node.op == "output" or ((k := _rotation(node)) and _is_partner(q, k)):
            break
        k = None
    if k is None:
        raise Declined("the op needs queries and keys that share their tables")

    tables = [q.cos, q.sin]
    if dtype(q.cos).is_complex:
        parts = graph.call(aten.view_as_real.default, graph.call(aten.resolve_conj.default, q.cos))
        tables = [graph.call(aten.select.int, parts, -1, part) for part in range(2)]
    tables = [_table(graph, table, q) for table in tables]
    fused = graph.call(ours.rope.default, q.x, k.x, *tables, q.is_interleaved)
    results = {}
    for old, new in zip((q.result, k.result), graph.unpack(fused), strict=True):
        if (fitted := widened_like(graph, new, old)) is None:
            raise Declined("its result is kept in a wider dtype than its input's")
        results[old] = fitted
    graph.replace(results)


def normalized_rope(graph: Graph, node: Node) -> None:
    """Takes in the RMSNorms of the heads. A step of generation fuses those into its attention."""
    if not calls(node, ours.rope) or graph.target is Target.DECODE:
        return
    found = [_head_norm(graph, x) for x in operands(node)[:2]]
    if not found[0] or not found[1]:
        return
    inputs, norms = zip(found[0], found[1], strict=True)
    weights, options = [operands(x)[1] for x in norms], {operands(x)[3:] for x in norms}
    if len(options) > 1 or any(isinstance(each, Node) for each in operands(norms[0])[3:]):
        return
    if needs_gradient(norms[0]) != needs_gradient(norms[1]):
        return
    args = *inputs, *operands(node)[2:], *weights, *options.pop()
    is_unpacked = all(calls(user, operator.getitem) for user in node.users)
    if is_unpacked and not graph.why_unserved("rms_norm_rope", args):
        fused = graph.call(ours.rms_norm_rope.default, *args)
        results = {user: graph.call(operator.getitem, fused, user.args[1]) for user in node.users}
        graph.replace(results, absorbed=norms)


def _head_norm(graph: Graph, x: Node) -> tuple[Node, Node] | None:
    """What `x` would be without the norm before it, and that norm."""
    if calls(x, ours.rms_norm) and arguments(x)["dims"] == 1:
        return source(x), x
    if not calls(x, aten.transpose) or any(is_last_dim(dim, x) for dim in operands(x)[1:]):
        return None
    found = _head_norm(graph, source(x))
    return found and (graph.call(x.target, found[0], *operands(x)[1:]), found[1])


def _rotation(node: Node) -> _Rotation | None:
    found = _by_whole_rows(node) or _by_halves(node) or _by_complex_numbers(node)
    if found is None or not all(is_tensor(table) for table in (found.cos, found.sin)):
        return None
    width = shape(found.x)[-1] // (2 if found.has_half_tables else 1)
    fits = broadcasts(shape(found.cos), (*shape(found.x)[:-1], width))
    if not fits or not equal(shape(found.cos), shape(found.sin)):
        return None
    if not equal(shape(found.cos)[-1:], (width,)) or dtype(found.cos) != dtype(found.sin):
        return None
    return _with_unturned_features(_with_casts(found))


def _by_whole_rows(node: Node) -> _Rotation | None:
    """`x * cos + rotate(x) * sin`."""
    for straight, turned in both_orders(node, aten.add):
        for x, cos in both_orders(straight, aten.mul):
            for rotated, sin in both_orders(turned, aten.mul):
                pieces, is_interleaved = _joined(before_casts(rotated))
                if not pieces or not is_tensor(x) or not calls(pieces[0], aten.neg):
                    continue
                whole = _split(pieces[1], source(pieces[0]), is_interleaved)
                if whole is not None and _is_same(before_casts(whole), before_casts(x)):
                    return _Rotation(node, x, cos, sin, is_interleaved)
    return None


def _by_halves(node: Node) -> _Rotation | None:
    """`a * cos - b * sin` beside `b * cos + a * sin`."""
    pieces, is_interleaved = _joined(node)
    if not pieces or not calls(pieces[0], aten.sub) or operands(pieces[0])[2] != 1:
        return None
    terms = [both_orders(term, aten.mul) for term in operands(pieces[0])[:2]]
    for a, cos in terms[0]:
        for b, sin in terms[1]:
            is_second_piece = any(
                (b, cos) in both_orders(left, aten.mul) and (a, sin) in both_orders(right, aten.mul)
                for left, right in both_orders(pieces[1], aten.add)
            )
            if is_second_piece and (x := _split(a, b, is_interleaved)):
                return _Rotation(node, x, cos, sin, is_interleaved, has_half_tables=True)
    return None


def _by_complex_numbers(node: Node) -> _Rotation | None:
    """`view_as_real(view_as_complex(pairs) * turns)`, flattened. Both tables are then `turns`."""
    if not calls(node, *RESHAPES) or not calls(source(node), aten.view_as_real):
        return None
    for numbers, turns in both_orders(source(source(node)), aten.mul):
        if calls(numbers, aten.view_as_complex) and is_tensor(turns) and dtype(turns).is_complex:
            x = _before_pairing(before_casts(source(numbers)))
            if x is not None and equal(shape(x), shape(node)):
                return _Rotation(node, x, turns, turns, is_interleaved=True, has_half_tables=True)
    return None


def _before_pairing(pairs: Node) -> Node | None:
    """`x`, if the node is `x.unflatten(-1, (-1, 2))`."""
    if not calls(pairs, *RESHAPES) or rank(pairs) < 2 or not equal(shape(pairs)[-1], 2):
        return None
    *rows, half, _ = shape(pairs)
    return source(pairs) if equal(shape(source(pairs)), (*rows, 2 * half)) else None


def _columns(node: Any) -> tuple[Node, int, int] | None:
    """As `columns_of`, also for one of each pair of features."""
    if calls(node, operator.getitem) and calls(source(node), aten.unbind):
        (pairs, dim), index = operands(source(node)), node.args[1]
    elif calls(node, aten.select):
        pairs, dim, index = operands(node)
    else:
        return columns_of(node) if is_tensor(node) else None
    x = _before_pairing(pairs) if is_last_dim(dim, pairs) else None
    return None if x is None else (x, index % 2, 2)


def _joined(node: Any) -> tuple[list[Node], bool]:
    """The two tensors that lie side by side along the last dimension, and if they alternate."""
    is_interleaved = calls(node, *RESHAPES) and calls(source(node), aten.stack)
    if is_interleaved:
        stacked = shape(source(node))
        if len(stacked) < 2 or not equal(shape(node), (*stacked[:-2], 2 * stacked[-2])):
            return [], False
        node = source(node)
    if not is_interleaved and not calls(node, aten.cat, aten.concat):
        return [], False
    pieces, dim = operands(node)
    return list(pieces) if len(pieces) == 2 and is_last_dim(dim, node) else [], is_interleaved


def _split(first: Any, second: Any, is_interleaved: bool) -> Node | None:
    """The tensor whose halves, or whose even and odd features, those are."""
    left, right = _columns(first), _columns(second)
    if (
        not left
        or not right
        or not _is_same(left[0], right[0])
        or not equal(shape(first), shape(second))
    ):
        return None
    half = shape(first)[-1]
    starts_and_steps = (0, 2, 1, 2) if is_interleaved else (0, 1, half, 1)
    fits = equal((*left[1:], *right[1:]), starts_and_steps)
    return left[0] if fits and equal(shape(left[0])[-1], 2 * half) else None


def _with_casts(found: _Rotation) -> _Rotation:
    x, user = before_widening(found.x), sole_user(found.result)
    if user is None or not is_cast(user) or source(user) is not found.result:
        return found
    return found._replace(result=user, x=x) if dtype(user) == dtype(x) else found


def _with_unturned_features(found: _Rotation) -> _Rotation:
    """Takes in `cat([rotation of x[..., :n], x[..., n:]])`."""
    user, turned = sole_user(found.result), columns_of(found.x)
    pieces, is_interleaved = _joined(user)
    if user is None or turned is None or is_interleaved or pieces[:1] != [found.result]:
        return found
    whole, rest = turned[0], columns_of(pieces[1])
    if rest is None or rest[0] is not whole or not equal(shape(user), shape(whole)):
        return found
    is_rest = equal((*turned[1:], *rest[1:]), (0, 1, shape(found.x)[-1], 1))
    return found._replace(result=user, x=whole) if is_rest else found


def _is_partner(q: _Rotation, k: _Rotation) -> bool:
    return (
        q[4:] == k[4:]
        and _is_same(q.cos, k.cos)
        and _is_same(q.sin, k.sin)
        and (dtype(q.x), rank(q.x)) == (dtype(k.x), rank(k.x))
        and equal(shape(q.x)[-1], shape(k.x)[-1])
    )


def _is_same(left: Any, right: Any, depth: int = 6) -> bool:
    """Whether two nodes are the same views, casts or repeats of one tensor."""
    if not isinstance(left, Node) or not isinstance(right, Node):
        return bool(left == right)
    if left is right:
        return True
    if calls(left, operator.getitem) and calls(right, operator.getitem):
        return left.args[1] == right.args[1] and _is_same(source(left), source(right), depth)
    is_view = getattr(left.target, "is_view", False) or calls(left, aten.repeat_interleave)
    if depth == 0 or not is_view or left.target is not right.target:
        return False
    pairs = zip(operands(left), operands(right), strict=True)
    return all(_is_same(a, b, depth - 1) for a, b in pairs)


def _table(graph: Graph, table: Node, rotation: _Rotation) -> Node:
    if rotation.has_half_tables and rotation.is_interleaved:
        table = graph.call(aten.stack.default, [table, table], -1)
        table = graph.call(aten.flatten.using_ints, table, -2)
    elif rotation.has_half_tables:
        table = graph.call(aten.cat.default, [table, table], -1)
    # The op would take these three dimensions for the batch, the sequence and the features.
    if (rank(table), rank(rotation.x)) == (3, 4):
        table = graph.call(aten.unsqueeze.default, table, 0)
    return table
