"""Splits each Python name into variables: the groups of assignments that reach a common read.

So a name that is used for two things gets two types, and ties no loop to another.
"""

import ast
import collections
import dataclasses
from collections.abc import Iterable

from tvm_bridge.loops._expressions import FALSE, Expr, Type, local
from tvm_bridge.loops.frontend._mixed import Mixed, Number, as_integer, rounded
from tvm_bridge.loops.frontend._source import Source

# The assignments that may have given each name its value. A name that may be unset is absent.
_Reaching = dict[str, frozenset[int]]


class Variables:
    """Numbers the variables. The first ones start as the parameters."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._parents = list(range(len(source.parameters)))
        self._assignments: dict[ast.Name, int] = {}
        self._reads: dict[ast.Name, int] = {}
        self._visit(source.body, {x: frozenset([i]) for i, x in enumerate(source.parameters)})
        self._counts = collections.Counter(map(self._root, range(len(self._parents))))

    def read_by(self, node: ast.Name) -> int:
        return self._root(self._reads[node])

    def assigned_by(self, node: ast.Name) -> int:
        return self._root(self._assignments[node])

    def is_assigned_once(self, variable: int) -> bool:
        return self._counts[variable] == 1

    def of_parameter(self, position: int) -> int:
        return self._root(position)

    def _root(self, assignment: int) -> int:
        while self._parents[assignment] != assignment:
            assignment = self._parents[assignment]
        return assignment

    def _visit(self, block: Iterable[ast.stmt], reaching: _Reaching) -> _Reaching:
        reaching = dict(reaching)
        for node in block:
            if isinstance(node, ast.For):
                self._read(node.iter, reaching)
                before = None
                while reaching != before:
                    before, inside = reaching, dict(reaching)
                    self._assign(node.target, inside)
                    reaching = _merge(before, self._visit(node.body, inside))
            elif isinstance(node, ast.If):
                self._read(node.test, reaching)
                branches = (self._visit(x, reaching) for x in (node.body, node.orelse))
                reaching = _merge(*branches)
            elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
                self._read(node.value, reaching)
                if isinstance(node, ast.AugAssign):
                    self._read(node.target, reaching)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(target, reaching)
        return reaching

    def _read(self, expression: ast.expr, reaching: _Reaching) -> None:
        for node in ast.walk(expression):
            if isinstance(node, ast.Name) and node.id in self._source.locals:
                if node.id not in reaching:
                    raise self._source.error(
                        node,
                        f"{node.id} may have no value here. Give it one before the loop or the "
                        "`if` that sets it.",
                    )
                first, *others = sorted(set(map(self._root, reaching[node.id])))
                self._reads[node] = first
                for other in others:
                    self._parents[other] = first

    def _assign(self, target: ast.expr, reaching: _Reaching) -> None:
        if isinstance(target, ast.Tuple):
            for each in target.elts:
                self._assign(each, reaching)
        elif not isinstance(target, ast.Name):
            self._read(target, reaching)
        elif target.id in self._source.tensors:
            raise self._source.error(target, f"{target.id} is a tensor, and cannot be rebound")
        else:
            if target not in self._assignments:
                self._assignments[target] = len(self._parents)
                self._parents.append(len(self._parents))
            reaching[target.id] = frozenset([self._assignments[target]])


@dataclasses.dataclass
class VariableTypes:
    """What each variable has been given so far.

    Attributes:
        integers: For one that may hold an integer: that constant, or else the local that has it.
    """

    widest: dict[int, Type] = dataclasses.field(default_factory=dict)
    integers: dict[int, Expr] = dataclasses.field(default_factory=dict)

    def add(self, variable: int, name: str, value: Number) -> None:
        self.widest[variable] = max(rounded(value).type, self.widest.get(variable, Type.BOOL))
        is_integer, integer = as_integer(value)
        if is_integer != FALSE:
            if not integer.is_constant or self.integers.get(variable, integer) != integer:
                integer = local(f"{name}_{variable}i", Type.INT)
            self.integers[variable] = integer

    def locals_of(self, variable: int, name: str) -> Number:
        real = local(f"{name}_{variable}", self.widest[variable])
        if real.type <= Type.INT or variable not in self.integers:
            return real
        return Mixed(real, local(f"{name}_{variable}is", Type.BOOL), self.integers[variable])


def _merge(first: _Reaching, second: _Reaching) -> _Reaching:
    return {name: first[name] | second[name] for name in first if name in second}
