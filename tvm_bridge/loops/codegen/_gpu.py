"""The GPU's schedule: which statements run on the host, on a grid, or on one block.

A nest is a kernel of its own, and so is a nest within loops and conditions that the host can run.
All else runs on one block, whose first thread does what must stay in order. Locals pass from that
thread to other threads and kernels through the scratch tensor.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

from tvm_bridge.loops._expressions import (
    ONE,
    ZERO,
    Expr,
    Type,
    all_of,
    constant,
    counter,
    equal,
    less,
    load,
    local,
)
from tvm_bridge.loops._statements import (
    SCRATCH,
    Assign,
    Barrier,
    Block,
    Define,
    If,
    Launch,
    Loop,
    Nest,
    Program,
    Statement,
    Store,
    Threads,
    blocks_of,
    contains,
    guarded,
    locals_assigned,
    locals_needed,
    locals_read,
    operands,
    with_blocks,
)
from tvm_bridge.loops.codegen._gpu_nest import NestScheduler
from tvm_bridge.loops.codegen._registers import Registers
from tvm_bridge.loops.codegen._tiles import derived, ordered_axes, split_number, tile_count
from tvm_bridge.loops.codegen._wide_sums import with_wide_sums
from tvm_bridge.loops.frontend._hints import Hints

_TEAM = 512
_BLOCK, _THREAD = counter("block"), counter("thread")


def schedule_for_gpu(program: Program, hints: Hints, *, is_fast: bool) -> Block:
    registers = Registers(program)
    body = with_wide_sums(program, registers.promote(program.body))
    nests = NestScheduler(program, hints, registers, is_fast)
    return _Scheduler(body, hints, nests).on_host(body)


def suits_host(statement: Statement) -> bool:
    if not contains([statement], Nest):
        return False
    if locals_read(statement) or any(value.has_load for value in operands(statement)):
        return False
    return isinstance(statement, Nest) or all(
        suits_host(inner) or not isinstance(statement, Loop)
        for block in blocks_of(statement)
        for inner in block
    )


def _stretches(block: Block) -> Iterator[tuple[bool, Block]]:
    """Each run of statements, and whether those have nests."""
    for has_nests, run in itertools.groupby(block, lambda statement: contains([statement], Nest)):
        yield has_nests, tuple(run)


def _passed_on(block: Block) -> set[Expr]:
    """The locals that a stretch of code, or a nest, or what controls one, takes from outside."""
    found: set[Expr] = set()
    for has_nests, run in _stretches(block):
        if not has_nests:
            found |= locals_needed(run)
            continue
        for statement in run:
            if isinstance(statement, Nest):
                found |= locals_needed([statement])
            else:
                found |= locals_read(statement).union(*map(_passed_on, blocks_of(statement)))
    return found


class _Scheduler:
    def __init__(self, body: Block, hints: Hints, nests: NestScheduler) -> None:
        self._hints, self._nests = hints, nests
        shared = sorted(_passed_on(body), key=repr)
        self._slots = {
            each: load(SCRATCH, Type.INT, [constant(slot)]) for slot, each in enumerate(shared, 1)
        }
        self._conditions = itertools.count()

    def on_host(self, block: Block) -> Block:
        result: list[Statement] = []
        for is_for_host, group in itertools.groupby(block, suits_host):
            run = tuple(group)
            if not is_for_host:
                threads = _TEAM if contains(run, Nest) else 1
                result.append(Launch(_BLOCK, ONE, _THREAD, threads, self._on_block(run)))
                continue
            for statement in run:
                if isinstance(statement, Nest):
                    result += self._nests.launches(
                        statement, self._fetch(locals_needed([statement]))
                    )
                else:
                    result.append(with_blocks(statement, self.on_host))
        return tuple(result)

    def _on_block(self, block: Block) -> Block:
        """Every step ends with a barrier, so that the next may overwrite what it read."""
        result: list[Statement] = []
        for has_nests, run in _stretches(block):
            if not has_nests:
                result += [Threads(guarded(equal(_THREAD, ZERO), self._alone(run))), Barrier()]
                continue
            for statement in run:
                if isinstance(statement, Nest):
                    result += [Threads(self._shared_out(statement)), Barrier()]
                    continue
                control = with_blocks(statement, self._on_block)
                result += self._fetch(locals_read(control))
                if isinstance(control, If):
                    decision = local(f"decision_{next(self._conditions)}", Type.BOOL)
                    result.append(Assign(decision, control.condition))
                    control = If(decision, control.body, control.orelse)
                elif isinstance(control, Loop) and control.until:
                    # Every thread must see the first one's flag, to leave with it.
                    body = (*control.body, *self._fetch([control.until]), Barrier())
                    control = dataclasses.replace(control, body=body)
                result += [Barrier(), control]
        return tuple(result)

    def _alone(self, run: Block) -> Block:
        written = sorted(locals_assigned(run) & self._slots.keys(), key=repr)
        surely_written: set[Expr] = set()
        needed = locals_needed(run, surely_written) | (set(written) - surely_written)
        stores = (Store(self._slots[x], Expr("to_bits", Type.INT, [x])) for x in written)
        return (*self._fetch(needed), *run, *stores)

    def _shared_out(self, nest: Nest) -> Block:
        axes = ordered_axes(nest, self._hints)
        turn, number = (derived(axes[0][0], role) for role in ("turn", "number"))
        digits, lengths = [], []
        for axis, extent in axes:
            # An extent that is not static has to be a counter to be part of a polynomial.
            length = extent if extent.is_static else derived(axis, "length")
            lengths += [] if extent.is_static else [Define(length, extent)]
            digits.append((axis, length))
        total = math.prod((length for _, length in digits), start=ONE)
        work = guarded(less(number, total), [*split_number(number, digits), *nest.body])
        loop = Loop(turn, tile_count(total, _TEAM), (Define(number, turn * _TEAM + _THREAD), *work))
        has_work = all_of(less(ZERO, extent) for _, extent in axes)
        return (*self._fetch(locals_needed([nest])), *guarded(has_work, [*lengths, loop]))

    def _fetch(self, needed: Iterable[Expr]) -> Block:
        return tuple(
            Assign(each, Expr("from_bits", each.type, [self._slots[each]]))
            for each in sorted(needed, key=repr)
        )
