"""Counts a call's work, and places it on the roofline."""

import collections
import dataclasses
import functools
import math
import platform
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch

from torch_kernels.benchmark import BenchmarkEntry, BenchmarkReport, Roofline, measure_roofline
from tvm_bridge.loops._arguments import CPU, Call
from tvm_bridge.loops._compiled import shapes_and_scalars, values_of
from tvm_bridge.loops._expressions import Expr, Type, conjuncts, constant, evaluate, less
from tvm_bridge.loops._statements import (
    Program,
    Store,
    axes_of,
    in_context,
    item_size,
    operands,
    substitute_in,
    walk,
)
from tvm_bridge.loops._timing import Run, race_runs
from tvm_bridge.loops._variant import Variant
from tvm_bridge.loops.analysis._solver import Interval, interval
from tvm_bridge.loops.codegen._registers import Registers

_ARITHMETIC = ("add", "sub", "mul", "div", "floordiv", "mod", "min", "max", "call")
# The most iterations whose conditions are evaluated one by one.
_MAX_ENUMERATED = 2**24


@dataclasses.dataclass(frozen=True)
class Profile:
    """What `Kernel.profile` found.

    Attributes:
        flops: Floating-point operations. A `math` function counts as one.
        bytes_moved: Each element that is read, and each that is stored, once.
        is_exact: False if data decides what runs, or conditions were too many to evaluate. Every
            branch then counts as taken, and a loop whose extent is data as one iteration.
        entry: The measurement, in the toolkit's form.
        roofline: The device's ceilings.
    """

    flops: int
    bytes_moved: int
    is_exact: bool
    entry: BenchmarkEntry
    roofline: Roofline

    @property
    def share(self) -> float:
        """The least time that the ceilings allow, over the time it took."""
        return self.roofline.share(self.entry)

    @property
    def is_memory_bound(self) -> bool:
        return self.roofline.is_memory_bound(self.entry)

    def to_report(self) -> BenchmarkReport:
        """For `plot_roofline`, or to be saved."""
        return BenchmarkReport([self.entry], rooflines={self.entry.dtype: self.roofline})

    def __str__(self) -> str:
        about = "" if self.is_exact else "about "
        limit = "memory" if self.is_memory_bound else "compute"
        return (
            f"{self.entry.module_name}: {about}{self.flops:,} FLOPs and {self.bytes_moved:,} bytes "
            f"in {1000 * self.entry.latency_ms:.1f} us, {self.share:.0%} of the roofline "
            f"({limit}-bound)"
        )


def profile(variant: Variant, call: Call, run: Run, roofline: Roofline | None) -> Profile:
    verdict = variant.judge(call.device[0])(shapes_and_scalars(call))
    flops, bytes_moved, is_exact = _count_work(variant.with_nests(), call)
    microseconds = race_runs({"kernel": run}, call, may_fail=verdict.may_fail)["kernel"]
    arrays = call.arrays().values()
    dtype = "float64" if any(array.dtype == "float64" for array in arrays) else "float32"
    entry = BenchmarkEntry(
        variant.program.name,
        ", ".join("x".join(map(str, array.shape)) for array in arrays),
        platform.machine() if call.device == CPU else torch.cuda.get_device_name(call.device[1]),
        microseconds / 1000,
        variant="python_kernel",
        dtype=dtype,
        flops=flops,
        bytes_moved=bytes_moved,
    )
    return Profile(flops, bytes_moved, is_exact, entry, roofline or _roofline(dtype, call.device))


@functools.cache
def _roofline(dtype: str, device: tuple[str, int]) -> Roofline:
    with torch.cuda.device(-1 if device == CPU else device[1]):
        return measure_roofline(getattr(torch, dtype), device[0])


def integer_inputs(program: Program, call: Call) -> dict[Expr, Expr]:
    """The call's value for each size and integer argument that the program uses."""
    values = [x for each in walk(program.body) for x in operands(each)]
    leaves = {leaf for value in values for leaf in value.leaves if leaf.is_static}
    inputs = {leaf for leaf in leaves if leaf.is_invariant}
    known = values_of(inputs, program.parameters, shapes_and_scalars(call))
    return {leaf: constant(value) for leaf, value in known.items()}


def _count_work(program: Program, call: Call) -> tuple[int, int, bool]:
    # After promotion, what one nest leaves for the next is no longer a load.
    body = substitute_in(Registers(program).promote(program.body), integer_inputs(program, call))
    ranges: dict[Expr, Interval] = {}
    flops, is_exact = 0, True
    touched: dict[tuple[str, bool], dict[Expr, int]] = collections.defaultdict(dict)
    for statement, conditions in in_context(body):
        for axis, extent in axes_of(statement):
            high = interval(extent, ranges)[1] if extent.is_static else 1
            ranges[axis] = 0, high - 1
        runs, is_counted = _count_runs(conditions, ranges)
        is_exact &= is_counted
        for value in operands(statement):
            flops += runs * sum(map(_is_flop, value.walk()))
            lazy = (x for x in value.walk() if x.op in ("select", "and", "or"))
            is_exact &= not any(_is_flop(y) for x in lazy for arm in x.args[1:] for y in arm.walk())
        accesses = [(x, False) for value in operands(statement) for x in value.loads()]
        accesses += [(statement.element, True)] if isinstance(statement, Store) else []
        for element, is_store in accesses:
            count = runs
            if all(index.is_static for index in element.args):
                count = min(runs, math.prod(_length(ranges[x]) for x in element.leaves))
            found = touched[element.tensor, is_store]
            found[element] = max(count, found.get(element, 0))

    arrays = call.arrays()
    bytes_moved = sum(
        min(sum(counts.values()), math.prod(arrays[name].shape)) * item_size(arrays[name].dtype)
        for (name, _), counts in touched.items()
    )
    return flops, bytes_moved, is_exact


def _is_flop(node: Expr) -> bool:
    return node.type > Type.INT and node.op in _ARITHMETIC and not node.is_invariant


def _length(span: Interval) -> int:
    return max(int(span[1]) + 1, 0)


def _count_runs(conditions: Iterable[Expr], ranges: Mapping[Expr, Interval]) -> tuple[int, bool]:
    """For how many values of the counters the conditions hold, and whether that is exact."""
    parts = [part for condition in conditions for part in conjuncts(condition)]
    static = [part for part in parts if part.is_static]
    groups: list[tuple[frozenset[Expr], list[Expr]]] = []
    for part in static:
        linked = [group for group in groups if group[0] & part.leaves]
        groups = [group for group in groups if group not in linked]
        counters = part.leaves.union(*(x for x, _ in linked))
        groups.append((counters, [part, *(y for _, x in linked for y in x)]))
    counts = [_count_group(sorted(counters, key=repr), group, ranges) for counters, group in groups]
    is_exact = len(static) == len(parts) and all(exact for _, exact in counts)
    return math.prod(count for count, _ in counts), is_exact


def _count_group(
    counters: Sequence[Expr], conditions: Sequence[Expr], ranges: Mapping[Expr, Interval]
) -> tuple[int, bool]:
    shape = [_length(ranges[each]) for each in counters]
    is_box = len(counters) == 1 and list(conditions) == [less(counters[0], constant(shape[0]))]
    if is_box or math.prod(shape) > _MAX_ENUMERATED:
        return math.prod(shape), is_box
    values = dict(zip(counters, np.indices(shape, sparse=True), strict=True))
    holds = functools.reduce(np.logical_and, (evaluate(x, values) for x in conditions))
    return int(np.count_nonzero(np.broadcast_to(holds, shape))), True
