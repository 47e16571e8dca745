"""Finds the sums of floats that a loop carries, however they are spelt."""

import collections
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from tvm_bridge.loops._expressions import Expr, Type
from tvm_bridge.loops._liveness import locals_needed
from tvm_bridge.loops._statements import Assign, Block, Loop, Store, in_context, walk
from tvm_bridge.loops.analysis._dependences import shared_tensors

# What can hold a sum: a local, or the name of a tensor.
Holder: TypeAlias = Expr | str


def holder_of(place: Expr) -> Holder:
    return place.tensor if place.op == "load" else place


def updates(block: Block) -> Iterator[tuple[Expr, Expr]]:
    """Each local or element that is given a value, with that value."""
    for statement in walk(block):
        if isinstance(statement, Assign):
            yield statement.local, statement.value
        elif isinstance(statement, Store):
            yield statement.element, statement.value


def added_operands(value: Expr) -> tuple[Expr, ...]:
    """Those that it passes on, or adds something to."""
    if value.type <= Type.INT:
        return ()
    match value.op:
        case "add":
            return value.args
        case "sub" | "cast" | "as_stored":
            return value.args[:1]
        case "select":
            return value.args[1:]
        case "call" if value.data == "fma":
            return value.args[2:]
    return ()


def addends(value: Expr) -> list[Expr]:
    """The locals and elements that it passes on, or adds something to."""
    if value.op in ("local", "load") and value.type > Type.INT:
        return [value]
    return [each for operand in added_operands(value) for each in addends(operand)]


def sums_of(loop: Loop) -> set[Holder]:
    """The holders through which a value goes from one iteration to the next, and is added to."""
    steps = list(updates(loop.body))
    passes_to: dict[Holder, set[Holder]] = collections.defaultdict(set)
    affects: dict[Holder, set[Holder]] = collections.defaultdict(set)
    for place, value in steps:
        for each in addends(value):
            passes_to[holder_of(each)].add(holder_of(place))
        for source in _sources(value):
            affects[source].add(holder_of(place))

    found: set[Holder] = set()
    for holder in list(passes_to):
        cycle = {x for x in _reached(passes_to, holder) if holder in _reached(passes_to, x)}
        affected = _reached(affects, holder)
        # Beyond `x += term`, a term that depends on the total makes a recurrence, such as a
        # stencil's steps in time.
        is_sum = any(
            holder_of(running) in cycle and (running == place or affected.isdisjoint(terms))
            for place, value in steps
            if holder_of(place) in cycle
            for running, terms in _additions(value)
        )
        if is_sum and holder not in found and _is_carried(holder, loop):
            found |= cycle
    # With other bits, `t += 0.1` would end `while t < 1` in another iteration than in Python.
    return found.difference(*(_deciding(x) for x in walk([loop]) if isinstance(x, Loop)))


def _deciding(loop: Loop) -> set[Holder]:
    """The holders that the loop updates, and on which its early end depends."""
    if loop.until is None:
        return set()
    depends_on: dict[Holder, set[Holder]] = collections.defaultdict(set)
    for statement, conditions in in_context(loop.body):
        if isinstance(statement, Assign | Store):
            for place, value in updates((statement,)):
                depends_on[holder_of(place)].update(*map(_sources, (value, *conditions)))
    return _reached(depends_on, loop.until) & depends_on.keys()


def _additions(value: Expr) -> Iterator[tuple[Expr, set[Holder]]]:
    """Each addend, with the sources of a term that is added to it."""
    for operand in added_operands(value):
        if value.op in ("add", "sub", "call"):
            terms = list(value.args)
            terms.remove(operand)
            yield from ((each, set().union(*map(_sources, terms))) for each in addends(operand))
        yield from _additions(operand)


def _sources(value: Expr) -> set[Holder]:
    return {*value.leaves, *map(holder_of, value.loads())}


def _reached(edges: Mapping[Holder, set[Holder]], start: Holder) -> set[Holder]:
    found = set(edges.get(start, ()))
    while more := set().union(*(edges.get(each, ()) for each in found)) - found:
        found |= more
    return found


def _is_carried(holder: Holder, loop: Loop) -> bool:
    if isinstance(holder, str):
        return holder in shared_tensors(loop, loop.counter)
    return holder in locals_needed(loop.body)
