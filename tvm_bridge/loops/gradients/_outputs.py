"""Brings a program to a form where each output is the sum of all that is stored to it."""

import ast
from collections.abc import Collection, Iterator
from functools import partial

from tvm_bridge.loops._expressions import Expr, counter, equal, less, rebuild, substitute
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    Loop,
    Program,
    Statement,
    Store,
    axes_of,
    blocks_of,
    entry_conditions,
    item_size,
    loads_in,
    map_expressions,
    operands,
    stores_in,
    walk,
    with_blocks,
)
from tvm_bridge.loops.analysis._dependences import shared_tensors
from tvm_bridge.loops.analysis._nests import NestFinder
from tvm_bridge.loops.analysis._solver import is_impossible
from tvm_bridge.loops.frontend._hints import Hints
from tvm_bridge.loops.frontend._source import Source, dotted_name
from tvm_bridge.loops.gradients._flow import Names, adds_to, pruned, zero
from tvm_bridge.runtime._errors import KernelError

# The way to a statement: each one around it, its position in its block, and the block taken.
_Path = tuple[tuple[Statement, int, int], ...]


def refusal(source: Source, line: int, reason: str) -> KernelError:
    message = (
        f"the gradient of {source.name} cannot be derived, as {reason}. Give as_op a backward."
    )
    return source.error_at(line, message)


def as_sums(program: Program, source: Source, used: Collection[str], names: Names) -> Block:
    """Only stores to the outputs in `used` remain, and no output is read."""

    def needed(block: Block) -> Block:
        return pruned(block, lambda store: store.element.tensor in used)

    def obstacle(block: Block, tensor: str) -> KernelError | None:
        return _read(needed(block), tensor, source) or _overwrite(needed(block), tensor, source)

    block = pruned(program.body)
    if any(obstacle(block, tensor) for tensor in source.written):
        block = NestFinder(Hints(parallel=False)).find(block, may_compare_extents=False)
        for tensor in source.written * len(source.written):  # One may bring in reads of another.
            if error := obstacle(block, tensor):
                block = _in_a_local(block, tensor, program, names)
                # The local starts as zero, so even an unused output may be stored to only once.
                if obstacle(block, tensor) or _overwrite(block, tensor, source):
                    raise error

    def without_totals(value: Expr) -> Expr:
        is_total = value.op == "load" and value.tensor in used
        return zero(value) if is_total else rebuild(value, without_totals)

    def terms(inner: Block) -> Iterator[Statement]:
        for each in inner:
            yield (
                Store(each.element, without_totals(each.value))
                if isinstance(each, Store)
                else with_blocks(each, terms)
            )

    return tuple(terms(needed(block)))


def _read(block: Block, tensor: str, source: Source) -> KernelError | None:
    """For a read that is not the total of a sum."""
    for statement in walk(block):
        reads = sum(x.tensor == tensor for value in operands(statement) for x in value.loads())
        if isinstance(statement, Store):
            reads -= statement.element.tensor == tensor and adds_to(
                statement.value, statement.element
            )
        if reads:
            line = statement.line if isinstance(statement, Store) else _line_of_read(tensor, source)
            return refusal(source, line, f"it reads its output {tensor}")
    return None


def _line_of_read(tensor: str, source: Source) -> int:
    """The first one outside the statements that store to it, which alone know their lines."""
    nodes = [x for x in ast.walk(source.definition) if isinstance(x, ast.Subscript)]
    uses = [x for x in nodes if dotted_name(x.value) == (tensor,)]
    stores = {x.lineno for x in nodes if isinstance(x.ctx, ast.Store)}
    return min({x.lineno for x in uses} - stores, default=uses[0].lineno)


def _overwrite(block: Block, tensor: str, source: Source) -> KernelError | None:
    """For an assignment that may replace a value with a gradient."""
    stores = [(x, path) for x, path in _stores(block, ()) if x.element.tensor == tensor]
    for later, path in stores:
        if not adds_to(later.value, later.element) and any(
            _may_precede(earlier, other, later, path)
            for earlier, other in stores
            if not earlier.value.is_invariant
        ):
            return refusal(source, later.line, f"an element of {tensor} may be assigned twice")
    return None


def _stores(block: Block, path: _Path) -> Iterator[tuple[Store, _Path]]:
    for position, statement in enumerate(block):
        if isinstance(statement, Store):
            yield statement, (*path, (statement, position, 0))
        for branch, inner in enumerate(blocks_of(statement)):
            yield from _stores(inner, (*path, (statement, position, branch)))


def _may_precede(first: Store, first_path: _Path, second: Store, second_path: _Path) -> bool:
    """Whether `first` may store to an element before `second` does."""
    loops = [x for x, _, _ in second_path if isinstance(x, Loop)]
    primed = {x.counter: counter(f"{x.counter.data}'") for x in loops}
    indices = zip(first.element.args, second.element.args, strict=True)
    known = [
        *(equal(a, substitute(b, primed)) for a, b in indices if a.is_static and b.is_static),
        *_conditions(first_path),
        *(substitute(x, primed) for x in _conditions(second_path)),
    ]
    for (statement, *place), (_, *other_place) in zip(first_path, second_path, strict=False):
        if place != other_place:
            # Two branches of one `if` exclude each other.
            return place[0] < other_place[0] and not is_impossible(known)
        if isinstance(statement, Loop):
            turns = statement.counter, primed[statement.counter]
            if not is_impossible([*known, less(*turns)]):
                # This proof ignores conditions, but knows flat indices.
                both = pruned((statement,), lambda store: store in (first, second))[0]
                assert isinstance(both, Loop)
                if any(shared_tensors(both, both.counter)):
                    return True
            known.append(equal(*turns))
    return False


def _conditions(path: _Path) -> list[Expr]:
    return [x for statement, _, branch in path for x in entry_conditions(statement)[branch]]


def _in_a_local(block: Block, tensor: str, program: Program, names: Names) -> Block:
    """If all its uses are of one element, a local holds that and is stored at the end."""

    def uses(inner: Block) -> set[Expr]:
        return {x for x in (*loads_in(inner), *stores_in(inner)) if x.tensor == tensor}

    element, *others = uses(block)
    if others or not all(index.is_static for index in element.args):
        return block
    held, dtype = names.new(tensor, element.type), program.dtype_of(tensor)
    if "float" not in dtype and dtype not in ("bool", "int64"):
        return block
    is_rounded = "float" in dtype and item_size(dtype) < 4 and not program.keeps_sums_wide
    line = max((x.line for x, _ in _stores(block, ()) if x.element == element), default=0)

    def replaced(value: Expr) -> Expr:
        return held if value == element else rebuild(value, replaced)

    def assignments(inner: Block) -> Iterator[Statement]:
        for each in inner:
            if isinstance(each, Store) and each.element == held:
                rounded = Expr("as_stored", held.type, [each.value], dtype)
                yield Assign(held, rounded if is_rounded else each.value)
            else:
                yield with_blocks(each, assignments)

    def visit(inner: Block, unbound: frozenset[Expr]) -> Block:
        if not uses(inner):
            return inner
        if not unbound:
            body = assignments(map_expressions(inner, replaced))
            return Assign(held, zero(held)), *body, Store(element, held, line)
        return tuple(
            with_blocks(x, partial(visit, unbound=unbound - {y for y, _ in axes_of(x)}))
            for x in inner
        )

    return visit(block, frozenset(x for x in element.leaves if x.op == "counter"))
