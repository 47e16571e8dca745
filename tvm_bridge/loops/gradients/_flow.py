"""How values flow through the locals of a parsed program."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Set

from tvm_bridge.loops._expressions import Expr, Type, constant, counter, local
from tvm_bridge.loops._liveness import locals_needed
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    If,
    Loop,
    Statement,
    Store,
    blocks_of,
    with_blocks,
)
from tvm_bridge.loops.analysis._sums import Holder, added_operands, holder_of, updates
from tvm_bridge.loops.frontend._parse import loop_line, loop_name


class Names:
    """Makes locals and counters that no other has the name of."""

    def __init__(self) -> None:
        self._numbers = itertools.count()

    def new(self, name: str, type: Type) -> Expr:
        return local(f"{name}_g{next(self._numbers)}", type)

    def counter(self, original: Expr) -> Expr:
        """It keeps the line of the source's loop, for messages."""
        return counter(f"{loop_name(original)}_g{next(self._numbers)}_{loop_line(original)}")

    def copies(self, originals: Iterable[Expr]) -> dict[Expr, Expr]:
        return {x: self.new(x.data, x.type) for x in in_order(originals)}


def original_name(each: Expr) -> str:
    """What the source calls a local, or the one that it is a copy of."""
    return re.sub(r"(_\d+(is?)?)?(_g\d+)*$", "", each.data, count=1)


def in_order(values: Iterable[Expr]) -> list[Expr]:
    """The same in every process, as the cache needs."""
    return sorted(values, key=repr)


def zero(like: Expr) -> Expr:
    return constant(0, like.type)


def with_gradient_of(value: Expr, other: Expr) -> Expr:
    """Evaluates as `value`, and is differentiated as `other`."""
    return Expr("with_gradient_of", value.type, [value, other])


def sources(value: Expr) -> list[Expr]:
    """The locals and elements to which its gradient goes."""
    if value.type <= Type.INT:
        return []
    if value.op in ("local", "load"):
        return [value]
    args = value.args[1:] if value.op == "with_gradient_of" else value.args
    return [each for arg in args for each in sources(arg)]


def adds_to(value: Expr, total: Expr) -> bool:
    """Whether it is always `total`, plus or minus something."""
    is_addition = value.op != "select" and any(adds_to(x, total) for x in added_operands(value))
    return is_addition or value == total


def active_holders(block: Block, tensor: str) -> set[Holder]:
    """`tensor`, and what passes it on to a store."""
    edges = {(holder_of(x), holder_of(y)) for y, value in updates(block) for x in sources(value)}
    stored = {y for _, y in edges if isinstance(y, str)}
    return _closure({tensor}, edges) & _closure({*stored}, {(y, x) for x, y in edges})


def _closure(found: set[Holder], edges: set[tuple[Holder, Holder]]) -> set[Holder]:
    while more := {y for x, y in edges if x in found} - found:
        found |= more
    return found


def live_before(block: Iterable[Statement], live: Set[Expr]) -> set[Expr]:
    """The locals whose values may be read, if those in `live` may be after the block."""
    assigned: set[Expr] = set()
    return locals_needed(block, assigned) | (live - assigned)


def pruned(
    block: Block, keeps: Callable[[Store], bool] = lambda _: True, live: Set[Expr] = frozenset()
) -> Block:
    """Only the stores that it `keeps`, and what they and the locals in `live` need."""
    result: list[Statement] = []
    for original in reversed(block):
        for statement in _needed_part(original, keeps, live):
            result.append(statement)
            live = live_before([statement], live)
    return tuple(reversed(result))


def _needed_part(
    statement: Statement, keeps: Callable[[Store], bool], live: Set[Expr]
) -> Iterator[Statement]:
    match statement:
        case Assign() if statement.local in live:
            yield statement
        case Store() if keeps(statement):
            yield statement
        case If():
            branch = with_blocks(statement, lambda inner: pruned(inner, keeps, live))
            if any(blocks_of(branch)):
                yield branch
        case Loop():
            while more := locals_needed(body := pruned(statement.body, keeps, live)) - live:
                live = live | more
            if body:
                yield dataclasses.replace(statement, body=body)
