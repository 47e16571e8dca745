"""The iterations that one thread of a GPU runs at once, and the vectors that they move."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from tvm_bridge.loops._expressions import (
    TRUE,
    Expr,
    Type,
    all_of,
    at_most,
    constant,
    less,
    load,
)
from tvm_bridge.loops._statements import (
    Assign,
    Axes,
    Block,
    Define,
    Program,
    Statement,
    Store,
    VectorLoad,
    VectorStore,
    as_loops,
    guarded,
    item_size,
)
from tvm_bridge.loops.codegen._gpu_tiling import VECTOR_BYTES
from tvm_bridge.loops.codegen._registers import Registers, offset_of
from tvm_bridge.loops.codegen._tiles import (
    derived,
    lanes_of,
)
from tvm_bridge.loops.frontend._hints import Hints


@dataclasses.dataclass(frozen=True)
class RegisterTiles:
    program: Program
    hints: Hints
    registers: Registers
    is_fast: bool

    def code(
        self,
        axes: Axes,
        firsts: Sequence[Expr],
        per_thread: Mapping[Expr, int],
        body: Block,
        *,
        in_order: bool = False,
        skipped: int = 0,
    ) -> Block:
        """`in_order` is for accumulators. The last axis has `skipped` idle iterations first."""
        registers, (last, _) = self.registers, axes[-1]
        define = [Define(axis, first) for (axis, _), first in zip(axes, firsts, strict=True)]
        lanes = lanes_of(per_thread)
        if len(lanes) == 1:
            return (*define, *(registers.hoist_loads(body, axes) if self.is_fast else body))

        room = tuple((axis, extent - (per_thread[axis] - 1)) for axis, extent in axes)
        if in_order:
            whole = registers.hoist_loads(registers.in_sequence(body, lanes), room)
        else:
            whole = registers.hoist_loads(registers.jam(body, lanes, for_vectors=False), room)
        if self.hints.vectorize is not False:
            whole = self._with_vectors(whole, per_thread[last])
        steps, define_each = [], []
        is_inside, is_whole = (
            [at_most(constant(skipped), x)] * (skipped > 0) for x in (last, firsts[-1])
        )
        for (axis, extent), first in zip(axes, firsts, strict=True):
            if per_thread[axis] > 1:
                steps.append((derived(axis, "lane"), constant(per_thread[axis])))
                is_whole.append(at_most(first + per_thread[axis], extent))
                is_inside.append(less(axis, extent))
            define_each.append(Define(axis, first + (steps[-1][0] if per_thread[axis] > 1 else 0)))
        rest = as_loops(steps, (*define_each, *guarded(all_of(is_inside), body)))
        return guarded(all_of(is_whole), [*define, *whole], rest)

    def _with_vectors(self, block: Block, lanes: int) -> Block:
        """Adds a path on which neighbouring elements move together, if they are aligned."""
        result: list[Statement] = []
        is_aligned, remaining = TRUE, list(block)
        while remaining:
            first = remaining.pop(0)
            element = _moved_element(first)
            group = [first, *self._followers(first, remaining, lanes)] if element else [first]
            if element is None or len(group) == 1:
                result.append(first)
                continue
            remaining = [x for x in remaining if not any(x is member for member in group)]
            size = len(group) * item_size(self.program.dtype_of(element.tensor))
            test = Expr("is_aligned", Type.BOOL, [element], (size, len(group)))
            is_aligned = all_of([is_aligned, test])
            if isinstance(first, Store):
                values = tuple(x.value for x in group if isinstance(x, Store))
                result.append(VectorStore(element, values))
            else:
                holders = tuple(x.local for x in group if isinstance(x, Assign))
                result.append(VectorLoad(holders, element))
        return guarded(is_aligned, result, block)

    def _followers(self, first: Statement, later: Sequence[Statement], lanes: int) -> Block:
        """The statements that fill a vector with `first`, from the run of its kind after it."""
        element = _moved_element(first)
        assert element is not None
        size = item_size(self.program.dtype_of(element.tensor))
        width = math.gcd(lanes, VECTOR_BYTES // size)
        if size == 1 or offset_of(element.args[-1]) % width:
            return ()
        run: dict[Expr, Statement] = {}
        for each in later:
            other = _moved_element(each)
            if type(each) is not type(first) or other is None:
                break
            run.setdefault(other, each)
            # Stores to one tensor keep their order, as two indices may be one element.
            if isinstance(first, Store) and len(run) == width - 1:
                break
        *outer, last = element.args
        wanted = [load(element.tensor, element.type, [*outer, last + i]) for i in range(1, width)]
        return tuple(run[x] for x in wanted) if all(x in run for x in wanted) else ()


def _moved_element(statement: Statement) -> Expr | None:
    """The element that it only copies to or from a local, if that is surely in bounds."""
    match statement:
        case Assign(value=element) if element.op == "load":
            pass
        case Store(element=element, atomic=None) if statement.value.op == "local":
            pass
        case _:
            return None
    return element if element.args and not any(element.data[1]) else None
