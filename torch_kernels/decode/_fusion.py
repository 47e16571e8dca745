"""Turns a rewritten graph into that of a step, in which each sequence has one new token."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from torch_kernels import _gpu
from torch_kernels.ops._core._support import Operand, for_call
from torch_kernels.ops.activation import NONE
from torch_kernels.ops.gemv.decode import LAYER_NORM, MAX_LAYERS, RMS_NORM, padded
from torch_kernels.rewrite.graph._effects import storages, written_by
from torch_kernels.rewrite.graph._nodes import (
    arguments,
    aten,
    both_orders,
    calls,
    dtype,
    equal,
    op_of,
    ours,
    rank,
    shape,
    sole_user,
    source,
    value,
)

_NORMS = {ours.rms_norm: RMS_NORM, ours.layer_norm: LAYER_NORM}
_STORED = "weight", "scale", "zero_point", "bias"
_LOADED_EARLY = re.compile(r"(weight|scale|zero_point)\d|norm_weight|norm_bias")
_DEFAULTS = {each.name: each.default_value for each in ours.decode_linear.default._schema.arguments}


class Fusion:
    """Each new node stands where the last of those that it replaces stood."""

    def __init__(self, graph: fx.Graph, tokens: Node, *, serves_prompts: bool = False) -> None:
        self._graph, self._count, self._serves_prompts = graph, shape(tokens)[1], serves_prompts
        self._written = set().union(*map(written_by, graph.nodes))

    def attention(self, node: Node) -> dict[str, Any]:
        """The arguments of `decode_attention_` for a use of `attend`."""
        q, k, v = map(self._uncopied, node.args[:3])
        options: dict[str, Any] = {}
        if (rope := self._rope_of(q, k)) is not None:
            q, k = self._uncopied(rope["q"]), self._uncopied(rope["k"])
            options |= {"cos": rope["cos"], "sin": rope["sin"]}
        q_norm, k_norm = self._head_norm_of(q), self._head_norm_of(k)
        if q_norm is not None and k_norm is not None:
            of_q, of_k = arguments(q_norm), arguments(k_norm)
            shared = {name: of_q[name] for name in ("eps", "weight_offset")}
            if shared.items() <= of_k.items():
                options |= shared
                options |= {"q_norm_weight": of_q["weight"], "k_norm_weight": of_k["weight"]}
                q, k = self._without(q, q_norm), self._without(k, k_norm)
        return {"q": q, "k": k, "v": v, **options}

    def products(self) -> None:
        for node in list(self._graph.nodes):
            with self._graph.inserting_before(node):
                if (fused := self._product_for(node)) is not None:
                    _replace(node, fused)

    def quantized_products(self) -> None:
        """The pass joins none of these, so gates and layers with one input are found here."""
        layers = {node: found for node in self._graph.nodes if (found := _quantized_layer(node))}
        for node in list(self._graph.nodes):
            for gate, up in both_orders(node, aten.mul):
                pair = [layers[each] for each in (gate, up) if each in layers and sole_user(each)]
                if gate is not up and len(pair) == 2 and self._may_join(*pair, is_gate=True):
                    with self._graph.inserting_before(node):
                        _replace(node, self._quantized_product(gate, pair, gated=True))
                    del layers[gate], layers[up]
                    break
        while layers:
            first, layer = next(iter(layers.items()))
            others = (x for x in layers if x is not first and self._may_join(layer, layers[x]))
            nodes = [first, *others][:MAX_LAYERS]
            with self._graph.inserting_before(first):
                parts = [layers.pop(node) for node in nodes]
                joined = self._quantized_product(first, parts)
                if len(nodes) == 1:
                    _replace(first, joined)
                    continue
                pieces = self._split(joined, [part["weight"] for part in parts])
                pieces.meta["val"] = [*map(value, nodes)]
                for index, node in enumerate(nodes):
                    _replace(node, self._graph.call_function(operator.getitem, (pieces, index)))

    def _may_join(self, first: Any, second: Any, *, is_gate: bool = False) -> bool:
        if first["x"] is not second["x"]:
            return False
        weights = first["weight"], second["weight"]
        stored = (layer[name] for layer in (first, second) for name in _STORED)
        return (
            (first["residual"], second["residual"], second["activation"]) == (None, None, NONE)
            and (shape(weights[0]) == shape(weights[1]) if is_gate else first["activation"] == NONE)
            and (dtype(weights[0]), first["group_size"])
            == (dtype(weights[1]), second["group_size"])
            and all(each is None or each.op == "placeholder" for each in stored)
            and not self._is_written(first["x"])
        )

    def _quantized_product(self, node: Node, layers: Sequence[Any], **options: Any) -> Node:
        now = arguments(node)  # Its inputs may have been replaced.
        options |= {name: now[name] for name in ("activation", "group_size")}
        for i, layer in enumerate(layers):
            options |= {f"{name}{i}": layer[name] for name in ("scale", "zero_point")}
        weights, biases = ([layer[name] for layer in layers] for name in ("weight", "bias"))
        return self._product(now["x"], weights, biases, now["residual"], **options)

    def _split(self, joined: Node, weights: Sequence[Node]) -> Node:
        sizes = [shape(each)[0] for each in weights]
        return self._graph.call_function(aten.split_with_sizes.default, (joined, sizes, -1))

    def _uncopied(self, node: Any) -> Node:
        original = _before_copies(node)
        found: Node = node if self._is_written(node, original) else original
        return found

    def _rope_of(self, q: Node, k: Node) -> dict[str, Any] | None:
        if not all(calls(x, operator.getitem) and x.args[1] == i for i, x in enumerate((q, k))):
            return None
        if source(q) is not source(k) or not calls(source(q), ours.rope):
            return None
        rope = arguments(source(q))
        tables = rope["cos"], rope["sin"]
        is_plain = all(
            dtype(x) == dtype(q) and (rank(x) < 4 or equal(shape(x)[1], 1)) for x in tables
        )
        is_fixed = not self._is_written(q, k, *source(q).all_input_nodes)
        return rope if is_plain and is_fixed and not rope["interleaved"] else None

    def _head_norm_of(self, x: Node) -> Node | None:
        norm = source(x) if _swaps_heads_and_tokens(x) else x
        found = self._norm_of(norm) if calls(norm, ours.rms_norm) else {}
        return norm if found.get("norm_weight") is not None else None

    def _without(self, x: Node, norm: Node) -> Node:
        if x is norm:
            return source(norm)
        with self._graph.inserting_after(x):
            return self._graph.call_function(aten.transpose.int, (source(norm), 1, 2))

    def _norm_of(self, node: Node) -> dict[str, Any]:
        """The arguments by which `decode_linear` would compute the node; none if it cannot."""
        if op_of(node) not in _NORMS or self._is_written(node, *node.all_input_nodes):
            return {}
        norm = arguments(node)
        if norm["dims"] != 1 or any(dtype(x) != dtype(node) for x in node.all_input_nodes):
            return {}
        return {
            "x": norm["x"],
            "norm": _NORMS[op_of(node)],
            "norm_weight": norm["weight"],
            "norm_bias": norm.get("bias"),
            "eps": norm["eps"],
            "weight_offset": norm["weight_offset"],
        }

    def _product_for(self, node: Node) -> Node | None:
        kinds = ours.linear, ours.mlp, ours.gated_mlp, ours.multi_linear_2, ours.multi_linear_3
        if not calls(node, *kinds):
            return None
        given = arguments(node)
        weights = [x for name, x in given.items() if name.startswith("w")]
        biases = [x for name, x in given.items() if name.startswith("b")]
        x, residual = given["x"], given.get("residual")
        if not all(map(_is_streamable, weights)) or not _has_result_shape(residual, node):
            return None
        if any(dtype(each) != dtype(x) for each in node.all_input_nodes):
            return None
        if calls(node, ours.linear):
            return self._product(x, weights, biases, residual, activation=given["activation"])
        if calls(node, ours.mlp, ours.gated_mlp):
            options = {"activation": given["activation"], "gated": calls(node, ours.gated_mlp)}
            hidden = self._product(x, weights[:-1], biases[:-1], **options)
            return self._product(hidden, weights[-1:], biases[-1:], residual)
        return self._split(self._product(x, weights, biases), weights)

    def _product(
        self,
        x: Node,
        weights: Sequence[Node],
        biases: Sequence[Node | None],
        residual: Node | None = None,
        **options: Any,
    ) -> Node:
        whole = self._before_last_token(x)
        norm = self._norm_of(whole)
        if norm and whole is not x and self._serves_prompts:
            norm["x"] = self._graph.call_function(aten.slice.Tensor, (norm["x"], 1, -1))
        given = {"x": x, "residual": residual, **options, **norm}
        for i, (weight, bias) in enumerate(zip(padded(weights), padded(biases), strict=True)):
            given |= {f"weight{i}": weight, f"bias{i}": bias}
        early = [x for name, x in given.items() if _LOADED_EARLY.fullmatch(name)]
        given["constant_weights"] = all(each is None or self._is_stored(each) for each in early)
        return self._graph.call_function(
            ours.decode_linear.default, (*(_DEFAULTS | given).values(),)
        )

    def _before_last_token(self, node: Node) -> Node:
        """The node that `node` is the last token of, or else itself. A step has no other."""
        if not calls(node, aten.slice) or not equal(shape(node)[1:2], (1,)):
            return node
        is_last = node.args[1:3] == (1, -1) and equal(shape(source(node))[1], self._count)
        return source(node) if is_last else node

    def _is_stored(self, node: Node) -> bool:
        """Whether the node is an input of the graph or a view of one, and nothing writes it."""
        while node.op != "placeholder":
            if not node.all_input_nodes or not storages(node) <= storages(source(node)):
                return False
            node = source(node)
        return not self._is_written(node)

    def _is_written(self, *nodes: Node) -> bool:
        return bool(self._written and storages(*nodes) & self._written)


def _replace(node: Node, new: Node) -> None:
    new.meta = dict(node.meta)
    node.replace_all_uses_with(new)


def _quantized_layer(node: Node) -> dict[str, Any] | None:
    """The arguments of a call of `quantized_linear` that `decode_linear` could take."""
    if not calls(node, ours.quantized_linear):
        return None
    given = arguments(node)
    is_plain = given["offsets"] is None and dtype(node) == dtype(given["x"])
    residual = given["residual"]
    fits = residual is None or (
        _has_result_shape(residual, node) and dtype(residual) == dtype(node)
    )
    return given if is_plain and fits else None


def _before_copies(node: Any) -> Node:
    """The first node with the same values. Attention takes any strides."""
    if calls(node, aten.contiguous):
        return _before_copies(source(node))
    if calls(node, aten.cat):
        pieces = [each for each in node.args[0] if not equal(value(each).numel(), 0)]
        if len(pieces) == 1 and dtype(pieces[0]) == dtype(node):
            return _before_copies(pieces[0])
    if calls(node, aten.permute) and calls(inner := _before_copies(source(node)), aten.permute):
        order: Any = inner.args[1]
        if [order[dim] for dim in node.args[1]] == [*range(len(order))]:
            return _before_copies(source(inner))
    found: Node = node
    return found


def _swaps_heads_and_tokens(node: Node) -> bool:
    return calls(node, aten.transpose) and node.args[1:] in ((1, 2), (2, 1))


def _has_result_shape(residual: Node | None, node: Node) -> bool:
    return residual is None or equal(shape(residual), shape(node))


def _is_streamable(weight: Node) -> bool:
    """Whether the kernel would take its layout."""
    sizes, strides = tuple(value(weight).shape), value(weight).stride()
    if len(sizes) != 2 or not all(isinstance(each, int) for each in (*sizes, *strides)):
        return False
    operands = {"x": Operand(torch.half, sizes[1:]), "weight0": Operand(torch.half, sizes, strides)}
    return for_call("decode_linear", (_DEFAULTS | operands).values(), _gpu.HOPPER).reason is None
