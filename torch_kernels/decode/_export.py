"""A traced decoder as one graph for its prompt and its steps, with the cache as inputs and outputs.

The runtimes have only contiguous tensors, and a kernel for every view. So a layer's nodes hand
their results straight to each other.
"""

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from torch_kernels._torch_compat import check_size
from torch_kernels.decode._fusion import Fusion
from torch_kernels.decode._program import Program, finished, inputs_of, unless_zeros
from torch_kernels.decode._trace import Inputs, Site, attend
from torch_kernels.ops.attention.function import attention
from torch_kernels.ops.cache.cached import cached_attention, in_place_row, place_tokens
from torch_kernels.ops.padding import gather_rows
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite.graph._nodes import aten, calls, equal, is_tensor, shape, source, value
from torch_kernels_common.generation.interface import (
    LOGITS,
    MASK,
    PAST,
    SOURCE_MASK,
    TOKENS,
    present_for,
)

BATCH, SOURCE_LENGTH = "batch_size", "encoder_sequence_length"
# Any will do that differ from each other, and from 0 and 1.
_EXAMPLE_SIZES = {
    BATCH: 3,
    "sequence_length": 5,
    "total_sequence_length": 13,
    "past_sequence_length": 17,
    SOURCE_LENGTH: 7,
}
_HALVES = "key", "value"


class Weight(NamedTuple):
    """`load` may convert or copy, so it is called as late as possible."""

    name: str
    load: Callable[[], Tensor]


class Port(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int | str, ...]


class Exportable(NamedTuple):
    """The buffers of `module` are never written, so they take no memory. `weights` has them."""

    module: nn.Module
    weights: Mapping[str, Callable[[], Tensor]]
    inputs: Mapping[str, Port]
    outputs: Sequence[str]

    def examples(self) -> tuple[Tensor, ...]:
        return tuple(
            torch.ones([_EXAMPLE_SIZES.get(x, x) for x in port.shape], dtype=port.dtype)  # type: ignore[arg-type]
            for port in self.inputs.values()
        )

    def dynamic_axes(self) -> tuple[dict[int, str], ...]:
        shapes = (enumerate(port.shape) for port in self.inputs.values())
        return tuple({i: x for i, x in sizes if isinstance(x, str)} for sizes in shapes)

    def loaded(self) -> nn.Module:
        graph: Any = self.module.graph
        return fx.GraphModule({name: load() for name, load in self.weights.items()}, graph).eval()


def decoder(program: Program, weights: Sequence[Weight], *, grows: bool) -> Exportable:
    """With `grows`, it returns a cache as long as the mask. Otherwise it writes in place."""
    builder, sites = _Builder(program, weights), program.sites
    graph, traced = builder.graph, builder.inputs
    fusion = Fusion(graph, traced.tokens, serves_prompts=True)  # type: ignore[arg-type]
    calls_ = graph.find_nodes(op="call_function", target=attend)
    for node in calls_:
        given = {"q": node.args[0]} if sites[node.args[4]].is_cross else fusion.attention(node)
        # As arguments, they follow the nodes that the products replace.
        node.args, node.kwargs = node.args[4:], given | {"bias": unless_zeros(node.args[3])}
    fusion.products()
    fusion.quantized_products()

    ports = _ports(sites)
    with graph.inserting_before(next(iter(graph.nodes))):
        inputs = {name: graph.placeholder(name.replace(".", "_")) for name in ports}
        graph.call_function(_equate_sizes, ([*inputs.values()], [x.shape for x in ports.values()]))
        first = inputs[_cache_names(next(x for x in sites if not x.is_cross), sites)[0]]
        placed = graph.call_function(place_tokens, (inputs[TOKENS], inputs[MASK], first))
        tokens, positions, spans, places = _items(placed, 4)
        mask = inputs[MASK] if grows else None
        offset = graph.call_function(operator.getitem, (positions, (0, 0)))
        slots = graph.call_function(_slots, (first, mask))
        crossed = [inputs[_cache_names(x, sites)[0]] for x in sites if x.is_cross]
        encoded = graph.call_function(_source, (crossed[0] if crossed else first,))
    for old, new in zip(traced, (tokens, positions, offset, slots, encoded), strict=True):
        old.replace_all_uses_with(new)  # type: ignore[attr-defined]

    outputs: dict[str, Node] = {}
    for node in calls_:
        site, given = sites[node.args[0]], dict(node.kwargs)
        names = _cache_names(site, sites)
        caches = [inputs[name] for name in names]
        with graph.inserting_before(node):
            if site.is_cross:
                args = given["q"], *caches, inputs.get(SOURCE_MASK), site.scale
                out = graph.call_function(_attend_to_source, args)
            else:
                heads = [given.pop(name) for name in "qkv"]
                qkv = graph.call_function(_packed, (_before_views(heads[0]), *heads))
                given |= {"scale": site.scale, "softcap": site.softcap, "window": site.window or 0}
                call = graph.call_function(_attend, (qkv, *caches, spans, mask), given)
                *present, out = _items(call, 3)
                if grows:
                    outputs |= dict(zip(map(present_for, names), present, strict=True))
                for user in list(node.users):
                    if calls(user, aten.transpose) and user.args[1:] == (1, 2):
                        user.replace_all_uses_with(out)
                out = graph.call_function(aten.transpose.int, (out, 1, 2))
        node.replace_all_uses_with(out)
        graph.erase_node(node)

    (logits,) = graph.output_node().all_input_nodes
    reads_offset = offset in _needed_for(logits)
    if reads_offset and not crossed:
        raise Declined("its positions follow from the length of its cache, and not from its mask")
    with graph.inserting_before(graph.output_node()):
        if calls(logits, aten.select):
            logits = graph.call_function(_last_logits, (source(logits),))
        else:
            logits = graph.call_function(_in_given_order, (logits, places))
        if reads_offset:
            logits = graph.call_function(_unless_padded, (logits, positions, offset))
    return builder.finish(ports, {LOGITS: logits, **outputs})


def projections(program: Program, weights: Sequence[Weight]) -> Exportable:
    """From an encoder's result to the keys and values of each cross-attention."""
    builder, outputs = _Builder(program, weights), dict[str, Any]()
    graph, sites = builder.graph, program.sites
    with graph.inserting_before(next(iter(graph.nodes))):
        encoded = graph.placeholder("encoded")
    traced: Any = builder.inputs.source
    # The trace reads the batch's size from the tokens.
    for each in (builder.inputs.tokens, traced):
        each.replace_all_uses_with(encoded)  # type: ignore[union-attr]
    for node in graph.find_nodes(op="call_function", target=attend):
        if (site := sites[node.args[4]]).is_cross:
            names = map(present_for, _cache_names(site, sites))
            outputs |= dict(zip(names, node.args[1:3], strict=True))
    port = Port(value(traced).dtype, (BATCH, SOURCE_LENGTH, shape(traced)[2]))
    return builder.finish({"encoded": port}, outputs)


class _Builder:
    """A copy of the program's graph, in which our ops read no views of weights."""

    def __init__(self, program: Program, weights: Sequence[Weight]) -> None:
        self._module, self.graph = program.module, copy.deepcopy(program.module.graph)
        self.inputs = Inputs(*inputs_of(self.graph))
        self._weights = dict(zip(self.graph.find_nodes(op="placeholder"), weights, strict=False))
        views = dict(self._weights)
        for node in list(self.graph.nodes):
            if _is_view(node) and len(node.all_input_nodes) == 1 and source(node) in views:
                name, load = views[source(node)]
                views[node] = Weight(
                    name, functools.partial(_viewed, node.target, load, node.args[1:])
                )
                if is_tensor(node) and any(map(_is_ours, node.users)):
                    self._store(node, views[node]._replace(name=f"{name}_{node.name}"))

    def _store(self, node: Node, weight: Weight) -> None:
        with self.graph.inserting_before(self.inputs.tokens):  # type: ignore[arg-type]
            stored = self.graph.placeholder(f"stored_{node.name}")
        with value(node).fake_mode:
            stored.meta["val"] = value(node).new_empty(shape(node))
        node.replace_all_uses_with(stored, _is_ours)
        self._weights[stored] = weight

    def finish(self, inputs: Mapping[str, Port], outputs: Mapping[str, Any]) -> Exportable:
        self.graph.output_node().args = (tuple(outputs.values()),)
        checks = self.graph.find_nodes(op="call_function", target=_equate_sizes)
        needed = _needed_for(self.graph.output_node(), *checks)
        given = self.graph.find_nodes(op="placeholder")[: len(inputs)]
        graph, copies = fx.Graph(), {}
        attributes: dict[str, Any] = {}
        weights = {}
        for node in (*given, *(x for x in self.graph.nodes if x in needed and x not in given)):
            if node in self._weights:
                name, weights[name] = self._weights[node]
                attributes[name] = torch.empty(shape(node), dtype=value(node).dtype, device="cpu")
                copies[node] = graph.get_attr(name)
                continue
            if node.op == "get_attr":
                attributes[str(node.target)] = constant = getattr(self._module, str(node.target))
                weights[str(node.target)] = constant.clone
            copies[node] = graph.node_copy(node, copies.__getitem__)
        return Exportable(finished(attributes, graph).eval(), weights, inputs, [*outputs])


def _cache_names(site: Site, sites: Sequence[Site]) -> list[str]:
    kind = "encoder." if site.is_cross else "decoder." * any(each.is_cross for each in sites)
    return [f"{PAST}.{site.layer}.{kind}{half}" for half in _HALVES]


def _ports(sites: Sequence[Site]) -> dict[str, Port]:
    ports = {
        TOKENS: Port(torch.int64, (BATCH, "sequence_length")),
        MASK: Port(torch.int64, (BATCH, "total_sequence_length")),
    }
    if any(site.is_cross and site.is_padded for site in sites):
        ports[SOURCE_MASK] = Port(torch.int64, (BATCH, SOURCE_LENGTH))
    for site in sites:
        length = SOURCE_LENGTH if site.is_cross else "past_sequence_length"
        for name in _cache_names(site, sites):
            if name in ports:
                raise Declined(f"its layer {site.layer} uses its cache more than once")
            ports[name] = Port(site.dtype, (BATCH, site.key_heads, length, site.head_size))
    return ports


def _is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "Kernels"


def _is_view(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False) and not calls(node, aten.to, aten.expand)
    return (is_view or node.target is operator.getitem) and not node.kwargs


def _viewed(view: Any, load: Callable[[], Tensor], args: Sequence[Any]) -> Any:
    return view(load(), *args)


def _before_views(node: Node) -> Node:
    while _is_view(node) and (node.target is not operator.getitem or _is_view(source(node))):
        node = source(node)
    return node


def _needed_for(*results: Node) -> set[Node]:
    found, pending = set(results), list(results)
    while pending:
        new = [each for each in pending.pop().all_input_nodes if each not in found]
        found.update(new)
        pending += new
    return found


def _items(node: Node, count: int) -> list[Node]:
    return [node.graph.call_function(operator.getitem, (node, i)) for i in range(count)]


# The exporters trace through these.


def _equate_sizes(tensors: Iterable[Tensor], shapes: Iterable[Sequence[int | str]]) -> None:
    first: dict[int | str, int] = {}
    for tensor, names in zip(tensors, shapes, strict=True):
        for name, size in zip(names, tensor.shape, strict=True):
            check_size(size == first.setdefault(name, size))


def _slots(cache: Tensor, mask: Tensor | None) -> Tensor:
    size = cache.shape[2] if mask is None else torch.sym_max(cache.shape[2], mask.shape[1])
    return cache.new_empty(size, dtype=torch.int64)


def _source(keys: Tensor) -> Tensor:
    return keys.new_empty(keys.shape[0], keys.shape[2], 1)


def _packed(projected: Tensor, *heads: Tensor) -> Tensor:
    """q, k and v side by side. They are often views of just that."""
    sizes = [each.shape[1] * each.shape[3] for each in heads]
    if projected.dim() == 3 and equal(projected.shape[2], sum(sizes)):
        parts = projected.unflatten(2, (-1, heads[0].shape[3])).transpose(1, 2)
        pairs = zip(heads, parts.split([each.shape[1] for each in heads], 1), strict=True)
        if all(_is_same_view(*pair) for pair in pairs):
            return projected
    return torch.cat([each.transpose(1, 2).flatten(2) for each in heads], 2)


def _is_same_view(left: Tensor, right: Tensor) -> bool:
    strides = (
        [y for x, y in zip(each.shape, each.stride(), strict=True) if not equal(x, 1)]
        for each in (left, right)
    )
    is_shared = left.untyped_storage() is right.untyped_storage()
    return is_shared and equal(*strides) and equal(left.storage_offset(), right.storage_offset())


def _attend(
    qkv: Tensor, keys: Tensor, values: Tensor, spans: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, ...]:
    for name in options.keys() & {"cos", "sin"}:
        options[name] = options[name].squeeze(1) if options[name].dim() == 4 else options[name]
    if mask is None:
        caches, out = [keys, values], in_place_row.op(qkv, keys, values, spans, **options)
    else:
        *caches, out = cached_attention(qkv, keys, values, spans, mask, **options)
    return *caches, out.unflatten(2, (-1, keys.shape[3]))


def _attend_to_source(
    q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    is_seen = None if mask is None else mask.bool()[:, None, None]
    return attention(q, keys, values, is_seen, scale=scale, enable_gqa=True)


def _last_logits(logits: Tensor) -> Tensor:
    return logits if equal(logits.shape[1], 1) else logits[:, -1:]


def _in_given_order(logits: Tensor, places: Tensor) -> Tensor:
    return gather_rows(logits.flatten(0, 1), places)


def _unless_padded(logits: Tensor, positions: Tensor, offset: Tensor) -> Tensor:
    """For a decoder with one position for all sequences. It cannot leave out padding."""
    steps = torch.arange(positions.shape[1], device=positions.device)
    return logits.where((positions == offset + steps)[:, -1:, None], torch.nan)
