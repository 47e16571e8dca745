"""From a kernel's source and the types of its arguments to a program."""

import ast
import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvm_bridge.loops._expressions import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Type,
    all_of,
    apply,
    at_most,
    constant,
    counter,
    is_surely_nonnegative,
    less,
    load,
    local,
    negation,
    size,
)
from tvm_bridge.loops._statements import (
    ENDLESS,
    Assign,
    Block,
    Check,
    Parameter,
    Program,
    Statement,
    Store,
    guarded,
    locals_assigned,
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
    UNDEFINED,
    Source,
    dotted_name,
    split_subscript,
)
from tvm_bridge.loops.frontend._variables import Variables, VariableTypes
from tvm_bridge.runtime._errors import Site

# A larger value is kept in its variable, so that chains of assignments do not grow exponentially.
_MAX_INLINED_NODES = 200
_MAX_REPEATED_NODES = 40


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


def element_type(dtype: str, accumulator: Type | None = None) -> Type:
    if "float" in dtype:
        return accumulator or (Type.FLOAT64 if dtype == "float64" else Type.FLOAT32)
    return Type.BOOL if dtype == "bool" else Type.INT


def loop_name(loop_counter: Expr) -> str:
    """The Python name of a loop's variable."""
    return str(loop_counter.data.rpartition("_")[0])


def loop_line(loop_counter: Expr) -> int:
    """The loop's line, counted from the function's, so that moving a kernel does not change it."""
    return int(loop_counter.data.rpartition("_")[2])


class _Parser:
    def __init__(
        self,
        source: Source,
        variables: Variables,
        types: VariableTypes,
        parameters: Sequence[Parameter],
        outer_values: Mapping[tuple[str, ...], Any],
        accumulator: Type | None,
    ) -> None:
        self._source, self._variables, self._types = source, variables, types
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._outer_values, self._accumulator = outer_values, accumulator
        self._inlined: dict[str, Value] = {}
        self._jumps = Jumps(variables.suffix)
        self._results = calls.Results(source, variables, types, self._define)
        # In a function: the kernel's line that leads to it.
        self._call_line: int | None = None
        self._statements: list[Statement] = []
        self._temporaries = 0
        # What holds when Python evaluates the operand at hand, which it may skip.
        self._reached_if = TRUE
        self.sites: list[Site] = []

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

    def _hold(self, value: Expr) -> Expr:
        """Its present value, whatever is assigned or stored later."""
        if value.is_static or value.is_invariant:
            return value
        self._temporaries += 1
        temporary = local(f"held_t{self._temporaries}{self._variables.suffix}", value.type)
        self._statements.append(Assign(temporary, value))
        return temporary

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

    def _number(self, node: ast.expr) -> Number:
        value = self._value(node)
        if isinstance(value, tuple):
            raise self._source.error(node, f"{ast.unparse(node)} is a tuple, not a number")
        return value

    def _kept_small(self, value: Number) -> Number:
        """Its parts repeat each other, so each further step would multiply its size."""
        parts = list(vars(value).values()) if isinstance(value, Mixed) else []
        if sum(x.weight for x in parts[1:]) <= _MAX_REPEATED_NODES:
            return value
        reached = (operators.select(self._reached_if, x, constant(0, x.type)) for x in parts)
        return Mixed(*map(self._hold, reached))

    def _integer(self, node: ast.expr, role: str) -> Expr:
        value = rounded(self._number(node))
        if value.type is not Type.INT:
            kind = "bool" if value.type is Type.BOOL else "float"
            message = f"{role} must be an integer, but {ast.unparse(node)} may be a {kind}"
            raise self._source.error(node, message)
        return value

    def _condition(self, node: ast.expr) -> Expr:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return negation(self._condition(node.operand))
        if not isinstance(node, ast.BoolOp):
            return operators.truth(rounded(self._number(node)))
        is_and = isinstance(node.op, ast.And)
        result = constant(is_and)
        for operand in node.values:
            if result == constant(not is_and):
                break
            with self._only_if(result if is_and else negation(result)):
                next_condition = self._condition(operand)
            result = apply("and" if is_and else "or", Type.BOOL, result, next_condition)
        return result

    @contextlib.contextmanager
    def _only_if(self, condition: Expr) -> Iterator[None]:
        outer, self._reached_if = self._reached_if, all_of([self._reached_if, condition])
        yield
        self._reached_if = outer

    def _value(self, node: ast.expr) -> Value:
        try:
            value = self._expression(node)
        except operators.OperandError as error:
            raise self._source.error(node, str(error)) from None
        return value if isinstance(value, tuple) else self._kept_small(value)

    def _expression(self, node: ast.expr) -> Value:
        if (path := dotted_name(node)) and path in self._outer_values:
            return self._constant(node, self._outer_values[path])
        match node:
            case ast.Constant():
                return self._constant(node, node.value)
            case ast.Name():
                return self._variable(node)
            case ast.Tuple():
                return tuple(map(self._value, node.elts))
            case ast.Attribute(attr="shape" | "ndim") if tensor := self._tensor(node.value):
                shape = _shape(tensor)
                return shape if node.attr == "shape" else constant(len(shape))
            case ast.Subscript():
                base, indices = split_subscript(node)
                tensor = self._tensor(base)
                return self._element(node, tensor, indices) if tensor else self._item(node)
            case ast.UnaryOp():
                operator = functools.partial(operators.unary, node.op)
                return mixed.operate(operator, self._number(node.operand))
            case ast.BinOp():
                return self._binary(node, node.op, *map(self._number, (node.left, node.right)))
            case ast.Compare():
                return self._comparison(node)
            case ast.BoolOp():
                return self._first_decisive(node.values, is_and=isinstance(node.op, ast.And))
            case ast.IfExp():
                condition = self._condition(node.test)
                if condition.is_constant:
                    return self._value(node.body if condition.data else node.orelse)
                with self._only_if(condition):
                    if_true = self._number(node.body)
                with self._only_if(negation(condition)):
                    return mixed.select(condition, if_true, self._number(node.orelse))
            case ast.Call():
                return self._call(node)
        raise self._source.error(node, f"{ast.unparse(node)} is not allowed in a kernel")

    def _constant(self, node: ast.expr, value: Any) -> Value:
        if isinstance(value, tuple):
            return tuple(self._constant(node, each) for each in value)
        value = value.item() if isinstance(value, np.generic) else value
        if value is UNDEFINED:
            raise self._source.error(node, f"{ast.unparse(node)} is not defined")
        if not isinstance(value, int | float):
            message = f"{ast.unparse(node)} is a {type(value).__name__}, but needs to be a number"
            raise self._source.error(node, message)
        if isinstance(value, int) and not -(2**63) <= value <= 2**63:
            raise self._source.error(node, f"{value} does not fit in 64 bits")
        return constant(value)

    def _variable(self, node: ast.Name) -> Value:
        variable = self._variables.read_by(node)
        if variable in self._inlined:
            return self._inlined[variable]
        if variable in self._types.widest:
            return self._types.locals_of(variable, node.id)
        raise self._source.error(node, f"{node.id} is a tensor, so it needs an index here")

    def _tensor(self, node: ast.expr) -> Parameter | None:
        parameter = self._parameters.get(node.id) if isinstance(node, ast.Name) else None
        if parameter is None or parameter.rank is None:
            return None
        return parameter

    def _element(self, node: ast.expr, tensor: Parameter, nodes: Sequence[ast.expr]) -> Expr:
        indices = self._indices(tensor, nodes)
        if len(nodes) != tensor.rank:
            message = f"{tensor.name} has {tensor.rank} dimensions, but {len(nodes)} indices"
            raise self._source.error(node, message)
        type = element_type(tensor.dtype, self._accumulator)
        return load(tensor.same_as or tensor.name, type, indices)

    def _indices(self, tensor: Parameter, nodes: Sequence[ast.expr]) -> list[Expr]:
        """Those of its first dimensions, each with a check of its bounds."""
        indices = []
        for dimension, (each, length) in enumerate(zip(nodes, _shape(tensor), strict=False)):
            if isinstance(each, ast.Slice):
                message = "a tensor cannot be sliced in a kernel; loop over it"
                raise self._source.error(each, message)
            index = self._integer(each, "an index")
            indices.append(apply("wrap", Type.INT, index, length))
            holds = all_of([at_most(-length, index), less(index, length)])
            usual = all_of([at_most(ZERO, index), less(index, length)])
            if not index.is_static or is_surely_nonnegative(-index - 1):
                usual = holds
            message = (
                f"index {{value}} is out of bounds for dimension {dimension} of {tensor.name}, "
                f"whose shape is {{shapes[{tensor.name}]}}"
            )
            self._check(self._source.site(each, IndexError, message), holds, usual, index)
        return indices

    def _item(self, node: ast.Subscript) -> Value:
        items = self._value(node.value)
        if not isinstance(items, tuple):
            raise self._source.error(node, f"{ast.unparse(node.value)} is a number, not a tensor")

        def position(index: ast.expr) -> int:
            value = self._integer(index, "an index")
            if not value.is_constant:
                raise self._source.error(index, "a shape or a tuple needs a constant index")
            return int(value.data)

        if isinstance(node.slice, ast.Slice):
            parts = node.slice.lower, node.slice.upper, node.slice.step
            return items[slice(*(position(part) if part else None for part in parts))]
        if position(node.slice) not in range(-len(items), len(items)):
            raise self._source.error(node, f"{ast.unparse(node.value)} has {len(items)} items")
        return items[position(node.slice)]

    def _binary(self, node: ast.AST, op: ast.operator, left: Number, right: Number) -> Number:
        try:
            return mixed.binary(op, left, right, functools.partial(self._require, node))
        except operators.OperandError as error:
            raise self._source.error(node, str(error)) from None

    def _comparison(self, node: ast.Compare) -> Expr:
        result, left = TRUE, self._number(node.left)
        for op, operand in zip(node.ops, node.comparators, strict=True):
            with self._only_if(result):
                right = self._number(operand)
            result, left = all_of([result, mixed.compare(op, left, right)]), right
        return result

    def _first_decisive(self, operands: Sequence[ast.expr], *, is_and: bool) -> Number:
        """`and` and `or` give one of their operands."""
        first = self._number(operands[0])
        is_true = operators.truth(rounded(first))
        goes_on = is_true if is_and else negation(is_true)
        if len(operands) == 1 or goes_on == FALSE:
            return first
        # From the right, so that no more than one operand is repeated in each step.
        with self._only_if(goes_on):
            rest = self._first_decisive(operands[1:], is_and=is_and)
        if rounded(first).type is rounded(rest).type is Type.BOOL:
            return apply("and" if is_and else "or", Type.BOOL, is_true, rounded(rest))
        return mixed.select(goes_on, rest, first)

    def _callee(self, node: ast.Call) -> Any:
        function = self._outer_values.get(dotted_name(node.func) or ())
        if node.keywords and not isinstance(function, Source):
            message = f"{ast.unparse(node.func)} takes no keyword arguments in a kernel"
            raise self._source.error(node, message)
        return function

    def _call(self, node: ast.Call) -> Value:
        function, name = self._callee(node), ast.unparse(node.func)
        if isinstance(function, Source):
            return self._inline(node, function)
        match node.args:
            case [ast.Constant(value=str(text))] if function is float and _is_nonfinite(text):
                return constant(float(text))
            case [argument] if function is len:
                return self._length(argument)
            case [base, exponent] if function is pow:
                return self._binary(node, ast.Pow(), self._number(base), self._number(exponent))
        meanings = [each for known, each in operators.FUNCTIONS.items() if known is function]
        if not meanings:
            raise self._source.error(node, f"{name} cannot be called in a kernel")
        least, most, meaning = meanings[0]
        if not least <= len(node.args) <= most:
            raise self._source.error(node, f"{name} cannot take {len(node.args)} arguments here")
        if function is not min and function is not max:
            return mixed.operate(meaning, *map(self._number, node.args))
        return functools.reduce(
            lambda a, b: self._kept_small(mixed.extreme(meaning, a, b, is_min=function is min)),
            map(self._number, node.args),
        )

    def _length(self, node: ast.expr) -> Expr:
        base, indices = split_subscript(node)
        tensor = self._tensor(base)
        if tensor and len(indices) < len(_shape(tensor)):
            return _shape(tensor)[len(self._indices(tensor, indices))]
        if not tensor and isinstance(items := self._value(node), tuple):
            return constant(len(items))
        raise self._source.error(node, f"{ast.unparse(node)} has no length")

    def _require(self, node: ast.AST, holds: Expr, error: type[Exception], message: str) -> None:
        self._check(self._source.site(node, error, message), holds, holds, ZERO)

    def _check(self, site: Site, holds: Expr, usual: Expr, value: Expr) -> None:
        if holds != TRUE:
            check = Check(len(self.sites), holds, usual, value)
            self._statements += guarded(self._reached_if, [check])
            self.sites.append(site)


def _shape(tensor: Parameter) -> tuple[Expr, ...]:
    return tuple(size(tensor.same_as or tensor.name, i) for i in range(tensor.rank or 0))


def _is_nonfinite(text: str) -> bool:
    return re.fullmatch(r"[+-]?(inf|infinity|nan)", text.lower()) is not None
