"""The tensors that hold the same tokens as an attention's keys, and the steps between them."""

import contextlib
import operator
from typing import Any, NamedTuple

from torch.fx import Node

from torch_kernels._torch_compat import FakeTensor, tree_leaves
from torch_kernels.rewrite.graph._nodes import (
    aten,
    calls,
    equal,
    operands,
    ours,
    shape,
    source,
    value,
)
from torch_kernels.rewrite.padding._builder import Builder
from torch_kernels.rewrite.padding._experts import experts
from torch_kernels.rewrite.padding._independence import is_regrouping, labelled, results_of
from torch_kernels.rewrite.padding._layouts import Axis, Extents, Layout, NotPerToken, axes_in

ATTENTIONS = aten.scaled_dot_product_attention, ours.attention


class Step(NamedTuple):
    """An op whose result for a token depends on no other token of `inputs`."""

    inputs: dict[Node, Layout]
    outputs: list[Layout]


class Tokens:
    """An encoder's tokens and a decoder's are two of these, also where they are equally many.

    Attributes:
        layouts: Of the tensors that have each token once.
        steps: Attention is one for its queries.
    """

    def __init__(self, builder: Builder, keys: Node) -> None:
        self.extents = Extents(shape(keys)[0], shape(keys)[2])
        self.layouts: dict[Node, Layout] = {}
        self.steps: dict[Node, Step] = {}
        self._builder, self._device = builder, value(keys).device
        self._pending: list[Node] = []
        with contextlib.suppress(NotPerToken):
            self._add(keys, self.extents.leading(shape(keys), 2))
        while self._pending:
            x = self._pending.pop()
            is_item = x.target is operator.getitem and isinstance(x.args[1], int)
            for node in (source(x) if is_item else x, *x.users):
                if node not in self.steps and not (builder.is_early(node) or node < builder.top):
                    with contextlib.suppress(NotPerToken):
                        self._follow(node, self._step(node, x))

    def has_heads_layout(self, x: Node) -> bool:
        """Whether it is `(batch, heads, seq, head_dim)` of these tokens."""
        layout = self.layouts.get(x, ())
        if len(layout) != 4 or not equal(shape(x)[::2], self.extents):
            return False
        return layout == self.extents.leading(shape(x), 2)

    def _add(self, x: Node, layout: Layout) -> None:
        if x not in self.layouts:
            self.layouts[x] = layout
            self._pending.append(x)

    def _follow(self, node: Node, step: Step) -> None:
        for x in (*map(value, step.inputs), *results_of(node)):
            if type(x) is not FakeTensor or x.device != self._device:
                raise NotPerToken
        is_single = isinstance(value(node), FakeTensor)
        if not is_single and any(user.target is not operator.getitem for user in node.users):
            raise NotPerToken
        items: Any = {node: 0} if is_single else {user: user.args[1] for user in node.users}
        if any(self.layouts.get(x, step.outputs[i]) != step.outputs[i] for x, i in items.items()):
            raise NotPerToken
        self.steps[node] = step
        for x, index in items.items():
            self._add(x, step.outputs[index])
        for x, layout in step.inputs.items():
            if axes_in(layout) == axes_in(step.outputs[0]) and equal(
                self.extents.shape(layout), shape(x)
            ):
                self._add(x, layout)

    def _step(self, node: Node, x: Node) -> Step:
        """From the layout of `x`, which is an argument of the node or one of its results."""
        extents, layout = self.extents, self.layouts[x]
        is_input = node in x.users
        if calls(node, *ATTENTIONS):
            if not self.has_heads_layout(x) or (is_input and x is not source(node)):
                raise NotPerToken
            if not equal(shape(source(node))[:-1], shape(node)[:-1]):
                raise NotPerToken
            q, out = (extents.leading(shape(each), 2) for each in (source(node), node))
            return Step({source(node): q}, [out])
        if node.target is experts:
            return self._of_experts(node, x)
        if is_regrouping(node):
            if is_input and x is not source(node):
                raise NotPerToken
            before, after = (extents.reshaped(layout, shape(each)) for each in (source(node), node))
            return Step({source(node): before}, [after])

        inputs, outputs = labelled(node)
        if is_input:
            known = next((labels for each, labels in inputs if each is x), None)
        else:
            known = outputs[0 if x is node else operator.index(x.args[1])]  # type: ignore[arg-type]
        if known is None:
            raise NotPerToken
        found = [
            (each, extents.matched(layout, known, labels, shape(each))) for each, labels in inputs
        ]
        pairs = zip(outputs, results_of(node), strict=True)
        results = [extents.matched(layout, known, labels, each.shape) for labels, each in pairs]
        if any(axes_in(each) != axes_in(layout) for each in results):
            raise NotPerToken
        step = Step({each: own for each, own in found if own}, results)
        # Each use of an argument must see the same tokens.
        uses = tree_leaves((node.args, node.kwargs))
        for each, own in step.inputs.items():
            if found.count((each, own)) < uses.count(each):
                raise NotPerToken
        return step

    def _of_experts(self, node: Node, x: Node) -> Step:
        tokens = tuple(each for each in self.layouts[x][0] if isinstance(each, Axis))
        if tokens not in ((Axis.BATCH, Axis.POSITION), (Axis.POSITION,)):
            raise NotPerToken
        found = {y: self.extents.of_rows(tokens, shape(y)) for y in (node, *operands(node)[0])}
        if found.get(x) != self.layouts[x]:
            raise NotPerToken
        result = found.pop(node)
        return Step(found, [result])
