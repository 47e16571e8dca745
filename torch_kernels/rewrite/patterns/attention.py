"""Attention, as SDPA or spelled out."""

import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true

from torch_kernels.ops._attention import UNLIMITED
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite._graph import Graph
from torch_kernels.rewrite._nodes import (
    RESHAPES,
    arguments,
    aten,
    before_widening,
    both_orders,
    broadcasts,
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
    scaled,
    shape,
    sole_user,
    source,
)
from torch_kernels.rewrite._target import Kernels
from torch_kernels.rewrite.patterns._masks import HIDDEN_SCORE, Masking, simplified

# Sequences and heads that do not fill a tile cost as much as those that do.
_FEW_KEYS = 64
_BUILT_HEADS = (64, 128)
_WIDEST_HEAD = 128
_HEAD_STEP = 8
_SCORE_STEPS = 8


class _Scores(NamedTuple):
    """`scale * q @ k.mT` plus the biases, each times a factor, and then `fill` where hidden."""

    q: Node
    k: Node
    scale: float = 1.0
    biases: tuple[tuple[Node, float], ...] = ()
    # Each with whether True stands for a key that is seen.
    masks: tuple[tuple[Node, bool], ...] = ()
    fill: float = -math.inf


def smaller_mask(graph: Graph, node: Node) -> None:
    """SDPA gains from it too, where it stays: some masks cost it its fused kernels."""
    if not calls(node, aten.scaled_dot_product_attention) or not graph.target.has_inductor:
        return
    q, k, v, mask, dropout, is_causal, scale, is_grouped = operands(node)
    if mask is None or is_causal:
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
    _require_kernels(graph, node, q, v, [] if mask is None else [mask], number(dropout))
    masking = simplified(graph, mask, shape(q)[-2], shape(k)[-2])
    if is_causal:
        masking = Masking(mask, is_causal=True)
    if graph.target.minds_sizes and needs_gradient(node):
        if statically_known_true(shape(k)[-2] <= _FEW_KEYS):
            raise Declined(f"SDPA trains faster on up to {_FEW_KEYS} keys")
        if masking.mask is None and shape(q)[-1] not in _BUILT_HEADS:
            raise Declined("without a mask, SDPA trains faster on heads other than 64 and 128")
    graph.replace({node: _attend(graph, node, q, k, v, masking, number(scale))})


def spelled_out(graph: Graph, node: Node) -> None:
    """`softmax(scores) @ v`."""
    factors = _matrix_product(node)
    if factors is None:
        return
    weights, v, is_transposed = factors
    between = []
    dropout: float | None = 0.0
    while is_cast(weights) or calls(weights, aten.dropout):
        if not dropout and calls(weights, aten.dropout):
            dropout = number(weights.args[1])
        between.append(weights)
        weights = source(weights)
    if is_transposed or not calls(weights, aten.softmax):
        return
    scores = _scores(source(weights), _SCORE_STEPS)
    if scores is None or not is_last_dim(operands(weights)[1], weights):
        return

    q, k = scores.q, scores.k
    _require_kernels(graph, node, q, v, [bias for bias, _ in scores.biases], dropout)
    if not all(map(sole_user, (weights, *between))):
        raise Declined("the attention weights are used elsewhere too")
    masking = simplified(graph, _one_mask(graph, scores, dtype(node)), shape(q)[-2], shape(k)[-2])
    if scores.fill != -math.inf and not masking.leaves_each_query_a_key:
        q, masking = _with_even_weights_in_empty_rows(graph, q, _visible(graph, scores))
    is_rounded = masking.mask and dtype(masking.mask) not in (torch.bool, dtype(node))
    if is_rounded and any(graph.mode.autocast):
        raise Declined("autocast would round its float32 mask")
    graph.replace({node: _attend(graph, node, q, k, v, masking, scores.scale)}, absorbed=[weights])


def _require_kernels(
    graph: Graph, node: Node, q: Node, v: Node, masks: list[Node], dropout: float | None
) -> None:
    graph.require(Kernels.TENSOR_CORE, node)
    if dropout != 0:
        raise Declined("the kernels have no dropout")
    if needs_gradient(node) and any(map(needs_gradient, masks)):
        raise Declined("its mask or position bias needs a gradient")
    widths = shape(q)[-1], shape(v)[-1]
    if graph.target.minds_sizes and not all(map(is_concrete_int, widths)):
        raise Declined("its head size is dynamic")
    fits = (0 < width <= _WIDEST_HEAD and width % _HEAD_STEP == 0 for width in widths)
    if graph.target.minds_sizes and not all(fits):
        raise Declined(f"the kernels need heads that are multiples of 8 up to {_WIDEST_HEAD}")


def _attend(
    graph: Graph, node: Node, q: Node, k: Node, v: Node, masking: Masking, scale: float | None
) -> Node:
    if scale is not None and not 1e-30 < scale < 1e30:
        raise Declined("the kernels need a positive scale")
    if not rank(q) == rank(k) == rank(v) or rank(q) not in (3, 4):
        raise Declined("the op takes tensors of rank 3 or 4")
    if not equal(shape(q)[:-2], shape(node)[:-2]) or not equal(shape(k)[0], shape(q)[0]):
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
    is_grouped = not equal(shape(k)[1], shape(q)[1])
    options = 0.0, masking.is_causal, scale, is_grouped, None
    band = masking.window_left, UNLIMITED, masking.lower_right
    out = graph.call(ours.attention.default, q, k, v, mask, *options, *band)
    return out if has_heads else graph.call(aten.squeeze.dim, out, 1)


def _in_dtype(graph: Graph, x: Node, wanted: torch.dtype) -> Node:
    narrow = before_widening(x)
    if dtype(narrow) == wanted:
        return narrow
    if dtype(x) != wanted and not any(graph.mode.autocast):
        raise Declined("its operands have different dtypes")
    return x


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


def _matrix_product(node: Node) -> tuple[Node, Node, bool] | None:
    """`(a, b, is_transposed)` if the node is a batch of `a @ b`, or of `a @ b.mT`."""
    if calls(node, aten.einsum):
        equation, tensors = operands(node)[:2]
        inputs, _, result = equation.replace(" ", "").replace("...", "*").partition("->")
        if len(tensors) != 2 or len(result) < 3:
            return None
        left, right = inputs.split(",")
        batch, (row, column), inner = result[:-2], result[-2:], left[-1:]
        if left != batch + row + inner or len(set(result + inner)) != len(result) + 1:
            return None
        is_transposed = right == batch + column + inner
        is_product = is_transposed or right == batch + inner + column
        return (tensors[0], tensors[1], is_transposed) if is_product else None
    if node.target not in (aten.matmul.default, aten.bmm.default) or rank(node) < 3:
        return None
    a, b = operands(node)
    return (a, b, False) if rank(a) >= 2 and rank(b) >= 2 else None


def _transposed(x: Node) -> Node | None:
    """The tensor of which `x` is the `.mT`."""
    last = {rank(x) - 2, rank(x) - 1}
    if calls(x, aten.transpose) and {dim % rank(x) for dim in operands(x)[1:]} == last:
        return source(x)
    return source(x) if calls(x, aten.mT) else None


def _unscaled(x: Node) -> tuple[Node, float]:
    found = scaled(x) if sole_user(x) else None
    return found if found and dtype(found[0]) == dtype(x) else (x, 1.0)


def _scores(node: Any, steps: int) -> _Scores | None:
    if steps == 0 or not is_tensor(node):
        return None
    if factors := _matrix_product(node):
        (q, q_scale), (k, k_scale) = _unscaled(factors[0]), _unscaled(factors[1])
        keys = k if factors[2] else _transposed(k) or k
        is_columns = not factors[2] and keys is k
        return _Scores(q, keys, q_scale * k_scale) if not is_columns else None
    if is_cast(node):
        return _scores(source(node), steps - 1)
    if (found := scaled(node)) and (inner := _scores(found[0], steps - 1)) and found[1] > 0:
        biases = tuple((bias, factor * found[1]) for bias, factor in inner.biases)
        scale, fill = inner.scale * found[1], inner.fill * found[1]
        return inner._replace(scale=scale, biases=biases, fill=fill)
    for left, bias in both_orders(node, aten.add):
        if is_tensor(bias) and _fits(bias, left) and (inner := _scores(left, steps - 1)):
            is_plain = inner.fill == -math.inf and dtype(bias).is_floating_point
            return inner._replace(biases=(*inner.biases, (bias, 1.0))) if is_plain else None
    return _filled_scores(node, steps)


def _filled_scores(node: Node, steps: int) -> _Scores | None:
    if calls(node, aten.masked_fill):
        (kept, mask, filler), is_visible = operands(node), False
    elif calls(node, aten.where) and len(node.args) == 3:
        mask, kept, filler = operands(node)
        if not (is_visible := number(filler) is not None):
            kept, filler = filler, kept
    else:
        return None
    inner, fill = _scores(kept, steps - 1), number(filler)
    if inner is None or fill is None or fill > HIDDEN_SCORE or not _fits(mask, kept):
        return None
    if (inner.masks and inner.fill != fill) or (inner.biases and fill != -math.inf):
        return None
    return inner._replace(masks=(*inner.masks, (mask, is_visible)), fill=fill)


def _fits(mask: Node, scores: Any) -> bool:
    return is_tensor(scores) and broadcasts(shape(mask), shape(scores))


def _visible(graph: Graph, scores: _Scores) -> Node:
    masks = [m if shown else graph.call(aten.logical_not.default, m) for m, shown in scores.masks]
    while len(masks) > 1:
        masks.append(graph.call(aten.logical_and.default, masks.pop(), masks.pop()))
    return masks[0]


def _one_mask(graph: Graph, scores: _Scores, wanted: torch.dtype) -> Node | None:
    if scores.fill > HIDDEN_SCORE:
        raise Declined("its hidden keys keep some weight")
    total = None
    for bias, factor in scores.biases:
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
