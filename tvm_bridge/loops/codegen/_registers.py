"""Keeps values in registers: sums, the iterations of one thread, and what those load."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial

from tvm_bridge.loops._expressions import (
    ZERO,
    Expr,
    Type,
    all_of,
    apply,
    at_most,
    coefficient,
    conjuncts,
    constant,
    less,
    load,
    local,
    rebuild,
    size,
    substitute,
    terms,
)
from tvm_bridge.loops._liveness import locals_assigned, locals_needed
from tvm_bridge.loops._statements import (
    Assign,
    Axes,
    Block,
    If,
    Loop,
    Nest,
    Program,
    Statement,
    Store,
    axes_of,
    blocks_of,
    guarded,
    loads_in,
    map_expressions,
    operands,
    stores_in,
    substitute_in,
    walk,
    with_blocks,
)
from tvm_bridge.loops.analysis._solver import is_impossible
from tvm_bridge.loops.analysis._updates import reads_what_it_stored

_MAX_UNROLLED_STATEMENTS = 64
_MAX_HOISTED_LOADS = 128
_HALVES = ("float16", "bfloat16")


def place_of(element: Expr) -> tuple[str, tuple[Expr, ...]]:
    return element.tensor, element.args


def offset_of(index: Expr) -> int:
    """The constant term."""
    return terms(index).get((), 0) if index.is_static else 0


class Registers:
    """Rewrites of one program, which share the numbering of the locals that they add."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._numbers = itertools.count()

    def new_local(self, name: str, type: Type) -> Expr:
        return local(f"{name}_r{next(self._numbers)}", type)

    def promote(self, block: Block, axes: Axes = ()) -> Block:
        """Gives a local to each element that a loop, or the body of a nest, keeps updating."""
        result: list[Statement] = []
        for statement in block:
            inside = axes + axes_of(statement)
            region: Block = (statement,)
            if isinstance(statement, Nest):
                region = (with_blocks(statement, partial(self._promote_in, axes=inside)),)
            elif isinstance(statement, Loop):
                region = self._promote_in(region, axes)
            for each in region:
                result.append(with_blocks(each, partial(self.promote, axes=inside)))
        return tuple(result)

    def _promote_in(self, region: Block, axes: Axes) -> Block:
        stores, loads = stores_in(region), loads_in(region)
        bound = {counter for statement in walk(region) for counter, _ in axes_of(statement)}
        repeated = stores_in(x for x in walk(region) if isinstance(x, Loop))
        held: dict[Expr, Expr] = {}
        plain = (x for x in walk(region) if isinstance(x, Store) and not x.atomic)
        by_threads = {x.tensor for x in stores_in(y for y in walk(region) if isinstance(y, Nest))}
        tensors = dict.fromkeys(each.element.tensor for each in plain)
        for tensor in (each for each in tensors if each not in by_threads):
            accesses = [element for element in stores + loads if element.tensor == tensor]
            elements = list(dict.fromkeys(accesses))
            is_fixed = all(
                index.is_static and index.leaves.isdisjoint(bound)
                for element in elements
                for index in element.args
            )
            if is_fixed and all(itertools.starmap(_differ, itertools.combinations(elements, 2))):
                for element in elements:
                    if element in stores and (element in repeated or accesses.count(element) > 1):
                        held[element] = self.new_local(tensor, element.type)
        if not held:
            return region

        body = self._in_locals(region, held)
        assigned: set[Expr] = set()
        needed = locals_needed(body, assigned)
        known = _known_indices(region)
        safe = {element: _made_safe(element, known, axes) for element in held}
        return (
            *(Assign(x, safe[y]) for y, x in held.items() if x in needed or x not in assigned),
            *body,
            *(Store(safe[element], each) for element, each in held.items()),
        )

    def _in_locals(self, block: Block, held: Mapping[Expr, Expr]) -> Block:
        def read(node: Expr) -> Expr:
            return held.get(node) or (rebuild(node, read) if node.has_load else node)

        def write(inner: Block) -> Iterable[Statement]:
            for statement in inner:
                if isinstance(statement, Store) and statement.element in held:
                    value = self.as_stored(statement.value, statement.element.tensor)
                    yield Assign(held[statement.element], value)
                else:
                    yield with_blocks(statement, write)

        return map_expressions(write(block), read)

    def as_stored(self, value: Expr, tensor: str) -> Expr:
        dtype = self._program.dtype_of(tensor)
        if value.type is Type.INT:
            is_narrower = dtype != "int64"
        else:
            is_narrower = dtype in _HALVES and not self._program.keeps_sums_wide
        return Expr("as_stored", value.type, [value], dtype) if is_narrower else value

    def jam(
        self,
        block: Block,
        lanes: Sequence[Mapping[Expr, Expr]],
        *,
        for_vectors: bool,
        shared: Set[Expr] = frozenset(),
    ) -> Block:
        """Runs independent iterations in step. Each of `lanes` has one's counters.

        `for_vectors` adds a path without conditions, for when they hold in every lane.
        The locals in `shared` have one value for all.
        """
        private = sorted(locals_assigned(block) - shared, key=repr)
        renamed = [
            {**lane, **{x: local(f"{x.data}_{number}", x.type) for x in private}}
            for number, lane in enumerate(lanes)
        ]
        return self._jam(block, renamed, for_vectors)

    def _jam(self, block: Block, lanes: Sequence[Mapping[Expr, Expr]], for_vectors: bool) -> Block:
        result: list[Statement] = []
        for statement in block:
            is_uniform = all(value.leaves.isdisjoint(lanes[0]) for value in operands(statement))
            if blocks_of(statement) and is_uniform:
                result.append(with_blocks(statement, lambda x: self._jam(x, lanes, for_vectors)))
                continue
            if isinstance(statement, Assign) and statement.local not in lanes[0]:
                result.append(statement)
                continue
            copies = [copy for lane in lanes for copy in substitute_in([statement], lane)]
            if isinstance(statement, Store):
                # A store would keep the compiler from starting the next lane's loads.
                pairs = [self._in_two_steps(copy) for copy in copies if isinstance(copy, Store)]
                result += (each for steps in zip(*pairs, strict=True) for each in steps)
            elif for_vectors and isinstance(statement, If) and _is_convex(statement, lanes):
                ends = lanes[0], lanes[-1]
                in_all = all_of(substitute(statement.condition, lane) for lane in ends)
                result += guarded(in_all, self._jam(statement.body, lanes, for_vectors), copies)
            else:
                result += copies
        return tuple(result)

    def in_sequence(self, block: Block, lanes: Sequence[Mapping[Expr, Expr]]) -> Block:
        """Runs iterations that share accumulators one after another, and then their stores."""
        counts = collections.Counter(element.tensor for element in stores_in(block))
        may_wait = not reads_what_it_stored(block)
        result: list[Statement] = []
        stores: dict[str, list[Statement]] = collections.defaultdict(list)
        for each in (copy for lane in lanes for copy in substitute_in(block, lane)):
            is_store = isinstance(each, Store) and all(x.is_static for x in each.element.args)
            if may_wait and is_store and counts[stores_in([each])[0].tensor] == 1:
                assert isinstance(each, Store)
                value, store = self._in_two_steps(each)
                result.append(value)
                stores[each.element.tensor].append(store)
            else:
                result.append(each)
        return (*result, *itertools.chain(*stores.values()))

    def _in_two_steps(self, store: Store) -> tuple[Statement, Statement]:
        value = self.new_local("value", store.value.type)
        return Assign(value, store.value), dataclasses.replace(store, value=value)

    def hoist_loads(self, block: Block, axes: Axes) -> Block:
        """Starts every load of a stretch of code at its top, and each only once.

        One under a static condition tests its own bounds instead, so that lanes can share it.
        """
        known = _known_indices(block)
        hoisted: dict[tuple[str, tuple[Expr, ...]], Assign] = {}
        stored: set[str] = set()

        def reuse(node: Expr) -> Expr:
            if node.op == "load" and node.tensor not in stored and place_of(node) in hoisted:
                return hoisted[place_of(node)].local
            return rebuild(node, reuse) if node.has_load else node

        def read(node: Expr) -> Expr:
            if not node.has_load:
                return node
            if node.op in ("select", "and", "or") and not node.args[0].is_static:
                return apply(node.op, node.type, read(node.args[0]), *map(reuse, node.args[1:]))
            if (
                node.op != "load"
                or node.tensor in stored
                or not all(x.is_static for x in node.args)
            ):
                return rebuild(node, read)
            if place_of(node) not in hoisted:
                if len(hoisted) == _MAX_HOISTED_LOADS:
                    return node
                holder = self.new_local(node.tensor, node.type)
                hoisted[place_of(node)] = Assign(holder, _made_safe(node, known, axes))
            return hoisted[place_of(node)].local

        def rewrite(inner: Block) -> Iterable[Statement]:
            for each in inner:
                if isinstance(each, If) and each.condition.is_static:
                    yield with_blocks(each, rewrite)
                elif isinstance(each, Store):
                    element, value = rebuild(each.element, read), read(each.value)
                    yield dataclasses.replace(each, element=element, value=value)
                elif blocks_of(each):
                    head = (
                        If(read(each.condition), *blocks_of(each)) if isinstance(each, If) else each
                    )
                    stored.update(element.tensor for element in stores_in([each]))
                    reusing = with_blocks(head, lambda x: map_expressions(x, reuse))
                    yield with_blocks(reusing, partial(self.hoist_loads, axes=axes + axes_of(each)))
                else:
                    yield from map_expressions([each], read)
                stored.update(element.tensor for element in stores_in([each]))

        body = tuple(rewrite(block))
        return (*hoisted.values(), *body)


def unroll(block: Block) -> Block:
    """Spells out short loops of constant extent."""
    result: list[Statement] = []
    for original in block:
        statement = with_blocks(original, unroll)
        if isinstance(statement, Loop) and statement.extent.is_constant:
            count = statement.extent.data
            if count * sum(1 for _ in walk(statement.body)) <= _MAX_UNROLLED_STATEMENTS:
                for step in range(count):
                    result += substitute_in(statement.body, {statement.counter: constant(step)})
                continue
        result.append(statement)
    return tuple(result)


def _differ(first: Expr, second: Expr) -> bool:
    gaps = (a - b for a, b in zip(first.args, second.args, strict=True))
    return any(gap.is_constant and gap != ZERO for gap in gaps)


def _is_convex(branch: If, lanes: Sequence[Mapping[Expr, Expr]]) -> bool:
    """Whether the condition holds in all the lanes if it does in the first and the last."""
    moving = [leaf for leaf in branch.condition.leaves if leaf in lanes[0]]
    return (
        branch.condition.is_static
        and len(moving) == 1
        and all(
            moving[0] not in part.leaves
            or (part.op == "is_nonnegative" and coefficient(part.args[0], moving[0]) is not None)
            for part in conjuncts(branch.condition)
        )
    )


def sure_loads(node: Expr) -> list[Expr]:
    args = node.args[:1] if node.op in ("select", "and", "or") else node.args
    inner = [x for arg in args if arg.has_load for x in sure_loads(arg)]
    return [node, *inner] if node.op == "load" else inner


def _known_indices(block: Block) -> set[tuple[str, int, Expr]]:
    """The tensor, dimension and index of each access that surely runs, and is in bounds."""
    elements = [x for statement in block for y in operands(statement) for x in sure_loads(y)]
    elements += [statement.element for statement in block if isinstance(statement, Store)]
    return {
        (element.tensor, dimension, index)
        for element in elements
        for dimension, index in enumerate(element.args)
        if not element.data[1][dimension]
    }


def _made_safe(element: Expr, known: set[tuple[str, int, Expr]], axes: Axes) -> Expr:
    """The same element, for use outside the loops and conditions that kept it in bounds."""
    in_range = [less(*axis) for axis in axes]
    unsure = [
        (element.tensor, dimension, index) not in known
        and not all(
            is_impossible([*in_range, outside])
            for outside in (at_most(size(element.tensor, dimension), index), less(index, ZERO))
        )
        for dimension, index in enumerate(element.args)
    ]
    return load(element.tensor, element.type, element.args, unsure)
