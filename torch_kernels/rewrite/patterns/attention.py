"""Attention, as SDPA or spelled out."""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.nn.attention import SDPBackend

from torch_kernels._gpu import HOPPER
from torch_kernels.ops._core import _support
from torch_kernels.ops.attention._meaning import Call
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._layout import same_kind
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    arguments,
    aten,
    before_widening,
    calls,
    dtype,
    equal,
    is_cast,
    is_last_dim,
    is_tensor,
    needs_gradient,
    number,
    operands,
    ours,
    rank,
    rounded,
    scaled,
    shape,
    sole_user,
    source,
    value,
)
from torch_kernels.rewrite.patterns._masks import HIDDEN_SCORE, Masking, simplified
from torch_kernels.rewrite.patterns._scores import (
    Scores,
    beside_sinks,
    is_regrouping,
    logits_of,
    matrix_product,
    scores_of,
)

# Ours is a flash kernel from outside PyTorch. `sdpa_kernel` disables whatever it does not name.
_OUR_BACKENDS = {SDPBackend.FLASH_ATTENTION, SDPBackend.OVERRIDEABLE}


def smaller_mask(graph: Graph, node: Node) -> None:
    """SDPA gains from it too, where it stays: some masks cost it its fused kernels."""
    if not calls(node, aten.scaled_dot_product_attention) or not graph.target.has_inductor:
        return
    q, k, v, mask, dropout, is_causal, scale, is_grouped = operands(node)
    if mask is None or is_causal or _has_chosen_kernel(graph):
        return
    masking = simplified(graph, mask, shape(q)[-2], shape(k)[-2])
    has_no_bounds = masking == Masking(masking.mask)
    is_smaller = masking.mask not in (None, mask) and rank(masking.mask or mask) == rank(mask)
    if masking.leaves_each_query_a_key or (has_no_bounds and is_smaller):
        args = q, k, v, masking.mask, dropout, masking.is_causal
        graph.replace({node: graph.call(node.target, *args, scale=scale, enable_gqa=is_grouped)})


def sdpa(graph: Graph, node: Node) -> None:
    if not calls(node, aten.scaled_dot_product_attention):
        return
    q, k, v, mask, dropout, is_causal, scale, _ = operands(node)
    _require_kernels(graph, node, q, v, number(dropout))
    masking = simplified(graph, mask, shape(q)[-2], shape(k)[-2])
    if is_causal:
        masking = Masking(mask, is_causal=True)
    options = {"scale": number(scale), "dropout_p": number(dropout)}
    if graph.target.has_inductor:
        q, k, v = (_before_copying(graph, x) for x in (q, k, v))
        if (factor := options["scale"]) and (found := _before_scaling(graph, q)):
            q, options["scale"] = found[0], factor * found[1]
    graph.replace({node: _attend(graph, node, q, k, v, masking, **options)})


def spelled_out(graph: Graph, node: Node) -> None:
    """`softmax(scores) @ v`."""
    factors = matrix_product(node)
    if factors is None:
        return
    weights, v, is_transposed = factors
    between, dropouts = [], []
    while is_cast(weights) or calls(weights, aten.dropout, aten.slice) or is_regrouping(weights):
        if calls(weights, aten.dropout):
            dropouts.append(number(weights.args[1]))
        between.append(weights)
        weights = source(weights)
    if is_transposed or not calls(weights, aten.softmax) or len(dropouts) > 1:
        return
    logits, sinks, dropout = logits_of(weights), None, dropouts[0] if dropouts else 0.0
    if slices := [each for each in between if calls(each, aten.slice)]:
        if len(slices) > 1 or (found := beside_sinks(logits, slices[0])) is None:
            return
        logits, sinks = found
    scores = scores_of(logits)
    for reshape in filter(is_regrouping, between):
        scores = scores and scores.through(reshape)
    if scores is None or not is_last_dim(operands(weights)[1], weights):
        return

    _require_kernels(graph, node, scores.q, v, dropout)
    trains_bias = needs_gradient(node) and any(needs_gradient(x.tensor) for x in scores.biases)
    if scores.softcap and trains_bias:
        raise Declined("the kernels give a mask no gradient under a softcap")
    if sinks is not None and dtype(sinks) not in (torch.float32, dtype(node)):
        raise Declined("its sinks have another dtype than its operands")
    if not all(map(sole_user, (weights, *between))):
        raise Declined("the attention weights are used elsewhere too")
    if scores.heads is not None:
        merged = node, scores.q, scores.k, v
        if not all(equal(shape(x)[:-2], shape(node)[:1]) for x in merged):
            raise Declined("its scores are reshaped, but not between two batched products")
        scores, v = scores.by_head(graph), scores.split(graph, v)
    q, k = scores.q, scores.k
    mask = _one_mask(graph, scores, dtype(node))
    if sinks is not None and scores.fill > HIDDEN_SCORE:
        raise Declined("it has sinks, and fills its scores with a finite value")
    if mask and scores.fill > HIDDEN_SCORE and equal(shape(mask)[-1:], shape(k)[-2:-1]):
        k, v, masking = _with_filled_keys(graph, k, v, mask, scores.fill, dtype(node))
    else:
        sizes, has_sinks = (shape(q)[-2], shape(k)[-2]), sinks is not None
        masking = simplified(graph, mask, *sizes, has_sinks=has_sinks)
        if scores.fill != -math.inf and not masking.leaves_each_query_a_key and not has_sinks:
            q, masking = _with_even_weights_in_empty_rows(graph, q, _visible(graph, scores))
    is_rounded = masking.mask and dtype(masking.mask) not in (torch.bool, dtype(node))
    if is_rounded and any(graph.mode.autocast):
        raise Declined("autocast would round its float32 mask")
    if is_rounded and trains_bias:
        raise Declined("the kernels' gradient of a mask has only the precision of q")
    options = {"scale": scores.scale, "dropout_p": dropout, "softcap": scores.softcap}
    flat = sinks and graph.call(aten.reshape.default, sinks, [-1])
    out = _attend(graph, node, q, k, v, masking, sinks=flat, **options)
    graph.replace({node: out}, absorbed=[weights, *(x for x in between if calls(x, aten.dropout))])


def _has_chosen_kernel(graph: Graph) -> bool:
    """Another runtime has none of PyTorch's kernels to choose from."""
    return graph.target.has_inductor and not _OUR_BACKENDS.issubset(graph.mode.sdpa_backends)


def _require_kernels(graph: Graph, node: Node, q: Node, v: Node, dropout: float | None) -> None:
    graph.require("attention", node)
    if _has_chosen_kernel(graph):
        raise Declined("sdpa_kernel has chosen one of PyTorch's kernels")
    if dropout is None:
        raise Declined("its dropout has no fixed probability")
    if dropout and not graph.target.may_train:
        raise Declined("dropout needs PyTorch's generator")
    if graph.target.minds_sizes:
        head_sizes = shape(q)[-1], shape(v)[-1]
        if not all(map(is_concrete_int, head_sizes)):
            raise Declined("its head size is dynamic")
        _require_support(*map(int, head_sizes))


def _require_support(head_size: int = 64, value_size: int = 64, **options: Any) -> None:
    """Asks the core about a call that is ordinary but for these."""
    q, v = (_support.Operand(torch.half, (1, 1, 1, size)) for size in (head_size, value_size))
    operands: Any = q, q, v
    if reason := _support.for_call("attention", Call(*operands, **options), HOPPER).reason:
        raise Declined(reason)


def _attend(
    graph: Graph, node: Node, q: Node, k: Node, v: Node, masking: Masking, **options: Any
) -> Node:
    """`options` are fields of `Call`."""
    _require_support(scale=options["scale"], softcap=options.get("softcap", 0.0))
    if not rank(q) == rank(k) == rank(v) or rank(q) not in (3, 4):
        raise Declined("the op takes tensors of rank 3 or 4")
    batch = shape(q)[:-2]
    is_merged = rank(node) == 3 and rank(q) == 4
    is_whole = equal([math.prod(batch)] if is_merged else batch, shape(node)[:-2])
    if not is_whole or not equal(shape(k)[0], shape(q)[0]):
        raise Declined("its batch broadcasts")

    mask, has_heads = masking.mask, rank(q) == 4
    if has_heads:
        shared_k, shared_v = _before_repeating(k), _before_repeating(v)
        if equal(shape(shared_k)[1], shape(shared_v)[1]):
            k, v = shared_k, shared_v
    q, k, v = (_in_dtype(graph, x, dtype(node)) for x in (q, k, v))
    if not has_heads:
        q, k, v = (graph.call(aten.unsqueeze.default, x, 1) for x in (q, k, v))
        if mask is not None and rank(mask) == 3:
            mask = graph.call(aten.unsqueeze.default, mask, 1)
    options |= masking._asdict() | {"enable_gqa": not equal(shape(k)[1], shape(q)[1])}
    del options["mask"]
    tensors: Any = q, k, v, mask
    out = graph.call(ours.attention.default, *Call(*tensors, **options))
    if is_merged:
        return graph.call(aten.flatten.using_ints, out, 0, 1)
    return out if has_heads else graph.call(aten.squeeze.dim, out, 1)


def _in_dtype(graph: Graph, x: Node, wanted: torch.dtype) -> Node:
    narrow = before_widening(x)
    if dtype(narrow) == wanted:
        return narrow
    if dtype(x) != wanted and not any(graph.mode.autocast):
        raise Declined("its operands have different dtypes")
    return x


def _before_copying(graph: Graph, x: Node) -> Node:
    """The kernels read heads at any stride."""
    is_needless = calls(x, aten.contiguous) and equal(value(source(x)).stride(-1), 1)
    return source(x) if is_needless and sole_user(x) and not graph.is_written(source(x)) else x


def _before_scaling(graph: Graph, q: Node) -> tuple[Node, float] | None:
    """The queries without a constant factor, and that factor, which costs the kernels nothing."""
    if not sole_user(q) or graph.is_written(q):
        return None
    if calls(q, *RESHAPES, aten.transpose) and (found := _before_scaling(graph, source(q))):
        return graph.call(q.target, found[0], *operands(q)[1:]), found[1]
    found = scaled(q)
    if found is None or not 2**-16 <= found[1] <= 1 or graph.is_written(found[0]):
        return None
    return found if same_kind(value(found[0]), value(q)) else None


def _before_repeating(x: Node) -> Node:
    """Keys or values before their heads were repeated for grouped queries."""
    if calls(x, aten.repeat_interleave) and not is_tensor(x.args[1]):
        return source(x) if arguments(x).get("dim") in (1, -3) else x
    if not (calls(x, *RESHAPES) and calls(source(x), aten.expand)):
        return x
    expanded, single = source(x), source(source(x))
    if not calls(single, aten.unsqueeze) or operands(single)[1] not in (2, -3) or rank(single) != 5:
        return x
    batch, heads, *rest = shape(source(single))
    repeats = shape(expanded)[2]
    fits = equal(shape(expanded), (batch, heads, repeats, *rest))
    return source(single) if fits and equal(shape(x), (batch, heads * repeats, *rest)) else x


def _visible(graph: Graph, scores: Scores) -> Node:
    masks = [
        x if shows else graph.call(aten.logical_not.default, x) for x, shows, _ in scores.masks
    ]
    while len(masks) > 1:
        masks.append(graph.call(aten.logical_and.default, masks.pop(), masks.pop()))
    return masks[0]


def _one_mask(graph: Graph, scores: Scores, wanted: torch.dtype) -> Node | None:
    total = None
    for bias, factor, _ in scores.biases:
        term = bias if factor == 1 else graph.call(aten.mul.Tensor, bias, factor)
        total = term if total is None else graph.call(aten.add.Tensor, total, term)
    if total is None:
        return _visible(graph, scores) if scores.masks else None
    if dtype(total) not in (wanted, torch.float32):
        raise Declined("its mask has another dtype than its operands")
    if scores.masks:
        total = graph.call(aten.where.ScalarOther, _visible(graph, scores), total, -math.inf)
    return total


def _with_even_weights_in_empty_rows(graph: Graph, q: Node, visible: Node) -> tuple[Node, Masking]:
    """A finite fill gives a row with no key equal scores. So does a zero query that sees all."""
    is_empty = graph.call(aten.logical_not.default, graph.call(aten.any.dim, visible, -1, True))
    mask = graph.call(aten.logical_or.default, visible, is_empty)
    zeroed = graph.call(aten.where.ScalarSelf, is_empty, 0.0, q)
    return zeroed, Masking(graph.call(aten.contiguous.default, mask))


def _with_filled_keys(
    graph: Graph, k: Node, v: Node, visible: Node, fill: float, wanted: torch.dtype
) -> tuple[Node, Node, Masking]:
    """A filled score is that of a zero key, with the fill as its bias."""
    exact = wanted if rounded(fill, wanted) == fill else torch.promote_types(wanted, torch.float32)

    def bias(shown: float, hidden: float) -> Node:
        zero = graph.call(aten.new_zeros.default, visible, [], dtype=exact)
        pair = (graph.call(aten.add.Tensor, zero, each) for each in (shown, hidden))
        return graph.call(aten.contiguous.default, graph.call(aten.where.self, visible, *pair))

    if rank(visible) >= 2 and equal(shape(visible)[-2], 1):
        by_row = graph.call(aten.transpose.int, visible, -2, -1)
        return graph.call(aten.where.ScalarOther, by_row, k, 0.0), v, Masking(bias(0.0, fill))
    # Each key is there twice, as it is and as zeros, and a query sees one of the two.
    k = graph.call(aten.cat.default, [k, graph.call(aten.zeros_like.default, k)], -2)
    mask = graph.call(aten.cat.default, [bias(0.0, -math.inf), bias(-math.inf, fill)], -1)
    return k, graph.call(aten.cat.default, [v, v], -2), Masking(mask)
