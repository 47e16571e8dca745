"""Reads the scores of a spelled-out attention: their product, scale, biases and masks."""

import math
import operator
import sys
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from torch_kernels._torch_compat import tree_leaves
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    aten,
    both_orders,
    broadcasts,
    calls,
    dtype,
    equal,
    is_cast,
    is_tensor,
    number,
    operands,
    rank,
    rounded,
    scaled,
    shape,
    sole_user,
    source,
)

_SCORE_STEPS = 13


class Bias(NamedTuple):
    tensor: Node
    factor: float
    scores_rank: int


class Mask(NamedTuple):
    tensor: Node
    shows: bool  # Whether True stands for a key that is seen.
    scores_rank: int


class Scores(NamedTuple):
    """`scale * q @ k.mT`, capped, plus the biases, each times a factor; and `fill` where hidden.

    Attributes:
        heads: Their number, if the scores are reshaped between `(batch * heads, ...)` and
            `(batch, heads, ...)` on the way.
    """

    q: Node
    k: Node
    scale: float = 1.0
    biases: tuple[Bias, ...] = ()
    masks: tuple[Mask, ...] = ()
    fill: float = -math.inf
    heads: int | None = None
    softcap: float = 0.0

    def through(self, reshape: Node) -> "Scores | None":
        """After a node for which `is_regrouping` holds."""
        if rank(reshape) == rank(source(reshape)):
            return self
        heads = shape(max(reshape, source(reshape), key=rank))[1]
        if not is_concrete_int(heads) or heads == 0 or self.heads not in (None, int(heads)):
            return None
        return self._replace(heads=int(heads))

    def by_head(self, graph: Graph) -> "Scores":
        """The same, with all its tensors made for scores of rank 4."""

        def moved(term: Any) -> Any:
            is_merged = term.scores_rank == rank(term.tensor) == 3
            if not is_merged or equal(shape(term.tensor)[0], 1):
                return term
            return term._replace(tensor=self.split(graph, term.tensor), scores_rank=4)

        q, k = self.split(graph, self.q), self.split(graph, self.k)
        biases, masks = tuple(map(moved, self.biases)), tuple(map(moved, self.masks))
        return self._replace(q=q, k=k, biases=biases, masks=masks)

    def split(self, graph: Graph, x: Node) -> Node:
        return graph.call(aten.unflatten.int, x, 0, [-1, self.heads]) if rank(x) == 3 else x


def is_regrouping(node: Any) -> bool:
    """Whether a node merges the batch with the heads, parts them, or keeps its input's shape."""
    if not calls(node, *RESHAPES) or {rank(node), rank(source(node))} - {3, 4}:
        return False
    before, after = shape(source(node)), shape(node)
    is_same_rank = len(before) == len(after)
    return dtype(node) == dtype(source(node)) and (
        equal(before, after) if is_same_rank else equal(before[-2:], after[-2:])
    )


def matrix_product(node: Node) -> tuple[Node, Node, bool] | None:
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


def scores_of(node: Any, steps: int = _SCORE_STEPS) -> Scores | None:
    if steps == 0 or not is_tensor(node):
        return None
    if factors := matrix_product(node):
        return _product(*factors)
    if calls(node, aten.baddbmm):
        return _biased_product(node)
    if is_cast(node):
        return scores_of(source(node), steps - 1)
    if is_regrouping(node):
        inner = scores_of(source(node), steps - 1)
        return inner and inner.through(node)
    if (found := scaled(node)) and (inner := scores_of(found[0], steps - 1)) and found[1] > 0:
        biases = tuple(x._replace(factor=x.factor * found[1]) for x in inner.biases)
        scale, fill = inner.scale * found[1], inner.fill * found[1]
        return inner._replace(
            scale=scale, biases=biases, fill=fill, softcap=inner.softcap * found[1]
        )
    if calls(node, aten.tanh) and (inner := scores_of(source(node), steps - 1)):
        is_plain = not (inner.biases or inner.masks or inner.softcap)
        return inner._replace(softcap=1.0) if is_plain else None
    for left, bias in both_orders(node, aten.add):
        if is_tensor(bias) and _fits(bias, left) and (inner := scores_of(left, steps - 1)):
            is_plain = inner.fill == -math.inf and dtype(bias).is_floating_point
            biases = *inner.biases, Bias(bias, 1.0, rank(node))
            return inner._replace(biases=biases) if is_plain else None
    return _filled_scores(node, steps)


def bias_by_window(graph: Graph, node: Node) -> None:
    """Swin parts the batch into images and windows, only to add each window's mask."""
    if not calls(node, *RESHAPES) or rank(node) != 4 or not sole_user(source(node)):
        return
    for parted, bias in both_orders(source(node), aten.add):
        if not calls(parted, *RESHAPES) or not is_tensor(bias) or not _fits(bias, parted):
            continue
        whole, sizes = source(parted), shape(parted)
        is_undone = equal(shape(whole), shape(node)) and equal(sizes[2:], shape(node)[1:])
        scores = scores_of(whole) if is_undone and is_concrete_int(sizes[1]) else None
        if scores and equal(shape(scores.q)[:-2], shape(node)[:2]):
            # The queries give the number of images, which may be dynamic.
            windows = graph.call(aten.unflatten.int, scores.q, 0, [-1, int(sizes[1])])
            for dim in (2, 3, 4):
                windows = graph.call(aten.slice.Tensor, windows, dim, 0, 1)
            zeros = graph.call(aten.zeros_like.default, windows, dtype=dtype(bias))
            each = graph.call(aten.add.Tensor, zeros, bias)
            flat = graph.call(aten.flatten.using_ints, each, 0, 1)
            graph.replace({node: graph.call(aten.add.Tensor, whole, flat)})
            return


def logits_of(softmax: Node) -> Node:
    """Its input, before the largest of each row was subtracted."""
    x = source(softmax)
    if not calls(x, aten.sub) or len(x.args) != 2 or x.kwargs:
        return x
    top: Any = x.args[1]
    top = source(top) if calls(top, aten.detach) else top
    if getattr(top, "target", None) is operator.getitem and top.args[1] == 0:
        top = source(top)
    if getattr(top, "target", None) not in (aten.max.dim, aten.amax.default):
        return x
    inner, dims, keeps = operands(top)
    is_last = tree_leaves(dims) in ([-1], [rank(x) - 1])
    return source(x) if inner is source(x) and is_last and keeps else x


def beside_sinks(logits: Node, kept: Node) -> tuple[Node, Node] | None:
    """The scores and the `(1, heads, 1, 1)` sinks, if the slice `kept` leaves out just those."""
    if not calls(logits, aten.cat) or rank(logits) != 4:
        return None
    (parts, dim), (_, cut, start, end, step) = operands(logits), operands(kept)
    if len(parts) != 2 or dim % 4 != 3 or cut % 4 != 3 or step != 1:
        return None
    is_last = start in (None, 0) and end == -1
    if not is_last and not (start == 1 and end in (None, sys.maxsize)):
        return None
    scores, sinks = parts if is_last else parts[::-1]
    if not equal(shape(sinks)[-1], 1) or not equal(shape(kept), shape(scores)):
        return None
    while (is_cast(sinks) and dtype(sinks).itemsize >= dtype(source(sinks)).itemsize) or calls(
        sinks, aten.expand
    ):
        sinks = source(sinks)
    fits = equal((1, *shape(sinks))[-4:], (1, shape(scores)[1], 1, 1))
    return (scores, sinks) if fits else None


def _product(left: Node, right: Node, is_transposed: bool) -> Scores | None:
    (q, q_scale), (k, k_scale) = _unscaled(left), _unscaled(right)
    keys = k if is_transposed else _transposed(k)
    return None if keys is None else Scores(q, keys, q_scale * k_scale)


def _biased_product(node: Node) -> Scores | None:
    bias, left, right, *factors = operands(node)
    (beta, alpha), scores = map(number, factors), _product(left, right, False)
    if scores is None or alpha is None or beta is None:
        return None
    # With a beta of 0 the bias is not read, and is often uninitialised.
    biases = (Bias(bias, beta, rank(node)),) if beta else ()
    return scores._replace(scale=scores.scale * alpha, biases=biases)


def _filled_scores(node: Node, steps: int) -> Scores | None:
    if calls(node, aten.masked_fill):
        (kept, mask, filler), is_visible = operands(node), False
    elif calls(node, aten.where) and len(node.args) == 3:
        mask, kept, filler = operands(node)
        if not (is_visible := number(filler) is not None):
            kept, filler = filler, kept
    else:
        return None
    inner, fill = scores_of(kept, steps - 1), number(filler)
    if inner is None or fill is None or not fill < math.inf or not _fits(mask, kept):
        return None
    fill = rounded(fill, dtype(node))
    if (inner.masks and inner.fill != fill) or (inner.biases and fill != -math.inf):
        return None
    return inner._replace(masks=(*inner.masks, Mask(mask, is_visible, rank(node))), fill=fill)


def _fits(mask: Node, scores: Any) -> bool:
    return is_tensor(scores) and broadcasts(shape(mask), shape(scores))
