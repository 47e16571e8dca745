"""Where a tensor has its batch and its positions.

A layout lists the factors of each dimension, the outermost first. The queries of 4 heads of 8 are
`((BATCH,), (4,), (POSITION,), (8,))`, and rows of 32 features `((BATCH, POSITION), (32,))`. A
packed tensor has the same layout, with a batch of 1 and all its tokens along the position.
"""

import enum
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from torch_kernels.rewrite.graph._nodes import equal


class Axis(enum.Enum):
    BATCH = enum.auto()
    POSITION = enum.auto()


Factors = tuple[Axis | int, ...]
Layout = tuple[Factors, ...]
# Names each dimension, as a letter of an einsum does. An op mixes the values along one with None.
Labels = Sequence[Hashable]


class NotPerToken(Exception):
    """An op mixes tokens, or has them where no layout can say."""


def axes_in(layout: Layout) -> set[Axis]:
    return {factor for factor in itertools.chain(*layout) if isinstance(factor, Axis)}


def packed_shape(layout: Layout) -> list[int]:
    return [-1 if Axis.POSITION in each else Extents(1, 1).size(each) for each in layout]


class Extents(NamedTuple):
    """Those of the two axes. Layouts leave out a batch that is always 1."""

    batch: Any
    length: Any

    def size(self, factors: Factors) -> Any:
        return math.prod(
            self[each is Axis.POSITION] if isinstance(each, Axis) else each for each in factors
        )

    def shape(self, layout: Layout) -> list[Any]:
        return [self.size(factors) for factors in layout]

    def leading(self, sizes: Sequence[Any], position: int) -> Layout:
        """The layout of a tensor that starts with the batch."""
        tokens = {0: () if equal(self.batch, 1) else (Axis.BATCH,), position: (Axis.POSITION,)}
        return tuple(tokens[d] if d in tokens else _static(size) for d, size in enumerate(sizes))

    def of_rows(self, tokens: Factors, sizes: Sequence[Any]) -> Layout:
        """The layout of a tensor that has one row, or a few in a run, for each token."""
        run = _quotient(_expression(sizes[0]), _expression(self.size(tokens)))
        if not run.is_Integer:
            raise NotPerToken
        return ((*tokens, *_static(int(run))), *map(_static, sizes[1:]))

    def reshaped(self, layout: Layout, sizes: Sequence[Any]) -> Layout:
        runs = [
            (is_axis, tuple(run))
            for is_axis, run in itertools.groupby(itertools.chain(*layout), _is_axis)
        ]
        pending = [x for is_axis, run in runs for x in (run if is_axis else [self.size(run)])]
        found = []
        for size in sizes:
            factors, left = [], _expression(size)
            while left != 1 and pending:
                factor = pending.pop(0)
                if not _is_axis(factor) and left.is_Integer and left < factor:
                    pending.insert(0, int(_quotient(sympy.Integer(factor), left)))
                    factor = int(left)
                left = _quotient(left, _expression(self.size((factor,))))
                factors.append(factor)
            found.append(tuple(factors))
        if pending or not equal(self.shape(tuple(found)), sizes):
            raise NotPerToken
        return tuple(found)

    def matched(
        self, layout: Layout, known: Labels, labels: Labels, sizes: Sequence[Any]
    ) -> Layout:
        """That of another tensor of the same op; empty if it is the same for all tokens.

        One that only has the batch counts as expanded along the positions.
        """
        tokens = {name: each for name, each in zip(known, layout, strict=True) if axes_in((each,))}
        if None in tokens:
            raise NotPerToken
        held = [tokens.get(label, ()) for label in labels]
        varying = [() if equal(size, 1) else each for each, size in zip(held, sizes, strict=True)]
        if not any(varying):
            return ()
        found = []
        for each, varies, size in zip(held, varying, sizes, strict=True):
            if varies and not equal(self.size(each), size):
                raise NotPerToken
            found.append(each if varies or each == (Axis.POSITION,) else _static(size))
        if Axis.POSITION not in axes_in(tuple(found)):
            raise NotPerToken
        return tuple(found)


def _is_axis(factor: Axis | int) -> bool:
    return isinstance(factor, Axis)


def _static(size: Any) -> Factors:
    if not is_concrete_int(size) or size == 0:
        raise NotPerToken
    return () if size == 1 else (int(size),)


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _quotient(size: Any, factor: Any) -> Any:
    quotient, remainder = (size / factor).as_numer_denom()
    if remainder != 1:
        raise NotPerToken
    return quotient
