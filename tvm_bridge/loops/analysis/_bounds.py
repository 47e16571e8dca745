"""What the host can tell about a call before it runs: errors, and which version may run."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tvm_bridge.loops import _expressions as expressions
from tvm_bridge.loops._expressions import Expr, Type, conjuncts, constant, negation, substitute
from tvm_bridge.loops._statements import (
    Assign,
    Check,
    Loop,
    Program,
    in_context,
    loads_in,
    operands,
    stores_in,
    walk,
)
from tvm_bridge.loops.analysis._solver import Interval, find_example, interval, is_impossible

# The fast version's integers have 32 bits on a GPU. Tiles and unrolling need some room.
LIMITS = {"cpu": 2**61, "cuda": 2**30}


@dataclasses.dataclass(frozen=True)
class Requirement:
    """A `Check` of static values, and the static conditions under which it is reached.

    Attributes:
        is_reached: Whether no other conditions stand before it.
        depends_on_data: Whether those others read a tensor.
    """

    site: int
    holds: Expr
    usual: Expr
    value: Expr
    conditions: tuple[Expr, ...]
    is_reached: bool
    depends_on_data: bool


@dataclasses.dataclass(frozen=True)
class Verdict:
    """
    Attributes:
        may_fail: The kernel's report must be read.
        needs_copies: It may fail whatever the data, so it must not write to the arguments.
        error: The site and the value of a failure that is certain.
    """

    is_fast: bool = False
    may_fail: bool = False
    needs_copies: bool = False
    error: tuple[int, int] | None = None


@dataclasses.dataclass(frozen=True)
class Contract:
    """All that the host needs to know of a program's indices.

    Attributes:
        extents: Each counter with its static extent, outer loops first.
        integers: What the fast version computes in its narrow type.
        spaces: The counters of each stored element. Threads are numbered by their product.
        at_run_time: The verdict due to the checks that are not static.
    """

    requirements: tuple[Requirement, ...]
    extents: tuple[tuple[Expr, Expr], ...]
    integers: tuple[Expr, ...]
    spaces: tuple[tuple[Expr, ...], ...]
    at_run_time: Verdict

    def inputs(self) -> set[Expr]:
        """The sizes and arguments that a verdict depends on."""
        values = [*self.integers, *(y for x in self.requirements for y in (x.holds, x.usual))]
        return {leaf for value in values for leaf in value.leaves if leaf.op != "counter"}

    def judge(self, values: Mapping[Expr, int], largest_tensor: int, limit: int) -> Verdict:
        ranges: dict[Expr, Interval] = {leaf: (value, value) for leaf, value in values.items()}
        for counter, extent in self.extents:
            ranges[counter] = 0, max(interval(extent, ranges)[1] - 1, 0)
        largest = max((magnitude(value, ranges) for value in self.integers), default=0)
        # Past 64 bits the kernel's arithmetic wraps, and proofs about integers say nothing of it.
        can_prove = all(
            magnitude(value, ranges) < 2**63
            for value in self.integers
            if all(leaf in ranges for leaf in value.leaves)
        )
        volumes = [math.prod(ranges.get(x, (0, 0))[1] + 1 for x in space) for space in self.spaces]
        verdict = dataclasses.replace(
            self.at_run_time, is_fast=max(largest, largest_tensor, *volumes) <= limit
        )
        constants = {leaf: constant(value) for leaf, value in values.items()}
        for each in self.requirements:
            if can_prove and _always_holds(each.usual, ranges):
                continue
            holds, usual, value, *conditions = (
                substitute(x, constants)
                for x in (each.holds, each.usual, each.value, *each.conditions)
            )
            if can_prove and is_impossible([*conditions, negation(usual)], ranges):
                continue
            verdict = dataclasses.replace(verdict, is_fast=False)
            failing = [*conditions, negation(holds)]
            if can_prove and is_impossible(failing, ranges):
                continue
            if each.is_reached and (example := find_example(failing, ranges)) is not None:
                return Verdict(error=(each.site, expressions.evaluate(value, example)))
            needs_copies = verdict.needs_copies or not each.depends_on_data
            verdict = Verdict(may_fail=True, needs_copies=needs_copies)
        return verdict

    def to_json(self) -> dict[str, Any]:
        return {
            "requirements": [
                {
                    "site": x.site,
                    "expressions": _encode([x.holds, x.usual, x.value, *x.conditions]),
                    "is_reached": x.is_reached,
                    "depends_on_data": x.depends_on_data,
                }
                for x in self.requirements
            ],
            "extents": list(map(_encode, self.extents)),
            "integers": _encode(self.integers),
            "spaces": list(map(_encode, self.spaces)),
            "at_run_time": dataclasses.asdict(self.at_run_time),
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Contract":
        requirements = []
        for x in fields["requirements"]:
            holds, usual, value, *conditions = _decode(x["expressions"])
            flags = x["is_reached"], x["depends_on_data"]
            requirements.append(Requirement(x["site"], holds, usual, value, (*conditions,), *flags))
        return cls(
            tuple(requirements),
            tuple((counter, extent) for counter, extent in map(_decode, fields["extents"])),
            _decode(fields["integers"]),
            tuple(map(_decode, fields["spaces"])),
            Verdict(**fields["at_run_time"]),
        )


def _encode(values: Iterable[Expr]) -> list[Any]:
    return list(map(expressions.to_json, values))


def _decode(fields: Iterable[Any]) -> tuple[Expr, ...]:
    return tuple(map(expressions.from_json, fields))


def _always_holds(condition: Expr, ranges: Mapping[Expr, Interval]) -> bool:
    return all(
        part.op == "is_nonnegative" and interval(part.args[0], ranges)[0] >= 0
        for part in conjuncts(condition)
    )


def magnitude(value: Expr, ranges: Mapping[Expr, Interval]) -> float:
    """A bound on every step of computing `value`, in whatever order its terms are added."""
    inner = [magnitude(arg, ranges) for arg in value.args]
    if value.op == "sum":
        offset, factors = value.data
        return float(abs(offset) + sum(abs(x) * y for x, y in zip(factors, inner, strict=True)))
    if value.op == "product":
        return math.prod(max(x, 1) for x in inner)
    return max(*map(abs, interval(value, ranges)), *inner)


def contract_of(program: Program) -> Contract:
    from_data = _locals_from_data(program)

    def reads_data(values: Iterable[Expr]) -> bool:
        return any(x.has_load or not x.leaves.isdisjoint(from_data) for x in values)

    requirements: dict[Any, Requirement] = {}
    at_run_time = Verdict()
    for check, context in in_context(program.body):
        if not isinstance(check, Check):
            continue
        conditions = [part for condition in context for part in conjuncts(condition)]
        if check.holds.is_static:
            static = tuple(x for x in conditions if x.is_static)
            flags = len(static) == len(conditions), reads_data(conditions)
            found = Requirement(check.site, check.holds, check.usual, check.value, static, *flags)
            requirements.setdefault((check.usual, context), found)
        else:
            needs_copies = at_run_time.needs_copies or not reads_data([check.holds, *conditions])
            at_run_time = Verdict(may_fail=True, needs_copies=needs_copies)

    loops = [x for x in walk(program.body) if isinstance(x, Loop) and x.extent.is_static]
    stores = stores_in(program.body)
    indices = [index for x in (*stores, *loads_in(program.body)) for index in x.args]
    integers = [x.extent for x in loops] + [x for x in indices if x.is_static]
    for statement in walk(program.body):
        if not isinstance(statement, Check) or statement.holds.is_static:
            integers += (x for value in operands(statement) for x in _compared(value))
    spaces = (tuple(sorted((x for x in y.leaves if x.op == "counter"), key=repr)) for y in stores)
    return Contract(
        tuple(requirements.values()),
        tuple((x.counter, x.extent) for x in loops),
        tuple(dict.fromkeys(integers)),
        tuple(dict.fromkeys(spaces)),
        at_run_time,
    )


def _compared(value: Expr) -> Iterator[Expr]:
    return (x.args[0] for x in value.walk() if x.type is Type.BOOL and x.op.startswith("is_"))


def _locals_from_data(program: Program) -> set[Expr]:
    assignments = [
        (statement.local, (statement.value, *conditions))
        for statement, conditions in in_context(program.body)
        if isinstance(statement, Assign)
    ]
    found: set[Expr] = set()
    while more := {
        local
        for local, sources in assignments
        if local not in found and any(x.has_load or x.leaves & found for x in sources)
    }:
        found |= more
    return found
