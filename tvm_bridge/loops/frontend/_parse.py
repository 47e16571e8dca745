"""From a kernel's source and the types of its arguments to a program."""

import ast
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tvm_bridge.loops._expressions import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Type,
    counter,
    negation,
)
from tvm_bridge.loops._liveness import locals_assigned
from tvm_bridge.loops._statements import (
    ENDLESS,
    Assign,
    Block,
    Parameter,
    Program,
    Statement,
    Store,
    guarded,
    scalar,
)
from tvm_bridge.loops.frontend import _calls as calls
from tvm_bridge.loops.frontend import _mixed as mixed
from tvm_bridge.loops.frontend import _operators as operators
from tvm_bridge.loops.frontend._calls import Value
from tvm_bridge.loops.frontend._jumps import Jumps, LoopFlags, ending_at, with_whole_iterations
from tvm_bridge.loops.frontend._locals import with_carried_locals, without_unused_locals
from tvm_bridge.loops.frontend._mixed import Mixed, Number, rounded
from tvm_bridge.loops.frontend._source import (
    DEFAULT,
    Source,
    dotted_name,
    split_subscript,
)
from tvm_bridge.loops.frontend._values import ValueParser
from tvm_bridge.loops.frontend._variables import Variables, VariableTypes

# A larger value is kept in its variable, so that chains of assignments do not grow exponentially.
_MAX_INLINED_NODES = 200


def parse(
    source: Source,
    parameters: Sequence[Parameter],
    outer_values: Mapping[tuple[str, ...], Any],
    accumulator: Type | None,
) -> Program:
    """`accumulator` is the type to which floating-point elements are converted when read."""
    variables, types = Variables(source), VariableTypes()
    while True:
        # A variable's type is the widest of its values, of which some are met after its reads.
        known = VariableTypes(dict(types.widest), dict(types.integers))
        parser = _Parser(source, variables, types, parameters, outer_values, accumulator)
        body = parser.parse()
        if types == known:
            break
    body = with_carried_locals(with_whole_iterations(without_unused_locals(body)))
    sites = tuple(parser.sites)
    return Program(source.name, tuple(parameters), body, sites, accumulator is not None)


def loop_name(loop_counter: Expr) -> str:
    """The Python name of a loop's variable."""
    return str(loop_counter.data.rpartition("_")[0])


def loop_line(loop_counter: Expr) -> int:
    """The loop's line, counted from the function's, so that moving a kernel does not change it."""
    return int(loop_counter.data.rpartition("_")[2])


class _Parser(ValueParser):
    def __init__(
        self,
        source: Source,
        variables: Variables,
        types: VariableTypes,
        parameters: Sequence[Parameter],
        outer_values: Mapping[tuple[str, ...], Any],
        accumulator: Type | None,
    ) -> None:
        super().__init__(source, variables, types, parameters, outer_values, accumulator)
        self._jumps = Jumps(variables.suffix)
        self._results = calls.Results(source, variables, types, self._define)
        # In a function: the kernel's line that leads to it.
        self._call_line: int | None = None

    def parse(self) -> Block:
        for position, parameter in enumerate(self._parameters.values()):
            if parameter.rank is None:
                value = scalar(parameter)
                value = operators.truth(value) if parameter.dtype == "bool" else value
                self._define(self._variables.of_parameter(position), parameter.name, value)
        return (*self._statements, *ending_at(self._jumps.returned, self._block(self._source.body)))

    def _block(self, nodes: Iterable[ast.stmt]) -> Block:
        self._jumps.is_reachable = True
        with self._collecting() as statements:
            for node in nodes:
                if self._jumps.is_reachable:
                    self._statement(node)
        return tuple(statements)

    @contextlib.contextmanager
    def _collecting(self) -> Iterator[list[Statement]]:
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.For():
                self._for(node)
            case ast.While():
                self._while(node)
            case ast.Break():
                self._statements += self._jumps.break_()
            case ast.Continue():
                self._statements += self._jumps.continue_()
            case ast.Return():
                if node.value and not self._source.is_kernel:
                    self._results.add(node, self._value(node.value), bool(self._jumps.loops))
                self._statements += self._jumps.return_()
            case ast.If():
                condition = self._condition(node.test)
                if condition.is_constant:
                    # As in Python, the other branch may index what has another rank.
                    self._statements += self._block(node.body if condition.data else node.orelse)
                else:
                    body, goes_on = self._block(node.body), self._jumps.is_reachable
                    self._statements += guarded(condition, body, self._block(node.orelse))
                    self._jumps.is_reachable |= goes_on
            case ast.Assign():
                value = self._value(node.value)
                if len(node.targets) > 1 or isinstance(value, tuple):
                    value = self._held(value)
                for target in node.targets:
                    self._assign(target, value)
            case ast.AnnAssign() if node.value:
                self._assign(node.target, self._value(node.value))
            case ast.AugAssign():
                old = self._number(node.target)
                new = self._binary(node, node.op, old, self._number(node.value))
                if isinstance(node.target, ast.Subscript):
                    self._store(node.target, rounded(old), new)
                else:
                    self._assign(node.target, new)

    def _for(self, node: ast.For) -> None:
        call = node.iter
        if not (isinstance(call, ast.Call) and self._callee(call) is range):
            raise self._source.error(call, "a kernel can loop only over range(...)")
        if not isinstance(node.target, ast.Name) or not 1 <= len(call.args) <= 3:
            raise self._source.error(node, "a loop needs one name, and 1 to 3 arguments of range")
        bounds = [self._hold(self._integer(arg, "an argument of range")) for arg in call.args]
        start, stop, step = (ZERO, *bounds, ONE) if len(bounds) == 1 else (*bounds, ONE)[:3]
        self._require(call, operators.truth(step), ValueError, "the step of range is zero")
        extent = self._hold(operators.range_length(start, stop, step))
        count = self._counter(node, node.target.id)
        with self._collecting() as first:
            self._assign(node.target, start + step * count)
        flags, body = self._iteration(node)
        self._statements += flags.loop(count, extent, (*first, *body))
        may_stop = flags.stop in locals_assigned(body)
        self._after_loop(node, flags, negation(flags.stop) if may_stop else TRUE)

    def _while(self, node: ast.While) -> None:
        with self._collecting() as test:
            condition = self._condition(node.test)
        if condition == FALSE:
            self._statements += (*test, *self._block(node.orelse))
            return
        flags, body = self._iteration(node)
        body = guarded(condition, body, [Assign(flags.ended, TRUE), Assign(flags.stop, TRUE)])
        if flags.stop not in locals_assigned(body):
            raise self._source.error(node, "this loop never ends")
        self._statements += flags.loop(self._counter(node, "while"), ENDLESS, (*test, *body))
        self._after_loop(node, flags, FALSE if condition == TRUE else flags.ended)

    def _iteration(self, node: ast.For | ast.While) -> tuple[LoopFlags, Block]:
        with self._jumps.in_loop(node.lineno - self._source.definition.lineno) as flags:
            return flags, ending_at(flags.skip, self._block(node.body))

    def _after_loop(self, node: ast.For | ast.While, flags: LoopFlags, is_complete: Expr) -> None:
        self._jumps.is_reachable = False
        if is_complete != FALSE:
            self._statements += guarded(is_complete, self._block(node.orelse))
        self._jumps.is_reachable |= flags.has_break

    def _counter(self, node: ast.stmt, name: str) -> Expr:
        line = node.lineno - self._source.definition.lineno
        if self._call_line is None:
            return counter(f"{name}_{line}")
        return counter(
            f"{self._source.name}.{name}.{line}{self._variables.suffix}_{self._call_line}"
        )

    def _inline(self, call: ast.Call, function: Source) -> Value:
        given = calls.bind_arguments(call, self._source, function, self._value)
        outer_values = calls.outer_values_of(dotted_name(call.func) or (), self._outer_values)
        with self._source.calling(call):
            variables = self._variables.of_call(call, function)
            parser = _Parser(function, variables, self._types, (), outer_values, self._accumulator)
            parser.sites = self.sites
            parser._call_line = self._call_line or call.lineno - self._source.definition.lineno
            body, result = parser._function(given)
        self._statements += guarded(self._reached_if, body)
        return result

    def _function(self, given: Mapping[str, Value]) -> tuple[Block, Value]:
        definition = self._source.definition
        for position, name in enumerate(self._source.parameters):
            node = ast.copy_location(ast.Name(name, ast.Load()), definition)
            if (value := given.get(name)) is None:
                value = self._constant(node, self._outer_values[DEFAULT, name])
            value = self._held(value) if isinstance(value, tuple) else value
            self._name(node, self._variables.of_parameter(position), value)
        body = self.parse()
        if self._jumps.is_reachable:
            raise self._source.error(definition, f"{definition.name} may end without a return")
        return body, self._results.after(body)

    def _held(self, value: Value) -> Value:
        if isinstance(value, Mixed):
            return Mixed(*map(self._hold, vars(value).values()))
        return tuple(map(self._held, value)) if isinstance(value, tuple) else self._hold(value)

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Tuple):
            count = len(value) if isinstance(value, tuple) else 1
            if not isinstance(value, tuple) or count != len(target.elts):
                message = f"{count} values cannot be unpacked into {len(target.elts)} names"
                raise self._source.error(target, message)
            for each, part in zip(target.elts, value, strict=True):
                self._assign(each, part)
        elif isinstance(target, ast.Name):
            self._name(target, self._variables.assigned_by(target), value)
        elif isinstance(target, ast.Subscript) and not isinstance(value, tuple):
            self._store(target, rounded(self._number(target)), value)
        else:
            raise self._source.error(target, "only a name or one element can be given a number")

    def _name(self, name: ast.Name, variable: str, value: Value) -> None:
        if isinstance(value, tuple) and not self._variables.is_assigned_once(variable):
            message = f"{name.id} holds a tuple, so it cannot change, or leave a `for` loop"
            raise self._source.error(name, message)
        self._define(variable, name.id, value)

    def _store(self, target: ast.Subscript, element: Expr, value: Number) -> None:
        if not self._tensor(split_subscript(target)[0]):
            raise self._source.error(target, "only an element of a tensor can be stored to")
        self._statements.append(Store(element, mixed.convert(value, element.type), target.lineno))

    def _define(self, variable: str, name: str, value: Value) -> None:
        if isinstance(value, tuple) or (
            self._variables.is_assigned_once(variable)
            and all(
                (x.is_static or x.is_invariant) and x.weight <= _MAX_INLINED_NODES
                for x in (vars(value).values() if isinstance(value, Mixed) else [value])
            )
        ):
            self._inlined[variable] = value
            return
        self._types.add(variable, name, value)
        target = self._types.locals_of(variable, name)
        steps = [(rounded(target), mixed.convert(value, rounded(target).type))]
        if isinstance(target, Mixed):
            parts = map(self._hold, mixed.as_integer(value))
            steps += zip((target.is_exact, target.exact), parts, strict=True)
        self._statements += (Assign(x, y) for x, y in steps if not x.is_constant)
