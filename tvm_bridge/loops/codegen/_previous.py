"""In `out[i] = out[i - 1] + x[i]`, a local carries the element to the next iteration."""

import dataclasses
from collections.abc import Iterator

from tvm_bridge.loops._expressions import ZERO, Expr, less, rebuild, substitute
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    Loop,
    Statement,
    Store,
    guarded,
    loads_in,
    stores_in,
    substitute_in,
    with_blocks,
)
from tvm_bridge.loops.analysis._updates import as_update
from tvm_bridge.loops.codegen._registers import Registers, sure_loads


def with_previous_in_locals(block: Block, registers: Registers) -> Block:
    """Only where that gives a running total, which may then be found in parallel."""

    def visit(inner: Block) -> Iterator[Statement]:
        for original in inner:
            statement = with_blocks(original, visit)
            found: Block = ()
            if isinstance(statement, Loop) and not statement.until:
                found = _forwarded(statement, registers) or _peeled(statement, registers)
            yield from found or [statement]

    return tuple(visit(block))


def _peeled(loop: Loop, registers: Registers) -> Block:
    """For a body that tests whether it is the first iteration."""
    later = substitute_in(loop.body, {loop.counter: loop.counter + 1})
    rest = _forwarded(dataclasses.replace(loop, extent=loop.extent - 1, body=later), registers)
    first = substitute_in(loop.body, {loop.counter: ZERO})
    return rest and guarded(less(ZERO, loop.extent), [*first, *rest])


def _forwarded(loop: Loop, registers: Registers) -> Block:
    for index, store in enumerate(loop.body):
        if not isinstance(store, Store) or not all(x.is_static for x in store.element.args):
            continue
        element, others = store.element, loop.body[:index] + loop.body[index + 1 :]
        previous = substitute(element, {loop.counter: loop.counter - 1})
        loads = {x for x in store.value.loads() if x.tensor == element.tensor}
        is_alone = all(x.tensor != element.tensor for x in loads_in(others) + stores_in(others))
        is_sure = previous in sure_loads(store.value) and previous != element
        if is_alone and is_sure and loads <= {previous, element}:
            held = registers.new_local(element.tensor, element.type)
            value = _replaced(store.value, previous, held)
            if as_update(held, value):
                steps = (
                    Assign(held, registers.as_stored(value, element.tensor)),
                    Store(element, held),
                )
                body = *loop.body[:index], *steps, *loop.body[index + 1 :]
                start = Assign(held, substitute(previous, {loop.counter: ZERO}))
                return guarded(
                    less(ZERO, loop.extent), [start, dataclasses.replace(loop, body=body)]
                )
    return ()


def _replaced(node: Expr, old: Expr, new: Expr) -> Expr:
    return new if node == old else rebuild(node, lambda each: _replaced(each, old, new))
