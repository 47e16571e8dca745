"""Calls a `math` function once for the same operands. The chain rule repeats many such calls."""

import dataclasses
from collections.abc import Mapping
from functools import partial

from tvm_bridge.loops._expressions import Expr, rebuild
from tvm_bridge.loops._liveness import locals_assigned
from tvm_bridge.loops._statements import Assign, Block, If, Statement, Store, with_blocks
from tvm_bridge.loops.gradients._flow import Names


def with_shared_calls(block: Block, names: Names, outer: Mapping[Expr, Expr] = {}) -> Block:
    """No call may read a tensor that is stored to. `outer` has the locals that hold some."""
    held = dict(outer)
    result: list[Statement] = []

    def shared(value: Expr, is_reached: bool = True) -> Expr:
        if value.op == "load":
            return value
        is_lazy = value.op in ("select", "and", "or")
        value = rebuild(value, partial(shared, is_reached=is_reached and not is_lazy))
        if value.op == "call" and is_reached and value not in held and not value.is_invariant:
            held[value] = names.new(value.data, value.type)
            result.append(Assign(held[value], value))
        return held.get(value, value)

    for original in block:
        statement = original
        if isinstance(statement, Assign | Store):
            statement = dataclasses.replace(statement, value=shared(statement.value))
        elif isinstance(statement, If):
            statement = dataclasses.replace(statement, condition=shared(statement.condition))
        changed = locals_assigned([statement])
        held = {call: x for call, x in held.items() if call.leaves.isdisjoint(changed)}
        result.append(with_blocks(statement, partial(with_shared_calls, names=names, outer=held)))
    return tuple(result)
