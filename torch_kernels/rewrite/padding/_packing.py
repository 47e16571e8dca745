"""Decides which steps can leave out the tokens that nothing needs, and rewrites them."""

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from torch_kernels.ops._core._operands import typical
from torch_kernels.ops.attention._meaning import Call
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite.graph._layout import dim_order
from torch_kernels.rewrite.graph._nodes import (
    aten,
    calls,
    equal,
    is_tensor,
    needs_gradient,
    operands,
    ours,
    rank,
    shape,
    source,
    value,
)
from torch_kernels.rewrite.padding import _tensors
from torch_kernels.rewrite.padding._builder import Builder
from torch_kernels.rewrite.padding._experts import experts
from torch_kernels.rewrite.padding._independence import is_regrouping
from torch_kernels.rewrite.padding._layouts import Extents, Layout, packed_shape
from torch_kernels.rewrite.padding._readers import Need, Readers
from torch_kernels.rewrite.padding._tensors import Rows
from torch_kernels.rewrite.padding._tokens import ATTENTIONS, Tokens
from torch_kernels.rewrite.padding._worth import Work, repays_attending_apart
from torch_kernels.rewrite.patterns._masks import key_mask_terms


class Packing:
    """A step skips tokens if all that follow it do, or read only some.

    Attributes:
        obstacle: The last user that has made a step compute every token.
    """

    def __init__(self, builder: Builder, tokens: Tokens, readers: Readers) -> None:
        self._builder, self._tokens, self._readers = builder, tokens, readers
        # The steps whose results may be anything at the tokens that are not needed.
        self._partial: dict[Node, None] = {}
        self._needs: dict[Node, list[Need]] = {}
        self._fills: dict[Node, Any] = {}
        # For each attention that takes packed rows, the terms of its mask.
        self._key_masks: dict[Node, list[Node]] = {}
        self.obstacle: Node | None = None
        for node in reversed(builder.graph.module.graph.nodes):
            if node in tokens.steps:
                self._consider(node)

    def work(self) -> tuple[Work, Work]:
        """That which is packed, and all."""
        return self._work(self._partial), self._work(self._tokens.steps)

    @property
    def packs_attention(self) -> bool:
        return all(self._is_packed(node) for node in self._partial)

    def reads_only_needed(self, x: Node) -> bool:
        return x in self._tokens.layouts and all(self._skips_in(user, x) for user in x.users)

    def needed(self) -> Node:
        found = self._readers.union([need for each in self._needs.values() for need in each])
        if any(Call(*operands(node)).has_window for node in self._key_masks):
            found = self._builder.at_top(_tensors.without_holes, found)
        return found

    def split_off_tail(self, least_flops: float) -> "Packing | None":
        """The steps after the last attention, which need no keys. Apply them before the others."""
        tail, readers = copy.copy(self), self._readers
        tail._partial, tail._key_masks = {}, {}
        for node in self._partial:
            uses = [(x, user) for x in _results(node) for user in x.users]
            is_plain = not calls(node, *ATTENTIONS) and node not in self._fills
            if is_plain and not any(
                user not in tail._partial
                if self._skips_in(user, x)
                else readers.needs_keys(x, user)
                for x, user in uses
            ):
                tail._partial[node] = None
        tail._needs = {node: self._needs[node] for node in tail._partial}
        if tail.work()[0].flops_per_token < least_flops:
            return None
        self._partial = {node: None for node in self._partial if node not in tail._partial}
        return tail

    def apply(self, rows: Rows) -> None:
        """Leaves the padded steps in the graph, with no users but each other."""
        builder, layouts = self._builder, self._tokens.layouts
        fuses = builder.graph.target.has_inductor
        packed: dict[Node, Node] = {}
        gathered: dict[Any, Node] = {}

        def as_packed(x: Node, layout: Layout, user: Node) -> Node:
            if x in packed and layouts[x] == layout:
                return packed[x]
            if builder.is_early(x) and not needs_gradient(x):
                found: Node = builder.at_top(_tensors.pack, x, rows, layout, False, fuses)
                return found
            key = x, layout, builder.graph.modes[user]
            if key not in gathered or builder.graph.is_written(x):
                gathered[key] = builder.trace(
                    _tensors.pack, x, rows, layout, needs_gradient(x), fuses
                )
            return gathered[key]

        for node in filter(self._is_packed, reversed(self._partial)):
            with builder.before(node, node):
                take = functools.partial(as_packed, user=node)
                if node in self._key_masks:
                    new = self._attention(node, take, rows)
                else:
                    new = self._step(node, take)
                for x in _results(node):
                    packed[x] = new if x is node else builder.call(operator.getitem, new, x.args[1])
                    self._spread(x, packed[x], rows)

    def _consider(self, node: Node) -> None:
        needs: list[Need] = []
        for x in _results(node):
            if self._builder.graph.is_written(x):
                return
            for user in x.users:
                found = [] if self._skips_in(user, x) else self._readers.needs(x, user)
                if found is not None:
                    needs += found
                elif x is node and (masked := self._readers.masked(node)):
                    needs.append(masked.need)
                    self._fills[node] = masked.fill
                else:
                    self.obstacle = self.obstacle or user
                    return
        self._partial[node] = None
        self._needs[node] = needs
        if (terms := self._packed_mask(node)) is not None:
            self._key_masks[node] = terms
            needs.append(functools.partial(self._readers.keys, node))

    def _skips_in(self, user: Node, x: Node) -> bool:
        """Whether the user is a step that needs no more tokens of `x` than of its own result."""
        if user not in self._partial:
            return False
        if calls(user, *ATTENTIONS) and x in operands(user)[1:4]:
            return user in self._key_masks
        return self._tokens.steps[user].inputs.get(x) == self._tokens.layouts[x]

    def _is_packed(self, node: Node) -> bool:
        return node in self._partial and (node in self._key_masks or not calls(node, *ATTENTIONS))

    def _packed_mask(self, node: Node) -> list[Node] | None:
        if node not in self._readers.attentions:
            return None
        if not calls(node, ours.attention) and not repays_attending_apart(
            self._builder.graph, node
        ):
            return None
        call: Any = Call(*operands(node))
        if call.key_lengths is not None or not all(map(self._tokens.has_heads_layout, call[:3])):
            return None
        return key_mask_terms(self._builder.graph, call, shape(call.k)[2])

    def _attention(self, node: Node, take: Callable[..., Node], rows: Rows) -> Node:
        top, call = self._builder.at_top, Call(*operands(node))
        q, k, v = (take(x, self._tokens.layouts[x]) for x in operands(node)[:3])
        # Padding is computed where a label counts, or to make up the rows, but is never a key.
        terms = (top(_tensors.packed_keys, x, rows) for x in self._key_masks[node])
        mask = functools.reduce(functools.partial(top, operator.and_), terms)
        changes: Any = {"q": q, "k": k, "v": v, "attn_mask": mask, "offsets": rows.offsets}
        return self._builder.call(ours.attention.default, *call._replace(**changes))

    def _step(self, node: Node, take: Callable[..., Node]) -> Node:
        inputs, outputs = self._tokens.steps[node]
        new = {x: take(x, layout) for x, layout in inputs.items()}
        if is_regrouping(node) or calls(node, aten.expand):
            op = aten.expand.default if calls(node, aten.expand) else aten.reshape.default
            return self._builder.call(op, new[source(node)], packed_shape(outputs[0]))
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: new.get(x, x))
        return self._builder.call(node.target, *args, **kwargs)

    def _spread(self, x: Node, packed: Node, rows: Rows) -> None:
        """Gives the users of `x` that are not packed a padded tensor again."""
        builder, readers, layout = self._builder, self._readers, self._tokens.layouts[x]
        users = [
            user for user in x.users if not (self._is_packed(user) and self._skips_in(user, x))
        ]
        unseen = [user for user in users if readers.is_unseen(x, user)]
        picks = [user for user in users if (x, user) in readers.picks]
        others = [user for user in users if user not in unseen and user not in picks]
        for user in picks:
            slots = builder.at_top(_tensors.slots_of, readers.picks[x, user](), rows)
            user.replace_all_uses_with(builder.trace(_tensors.pick, packed, slots, layout))
        for group, fill, shown in (
            (unseen, 0, readers.shown if unseen else None),
            (others, self._fills.get(x, 0), rows.needed),
        ):
            if not group:
                continue
            padded = builder.trace(
                _tensors.spread,
                packed,
                rows,
                layout,
                needs_gradient(x),
                shown,
                fill,
                builder.graph.target.has_inductor,
            )
            padded = builder.trace(_tensors.in_order, padded, dim_order(value(x)))
            if not equal(shape(padded), shape(x)):
                raise Declined("a size would change")
            for user in group:
                user.replace_input_with(x, padded)

    def _work(self, nodes: Iterable[Node]) -> Work:
        sizes = [
            (node, math.prod(shape(x)[-2:]) * self._rows_per_token(node))
            for node in nodes
            if not calls(node, aten.embedding, *ATTENTIONS)
            for x in filter(is_tensor, node.all_input_nodes)
            if rank(x) == 2 + (node.target is experts) and x not in self._tokens.steps[node].inputs
        ]
        return Work(sum(2 * typical(size) for _, size in sizes), len(dict(sizes)))

    def _rows_per_token(self, node: Node) -> Any:
        factors = self._tokens.layouts[node][0] if node.target is experts else ()
        return Extents(1, 1).size(factors)


def _results(node: Node) -> list[Node]:
    return [node] if is_tensor(node) else list(node.users)
