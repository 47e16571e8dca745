"""The two versions of a program that every compiled kernel holds.

The fast one may run only when the host has proved that each static index is within its tensor, and
small. The general one tests every index, and may always run.
"""

from collections.abc import Callable

from tvm_bridge.loops._expressions import ZERO, Expr, less, load, rebuild
from tvm_bridge.loops._statements import (
    Block,
    Check,
    If,
    Statement,
    blocks_of,
    entry_conditions,
    guarded,
    map_expressions,
    with_blocks,
)
from tvm_bridge.loops.analysis._solver import is_impossible


def fast_version(block: Block) -> Block:
    def change(element: Expr) -> Expr:
        indices = [x.args[0] if x.op == "wrap" and x.is_static else x for x in element.args]
        return load(element.tensor, element.type, indices, (not x.is_static for x in indices))

    return map_expressions(_without_static_checks(block), _for_each_load(change))


def general_version(block: Block, conditions: tuple[Expr, ...] = ()) -> Block:
    def unwrapped(index: Expr) -> Expr:
        if index.op == "wrap" and is_impossible([*conditions, less(index.args[0], ZERO)]):
            return index.args[0]
        return index

    def change(element: Expr) -> Expr:
        indices = map(unwrapped, element.args)
        return load(element.tensor, element.type, indices, [True] * len(element.args))

    result: list[Statement] = []
    for statement in block:
        # The inner blocks come second, so that they are simplified with all that holds in them.
        for outer in map_expressions([statement], _for_each_load(change)):
            result.append(_with_general_blocks(outer, conditions))
    return tuple(result)


def _with_general_blocks(statement: Statement, conditions: tuple[Expr, ...]) -> Statement:
    pairs = zip(blocks_of(statement), entry_conditions(statement), strict=False)
    blocks = iter([general_version(inner, conditions + more) for inner, more in pairs])
    return with_blocks(statement, lambda _: next(blocks))


def _for_each_load(change: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    def visit(node: Expr) -> Expr:
        if not node.has_load:
            return node
        node = rebuild(node, visit)
        return change(node) if node.op == "load" else node

    return visit


def _without_static_checks(block: Block) -> Block:
    result: list[Statement] = []
    for original in block:
        statement = with_blocks(original, _without_static_checks)
        if isinstance(statement, If):
            result += guarded(statement.condition, statement.body, statement.orelse)
        elif not (isinstance(statement, Check) and statement.holds.is_static):
            result.append(statement)
    return tuple(result)
