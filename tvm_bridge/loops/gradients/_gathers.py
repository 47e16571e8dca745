"""Turns sums into shifted elements into loops over those elements, which are independent."""

import math
from collections.abc import Collection

from tvm_bridge.loops._expressions import (
    ZERO,
    Expr,
    Type,
    all_of,
    apply,
    at_most,
    coefficient,
    constant,
    counter,
    equal,
    less,
    load,
    negation,
    rebuild,
    size,
    substitute,
)
from tvm_bridge.loops._liveness import locals_assigned, locals_needed
from tvm_bridge.loops._statements import (
    Block,
    If,
    Loop,
    Statement,
    Store,
    as_loops,
    contains,
    guarded,
    in_context,
    loads_in,
    map_expressions,
    stores_in,
    substitute_in,
)
from tvm_bridge.loops.analysis._solver import is_impossible
from tvm_bridge.loops.gradients._flow import Names, pruned

# With a stride, only one in so many iterations finds a term.
_MAX_STRIDE = 4
# A loop that stands before a window, such as a pool's maximum, runs again for each place in it.
_MAX_WINDOW = 25

_Axes = dict[Expr, Expr]


def with_gathers(block: Block, outputs: Collection[str], names: Names) -> Block:
    """`block` only adds to one tensor, so each of its elements may have a nest of its own."""
    elements = list(dict.fromkeys(stores_in(block)))
    result: list[Statement] = []
    for element in elements.copy():
        part = pruned(block, lambda store: store.element == element)  # noqa: B023
        is_shifted = any(sum(y.op == "counter" for y in x.leaves) > 1 for x in element.args)
        if nest := _perfect(part, _MAX_WINDOW if is_shifted else 1):
            elements.remove(element)
            gather = _gather(*nest, element, outputs, keeps_counters=part == block)
            result += substitute_in(gather, names.copies(locals_assigned(gather)))
    return *result, *pruned(block, lambda store: store.element in elements)


def _perfect(block: Block, max_repeats: int) -> tuple[_Axes, Block] | None:
    """The loops around its stores, and all else moved inside. That may repeat other loops."""
    *before, last = block
    if stores_in(before) or isinstance(last, Store):
        return {}, block
    if isinstance(last, If):
        if stores_in(last.body) and stores_in(last.orelse):
            return {}, block
        condition = last.condition if stores_in(last.body) else negation(last.condition)
        inner = _perfect(last.body if stores_in(last.body) else last.orelse, max_repeats)
        nest = inner and (inner[0], guarded(condition, inner[1]))
    else:
        assert isinstance(last, Loop)
        is_box = last.extent.is_static and last.extent.is_invariant
        carries = locals_needed(last.body) & locals_assigned(last.body)
        inner = _perfect(last.body, max_repeats) if is_box and not carries else None
        nest = inner and ({last.counter: last.extent} | inner[0], inner[1])
    if not nest:
        return None
    repeats = math.prod(x.data if x.is_constant else math.inf for x in nest[0].values())
    is_wasteful = repeats > max_repeats and contains(before, Loop)
    return None if is_wasteful else (nest[0], (*before, *nest[1]))


def _gather(
    axes: _Axes, body: Block, element: Expr, outputs: Collection[str], *, keeps_counters: bool
) -> Block:
    """Solves each index for a counter. `keeps_counters` leaves an index that is just one."""
    # Those that index an output are the long loops; the others make the window.
    of_outputs = {leaf for x in loads_in(body) if x.tensor in outputs for leaf in x.leaves}
    contexts = [y for x, y in in_context(as_loops(axes.items(), body)) if isinstance(x, Store)]
    indices = [_unwrapped(index, contexts) for index in element.args]
    places: _Axes = {}
    for dimension in range(len(indices)):
        index = indices[dimension]
        counters = [x for x in axes if x in index.leaves]
        is_known = all(x.op != "counter" or x in axes | places for x in index.leaves)
        if not (index.is_static and counters and is_known) or (keeps_counters and index in axes):
            continue
        solved = min(counters, key=lambda x: x not in of_outputs)
        stride = coefficient(index, solved)
        if stride is None or not stride.is_constant or abs(stride.data) > _MAX_STRIDE:
            continue
        place = counter(f"{element.tensor}_{dimension}")
        places[place] = size(element.tensor, dimension)
        step = constant(abs(stride.data))
        distance = (place - index + stride * solved) * (1 if stride.data > 0 else -1)
        value = apply("floordiv", Type.INT, distance, step)
        is_hit = [
            at_most(ZERO, distance),
            less(value, axes.pop(solved)),
            equal(value * step, distance),
        ]
        body = guarded(all_of(is_hit), substitute_in(body, {solved: value}))
        indices = [substitute(x, {solved: value}) for x in indices]
        indices[dimension] = place
    gathered = load(element.tensor, element.type, indices)

    def at_the_place(value: Expr) -> Expr:
        is_result = value.op == "load" and value.tensor == element.tensor
        return gathered if is_result else rebuild(value, at_the_place)

    return as_loops((places | axes).items(), map_expressions(body, at_the_place))


def _unwrapped(index: Expr, contexts: list[tuple[Expr, ...]]) -> Expr:
    if index.op == "wrap" and all(is_impossible([*x, less(index.args[0], ZERO)]) for x in contexts):
        return index.args[0]
    return index
