"""The columns of a scatter: counters like j in `out[index[i], j] += v`."""

import dataclasses

from tvm_bridge.loops._expressions import ONE, Expr, coefficient, minimum
from tvm_bridge.loops._statements import Block, Loop, Nest, Store, axes_of, walk, with_blocks
from tvm_bridge.loops.analysis._updates import affected_by, with_deciders


def columns_of(nest: Nest, tensors: set[str]) -> set[Expr]:
    """The counters that only choose among elements, each of which has as many terms."""
    counters = {x for each in walk([nest]) for x, _ in axes_of(each)}
    updates = [
        (x, inputs)
        for x, inputs in with_deciders(nest.body)
        if isinstance(x, Store) and x.element.tensor in tensors
    ]

    def is_column(axis: Expr) -> bool:
        affected = affected_by([axis], nest.body)
        for store, conditions in updates:
            moving = [x for x in store.element.args if not affected.isdisjoint(x.leaves)]
            if len(moving) != 1 or not affected.isdisjoint(conditions):
                return False
            is_plain = moving[0].is_static and moving[0].leaves & counters == {axis}
            if not is_plain or coefficient(moving[0], axis) != ONE:
                return False
        return True

    return set(filter(is_column, counters))


def with_one_column(block: Block, columns: set[Expr]) -> Block:
    result = []
    for original in block:
        each = with_blocks(original, lambda inner: with_one_column(inner, columns))
        axes = tuple((x, minimum(y, 1) if x in columns else y) for x, y in axes_of(each))
        if isinstance(each, Nest):
            each = dataclasses.replace(each, axes=axes)
        elif isinstance(each, Loop):
            each = dataclasses.replace(each, extent=axes[0][1])
        result.append(each)
    return tuple(result)
