"""Which locals a block reads and assigns, and which are still needed after each statement."""

import collections
from collections.abc import Iterable

from tvm_bridge.loops._expressions import Expr
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    If,
    Statement,
    axes_of,
    blocks_of,
    operands,
    walk,
)


def locals_read(statement: Statement) -> set[Expr]:
    return {leaf for value in operands(statement) for leaf in value.leaves if leaf.op == "local"}


def count_reads(block: Block) -> collections.Counter[Expr]:
    return collections.Counter(each for statement in walk(block) for each in locals_read(statement))


def locals_assigned(block: Iterable[Statement]) -> set[Expr]:
    return {x.local for x in walk(block) if isinstance(x, Assign)}


def locals_needed(block: Iterable[Statement], assigned: set[Expr] | None = None) -> set[Expr]:
    """Those that it may read before it assigns them. Adds those it surely assigns to `assigned`."""
    assigned = set() if assigned is None else assigned
    needed = set()
    for statement in block:
        needed |= locals_read(statement) - assigned
        branches = [(inner, set(assigned)) for inner in blocks_of(statement)]
        for inner, inside in branches:
            needed |= locals_needed(inner, inside)
        if isinstance(statement, If):
            assigned |= branches[0][1] & branches[1][1]
        elif isinstance(statement, Assign):
            assigned.add(statement.local)
    return needed


def with_live_locals(block: Block, live: set[Expr]) -> list[tuple[Statement, set[Expr]]]:
    """Each statement, with the locals that may be read after it. `live` has the block's."""
    found = []
    for statement in reversed(block):
        found.append((statement, live))
        assigned: set[Expr] = set()
        live = locals_needed([statement], assigned) | (live - assigned)
    return found[::-1]


def live_inside(statement: Statement, live: set[Expr]) -> set[Expr]:
    """Those that may be read after its blocks, given those that may be read after it."""
    return live | locals_needed([statement]) if axes_of(statement) else live
