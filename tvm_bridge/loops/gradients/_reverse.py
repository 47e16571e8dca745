"""The way back through a program whose outputs are sums.

There is no tape. Each block first computes its locals again, under new names, and then visits its
statements from the last. What a loop carries cannot be had that way, so it must not be needed.
"""

from collections.abc import Iterator, Mapping, Set

from tvm_bridge.loops._expressions import Expr, load, local, rebuild, substitute
from tvm_bridge.loops._liveness import locals_assigned, locals_needed
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    If,
    Loop,
    Statement,
    Store,
    blocks_of,
    guarded,
    map_expressions,
    substitute_in,
)
from tvm_bridge.loops.analysis._sums import holder_of
from tvm_bridge.loops.frontend._parse import loop_line, loop_name
from tvm_bridge.loops.frontend._source import Source
from tvm_bridge.loops.gradients._flow import (
    Names,
    active_holders,
    adds_to,
    in_order,
    live_before,
    original_name,
    pruned,
    sources,
    zero,
)
from tvm_bridge.loops.gradients._outputs import refusal
from tvm_bridge.loops.gradients._rules import operand_gradients
from tvm_bridge.runtime._errors import KernelError

# For each local of the program, the one that has its present value.
_Values = Mapping[Expr, Expr]


def reverse(block: Block, tensor: str, result: str, source: Source, names: Names) -> Block:
    """Adds the gradient of `tensor` to `result`, where each output holds its own gradient."""
    reverser = _Reverser(block, tensor, result, source, names)
    body = pruned(map_expressions(reverser.block(block, {}, set()), _plain))
    if missing := in_order(locals_needed(body)):
        reason = f"{original_name(missing[0])} may have no value where it is needed"
        raise reverser.unknown.get(missing[0]) or refusal(source, source.definition.lineno, reason)
    return body


def _plain(value: Expr) -> Expr:
    return _plain(value.args[0]) if value.op == "with_gradient_of" else rebuild(value, _plain)


def _adjoint(each: Expr) -> Expr:
    return local(f"{each.data}_adjoint", each.type)


class _Reverser:
    """
    Attributes:
        unknown: For each local that stands for a carried value, the error if it is read.
    """

    def __init__(self, body: Block, tensor: str, result: str, source: Source, names: Names) -> None:
        self._active = active_holders(body, tensor)
        self._result, self._source, self._names = result, source, names
        self.unknown: dict[Expr, KernelError] = {}

    def block(self, block: Block, values: _Values, live: Set[Expr]) -> Block:
        """The locals in `live` may be read after it, so their adjoints come from there."""
        own = in_order(x for x in locals_assigned(block) - live if x in self._active)
        forward: list[Statement] = [Assign(_adjoint(x), zero(x)) for x in own]
        backward: list[Statement] = []
        for position, statement in enumerate(block):
            after = live_before(block[position + 1 :], live)
            backward[:0] = self._statement(statement, values, after)
            new = self._names.copies(locals_assigned([statement]))
            if isinstance(statement, Assign):
                forward.append(Assign(new[statement.local], substitute(statement.value, values)))
            else:
                forward += (Assign(new[x], values[x]) for x in new if x in values)
                again = pruned((statement,), lambda _: False, after)
                forward += substitute_in(again, {**values, **new})
            values = {**values, **new}
        return *forward, *backward

    def _statement(self, statement: Statement, values: _Values, live: Set[Expr]) -> Block:
        match statement:
            case Store():
                gradient = substitute(statement.element, values)
                return tuple(self._spread(statement.value, gradient, values))
            case Assign() if statement.local in self._active:
                return self._assignment(statement, values)
            case If():
                branches = (self.block(x, values, live) for x in blocks_of(statement))
                return guarded(substitute(statement.condition, values), *branches)
            case Loop():
                return (self._loop(statement, values, live),)
        return ()

    def _assignment(self, statement: Assign, values: _Values) -> Block:
        target, value = statement.local, statement.value
        adjoint = _adjoint(target)
        # A sum leaves its adjoint as it is, so that its loop carries nothing on the way back.
        if sources(value).count(target) == 1 and adds_to(value, target):
            return tuple(self._spread(value, adjoint, values, skipped=target))
        held = self._names.new("gradient", target.type)
        return (
            Assign(held, adjoint),
            Assign(adjoint, zero(target)),
            *self._spread(value, held, values),
        )

    def _loop(self, loop: Loop, values: _Values, live: Set[Expr]) -> Loop:
        assigned, needed = locals_assigned(loop.body), locals_needed(loop.body)
        carried = self._names.copies(assigned & needed)
        self.unknown |= {y: self._carries(loop, x) for x, y in carried.items()}
        inside = {x: y for x, y in values.items() if x not in assigned} | carried
        body, extent = self.block(loop.body, inside, live | needed), substitute(loop.extent, values)
        passed_back = locals_assigned(body) & locals_needed(body)
        if ordered := in_order(x for x in assigned if _adjoint(x) in passed_back):
            if not extent.is_static:
                raise self._carries(loop, ordered[0])
            body = substitute_in(body, {loop.counter: extent - 1 - loop.counter})
        return Loop(loop.counter, extent, body)

    def _carries(self, loop: Loop, each: Expr) -> KernelError:
        line = self._source.definition.lineno + loop_line(loop.counter)
        reason = (
            f"it needs each value of {original_name(each)} that the loop over "
            f"{loop_name(loop.counter)} carries from one iteration to the next"
        )
        return refusal(self._source, line, reason)

    def _spread(
        self, node: Expr, gradient: Expr, values: _Values, skipped: Expr | None = None
    ) -> Iterator[Statement]:
        """Adds to the adjoints of the sources of `node`, given its own."""
        if all(x == skipped or holder_of(x) not in self._active for x in sources(node)):
            return
        if node.op == "local":
            yield Assign(_adjoint(node), _adjoint(node) + gradient)
        elif node.op == "load":
            element = load(self._result, node.type, substitute(node, values).args)
            yield Store(element, element + gradient)
        elif node.op == "with_gradient_of":
            yield from self._spread(node.args[1], gradient, values, skipped)
        elif node.op == "select":
            arms = (self._spread(x, gradient, values, skipped) for x in node.args[1:])
            yield from guarded(substitute(node.args[0], values), *arms)
        else:
            present = Expr(
                node.op, node.type, (substitute(x, values) for x in node.args), node.data
            )
            if (parts := operand_gradients(present, gradient)) is None:
                reason = f"the operation {node.data or node.op} has no derivative"
                raise refusal(self._source, self._source.definition.lineno, reason)
            for operand, part in zip(node.args, parts, strict=False):
                held = self._names.new("gradient", part.type)
                yield Assign(held, part)
                yield from self._spread(operand, held, values, skipped)
