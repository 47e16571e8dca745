"""Makes a nest of a loop whose iterations meet only in sums, products, extrema and atomics.

The nest adds to new locals, which start as neutral values and join the loop's own at the end.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from tvm_bridge.loops._accumulators import NO_POSITION, Accumulator
from tvm_bridge.loops._expressions import (
    ZERO,
    Expr,
    Type,
    all_of,
    apply,
    at_most,
    cast,
    constant,
    equal,
    is_finite,
    less,
    local,
    negation,
    select,
    substitute,
    wide,
)
from tvm_bridge.loops._liveness import count_reads, locals_assigned, locals_needed, locals_read
from tvm_bridge.loops._statements import (
    Assign,
    Axes,
    Block,
    Check,
    If,
    Loop,
    Nest,
    Program,
    Statement,
    as_loops,
    axes_of,
    guarded,
    stores_in,
    substitute_in,
    walk,
    with_blocks,
)
from tvm_bridge.loops.analysis._dependences import shared_tensors
from tvm_bridge.loops.analysis._endless import needs_its_checks
from tvm_bridge.loops.analysis._nests import may_be_parallel
from tvm_bridge.loops.analysis._updates import (
    Comparison,
    affected_by,
    as_comparison,
    as_update,
    reads_what_it_stored,
    with_deciders,
    with_plain_extrema,
    without_repeated_checks,
)
from tvm_bridge.loops.frontend._hints import Hints

# A loop of a constant extent below this is left to one thread.
LEAST_SHARED = 32
_MOST_CHOSEN_LOCALS = 6


class _RefusedError(Exception):
    """The loop stays in order."""


@dataclasses.dataclass(frozen=True)
class Reduction:
    """The nest, and then `after`, do what the loop did."""

    nest: Nest
    after: Block

    def around(self, code: Block) -> Block:
        """With `code` in the nest's place."""
        return (*restart(self.nest), *code, *self.after)


def restart(nest: Nest) -> Block:
    return tuple(x for each in nest.accumulators for x in each.restart())


class ReductionFinder:
    def __init__(self, program: Program, hints: Hints) -> None:
        self._program, self._hints = program, hints
        self._numbers = itertools.count()

    def find(self, loop: Loop, live: set[Expr]) -> Reduction | None:
        """`live` has the locals that may be read after the loop."""
        axes, body = self._independent_loops(loop)
        if not axes:
            return None
        body = with_plain_extrema(body)
        carried = locals_assigned(body) & (locals_needed(body) | live)
        if not carried and not stores_in(body):
            return None
        try:
            return _Rewriter(
                self._program, axes, body, carried, f"p{next(self._numbers)}"
            ).rewrite()
        except _RefusedError:
            return None

    def _independent_loops(self, outer: Loop) -> tuple[Axes, Block]:
        """Of those that are each the whole body of the one before, and as far as tensors go."""
        axes: Axes = ()
        body: Block = (outer,)
        while len(body) == 1 and isinstance(body[0], Loop | Nest):
            (loop,) = as_loops(body[0].axes, body[0].body) if isinstance(body[0], Nest) else body
            assert isinstance(loop, Loop)
            extent, counters = loop.extent, [counter for counter, _ in axes]
            if (
                loop.until
                or not may_be_parallel(loop.counter, self._hints)
                or (axes and not (extent.is_static and extent.leaves.isdisjoint(counters)))
                or any(shared_tensors(outer, loop.counter, counters))
            ):
                break
            axes, body = (*axes, (loop.counter, extent)), loop.body
        while axes and axes[-1][1].is_constant and axes[-1][1].data < LEAST_SHARED:
            axes, body = axes[:-1], as_loops(axes[-1:], body)
        return axes, body


def _can_run_dry(body: Block, wrong: set[Expr]) -> bool:
    """A scan runs its iterations twice, and at first with no stores, no checks and wrong totals."""
    return (
        not reads_what_it_stored(body)
        and not needs_its_checks(body)
        and all(wrong.isdisjoint(inputs) for x, inputs in with_deciders(body) if axes_of(x))
    )


def _beats(choice: Accumulator, later: Expr, earlier: Expr) -> Expr:
    compare = at_most if choice.takes_last else less
    return compare(later, earlier) if choice.op == "min" else compare(earlier, later)


@dataclasses.dataclass
class _Total:
    """
    Attributes:
        locals: The loop's own, in the order of the state. A choice has none for its position.
        dtype: To which the first is rounded.
    """

    accumulator: Accumulator
    locals: tuple[Expr | None, ...]
    dtype: str | None = None
    checks: Block = ()

    @property
    def finiteness(self) -> Accumulator:
        """For a product: whether all its factors are finite."""
        return Accumulator("and", (local(f"{self.accumulator.state[0].data}_finite", Type.BOOL),))

    def accumulators(self) -> list[Accumulator]:
        return [self.accumulator, *[self.finiteness] * self.accumulator.is_float_product]

    def has_chosen(self) -> Expr:
        best, (key, position, *_) = self.locals[0], self.accumulator.state
        is_set = less(NO_POSITION, position)
        return all_of([is_set, _beats(self.accumulator, key, best)]) if best else is_set

    def values(self) -> dict[Expr, Expr]:
        """What the loop's locals are, given their values before it and the state."""
        (own, *others), state = self.locals, self.accumulator.state
        if others:
            pairs = zip(self.locals, state, strict=True)
            return {x: select(self.has_chosen(), y, x) for x, y in pairs if x}
        assert own is not None
        value = cast(
            apply(self.accumulator.op, state[0].type, cast(own, state[0].type), state[0]), own.type
        )
        if self.accumulator.is_float_product:
            # After a zero, a run of large factors may overflow where the running product does not.
            is_false_nan = all_of(
                [negation(equal(value, value)), is_finite(own), *self.finiteness.state]
            )
            value = select(is_false_nan, constant(0, own.type), value)
        return {own: Expr("as_stored", own.type, [value], self.dtype) if self.dtype else value}

    def after(self) -> Block:
        if len(self.locals) == 1:
            return tuple(itertools.starmap(Assign, self.values().items()))
        pairs = zip(self.locals, self.accumulator.state, strict=True)
        return (If(self.has_chosen(), (*self.checks, *(Assign(x, y) for x, y in pairs if x))),)


class _Rewriter:
    def __init__(
        self, program: Program, axes: Axes, body: Block, carried: set[Expr], suffix: str
    ) -> None:
        self._program, self._axes, self._body = program, axes, body
        self._carried, self._suffix = carried, suffix
        self._totals: dict[Expr, _Total] = {}
        counters = {x for each in walk(as_loops(axes, body)) for x, _ in axes_of(each)}
        self._varying, self._reads = counters | locals_assigned(body), count_reads(body)
        self._position = wide(axes[0][0])
        for counter, extent in axes[1:]:
            self._position = self._position * extent + counter

    def rewrite(self) -> Reduction:
        body = tuple(self._block(self._body))
        totals = list({id(each): each for each in self._totals.values()}.values())
        accumulators = tuple(x for each in totals for x in each.accumulators())
        state = {x for each in accumulators for x in each.state}

        affected = affected_by(self._carried, body)
        is_scan = any(not self._carried.isdisjoint(locals_read(x)) for x in walk(body))
        if not affected.isdisjoint(state) or (is_scan and not _can_run_dry(body, affected)):
            raise _RefusedError
        body = substitute_in(body, {x: y for each in totals for x, y in each.values().items()})
        nest = Nest(self._axes, body, accumulators, is_scan)
        return Reduction(nest, tuple(x for each in totals for x in each.after()))

    def _block(self, block: Block) -> Iterator[Statement]:
        for index, statement in enumerate(block):
            if isinstance(statement, Assign) and statement.local in self._carried:
                yield from self._update(statement)
            elif isinstance(statement, If) and (choice := self._choice(statement, block[:index])):
                yield from choice
            else:
                yield with_blocks(statement, self._block)

    def _update(self, statement: Assign) -> Block:
        own = statement.local
        if (update := as_update(own, statement.value)) is None:
            # The last iteration that assigns it decides its value.
            state = self._register("max", (None, None, own), [Type.INT] * 2, takes_last=True)
            return state.take([ZERO, self._position, statement.value])
        type = update.term.type
        type = Type.FLOAT64 if update.op == "mul" and type is Type.FLOAT32 else type
        state = self._register(update.op, (own,), [type], dtype=update.dtype)
        steps = state.absorb([cast(update.term, type)])
        if state.is_float_product:
            steps += self._totals[own].finiteness.absorb([is_finite(update.term)])
        return steps

    def _choice(self, branch: If, before: Block) -> Block:
        """For `if x > best: best = x; where = i`."""
        body = without_repeated_checks(branch.body, before)
        checks = tuple(x for x in body if isinstance(x, Check))
        values: dict[Expr, Expr] = {}
        for each in (x for x in body if isinstance(x, Assign)):
            values[each.local] = self._unrounded(substitute(each.value, values))
        outer_reads = self._reads - count_reads(body)
        values = {x: y for x, y in values.items() if x in self._carried or x in outer_reads}
        comparisons = (as_comparison(branch.condition, y, x) for x, y in values.items())
        found: Comparison | None = next(filter(None, comparisons), None)
        if found is None or found.best not in self._carried:
            return ()
        others = sorted(values.keys() - {found.best}, key=repr)
        if (
            branch.orelse
            or not all(isinstance(x, Assign | Check) for x in body)
            or len(others) > _MOST_CHOSEN_LOCALS
            or not self._carried.issuperset(others)
            or any(not self._varying.isdisjoint(x.holds.leaves) or x.holds.has_load for x in checks)
        ):
            raise _RefusedError
        locals = found.best, None, *others
        state = self._register(found.op, locals, [found.best.type, Type.INT], found.takes_last)
        self._totals[found.best].checks += checks
        key, candidate = state.state[0], state.twin("new").state[0]
        chosen = state.take([candidate, self._position, *(values[each] for each in others)])
        choice = If(_beats(state, candidate, key), chosen)
        return guarded(found.others, [Assign(candidate, found.candidate), choice])

    def _unrounded(self, value: Expr) -> Expr:
        """Without a rounding that changes nothing."""
        is_copy = value.op == "as_stored" and value.args[0].op == "load"
        is_exact = is_copy and self._program.dtype_of(value.args[0].tensor) == value.data
        return value.args[0] if is_exact else value

    def _register(
        self,
        op: str,
        locals: Sequence[Expr | None],
        types: Sequence[Type],
        takes_last: bool = False,
        dtype: str | None = None,
    ) -> Accumulator:
        """All the updates of a local have to be of one kind."""
        own = list(filter(None, locals))
        types = [*types, *(x.type for x in locals[len(types) :] if x)]
        state = tuple(local(f"{own[0].data}_{self._suffix}s{i}", x) for i, x in enumerate(types))
        new = _Total(Accumulator(op, state, takes_last), tuple(locals), dtype)
        for each in own:
            known = self._totals.setdefault(each, new)
            if dataclasses.replace(known, checks=()) != new:
                raise _RefusedError
        return new.accumulator
