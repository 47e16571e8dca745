"""What passes between a call of the user's own function and its body, which is inlined."""

import ast
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tvm_bridge.loops._expressions import Expr
from tvm_bridge.loops._liveness import locals_assigned
from tvm_bridge.loops._statements import Assign, Block, If, blocks_of
from tvm_bridge.loops.frontend._mixed import Number
from tvm_bridge.loops.frontend._operators import select
from tvm_bridge.loops.frontend._source import CALLED, Source
from tvm_bridge.loops.frontend._variables import Variables, VariableTypes

Value: TypeAlias = "Number | tuple[Value, ...]"
OuterValues: TypeAlias = Mapping[tuple[str, ...], Any]


def outer_values_of(path: tuple[str, ...], outer_values: OuterValues) -> OuterValues:
    """Those of the function that is called by this name."""
    prefix = (*path, CALLED)
    return {x[len(prefix) :]: y for x, y in outer_values.items() if x[: len(prefix)] == prefix}


def bind_arguments(
    call: ast.Call,
    caller: Source,
    function: Source,
    evaluate: Callable[[ast.expr], Value],
) -> dict[str, Value]:
    """The value of each parameter that the call gives one."""
    args = list(map(evaluate, call.args))
    kwargs = {str(each.arg): evaluate(each.value) for each in call.keywords}
    try:
        return dict(function.signature.bind(*args, **kwargs).arguments)
    except TypeError as error:
        raise caller.error(call, f"{function.name}: {error}") from None


class Results:
    """What the `return`s of one call give. Each number in it has a variable."""

    def __init__(
        self,
        source: Source,
        variables: Variables,
        types: VariableTypes,
        define: Callable[[str, str, Number], None],
    ) -> None:
        self._source, self._variables, self._types, self._define = source, variables, types, define
        self._values: list[Value] = []

    def add(self, node: ast.Return, value: Value, is_in_loop: bool) -> None:
        numbers = _numbers_in(value)
        if self._values and numbers.keys() != _numbers_in(self._values[0]).keys():
            raise self._source.error(node, "every return needs to give as many numbers")
        for place, number in numbers.items():
            self._define(self._variables.of_result(place), "result", number)
        self._values.append(_shaped_like(value, self._local) if is_in_loop else value)

    def after(self, body: Block) -> Value:
        """An expression where it can be, so that the host can check it as an index."""

        def number_at(place: str) -> Number:
            local = self._local(place)
            value = _last_value(body, local, local) if isinstance(local, Expr) else None
            return value if value and value.is_static else local

        first, *others = self._values
        return _shaped_like(first, number_at) if others else first

    def _local(self, place: str) -> Number:
        return self._types.locals_of(self._variables.of_result(place), "result")


def _last_value(block: Block, local: Expr, value: Expr) -> Expr:
    """What the block leaves in `local`, which had `value`. It means something only if static."""
    for statement in (x for x in block if local in locals_assigned([x])):
        if isinstance(statement, If):
            arms = [_last_value(inner, local, value) for inner in blocks_of(statement)]
            value = select(statement.condition, *arms)
        else:
            value = statement.value if isinstance(statement, Assign) else local
    return value


def _numbers_in(value: Value, place: str = "") -> dict[str, Number]:
    """Each number, by its place in the tuples."""
    if not isinstance(value, tuple):
        return {place: value}
    parts = (_numbers_in(each, f"{place}p{i}") for i, each in enumerate(value))
    return {key: number for part in parts for key, number in part.items()}


def _shaped_like(value: Value, number_at: Callable[[str], Number], place: str = "") -> Value:
    if not isinstance(value, tuple):
        return number_at(place)
    return tuple(_shaped_like(each, number_at, f"{place}p{i}") for i, each in enumerate(value))
