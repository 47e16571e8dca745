"""The GPU's schedule: which statements run on the host, on a grid, or on one block.

A nest is a kernel of its own, and so is a nest within loops and conditions that the host can run.
All else runs on one block. Locals pass from there to other kernels through the scratch tensor.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from tvm_bridge.loops._expressions import (
    ONE,
    ZERO,
    Expr,
    constant,
    counter,
    from_bits,
    less,
    minimum,
    to_bits,
    wide,
)
from tvm_bridge.loops._liveness import live_inside, locals_assigned, locals_needed, with_live_locals
from tvm_bridge.loops._statements import (
    SCRATCH,
    Assign,
    Barrier,
    Block,
    Define,
    Launch,
    Loop,
    Nest,
    Program,
    Statement,
    Store,
    atomics_in,
    contains,
    guarded,
    walk,
    with_blocks,
)
from tvm_bridge.loops.codegen._gpu_nest import NestScheduler
from tvm_bridge.loops.codegen._gpu_plan import Planner, suits_host
from tvm_bridge.loops.codegen._gpu_private import privatized
from tvm_bridge.loops.codegen._gpu_team import IS_FIRST, TEAM, THREAD, Team, only_if, runs_in_step
from tvm_bridge.loops.codegen._gpu_tile import RegisterTiles
from tvm_bridge.loops.codegen._parts import Scratch, word
from tvm_bridge.loops.codegen._registers import Registers
from tvm_bridge.loops.codegen._tiles import derived, iterations, split_number, tile_count
from tvm_bridge.loops.codegen._wide_sums import with_wide_sums
from tvm_bridge.loops.frontend._hints import Hints

_LONE_BLOCK = 512
# With more rows than this, starting a block for each would be the limit.
_MOST_BLOCKS = 2**16
# Small teams share a block, since an SM runs only so many blocks.
_SHARED_BLOCK = 128
_BLOCK = counter("block")


def schedule_for_gpu(
    program: Program, hints: Hints, *, is_fast: bool, is_ordered: bool = False
) -> Program:
    registers, scratch = Registers(program), Scratch()
    planner = Planner(program, hints, registers, scratch, is_fast=is_fast, is_ordered=is_ordered)
    body = with_wide_sums(program, planner.plan(planner.parallel_form()))
    scheduler = _Scheduler(RegisterTiles(program, hints, registers, is_fast), scratch)
    body = tuple(scheduler.on_host(body, set()))
    return dataclasses.replace(program, body=body, scratch_words=scratch.words)


def _is_for_host(statement: Statement) -> bool:
    """A loop that was planned for it stays there, even if wide sums have since put locals in it."""
    return suits_host(statement) or any(isinstance(x, Nest) and x.team for x in walk([statement]))


class _Scheduler:
    def __init__(self, tiles: RegisterTiles, scratch: Scratch) -> None:
        self._tiles, self._scratch = tiles, scratch
        self._slots: dict[Expr, Expr] = {}

    def on_host(self, block: Block, live: set[Expr]) -> Iterator[Statement]:
        steps = with_live_locals(block, live)
        for is_for_host, run in itertools.groupby(steps, lambda step: _is_for_host(step[0])):
            if not is_for_host:
                statements, lives = zip(*run, strict=True)
                yield from self._on_one_block(statements, lives[-1])
                continue
            for statement, after in run:
                if not isinstance(statement, Nest):
                    inside = live_inside(statement, after)
                    yield with_blocks(statement, lambda x: self.on_host(x, inside))  # noqa: B023
                elif statement.team:
                    yield from self._on_teams(statement, statement.team)
                else:
                    prologue = self._fetch(locals_needed([statement]))
                    yield from NestScheduler(self._tiles).launches(statement, prologue)

    def _on_one_block(self, block: Block, live: set[Expr]) -> Block:
        written = locals_assigned(block) & live
        saves = tuple(Store(self._slot(x), to_bits(x)) for x in sorted(written, key=repr))
        fetch = self._fetch(locals_needed([*block, *saves]))
        if not contains(block, Nest):
            # Without the condition, PoCL may run what follows a loop twice.
            return (Launch(_BLOCK, ONE, THREAD, 1, guarded(IS_FIRST, [*fetch, *block, *saves])),)
        arrays, code = Team(self._tiles, _LONE_BLOCK).code(block, written)
        body = *arrays, *fetch, *code, Barrier(), *guarded(IS_FIRST, saves)
        return (Launch(_BLOCK, ONE, THREAD, _LONE_BLOCK, body),)

    def _on_teams(self, nest: Nest, threads: int) -> Block:
        teams = max(_SHARED_BLOCK // threads, 1) if runs_in_step(nest) else 1
        rows, turn = iterations(nest.axes), derived(nest.axes[0][0], "turn")
        groups, row = tile_count(rows, teams), derived(turn, "row")
        blocks, digits = minimum(groups, _MOST_BLOCKS), [(x, wide(y)) for x, y in nest.axes]
        thread = derived(THREAD, "in_block") if teams > 1 else THREAD
        seat = split_number(thread, [(TEAM, ONE), (THREAD, constant(threads))]) if teams > 1 else ()
        number = (blocks * turn + _BLOCK) * teams + (TEAM if teams > 1 else 0)
        locate = Define(row, number), *split_number(row, digits)

        def launch(own_arrays: Block, work: Block) -> Launch:
            arrays, code = Team(self._tiles, threads, teams).code(work, set())
            code = tuple(only_if(less(number, rows), code)) if teams > 1 else code
            loop = Loop(turn, tile_count(groups - _BLOCK, _MOST_BLOCKS), (*locate, *code))
            body = *own_arrays, *arrays, *seat, *self._fetch(locals_needed([nest])), loop
            return Launch(_BLOCK, blocks, thread, threads * teams, body)

        result: Block = (launch((), nest.body),)
        if any(x.element.tensor != SCRATCH for x in atomics_in(nest.body)):
            is_small, arrays, work = privatized(self._tiles.program, nest.body)
            result = guarded(is_small, [launch(arrays, work)], result)
        return guarded(less(ZERO, rows), result)

    def _slot(self, local: Expr) -> Expr:
        if local not in self._slots:
            self._slots[local] = word(self._scratch.reserve())
        return self._slots[local]

    def _fetch(self, needed: Iterable[Expr]) -> Block:
        return tuple(Assign(x, from_bits(self._slot(x), x.type)) for x in sorted(needed, key=repr))
