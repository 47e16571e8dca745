"""Which of a parsed program's locals matter, and which loops carry one."""

import collections
import dataclasses
from collections.abc import Iterator

from tvm_bridge.loops._expressions import Expr
from tvm_bridge.loops._liveness import count_reads, locals_assigned, locals_needed, locals_read
from tvm_bridge.loops._statements import Assign, Block, If, Loop, Statement, walk, with_blocks


def without_unused_locals(block: Block) -> Block:
    used: set[Expr] = set()

    def matters(statement: Statement) -> bool:
        return not isinstance(statement, Assign) or statement.local in used

    def kept(inner: Block) -> Iterator[Statement]:
        for original in filter(matters, inner):
            each = with_blocks(original, kept)
            if not isinstance(each, If) or each.body or each.orelse:
                yield each

    while more := set().union(*map(locals_read, filter(matters, walk(block)))) - used:
        used |= more
    return tuple(kept(block))


def with_carried_locals(block: Block) -> Block:
    return _mark(block, count_reads(block))


def _mark(block: Block, all_reads: collections.Counter[Expr]) -> Block:
    result = []
    for original in block:
        statement = with_blocks(original, lambda inner: _mark(inner, all_reads))
        if isinstance(statement, Loop):
            outside = (all_reads - count_reads(statement.body)).keys()
            carried = locals_assigned(statement.body) & (locals_needed(statement.body) | outside)
            names = (each.data.rpartition("_")[0] for each in carried)
            statement = dataclasses.replace(statement, carried=min(names, default=None))
        result.append(statement)
    return tuple(result)
