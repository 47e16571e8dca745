"""Reads the statements that combine a local or an element with a term, however they are spelt."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tvm_bridge.loops._accumulators import OPERATIONS, is_defined, neutral
from tvm_bridge.loops._expressions import TRUE, Expr, Type, all_of, apply, conjuncts
from tvm_bridge.loops._liveness import locals_assigned
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    Check,
    If,
    Statement,
    Store,
    blocks_of,
    guarded,
    operands,
    stores_in,
    walk,
    with_blocks,
)


class Update(NamedTuple):
    """`dtype` is that of an element which a local stands for, if the result is rounded to it."""

    op: str
    term: Expr
    dtype: str | None


class Comparison(NamedTuple):
    """`candidate` beats `best`, or with `takes_last` is no worse, and `others` holds."""

    op: str
    best: Expr
    candidate: Expr
    takes_last: bool
    others: Expr


def as_update(place: Expr, value: Expr) -> Update | None:
    """None unless `value` is `place` combined with a term that does not have it."""
    dtype = value.data if value.op == "as_stored" else None
    value = value.args[0] if dtype else value
    value = value.args[0] if _is_between_floats(value) else value
    if value.type is Type.BOOL and value.is_constant:
        return Update("or" if value.data else "and", value, None)
    found = as_comparison(*value.args) if value.op == "select" else None
    if found and found.others == TRUE:
        value = apply(found.op, value.type, found.best, found.candidate)
    terms = ((op, _term(value, place, op)) for op in OPERATIONS if _has(value, place))
    return next((Update(op, term, dtype) for op, term in terms if term), None)


def as_comparison(condition: Expr, candidate: Expr, best: Expr) -> Comparison | None:
    parts = conjuncts(condition)
    having = [part for part in parts if _has(part, best)]
    if len(having) != 1 or having[0].op not in ("lt", "le") or _has(candidate, best):
        return None
    op = {(best, candidate): "max", (candidate, best): "min"}.get(having[0].args)  # type: ignore[arg-type]
    others = all_of(part for part in parts if part is not having[0])
    return Comparison(op, best, candidate, having[0].op == "le", others) if op else None


def with_plain_extrema(block: Block) -> Block:
    """`if x > best: best = x` becomes `best = max(best, x)`, for a local or an element."""
    result: list[Statement] = []
    for original in block:
        statement = with_blocks(original, with_plain_extrema)
        result += _as_extremum(statement, result) or [statement]
    return tuple(result)


def without_repeated_checks(block: Block, before: Iterable[Statement]) -> Block:
    steps = *before, *block

    def is_repeated(check: Statement, index: int) -> bool:
        if not isinstance(check, Check):
            return False
        for earlier in reversed(steps[:index]):
            if isinstance(earlier, Check) and earlier.holds == check.holds:
                return True
            is_changed = not check.holds.leaves.isdisjoint(locals_assigned([earlier]))
            if is_changed or (check.holds.has_load and stores_in([earlier])):
                break
        return False

    return tuple(x for i, x in enumerate(block, len(steps) - len(block)) if not is_repeated(x, i))


def _as_extremum(statement: Statement, before: list[Statement]) -> Block:
    if not isinstance(statement, If) or statement.orelse:
        return ()
    match without_repeated_checks(statement.body, before):
        case (Assign(place, value) | Store(place, value, atomic=None),):
            candidate = value.args[0] if value.op == "as_stored" else value
            if found := as_comparison(statement.condition, candidate, place):
                new = apply(found.op, place.type, place, candidate)
                new = new if value is candidate else Expr(value.op, value.type, [new], value.data)
                return guarded(
                    found.others, [(Store if place.op == "load" else Assign)(place, new)]
                )
    return ()


def affected_by(sources: Iterable[Expr], block: Block) -> set[Expr]:
    """`sources`, which are leaves, and the locals whose values may follow from them."""
    found = set(sources)
    steps = [
        (x.local, y | x.value.leaves) for x, y in with_deciders(block) if isinstance(x, Assign)
    ]
    while more := {each for each, inputs in steps if not found.isdisjoint(inputs)} - found:
        found |= more
    return found


def with_deciders(
    block: Block, outer: frozenset[Expr] = frozenset()
) -> Iterator[tuple[Statement, frozenset[Expr]]]:
    """Each statement, with the leaves that decide whether and how often it runs."""
    for statement in block:
        inside = outer.union(*(x.leaves for x in operands(statement) if blocks_of(statement)))
        yield statement, inside
        for inner in blocks_of(statement):
            yield from with_deciders(inner, inside)


def reads_what_it_stored(block: Block) -> bool:
    """Whether a load may follow a store to its tensor."""
    stored: set[str] = set()
    for statement in block:
        inner = [x for each in blocks_of(statement) for x in walk(each)]
        stored |= {x.element.tensor for x in inner if isinstance(x, Store)}
        loads = (y for x in (statement, *inner) for value in operands(x) for y in value.loads())
        if any(each.tensor in stored for each in loads):
            return True
        stored |= {statement.element.tensor} if isinstance(statement, Store) else set()
    return False


def _has(value: Expr, place: Expr) -> bool:
    return place in (value.loads() if place.op == "load" else value.leaves)


def _is_between_floats(value: Expr) -> bool:
    return value.op == "cast" and min(value.type, value.args[0].type) > Type.INT


def _term(value: Expr, place: Expr, op: str) -> Expr | None:
    """`value`, with the neutral value of `op` for `place`."""
    if value == place or (_is_between_floats(value) and value.args[0] == place):
        return neutral(op, value.type) if is_defined(op, value.type) else None
    having = [i for i, arg in enumerate(value.args) if _has(arg, place)]
    if having not in _positions(value, op):
        return None
    args = [_term(arg, place, op) if i in having else arg for i, arg in enumerate(value.args)]
    if None in args:
        return None
    if value.op == op == "add" and args[having[0]] == neutral(op, value.type):
        return args[1 - having[0]]
    return apply(value.op, value.type, *filter(None, args), data=value.data)


def _positions(value: Expr, op: str) -> list[list[int]]:
    """The operands through which a total may pass."""
    if value.op == "select":
        return [[1, 2]]
    if value.op == op:
        # `max(x, best)` takes a NaN, and then forgets all before it.
        return [[0]] if op in ("min", "max") and value.type > Type.INT else [[0], [1]]
    is_fma = value.op == "call" and value.data == "fma"
    return [[0]] * (op == "add" and value.op == "sub") + [[2]] * (op == "add" and is_fma)
