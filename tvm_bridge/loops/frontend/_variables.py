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
    """Names the variables. The first ones start as the parameters.

    Attributes:
        suffix: Sets those of one call of a function apart from all others.
    """

    def __init__(self, source: Source, suffix: str = "") -> None:
        self._source, self.suffix = source, suffix
        self._parents = list(range(len(source.parameters)))
        self._assignments: dict[ast.Name, int] = {}
        self._reads: dict[ast.Name, int] = {}
        self._calls: dict[ast.Call, Variables] = {}
        # The loops around the statement at hand, each with what reaches its jumps, by their kind.
        self._loops: dict[ast.stmt, dict[type, list[_Reaching]]] = {}
        self._loops_around: dict[int, set[ast.stmt]] = collections.defaultdict(set)
        self._escaping: set[int] = set()
        self._visit(source.body, {x: frozenset([i]) for i, x in enumerate(source.parameters)})
        counts = collections.Counter(map(self._root, range(len(self._parents))))
        self._single = {self._name(x) for x in counts.keys() - self._escaping if counts[x] == 1}

    def read_by(self, node: ast.Name) -> str:
        return self._name(self._reads[node])

    def assigned_by(self, node: ast.Name) -> str:
        return self._name(self._assignments[node])

    def is_assigned_once(self, variable: str) -> bool:
        """And read only within the `for` loops around that, whose counters it may stand for."""
        return variable in self._single

    def of_parameter(self, position: int) -> str:
        return self._name(position)

    def of_result(self, place: str) -> str:
        return f"v{place}{self.suffix}"

    def of_call(self, call: ast.Call, function: Source) -> "Variables":
        if call not in self._calls:
            self._calls[call] = Variables(function, f"{self.suffix}c{len(self._calls)}")
        return self._calls[call]

    def _name(self, assignment: int) -> str:
        return f"{self._root(assignment)}{self.suffix}"

    def _root(self, assignment: int) -> int:
        while self._parents[assignment] != assignment:
            assignment = self._parents[assignment]
        return assignment

    def _visit(self, block: Iterable[ast.stmt], start: _Reaching) -> _Reaching | None:
        """None if no run gets to the block's end."""
        reaching = dict(start)
        for node in block:
            if isinstance(node, ast.For | ast.While | ast.If):
                ends = [each for each in self._ends(node, reaching) if each is not None]
                if not ends:
                    return None
                reaching = _merge(*ends)
            elif isinstance(node, ast.Break | ast.Continue):
                self._loops[next(reversed(self._loops))][type(node)].append(reaching)
                return None
            elif isinstance(node, ast.Return):
                self._read(node, reaching)
                return None
            elif isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
                self._read(node.value, reaching)
                if isinstance(node, ast.AugAssign):
                    self._read(node.target, reaching)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assign(target, reaching)
        return reaching

    def _ends(
        self, node: ast.For | ast.While | ast.If, reaching: _Reaching
    ) -> list[_Reaching | None]:
        """What reaches each way out of it."""
        self._read(node.iter if isinstance(node, ast.For) else node.test, reaching)
        if isinstance(node, ast.If):
            return [self._visit(x, reaching) for x in (node.body, node.orelse)]
        jumps = self._loops[node] = {ast.Break: [], ast.Continue: []}
        before = None
        while reaching != before:
            before, inside = reaching, dict(reaching)
            if isinstance(node, ast.For):
                self._assign(node.target, inside)
            else:
                self._read(node.test, inside)
            end = self._visit(node.body, inside)
            reaching = _merge(before, *jumps[ast.Continue], before if end is None else end)
        del self._loops[node]
        is_endless = isinstance(node, ast.While) and ast.unparse(node.test) in ("True", "1")
        return [*jumps[ast.Break], None if is_endless else self._visit(node.orelse, reaching)]

    def _read(self, expression: ast.AST, reaching: _Reaching) -> None:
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
                if not self._loops_around[first] <= self._loops.keys():
                    self._escaping.add(first)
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
                self._loops_around[len(self._parents)] = {
                    x for x in self._loops if isinstance(x, ast.For)
                }
                self._parents.append(len(self._parents))
            reaching[target.id] = frozenset([self._assignments[target]])


@dataclasses.dataclass
class VariableTypes:
    """What each variable has been given so far.

    Attributes:
        integers: For one that may hold an integer: that constant, or else the local that has it.
    """

    widest: dict[str, Type] = dataclasses.field(default_factory=dict)
    integers: dict[str, Expr] = dataclasses.field(default_factory=dict)

    def add(self, variable: str, name: str, value: Number) -> None:
        self.widest[variable] = max(rounded(value).type, self.widest.get(variable, Type.BOOL))
        is_integer, integer = as_integer(value)
        if is_integer != FALSE:
            if not integer.is_constant or self.integers.get(variable, integer) != integer:
                integer = local(f"{name}_{variable}i", Type.INT)
            self.integers[variable] = integer

    def locals_of(self, variable: str, name: str) -> Number:
        real = local(f"{name}_{variable}", self.widest[variable])
        if real.type <= Type.INT or variable not in self.integers:
            return real
        return Mixed(real, local(f"{name}_{variable}is", Type.BOOL), self.integers[variable])


def _merge(first: _Reaching, *others: _Reaching) -> _Reaching:
    names = (name for name in first if all(name in each for each in others))
    return {name: first[name].union(*(each[name] for each in others)) for name in names}
