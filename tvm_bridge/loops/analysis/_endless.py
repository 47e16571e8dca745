"""Ends `while` loops after an error.

Where Python raises, a kernel reports the error and goes on with a zero. A loop that waits for
another value would never end.
"""

import dataclasses
from collections.abc import Iterator

from tvm_bridge.loops._expressions import ZERO, Type, apply, equal, load, negation
from tvm_bridge.loops._statements import (
    ENDLESS,
    SCRATCH,
    Assign,
    Block,
    Check,
    Loop,
    Statement,
    contains,
    walk,
    with_blocks,
)

REPORT = load(SCRATCH, Type.INT, [ZERO])


def needs_its_checks(block: Block) -> bool:
    """Whether only an error may end one of its loops."""
    return any(isinstance(x, Loop) and x.extent == ENDLESS for x in walk(block))


def stopping_at_errors(block: Block) -> Block:
    return tuple(_watching_the_report(block)) if contains(block, Check) else block


def _watching_the_report(block: Block) -> Iterator[Statement]:
    for original in block:
        statement = with_blocks(original, _watching_the_report)
        if isinstance(statement, Loop) and statement.until and statement.extent == ENDLESS:
            is_over = apply("or", Type.BOOL, statement.until, negation(equal(REPORT, ZERO)))
            body = (*statement.body, Assign(statement.until, is_over))
            statement = dataclasses.replace(statement, body=body)
        yield statement
