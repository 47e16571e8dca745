"""Statements, and the program that they make."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import UnionType
from typing import TYPE_CHECKING, TypeAlias

from tvm_bridge.loops._expressions import (
    ONE,
    ZERO,
    Expr,
    Type,
    constant,
    less,
    negation,
    substitute,
)
from tvm_bridge.runtime._errors import Site

if TYPE_CHECKING:
    from tvm_bridge.loops._accumulators import Accumulator

# A kernel's own tensor of 64-bit words. The first reports an error; others pass locals on.
SCRATCH = "_scratch"
# The extent of a `while` loop. It is not static.
ENDLESS = constant(math.inf)


@dataclasses.dataclass(frozen=True)
class Assign:
    local: Expr
    value: Expr


@dataclasses.dataclass(frozen=True)
class Store:
    """`element` is a load of the place. Nothing is stored where that is out of bounds.

    With `atomic`, which is "add", "min" or "max", the value is combined with the element.
    """

    element: Expr
    value: Expr
    # Only for messages, so that moving a kernel does not change its key in the cache.
    line: int = dataclasses.field(default=0, compare=False, repr=False)
    atomic: str | None = None


@dataclasses.dataclass(frozen=True)
class Check:
    """Reports `value` as an error at the program's site number `site`, unless `holds`.

    `usual` is the narrower condition that the fast version relies on.
    """

    site: int
    holds: Expr
    usual: Expr
    value: Expr


@dataclasses.dataclass(frozen=True)
class If:
    condition: Expr
    body: "Block"
    orelse: "Block" = ()


@dataclasses.dataclass(frozen=True)
class Loop:
    """Runs `counter` from 0 to `extent`, which may be negative.

    Attributes:
        carried: The name of a local that takes a value out of an iteration, if any does.
        is_parallel: Whether it is shared among the CPU's threads.
        until: A local that ends the loop once an iteration has set it. The body is under the
            condition that it is false, so further iterations would do nothing.
        is_planned: Whether the host runs it, and the GPU's schedule has made it as it is to stay.
    """

    counter: Expr
    extent: Expr
    body: "Block"
    carried: str | None = None
    is_parallel: bool = False
    until: Expr | None = None
    is_planned: bool = False


@dataclasses.dataclass(frozen=True)
class Nest:
    """Loops, as pairs of a counter and an extent, whose iterations may run in any order.

    Attributes:
        accumulators: The locals that iterations add to. They start as their neutral values.
        is_scan: Whether an iteration also reads those, as the ones before it left them.
        is_dry: Whether it leaves out its stores and checks, and only finds the totals.
        part: Of the `parts` equal runs of its iterations, the one that it runs.
        team: The threads that run each iteration together.
    """

    axes: "Axes"
    body: "Block"
    accumulators: tuple["Accumulator", ...] = ()
    is_scan: bool = False
    is_dry: bool = False
    part: Expr = ZERO
    parts: Expr = ONE
    team: int | None = None


@dataclasses.dataclass(frozen=True)
class Define:
    """Gives a counter its value for the rest of the block."""

    counter: Expr
    value: Expr


@dataclasses.dataclass(frozen=True)
class VectorLoad:
    """Reads `element`, which is aligned, and those after it."""

    locals: tuple[Expr, ...]
    element: Expr


@dataclasses.dataclass(frozen=True)
class VectorStore:
    element: Expr
    values: tuple[Expr, ...]


@dataclasses.dataclass(frozen=True)
class Prefetch:
    """Brings an element into the CPU's cache. It need not exist."""

    element: Expr


@dataclasses.dataclass(frozen=True)
class Launch:
    """A GPU kernel."""

    block: Expr
    blocks: Expr
    thread: Expr
    threads: int
    body: "Block"


@dataclasses.dataclass(frozen=True)
class Allocate:
    """Makes an array for the rest of the block. On a GPU, the threads of a block share it."""

    array: str
    length: int


@dataclasses.dataclass(frozen=True)
class Barrier:
    """Waits for the threads of the block."""


_Scheduled: TypeAlias = Define | VectorLoad | VectorStore | Prefetch | Launch | Allocate | Barrier
Statement: TypeAlias = Assign | Store | Check | If | Loop | Nest | _Scheduled
Block: TypeAlias = tuple[Statement, ...]
Axes: TypeAlias = tuple[tuple[Expr, Expr], ...]


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A tensor, or with a `rank` of None a Python "int", "float" or "bool".

    `same_as` names an earlier parameter that is the same tensor.
    """

    name: str
    dtype: str
    rank: int | None
    same_as: str | None = None


@dataclasses.dataclass(frozen=True)
class Program:
    """
    Attributes:
        keeps_sums_wide: An element that is held in a register is rounded only when stored.
        scratch_words: Those that its schedule uses beyond the first.
    """

    name: str
    parameters: tuple[Parameter, ...]
    body: Block
    sites: tuple[Site, ...]
    keeps_sums_wide: bool
    scratch_words: int = 0

    def dtype_of(self, tensor: str) -> str:
        if ":" in tensor:
            return tensor.rpartition(":")[2]
        return next((x.dtype for x in self.parameters if x.name == tensor), "int64")


def temporary(owner: str, role: str, dtype: str) -> str:
    """The name of a tensor of its owner's shape, for which the caller provides 8 bytes an element.

    With no owner it is an array, which has one dimension and an `Allocate`.
    """
    return f"{owner}:{role}:{dtype}"


def owner_of(tensor: str) -> str:
    return tensor.partition(":")[0]


def scalar(parameter: Parameter) -> Expr:
    type = Type.FLOAT if parameter.dtype == "float" else Type.INT
    return Expr("argument", type, data=parameter.name)


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, If):
        return statement.body, statement.orelse
    return (statement.body,) if isinstance(statement, Loop | Nest | Launch) else ()


def is_planned(statement: Statement) -> bool:
    return isinstance(statement, Loop) and statement.is_planned


def with_blocks(statement: Statement, change: Callable[[Block], Iterable[Statement]]) -> Statement:
    if isinstance(statement, If):
        body, orelse = (tuple(change(block)) for block in blocks_of(statement))
        return If(statement.condition, body, orelse)
    if isinstance(statement, Loop | Nest | Launch):
        return dataclasses.replace(statement, body=tuple(change(statement.body)))
    return statement


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from walk(inner)


def contains(block: Iterable[Statement], kind: type | UnionType) -> bool:
    return any(isinstance(statement, kind) for statement in walk(block))


def in_context(
    block: Block, conditions: tuple[Expr, ...] = ()
) -> Iterator[tuple[Statement, tuple[Expr, ...]]]:
    """Each statement, with what holds whenever it runs."""
    for statement in block:
        yield statement, conditions
        for inner, more in zip(blocks_of(statement), entry_conditions(statement), strict=False):
            yield from in_context(inner, conditions + more)


def entry_conditions(statement: Statement) -> list[tuple[Expr, ...]]:
    """What holds in each of the statement's blocks."""
    if isinstance(statement, If):
        return [(statement.condition,), (negation(statement.condition),)]
    return [tuple(less(*axis) for axis in axes_of(statement))]


def axes_of(statement: Statement) -> Axes:
    if isinstance(statement, Loop):
        return ((statement.counter, statement.extent),)
    return statement.axes if isinstance(statement, Nest) else ()


def operands(statement: Statement) -> tuple[Expr, ...]:
    """The expressions that the statement itself evaluates."""
    match statement:
        case Assign() | Define():
            return (statement.value,)
        case Store():
            return (*statement.element.args, statement.value)
        case VectorLoad():
            return (statement.element,)
        case VectorStore():
            return (*statement.element.args, *statement.values)
        case Check():
            return statement.holds, statement.value
        case If():
            return (statement.condition,)
        case Launch():
            return (statement.blocks,)
        case Loop(until=Expr() as until):
            return statement.extent, until
    return tuple(extent for _, extent in axes_of(statement))


def loads_in(block: Iterable[Statement]) -> list[Expr]:
    return [x for statement in walk(block) for value in operands(statement) for x in value.loads()]


def stores_in(block: Iterable[Statement]) -> list[Expr]:
    return [x.element for x in walk(block) if isinstance(x, Store | VectorStore)]


def temporaries_in(block: Iterable[Statement]) -> list[str]:
    return sorted({x.tensor for x in stores_in(block) if owner_of(x.tensor) not in ("", x.tensor)})


def atomics_in(block: Iterable[Statement]) -> list[Store]:
    return [x for x in walk(block) if isinstance(x, Store) and x.atomic]


def without(block: Iterable[Statement], is_left_out: Callable[[Statement], bool]) -> Block:
    kept = (x for x in block if not is_left_out(x))
    return tuple(with_blocks(x, lambda inner: without(inner, is_left_out)) for x in kept)


def with_stores(block: Block, change: Callable[[Store], Iterable[Statement]]) -> Block:
    result: list[Statement] = []
    for each in block:
        result += (
            change(each)
            if isinstance(each, Store)
            else [with_blocks(each, lambda x: with_stores(x, change))]
        )
    return tuple(result)


def guarded(condition: Expr, body: Iterable[Statement], orelse: Iterable[Statement] = ()) -> Block:
    body, orelse = tuple(body), tuple(orelse)
    if condition.is_constant:
        return body if condition.data else orelse
    return (If(condition, body, orelse),) if body or orelse else ()


def map_expressions(block: Iterable[Statement], change: Callable[[Expr], Expr]) -> Block:
    """Applies `change` to every expression of statements that are not yet scheduled."""
    result: list[Statement] = []
    for original in block:
        statement = with_blocks(original, lambda inner: map_expressions(inner, change))
        match statement:
            case Assign():
                result.append(Assign(change(statement.local), change(statement.value)))
            case Store():
                element, value = change(statement.element), change(statement.value)
                result.append(dataclasses.replace(statement, element=element, value=value))
            case Check():
                parts = map(change, (statement.holds, statement.usual, statement.value))
                result.append(Check(statement.site, *parts))
            case If():
                result += guarded(change(statement.condition), statement.body, statement.orelse)
            case Loop():
                extent, until = (
                    change(statement.extent),
                    statement.until and change(statement.until),
                )
                result.append(dataclasses.replace(statement, extent=extent, until=until))
            case Nest():
                axes = tuple((counter, change(extent)) for counter, extent in statement.axes)
                result.append(dataclasses.replace(statement, axes=axes))
            case _:
                raise AssertionError(f"{statement} is already scheduled")
    return tuple(result)


def substitute_in(block: Iterable[Statement], values: Mapping[Expr, Expr]) -> Block:
    return map_expressions(block, lambda value: substitute(value, values))


def as_loops(axes: Iterable[tuple[Expr, Expr]], body: Block) -> Block:
    for counter, extent in reversed(tuple(axes)):
        body = (Loop(counter, extent, body),)
    return body


def item_size(dtype: str) -> int:
    return 1 if dtype == "bool" else int("".join(filter(str.isdigit, dtype))) // 8
