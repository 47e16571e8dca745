"""Finds the loops that may run in any order, after fusing those that follow each other."""

import dataclasses
from collections.abc import Sequence

from tvm_bridge.loops._expressions import TRUE, Expr, all_of, equal
from tvm_bridge.loops._liveness import locals_assigned
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    Check,
    If,
    Loop,
    Nest,
    Statement,
    as_loops,
    guarded,
    loads_in,
    stores_in,
    substitute_in,
    walk,
    with_blocks,
)
from tvm_bridge.loops.analysis._dependences import shared_tensors
from tvm_bridge.loops.frontend._hints import Hints
from tvm_bridge.loops.frontend._parse import loop_name


class NestFinder:
    """
    Attributes:
        obstacles: Why each loop that was tested has to stay in order, by its counter.
        unfused: The counter of a loop that fusing with the one before would have changed.
    """

    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self.obstacles: dict[Expr, str] = {}
        self.unfused: Expr | None = None

    def find(self, block: Block, *, may_compare_extents: bool) -> Block:
        """`may_compare_extents` also fuses nests whose extents are equal only at run time."""
        block = _make_perfect(block)
        if self._hints.fuse is not False:
            block = self._fuse(block, may_compare_extents)
        return block if self._hints.parallel is False else self._mark(block)

    def _mark(self, block: Block) -> Block:
        result: list[Statement] = []
        for statement in block:
            nest = self._as_nest(statement) if isinstance(statement, Loop) else None
            result += self._distribute(nest) if nest else [with_blocks(statement, self._mark)]
        return tuple(result)

    def _as_nest(self, loop: Loop) -> Nest | None:
        """Its independent loops, moved outside the others."""
        chain = _chain(loop)
        counters = [each.counter for each in chain]
        independent: list[Expr] = []
        for each in chain:
            if obstacle := _obstacle(chain, each, independent):
                self.obstacles[each.counter] = obstacle
            elif each.extent.leaves.isdisjoint(counters) and may_be_parallel(
                each.counter, self._hints
            ):
                independent.append(each.counter)
        if not independent:
            return None
        body = chain[-1].body
        for each in reversed(chain):
            if each.counter not in independent:
                body = (dataclasses.replace(each, body=body),)
        return Nest(tuple((x.counter, x.extent) for x in chain if x.counter in independent), body)

    def _distribute(self, nest: Nest) -> Block:
        """A nest for each of the loops in its body, if that gives more loops to the threads."""
        loops = [x for x in nest.body if isinstance(x, Loop) and not x.carried]
        if not 1 < len(loops) == len(nest.body):
            return (nest,)
        parts = [self._mark(as_loops(nest.axes, (loop,))) for loop in loops]
        nests = [x for part in parts for x in part]
        depths = [len(x.axes) if isinstance(x, Nest) else 0 for x in nests]
        return tuple(nests) if max(depths) > len(nest.axes) <= min(depths) else (nest,)

    def _fuse(self, block: Block, may_compare_extents: bool = False) -> Block:
        result: list[Statement] = []
        remaining = [with_blocks(statement, self._fuse) for statement in block]
        while remaining:
            group, fused, condition = [remaining.pop(0)], None, TRUE
            while remaining and (pair := self._fuse_pair(fused or group[0], remaining[0])):
                if pair[1] != TRUE and (pair[1].is_constant or not may_compare_extents):
                    break
                fused, condition = pair[0], all_of([condition, pair[1]])
                group.append(remaining.pop(0))
            result += guarded(condition, [fused], group) if fused else group
        return tuple(result)

    def _fuse_pair(self, first: Statement, second: Statement) -> tuple[Loop, Expr] | None:
        """One nest for both, and the condition that their extents are equal."""
        if not (isinstance(first, Loop) and isinstance(second, Loop)):
            return None
        chains = _chain(first), _chain(second)
        pairs = list(zip(*chains, strict=False))
        counters = {x.counter for chain in chains for x in chain}
        for depth in range(len(pairs), 0, -1):
            loops = [x for pair in pairs[:depth] for x in pair]
            if any(
                x.carried or not x.extent.is_static or x.extent.leaves & counters for x in loops
            ):
                continue
            renamed = {b.counter: a.counter for a, b in pairs[:depth]}
            body = pairs[depth - 1][0].body + substitute_in(pairs[depth - 1][1].body, renamed)
            (fused,) = as_loops([(a.counter, a.extent) for a, _ in pairs[:depth]], body)
            assert isinstance(fused, Loop)
            chain, fixed = _chain(fused)[:depth], list(renamed.values())
            if not any(_obstacle(chain, x, fixed[:i]) for i, x in enumerate(chain)):
                return fused, all_of(equal(a.extent, b.extent) for a, b in pairs[:depth])
            # Fusing only the outer loops would leave the inner ones to a single thread.
            break
        self.unfused = second.counter
        return None


def may_be_parallel(counter: Expr, hints: Hints) -> bool:
    if isinstance(names := hints.parallel, tuple):
        return loop_name(counter) in (*names, hints.vectorize)
    return names is not False


def _chain(loop: Loop) -> list[Loop]:
    """It, and the loops that are each the whole body of the one before."""
    match loop.body:
        case (Loop() as inner,) if not inner.extent.has_load:
            return [loop, *_chain(inner)]
    return [loop]


def _obstacle(chain: Sequence[Loop], loop: Loop, fixed: Sequence[Expr]) -> str | None:
    if loop.until:
        return "decides in each iteration whether the next one runs"
    if carried := loop.carried or chain[0].carried:
        return f"carries {carried} from one iteration to the next, or out of the loop"
    if not stores_in(loop.body):
        return "stores nothing"
    if tensor := next(shared_tensors(chain[0], loop.counter, fixed), None):
        return f"may store to an element of {tensor} that another iteration uses"
    return None


def _make_perfect(block: Block) -> Block:
    """Moves what stands between two loops into the inner one, if that one is independent."""
    result = []
    for original in block:
        statement = with_blocks(original, _make_perfect)
        if isinstance(statement, Loop) and not statement.carried:
            statement = dataclasses.replace(statement, body=_sink(statement.body))
        result.append(statement)
    return tuple(result)


def _sink(body: Block) -> Block:
    match body:
        case (*before, Loop() as inner) if before and _can_take(inner, before):
            return (_put_inside(inner, before, TRUE),)
        case (If(orelse=()) as branch,) if not branch.condition.has_load:
            match _sink(branch.body):
                case (Loop() as inner,) if _can_take(inner, []):
                    return (_put_inside(inner, [], branch.condition),)
    return body


def _put_inside(loop: Loop, before: Sequence[Statement], condition: Expr) -> Loop:
    return dataclasses.replace(loop, body=_sink(guarded(condition, [*before, *loop.body])))


def _can_take(loop: Loop, before: Sequence[Statement]) -> bool:
    can_repeat = all(
        isinstance(x, Assign | If) or (isinstance(x, Check) and x.holds.is_static)
        for x in walk(before)
    )
    stored = {element.tensor for element in stores_in([loop])}
    return (
        can_repeat
        and loop.extent.is_static
        and not loop.carried
        and stored.isdisjoint(element.tensor for element in loads_in(before))
        and locals_assigned(before).isdisjoint(locals_assigned([loop]))
        and not all(_obstacle(_chain(loop), each, []) for each in _chain(loop))
    )
