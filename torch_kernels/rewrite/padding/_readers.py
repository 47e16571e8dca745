"""The users of a tensor that depend on only some of its tokens, and which tokens those are."""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_kernels._torch_compat import tree_leaves
from torch_kernels.ops._core._operands import typical
from torch_kernels.ops.attention._meaning import Call
from torch_kernels.rewrite.graph._nodes import (
    RESHAPES,
    arguments,
    aten,
    both_orders,
    calls,
    dtype,
    equal,
    is_cast,
    is_tensor,
    needs_gradient,
    number,
    operands,
    ours,
    rank,
    shape,
    source,
)
from torch_kernels.rewrite.padding import _tensors
from torch_kernels.rewrite.padding._builder import Builder
from torch_kernels.rewrite.padding._layouts import Axis, axes_in
from torch_kernels.rewrite.padding._tokens import ATTENTIONS, Tokens
from torch_kernels.rewrite.patterns._masks import HIDDEN_SCORE, terms_of_keys

# Adds the nodes of a `(batch, length)` boolean, which is true for the tokens that are needed.
Need = Callable[[], Node]

_INDEXING = aten.index, aten._unsafe_index
_LOSSES = ours.linear_cross_entropy, aten.cross_entropy_loss


class Masked(NamedTuple):
    """A node that is `fill` at all the tokens that it does not need."""

    need: Need
    fill: Any


def masked_keys(builder: Builder, node: Node) -> Node | None:
    """The keys of an attention whose mask can hide padding, and is known before any layer."""
    if not calls(node, *ATTENTIONS):
        return None
    _, k, v, mask = operands(node)[:4]
    if mask is None or rank(k) != 4 or rank(v) != 4:
        return None
    if not builder.is_early(mask := _without_bias(mask)):
        return None
    batch, _, length, _ = shape(k)
    sizes = (*[1] * 4, *shape(mask))[-4:]
    fits = equal((sizes[0], sizes[3]), (batch, length)) and equal(shape(v)[::2], (batch, length))
    if calls(node, ours.attention) and Call(*operands(node)).offsets is not None:
        return None
    return k if fits and not equal(length, 0) and not equal(length, 1) else None


def _without_bias(mask: Node) -> Node:
    """The flags of `where(flags, learnt bias, lowest)`, as T5 has it; else the mask."""
    made = source(mask) if calls(mask, aten.contiguous) else mask
    if not calls(made, aten.where) or len(made.args) != 3:
        return mask
    flags: Node
    flags, bias, fill = operands(made)
    while calls(bias, aten.unsqueeze, aten.permute, aten.slice):
        bias = source(bias)
    is_hiding = calls(bias, aten.embedding) and isinstance(fill, float) and fill <= HIDDEN_SCORE
    return flags if is_hiding else mask


class Readers:
    """`unseen` are the positions of the graph's outputs whose padding may become zeros.

    In a layer of a stack the `wanted` tokens may not, and only those and the keys can be read.

    Attributes:
        picks: For a tensor and a user that only takes a few of its rows, their tokens' numbers.
    """

    def __init__(
        self, builder: Builder, tokens: Tokens, unseen: Collection[int], wanted: Node | None
    ) -> None:
        self._builder, self._tokens, self._unseen, self._wanted = builder, tokens, unseen, wanted
        self.picks: dict[tuple[Node, Node], Need] = {}
        nodes = builder.graph.module.graph.nodes
        self.attentions = [
            node
            for node in nodes
            if (k := masked_keys(builder, node)) and tokens.has_heads_layout(k)
        ]

    @functools.cached_property
    def real(self) -> Node:
        """The tokens that some attention sees."""
        return self.union([functools.partial(self.keys, node) for node in self.attentions])

    @functools.cached_property
    def shown(self) -> Node:
        """The tokens that an unseen output keeps."""
        wanted = self._wanted
        return self.real if wanted is None else self.union([lambda: self.real, lambda: wanted])

    def union(self, needs: Collection[Need]) -> Node:
        either = functools.partial(self._builder.at_top, torch.logical_or)
        return functools.reduce(either, dict.fromkeys(need() for need in needs))

    def keys(self, attention: Node) -> Node:
        builder, (_, k, _, mask, _, is_banded) = self._builder, operands(attention)[:6]
        if calls(attention, ours.attention):
            call = Call(*operands(attention))
            is_banded = is_banded or call.has_window or call.key_lengths is not None
        if (flags := _without_bias(mask)) is not mask:
            mask = builder.at_top(aten.where.Scalar, flags, 0.0, HIDDEN_SCORE)
        # They are no larger than the batch, where the whole mask may be a square.
        terms = terms_of_keys(builder.graph, mask) if dtype(mask) == torch.bool else []
        terms = [x for x in terms if equal(math.prod(shape(x)), shape(k)[0] * shape(k)[2])]
        seen = (builder.at_top(_tensors.seen_keys, x, is_banded) for x in terms or [mask])
        found: Node = functools.reduce(functools.partial(builder.at_top, torch.logical_and), seen)
        return found

    def needs(self, x: Node, user: Node) -> list[Need] | None:
        """None if the user may depend on any token of `x`."""
        if self.is_unseen(x, user) or calls(user, aten.sym_size, aten.sym_numel):
            return [lambda: self.shown]
        if user in self.attentions:
            q, _, _, mask = operands(user)[:4]
            is_read = x not in (q, mask) and self._tokens.has_heads_layout(x)
            return [functools.partial(self.keys, user)] if is_read else None
        if self._wanted is not None:
            return None
        layout = self._tokens.layouts[x]
        dims = 1 + max(dim for dim, each in enumerate(layout) if axes_in((each,)))
        factors = [factor for each in layout[:dims] for factor in each]
        if factors not in ([Axis.BATCH, Axis.POSITION], [Axis.POSITION]):
            return None

        def numbers() -> Node:
            found: Node = self._builder.at_top(_tensors.token_numbers, self.real, layout[:dims])
            return found

        return self._of_rows(x, user, numbers, rank(x) - dims)

    def needs_keys(self, x: Node, user: Node) -> bool:
        return user in self.attentions or self.is_unseen(x, user)

    def is_unseen(self, x: Node, user: Node) -> bool:
        """Whether the user only returns `x`, or a part, to a caller who does not read padding."""
        if user.op == "output":
            outputs = enumerate(tree_leaves(user.args))
            return all(index in self._unseen for index, each in outputs if each is x)
        return calls(user, aten.slice) and all(self.is_unseen(user, each) for each in user.users)

    def masked(self, node: Node) -> Masked | None:
        """For a step that multiplies by a mask of the tokens, or fills in a constant by one."""
        choices: list[tuple[Any, Any, bool]] = [
            (x, 0, False) for _, x in both_orders(node, aten.mul)
        ]
        if calls(node, aten.masked_fill):
            choices.append((node.args[1], operands(node)[2], True))
        elif calls(node, aten.where) and len(node.args) == 3:
            mask, if_true, if_false = operands(node)
            choices += [(mask, if_false, False), (mask, if_true, True)]
        for given, filler, hides in choices if self._wanted is None else ():
            mask, fill = given, number(filler)
            if fill is None or not is_tensor(mask) or not self._builder.is_early(mask):
                continue
            # A cast keeps zeros, but may also make some.
            copies = (aten.expand, aten.to) if calls(node, aten.mul) else (aten.expand,)
            while calls(mask, *copies):
                mask = source(mask)
            layout = self._tokens.layouts[node]
            axes = tuple(tuple(x for x in each if isinstance(x, Axis)) for each in layout)
            sizes = (*[1] * rank(node), *shape(mask))[rank(mask) :]
            is_per_token = equal(sizes, self._tokens.extents.shape(axes))
            if is_per_token and not needs_gradient(mask) and dtype(node).is_floating_point:
                top = functools.partial(self._builder.at_top, _tensors.shown_tokens, mask)
                return Masked(lambda: top(self.real, axes, hides), fill)  # noqa: B023
        return None

    def _of_rows(self, x: Node, user: Node, numbers: Need, features: int) -> list[Need] | None:
        """`numbers` says which token each row of `x` is. A row has `features` dimensions."""
        top, is_early = self._builder.at_top, self._builder.is_early
        if user.op != "call_function" or not user.args or user.args[0] is not x:
            return None
        if x in tree_leaves((user.args[1:], user.kwargs)) or self._builder.graph.is_written(user):
            return None
        if calls(user, *_LOSSES):
            target, ignored = (arguments(user)[name] for name in ("target", "ignore_index"))
            has_classes = features == 1 and equal(shape(target), shape(x)[:-1])
            is_by_row = calls(user, ours.linear_cross_entropy) or rank(x) == 2
            if not (has_classes and is_by_row and is_early(target) and is_early(ignored)):
                return None

            def counted() -> Any:
                rows = top(_tensors.counted, numbers(), target, ignored, self.real)
                return top(_tensors.among, rows, self.real)

            return [counted]

        if (step := _step_on_rows(user, rank(x) - features)) is None:
            return None
        if not self._builder.graph.target.has_inductor and _may_pass_the_end(user):
            return None
        function, *args = step
        if not all(map(is_early, tree_leaves(args))):
            return None

        def taken() -> Node:
            found: Node = top(function, numbers(), *args)
            return found

        if 2 * typical(math.prod(shape(user))) <= typical(math.prod(shape(x))):
            if function is not _tensors.gathered:
                self.picks[x, user] = taken
            is_batch = self._tokens.layouts.get(x, ())[:2] == ((Axis.BATCH,), (Axis.POSITION,))
            is_column = is_batch and calls(user, aten.select) and args[0] == 1
            return [
                lambda: top(
                    _tensors.one_of_each if is_column else _tensors.among, taken(), self.real
                )
            ]
        if function is _tensors.gathered:
            return None
        further = [self._of_rows(user, each, taken, features) for each in user.users]
        return None if None in further else [need for each in further for need in each or ()]


def _may_pass_the_end(node: Node) -> bool:
    """Such a slice has fewer rows than were traced. Only a compiled graph has guards for that."""
    if not calls(node, aten.slice):
        return False
    x, dim, *bounds, _ = operands(node)
    is_far = (not isinstance(each, int | None) or 1 < abs(each or 0) < 2**62 for each in bounds)
    return not isinstance(shape(x)[dim], int) and any(is_far)


def _step_on_rows(node: Node, dims: int) -> tuple[Any, ...] | None:
    """A function and its further arguments that do to the first `dims` what the node does."""
    x = source(node)
    if is_cast(node) or calls(node, aten.contiguous):
        return (aten.alias.default,)
    if calls(node, *RESHAPES) and rank(node) > 0 and equal(shape(node)[1:], shape(x)[dims:]):
        return (aten.flatten.using_ints,)
    if calls(node, *_INDEXING):
        indices = operands(node)[1]
        is_plain = all(each is None or dtype(each).itemsize > 1 for each in indices)
        return (_indexed, *indices) if is_plain and len(indices) <= dims else None
    if calls(node, aten.select, aten.slice, aten.index_select, aten.gather):
        _, dim, *rest = operands(node)
        if (dim := dim % rank(x)) >= dims:
            return None
        if not calls(node, aten.gather):
            return node.target, dim, *rest
        return _tensors.gathered, dim, rest[0]
    return None


def _indexed(x: torch.Tensor, *indices: torch.Tensor | None) -> torch.Tensor:
    return x[tuple(slice(None) if index is None else index for index in indices)]
