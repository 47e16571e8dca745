"""Chooses what runs each nest on a GPU: a thread, a warp, a block or several for an iteration."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from tvm_bridge.loops._expressions import (
    FALSE,
    ONE,
    TRUE,
    Expr,
    all_of,
    at_most,
    constant,
    maximum,
    minimum,
    negation,
)
from tvm_bridge.loops._liveness import live_inside, locals_read, with_live_locals
from tvm_bridge.loops._statements import (
    Axes,
    Block,
    Check,
    If,
    Loop,
    Nest,
    Program,
    Statement,
    as_loops,
    atomics_in,
    axes_of,
    blocks_of,
    contains,
    guarded,
    is_planned,
    loads_in,
    operands,
    stores_in,
    walk,
    with_blocks,
)
from tvm_bridge.loops.analysis._reductions import Reduction, ReductionFinder
from tvm_bridge.loops.codegen._gpu_team import runs_in_step
from tvm_bridge.loops.codegen._gpu_tiling import WARP
from tvm_bridge.loops.codegen._parts import Parts, Scratch, cut_anywhere, cut_outermost, in_order
from tvm_bridge.loops.codegen._previous import with_previous_in_locals
from tvm_bridge.loops.codegen._registers import Registers
from tvm_bridge.loops.codegen._scatters import Scatters, is_gate, with_atomics
from tvm_bridge.loops.codegen._tiles import is_contiguous, iterations, ordered_axes, quotient
from tvm_bridge.loops.frontend._hints import Hints

_BLOCK = 256
# The iterations within a row from which it gets a team, and its threads. Each size is a kernel to
# compile, so only the fast version has all, and only where teams can share a block.
_TEAMS = (64, WARP), (2048, _BLOCK)
# A thread then has 6 to 24 elements. With more, the rows on an SM overflow L1 between passes.
_ALL_TEAMS = (8, 2), (48, 8), (192, WARP), (768, 128), (3072, _BLOCK), (12288, 512)
# A block's part has at least so many iterations, and there are at most so many blocks.
_LEAST_FOR_PART, _MOST_PARTS = 8192, 4096
# A block's counts in shared memory have 32 bits.
_MOST_FOR_PART = 2**26
# Rows that are too few to fill a GPU, with a block for each and with a thread for each.
_FEW_BLOCKS, _FEW_THREADS = 512, 2**14
# Where a thread has a part: its least iterations, the most parts of a row, and those of all rows.
_LEAST_FOR_THREAD, _MOST_OF_ROW, _MOST_THREADS = 64, 1024, 2**17


def suits_host(statement: Statement) -> bool:
    """Whether it only starts kernels."""
    if isinstance(statement, Nest):
        return not statement.accumulators and _is_known_to_host(statement)
    return is_gate(statement) or (
        contains([statement], Nest)
        and _is_known_to_host(statement)
        and (not isinstance(statement, Loop) or all(map(suits_host, statement.body)))
    )


def _is_known_to_host(statement: Statement) -> bool:
    return not locals_read(statement) and not any(x.has_load for x in operands(statement))


class Planner:
    def __init__(
        self,
        program: Program,
        hints: Hints,
        registers: Registers,
        scratch: Scratch,
        *,
        is_fast: bool,
        is_ordered: bool,
    ) -> None:
        self._is_fast = is_fast
        self._program, self._hints = program, hints
        self._registers, self._scratch = registers, scratch
        self._finder = ReductionFinder(program, hints)
        self._scatters = Scatters(program, scratch, is_ordered=is_ordered)

    def parallel_form(self) -> Block:
        """The program, with a nest for each outermost reduction, scan and scatter."""
        body = with_previous_in_locals(self._program.body, self._registers)
        return tuple(self._with_nests(self._registers.promote(body), set(), may_scatter=True))

    def plan(self, block: Block) -> Block:
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Nest) and _is_known_to_host(statement):
                is_whole = statement.accumulators or atomics_in(statement.body)
                result += self._in_parts(statement) if is_whole else self._by_rows(statement)
            elif isinstance(statement, If) and is_gate(statement):
                gates = statement.condition, negation(statement.condition)
                for gate, nests in zip(gates, blocks_of(statement), strict=True):
                    result += (
                        x for y in nests if isinstance(y, Nest) for x in self._in_parts(y, gate)
                    )
            elif suits_host(statement) and not is_planned(statement):
                result.append(with_blocks(statement, self.plan))
            else:
                result.append(statement)
        return tuple(result)

    def _with_nests(
        self,
        block: Block,
        live: set[Expr],
        *,
        may_scatter: bool = False,
        around: tuple[Statement, ...] = (),
    ) -> Iterator[Statement]:
        for statement, after in with_live_locals(block, live):
            if isinstance(statement, Loop) and (found := self._find(statement, after)):
                yield from found.around((found.nest,))
            elif may_scatter and (found := self._find_scatter(statement, after)):
                is_repeated = any(isinstance(each, Loop) for each in around)
                is_on_host = all(map(_is_known_to_host, around))
                code = found.around(
                    self._scatters.code(found.nest, is_repeated=is_repeated, is_on_host=is_on_host)
                )
                pays = self._scatters.repays(found.nest, code) if is_repeated else TRUE
                yield from guarded(pays, code, [statement])
            elif isinstance(statement, Nest):
                yield statement
            else:
                visit = functools.partial(
                    self._with_nests,
                    live=live_inside(statement, after),
                    may_scatter=may_scatter,
                    around=(*around, statement),
                )
                yield with_blocks(statement, visit)

    def _find(self, loop: Loop, live: set[Expr]) -> Reduction | None:
        if found := self._finder.find(loop, live):
            (nest,) = self._registers.promote((found.nest,))
            assert isinstance(nest, Nest)
            return Reduction(nest, found.after)
        return None

    def _find_scatter(self, statement: Statement, live: set[Expr]) -> Reduction | None:
        """What is parallel without atomics gets them only for indices from tensors."""
        if not isinstance(statement, Loop | Nest):
            return None
        loop = (
            as_loops(statement.axes, statement.body)[0]
            if isinstance(statement, Nest)
            else statement
        )
        assert isinstance(loop, Loop)
        converted = with_atomics(loop, only_from_data=suits_host(statement))
        return self._find(converted, live) if converted else None

    def _with_inner_nests(self, nest: Nest) -> tuple[Nest, list[Nest], Expr | None]:
        """Also the outermost of those, and their iterations if the host can tell."""
        live = {x for each in nest.accumulators for x in each.state}
        nest = dataclasses.replace(nest, body=tuple(self._with_nests(nest.body, live)))
        inner = list(_outermost_nests(nest.body))
        counters = {x for each in walk([nest]) for x, _ in axes_of(each)}
        extents = [extent for each in inner for _, extent in each.axes]
        if not inner or not all(x.is_static and x.leaves.isdisjoint(counters) for x in extents):
            return nest, inner, None
        return nest, inner, functools.reduce(maximum, (iterations(each.axes) for each in inner))

    def _in_parts(self, nest: Nest, gate: Expr = TRUE) -> Block:
        """A block runs each part, if `gate` holds."""
        marked, inner, work = self._with_inner_nests(nest)
        if _runs_along_rows(nest, inner):
            count = _between(nest.axes[0][1], constant(_MOST_PARTS))
            nests, merge = Parts(self._scratch, (), count, _MOST_PARTS, cut_outermost).split(marked)
            return (
                *(x for each in nests for x in _on_teams(_gated(each, gate), work, _TEAMS)),
                *merge,
            )
        work = iterations(nest.axes)
        least = _BLOCK if contains(nest.body, Loop | Nest) else _LEAST_FOR_PART
        count = _between(quotient(work, constant(least)), constant(_MOST_PARTS))
        if not nest.accumulators:
            count = maximum(count, quotient(work, constant(_MOST_FOR_PART)))
        nests, merge = Parts(self._scratch, (), count, _MOST_PARTS, cut_anywhere).split(nest)
        return (*(dataclasses.replace(_gated(x, gate), team=_BLOCK) for x in nests), *merge)

    def _by_rows(self, nest: Nest) -> Block:
        by_threads = dataclasses.replace(nest, body=in_order(nest.body))
        marked, inner, work = self._with_inner_nests(nest)
        if not inner or self._hints.tile or self._hints.per_thread:
            return (by_threads,)
        is_along_rows = _runs_along_rows(nest, inner)
        usual: Block = (by_threads,)
        if is_along_rows:
            teams = _ALL_TEAMS if self._is_fast and runs_in_step(marked) else _TEAMS
            is_long = at_most(constant(teams[0][0]), work) if work else TRUE
            usual = guarded(is_long, _on_teams(marked, work, teams), usual)
        if work is None or not _can_split(marked.body):
            return usual
        few, least = (
            (_FEW_BLOCKS, _LEAST_FOR_PART) if is_along_rows else (_FEW_THREADS, _LEAST_FOR_THREAD)
        )
        is_few = [at_most(iterations(nest.axes), constant(few)), at_most(constant(4 * least), work)]
        return guarded(all_of(is_few), self._split_rows(marked, is_along_rows), usual)

    def _split_rows(self, nest: Nest, is_along_rows: bool) -> Iterator[Statement]:
        """A kernel for each nest of the row, which repeats the code before it."""
        axes = ordered_axes(nest, self._hints)
        rows = maximum(math.prod((extent for _, extent in axes), start=ONE), 1)
        before: Block = ()
        for each in nest.body:
            if not isinstance(each, Nest):
                before += (each,)
                continue
            if is_along_rows:
                count = quotient(iterations(each.axes), constant(_LEAST_FOR_PART))
                count = _between(count, quotient(constant(_MOST_PARTS), rows))
                parts = Parts(self._scratch, axes, count, _MOST_PARTS, cut_anywhere)
            else:
                count = quotient(
                    maximum(each.axes[0][1], 0), constant(1 if each.axes[1:] else _LEAST_FOR_THREAD)
                )
                most = minimum(quotient(constant(_MOST_THREADS), rows), _MOST_OF_ROW)
                parts = Parts(
                    self._scratch, axes, _between(count, most), _MOST_THREADS, cut_outermost
                )
            nests, merge = parts.split(each, before)
            for kernel in nests:
                team, body = (
                    (_BLOCK, kernel.body) if is_along_rows else (None, in_order(kernel.body))
                )
                yield dataclasses.replace(kernel, body=body, team=team)
            before += merge
        if stores_in(before) or contains(before, Check):
            yield Nest(axes, before, team=WARP)


def _between(count: Expr, most: Expr) -> Expr:
    return maximum(minimum(count, most), 1)


def _gated(nest: Nest, gate: Expr) -> Nest:
    return dataclasses.replace(nest, body=guarded(gate, nest.body))


def _on_teams(nest: Nest, work: Expr | None, teams: Sequence[tuple[int, int]]) -> Block:
    """If the host cannot tell the work, a warp."""
    code: Block = (dataclasses.replace(nest, team=teams[0][1] if work else WARP),)
    for least, threads in teams[1:]:
        is_long = at_most(constant(least), work) if work else FALSE
        code = guarded(is_long, [dataclasses.replace(nest, team=threads)], code)
    return code


def _outermost_nests(block: Block) -> Iterator[Nest]:
    for statement in block:
        if isinstance(statement, Nest):
            yield statement
        else:
            yield from (x for inner in blocks_of(statement) for x in _outermost_nests(inner))


def _runs_along_rows(nest: Nest, inner: Sequence[Nest]) -> bool:
    """Whether neighbours in memory are read by one iteration of the nest, and not by several."""

    def is_stream(each: Nest, axes: Axes) -> bool:
        return any(is_contiguous(x, axis) for x in loads_in(each.body) for axis, _ in axes)

    return any(is_stream(x, x.axes) for x in inner) and not any(
        is_stream(x, nest.axes) for x in inner
    )


def _can_split(row: Block) -> bool:
    """Whether all but its nests may be repeated, up to the last of those."""
    between = [x for x in row if not isinstance(x, Nest)]
    last = max((i for i, x in enumerate(row) if isinstance(x, Nest)), default=0)
    repeated = [x for x in row[:last] if not isinstance(x, Nest)]
    stored = {element.tensor for element in stores_in(row[: last + 1])}
    return (
        not contains(between, Nest)
        and not stores_in(repeated)
        and stored.isdisjoint(element.tensor for element in loads_in(repeated))
    )
