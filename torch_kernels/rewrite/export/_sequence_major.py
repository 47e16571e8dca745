"""Removes the transposes around attention, which are copies in ONNX Runtime and TVM.

Models split and merge heads with many different chains of views. None is matched here: a chain is
replayed on a contiguous fake tensor, and the strides of its result say what it does.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch_kernels._torch_compat import tree_leaves
from torch_kernels.ops.attention._meaning import Call
from torch_kernels.rewrite.graph._effects import is_pure, written_by
from torch_kernels.rewrite.graph._nodes import (
    aten,
    dtype,
    equal,
    operands,
    ours,
    rank,
    shape,
    value,
)

_COPIES = {aten.alias.default, aten.clone.default, aten.contiguous.default}
_RESHAPES = {aten._unsafe_view.default, aten.reshape.default, aten.view.default}
_VIEWS = {
    aten.chunk.default,
    aten.flatten.using_ints,
    aten.narrow.default,
    aten.permute.default,
    aten.select.int,
    aten.slice.Tensor,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.squeeze.dim,
    aten.transpose.int,
    aten.unbind.int,
    aten.unflatten.int,
    aten.unsqueeze.default,
}
_JOINED_LINEARS = {count: getattr(ours, f"multi_linear_{count}").default for count in (2, 3, 4)}


class _Heads(NamedTuple):
    """A `(batch, heads, seq, head_size)` tensor, as columns of `source` with a row per token."""

    source: fx.Node
    start: int
    number: int
    head_size: int


def drop_head_transposes(graph: fx.Graph, weights: Collection[fx.Node]) -> None:
    """Makes `attention` and `rope` read projections as they lie. `weights` are the constants."""
    original = set(graph.nodes)
    for rope in (ours.rope, ours.rms_norm_rope):
        for node in graph.find_nodes(op="call_function", target=rope.default):
            _fold_into_rope(node)
    for node in graph.find_nodes(op="call_function", target=ours.attention.default):
        _fold_into_attention(node)
    for node in graph.find_nodes(op="call_function", target=ours.linear.default):
        if original.isdisjoint(node.users):
            _split_packed_projection(node, weights)


def _fold_into_rope(node: fx.Node) -> None:
    """Moves the transposes behind it, where attention finds them."""
    q, k, cos, sin, *options = operands(node)
    found = _heads_of_all(node, (q, k))
    if found is None or any(user.target is not operator.getitem for user in node.users):
        return
    emit = _emitter(node)

    def per_token(table: fx.Node) -> fx.Node:
        if rank(table) < 3:
            return per_token(emit(aten.unsqueeze.default, table, 0))
        if rank(table) == 3:
            return emit(aten.unsqueeze.default, table, 2)
        if table.target is aten.unsqueeze.default and table.args[1] == 1:
            return per_token(table.all_input_nodes[0])
        return emit(aten.transpose.int, table, 1, 2)

    tokens = [_unflattened(emit, _rows(emit, heads), heads.number) for heads in found]
    rope = emit(node.target, *tokens, per_token(cos), per_token(sin), *options)
    for user in list(node.users):
        _replace(user, emit(aten.transpose.int, emit(operator.getitem, rope, user.args[1]), 1, 2))


def _fold_into_attention(node: fx.Node) -> None:
    call = Call(*operands(node))
    found = _heads_of_all(node, call[:3])
    if found is None or call.dropout_p != 0:
        return
    if any(dtype(operand) != dtype(node) for operand in operands(node)[:3]):
        return  # Autocast converts them.
    emit = _emitter(node)
    heads, key_heads = found[0].number, found[1].number
    out = emit(
        ours.multi_head_attention.default,
        *(_rows(emit, each) for each in found),
        *(heads, key_heads, call.attn_mask, call.is_causal, call.scale),
        *call[Call._fields.index("key_lengths") : Call._fields.index("seed")],
    )
    _replace(node, emit(aten.transpose.int, _unflattened(emit, out, heads), 1, 2))
    _drop_merge(out)


def _drop_merge(out: fx.Node) -> None:
    """Skips the views that follow `out` as far as they only reshape it."""
    chain, merged = [out], None
    while len(chain[-1].users) == 1 and _parent(user := next(iter(chain[-1].users))) is chain[-1]:
        chain.append(user)
        view = _replay(chain)
        if view is None or not _is_whole(view, value(out)):
            continue
        if user.target in _RESHAPES or equal(view.shape, shape(out)):
            merged = user
    if merged is None:
        return
    if not equal(shape(merged), shape(out)):
        out = _emitter(merged)(aten.reshape.default, out, merged.args[1])
    _replace(merged, out)


def _split_packed_projection(node: fx.Node, weights: Collection[fx.Node]) -> None:
    """Cuts the weight, once, where only the slices of `_rows` read the result."""
    x, weight, bias, residual, activation = operands(node)
    parts = list(node.users)
    if len(parts) not in _JOINED_LINEARS or residual is not None or activation != 0:
        return
    if any(part.target is not aten.slice.Tensor for part in parts):
        return
    if not _is_constant(weight, weights) or rank(weight) != 2:
        return
    if bias is not None and shape(bias) != shape(weight)[:1]:
        return
    emit = _emitter(node)
    cuts = [
        None if tensor is None else emit(aten.slice.Tensor, tensor, 0, *part.args[2:])
        for tensor in (weight, bias)
        for part in parts
    ]
    joined = emit(_JOINED_LINEARS[len(parts)], x, *cuts)
    for index, part in enumerate(parts):
        _replace(part, emit(operator.getitem, joined, index))


def _is_constant(node: fx.Node, weights: Collection[fx.Node]) -> bool:
    if node.op != "call_function":
        return node in weights
    return all(_is_constant(operand, weights) for operand in node.all_input_nodes)


# What a chain of views does


def _heads_of_all(reader: fx.Node, tensors: Sequence[Any]) -> list[_Heads] | None:
    """None unless all are so: a cache that is stored by heads would have to be copied."""
    found = [heads for tensor in tensors if (heads := _heads_of(tensor)) is not None]
    if len(found) < len(tensors) or any(_is_written_between(h.source, reader) for h in found):
        return None
    return found


def _heads_of(operand: fx.Node) -> _Heads | None:
    if rank(operand) != 4 or has_free_unbacked_symbols(value(operand)):
        return None
    batch, count, seq, head_size = shape(operand)
    if not isinstance(count, int) or not isinstance(head_size, int) or count * head_size == 0:
        return None
    chain = [operand]
    while (parent := _parent(chain[0])) is not None:
        chain.insert(0, parent)
    # From the earliest tensor on, so that a packed projection is found whole.
    for first, source in enumerate(chain):
        sizes = getattr(value(source), "shape", ())
        columns = math.prod(sizes[2:])
        if len(sizes) < 3 or not isinstance(columns, int) or not equal(sizes[:2], (batch, seq)):
            continue
        view = _replay(chain[first:])
        if view is None or not _has_strides(view, (seq * columns, head_size, columns, 1)):
            continue
        start = view.storage_offset()
        if isinstance(start, int) and start + count * head_size <= columns:
            return _Heads(source, start, count, head_size)
    return None


def _parent(node: fx.Node) -> fx.Node | None:
    """The node whose elements this one only rearranges."""
    source: Any = node.args[0] if node.args else None
    if node.target is operator.getitem:
        return source if source.target in _VIEWS else None
    if node.target is aten.cat.default:
        # A key-value cache starts with such a tensor.
        parts = [part for part in source if not equal(shape(part), (0,))]
        return parts[0] if len(parts) == 1 and value(parts[0]).dtype == value(node).dtype else None
    return source if node.target in _COPIES | _RESHAPES | _VIEWS else None


def _replay(chain: Sequence[fx.Node]) -> Tensor | None:
    """The chain's last tensor as a view of its first, if that is contiguous and can have one."""
    first = value(chain[0])
    with first.fake_mode:
        view: Any = first.new_empty(first.shape)
        storage = view.untyped_storage()
        for node in chain[1:]:
            target: Any = node.target
            if target in _RESHAPES:
                view = view.reshape(shape(node))
            elif target not in _COPIES and target is not aten.cat.default:
                args, kwargs = fx.map_arg((node.args[1:], node.kwargs), value)
                view = target(view, *args, **kwargs)
    return view if isinstance(view, Tensor) and view.untyped_storage() is storage else None


def _is_whole(view: Tensor, base: Tensor) -> bool:
    strides = [math.prod(view.shape[dim + 1 :]) for dim in range(view.dim())]
    return equal(view.numel(), base.numel()) and _has_strides(view, strides)


def _has_strides(view: Tensor, strides: Sequence[Any]) -> bool:
    return all(
        equal(size, 1) or equal(actual, wanted)
        for size, actual, wanted in zip(view.shape, view.stride(), strides, strict=True)
    )


def _is_written_between(first: fx.Node, last: fx.Node) -> bool:
    """Whether any op between the two works in place, so that a copy may differ from its source."""
    while first is not last:
        first = first.next
        if written_by(first):
            return True
    return False


# Editing the graph

_Emit = Callable[..., fx.Node]


def _emitter(anchor: fx.Node) -> _Emit:
    """Adds calls before `anchor`, as parts of its module."""
    fake_mode = tree_leaves(value(anchor))[0].fake_mode

    def emit(target: Callable[..., Any], *args: Any) -> fx.Node:
        with anchor.graph.inserting_before(anchor):
            node = anchor.graph.call_function(target, args)
        with fake_mode, torch.no_grad():
            result = target(*fx.map_arg(args, value))
        node.meta = anchor.meta | {"val": result}
        node.meta.pop("tensor_meta", None)
        return node

    return emit


def _rows(emit: _Emit, heads: _Heads) -> fx.Node:
    """As `(batch, seq, heads * head_size)`."""
    rows, end = heads.source, heads.start + heads.number * heads.head_size
    if rank(rows) > 3:
        rows = emit(aten.flatten.using_ints, rows, 2)
    if shape(rows)[2] == end - heads.start:
        return rows
    return emit(aten.slice.Tensor, rows, 2, heads.start, end)


def _unflattened(emit: _Emit, rows: fx.Node, count: int) -> fx.Node:
    return emit(aten.unflatten.int, rows, 2, [count, shape(rows)[2] // count])


def _replace(old: fx.Node, new: fx.Node) -> None:
    """Also erases the views that only `old` used."""
    is_output = any(user.op == "output" for user in old.users)
    old.replace_all_uses_with(new)
    if is_output:
        new.name = old.name  # A program's signature knows it by that.
    unused = [old]
    while unused:
        node = unused.pop()
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        unused += [each for each in inputs if not each.users and is_pure(each)]
