"""Rewrites running maxima, minima and other choices among a loop's iterations as sums.

The loop notes which iteration wins, and passes no gradient. Another then repeats only that
iteration. So nothing that the loop carries has to be known on the way back.
"""

import dataclasses
from collections.abc import Set
from functools import partial

from tvm_bridge.loops._expressions import (
    TRUE,
    ZERO,
    Expr,
    Type,
    all_of,
    apply,
    conjuncts,
    constant,
    equal,
    less,
    negation,
)
from tvm_bridge.loops._liveness import locals_assigned, locals_needed
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    If,
    Loop,
    Statement,
    blocks_of,
    entry_conditions,
    guarded,
    substitute_in,
    with_blocks,
)
from tvm_bridge.loops.analysis._sums import updates
from tvm_bridge.loops.gradients._flow import (
    Names,
    in_order,
    live_before,
    pruned,
    sources,
    with_gradient_of,
    zero,
)


def without_choices(block: Block, names: Names, live: Set[Expr] = frozenset()) -> Block:
    result: list[Statement] = []
    pending = list(block)
    while pending:
        statement = pending.pop(0)
        after = live_before(pending, live)
        if isinstance(statement, Loop):
            candidates = in_order(locals_assigned(statement.body) & after)
            rewrites = (_Choice(x, names).as_sum(statement) for x in candidates)
            if rewritten := next(filter(None, rewrites), None):
                pending[:0] = rewritten
                continue
            after |= locals_needed(statement.body)
        result.append(with_blocks(statement, partial(without_choices, names=names, live=after)))
    return tuple(result)


def _offers(value: Expr, held: Expr) -> list[tuple[Expr, Expr]] | None:
    """What may replace `held`, each after its condition; the last wins. None for another use."""
    if value == held:
        return []
    if held not in sources(value):
        return [(TRUE, value)]
    if value.op == "as_stored":
        return _offers(value.args[0], held)
    if value.op not in ("min", "max", "select"):
        return None
    *_, first, second = value.args
    kept, new = (first, second) if held in sources(first) else (second, first)
    earlier = _offers(kept, held)
    if earlier is None or held in sources(new):
        return None
    if value.op == "select":
        condition = value.args[0] if new is first else negation(value.args[0])
    else:
        condition = less(kept, new) if value.op == "max" else less(new, kept)
    return [*earlier, (condition, new)]


class _Choice:
    def __init__(self, held: Expr, names: Names) -> None:
        self._held, self._names = held, names
        self._best, self._total = (names.new(held.data, held.type) for _ in range(2))
        # The number of the winning offer, from 1, and the counters when it was made.
        self._winner = names.new("winner", Type.INT)
        self._turns: dict[Expr, Expr] = {}
        self._count = 0
        self._can_repeat = True

    def as_sum(self, loop: Loop) -> Block | None:
        """None unless the loop only chooses its value, among some that it does not carry."""
        held, best, total, winner = self._held, self._best, self._total, self._winner
        steps = list(updates(loop.body))
        if not any(sources(value) for place, value in steps if place == held) or any(
            _offers(value, held) is None if place == held else held in sources(value)
            for place, value in steps
        ):
            return None
        noting, repeats = self._visit((loop,), ())
        if not self._can_repeat:
            return None
        result = [
            Assign(best, with_gradient_of(held, zero(held))),
            *(Assign(x, ZERO) for x in (winner, *self._turns.values())),
            *substitute_in(noting, {held: best}),
            Assign(total, apply("select", held.type, equal(winner, ZERO), held, zero(held))),
        ]
        for number, repeat in enumerate(repeats, 1):
            own = self._names.copies(locals_assigned(loop.body))
            result += guarded(equal(winner, constant(number)), substitute_in(repeat, own))
        return *result, Assign(held, with_gradient_of(best, total))

    def _visit(self, block: Block, counters: tuple[Expr, ...]) -> tuple[Block, list[Block]]:
        """The block that notes the winner, and for each offer the code that adds it up."""
        noting: list[Statement] = []
        repeats: list[Block] = []
        for position, statement in enumerate(block):
            own: list[Block] = []
            if isinstance(statement, Assign) and statement.local == self._held:
                for condition, value in _offers(statement.value, self._held) or ():
                    noting += guarded(condition, self._notes(counters))
                    own.append((Assign(self._total, self._total + value),))
                detached = with_gradient_of(statement.value, zero(self._held))
                noting.append(Assign(self._held, detached))
            elif isinstance(statement, Loop):
                turn = self._turns.setdefault(statement.counter, self._names.new("turn", Type.INT))
                body, inner = self._visit(statement.body, (*counters, statement.counter))
                noting.append(dataclasses.replace(statement, body=body))
                for repeat in inner:
                    self._can_repeat &= locals_needed(repeat).isdisjoint(
                        locals_assigned([statement])
                    )
                    once = guarded(equal(statement.counter, turn), repeat)
                    own.append((Loop(statement.counter, statement.extent, once),))
            elif isinstance(statement, If):
                branches = [self._visit(x, counters) for x in blocks_of(statement)]
                noting.append(If(statement.condition, *(x for x, _ in branches)))
                for (condition,), (_, inner) in zip(
                    entry_conditions(statement), branches, strict=True
                ):
                    # Winning implies the condition. Its static part lets the host prove bounds.
                    static = all_of(x for x in conjuncts(condition) if x.is_static)
                    own += (guarded(static, repeat) for repeat in inner)
            else:
                noting.append(statement)
            repeats += (pruned(block[:position] + x, lambda _: False, {self._total}) for x in own)
        return tuple(noting), repeats

    def _notes(self, counters: tuple[Expr, ...]) -> list[Statement]:
        self._count += 1
        turns = (Assign(self._turns[x], x) for x in counters)
        return [Assign(self._winner, constant(self._count)), *turns]
