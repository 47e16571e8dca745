"""From Python's expressions to typed values, and the checks that come before them."""

import abc
import ast
import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvm_bridge.loops._expressions import (
    FALSE,
    TRUE,
    ZERO,
    Expr,
    Type,
    all_of,
    apply,
    at_most,
    constant,
    is_surely_nonnegative,
    less,
    load,
    local,
    negation,
    size,
)
from tvm_bridge.loops._statements import (
    Assign,
    Check,
    Parameter,
    Statement,
    guarded,
)
from tvm_bridge.loops.frontend import _mixed as mixed
from tvm_bridge.loops.frontend import _operators as operators
from tvm_bridge.loops.frontend._calls import Value
from tvm_bridge.loops.frontend._mixed import Mixed, Number, rounded
from tvm_bridge.loops.frontend._source import (
    UNDEFINED,
    Source,
    dotted_name,
    split_subscript,
)
from tvm_bridge.loops.frontend._variables import Variables, VariableTypes
from tvm_bridge.runtime._errors import Site

_MAX_REPEATED_NODES = 40


def element_type(dtype: str, accumulator: Type | None = None) -> Type:
    if "float" in dtype:
        return accumulator or (Type.FLOAT64 if dtype == "float64" else Type.FLOAT32)
    return Type.BOOL if dtype == "bool" else Type.INT


class ValueParser(abc.ABC):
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
        self._statements: list[Statement] = []
        self._temporaries = 0
        # What holds when Python evaluates the operand at hand, which it may skip.
        self._reached_if = TRUE
        self.sites: list[Site] = []

    @abc.abstractmethod
    def _inline(self, call: ast.Call, function: Source) -> Value:
        """Adds the statements of one of the user's functions, and gives its result."""

    def _hold(self, value: Expr) -> Expr:
        """Its present value, whatever is assigned or stored later."""
        if value.is_static or value.is_invariant:
            return value
        self._temporaries += 1
        temporary = local(f"held_t{self._temporaries}{self._variables.suffix}", value.type)
        self._statements.append(Assign(temporary, value))
        return temporary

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
