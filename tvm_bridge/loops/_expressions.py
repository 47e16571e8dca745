"""Typed expressions. None has an effect, and none can fail: `Check` statements report errors.

An integer or boolean expression of only sizes, integer arguments and loop counters is *static*.
Static integers are kept as polynomials, so that equal ones compare equal.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np


class Type(enum.IntEnum):
    """Two operands are converted to the later of their types.

    `FLOAT` is a Python float: it has 64 bits, but gives way to a tensor's type, as in NumPy.
    """

    BOOL = 0
    INT = 1
    FLOAT = 2
    FLOAT32 = 3
    FLOAT64 = 4


_LEAVES = ("size", "argument", "counter", "local")
_MAX_TERMS = 64


class Expr:
    """An immutable node.

    Attributes:
        data: A leaf's name, a constant's value, a sum's constant and coefficients, or a load's
            tensor and which of its indices may be out of bounds. Such a load gives zero.
        leaves: The sizes, arguments, counters and locals in it.
        weight: Its number of nodes.
    """

    __slots__ = ("args", "data", "has_load", "is_static", "leaves", "op", "text", "type", "weight")

    def __init__(self, op: str, type: Type, args: Iterable["Expr"] = (), data: Any = None) -> None:
        self.op, self.type, self.args, self.data = op, type, tuple(args), data
        self.text: str = f"{op}{type:d}[{data!r}]({','.join(x.text for x in self.args)})"
        self.weight: int = 1 + sum(x.weight for x in self.args)
        self.has_load: bool = op == "load" or any(x.has_load for x in self.args)
        self.is_static: bool = (
            type <= Type.INT
            and op not in ("local", "load", "is_aligned", "wide")
            and all(x.is_static for x in self.args)
        )
        self.leaves: frozenset[Expr] = (
            frozenset([self])
            if op in _LEAVES
            else frozenset().union(*(x.leaves for x in self.args))
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def __add__(self, other: "Expr | int") -> "Expr":
        return apply("add", self.type, self, _lift(other))

    def __sub__(self, other: "Expr | int") -> "Expr":
        return apply("sub", self.type, self, _lift(other))

    def __mul__(self, other: "Expr | int") -> "Expr":
        return apply("mul", self.type, self, _lift(other))

    def __neg__(self) -> "Expr":
        return apply("neg", self.type, self)

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def is_invariant(self) -> bool:
        """Whether it has one value throughout a call."""
        return not self.has_load and all(x.op in ("size", "argument") for x in self.leaves)

    @property
    def tensor(self) -> str:
        return str(self.data[0])

    def walk(self) -> Iterator["Expr"]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    def loads(self) -> list["Expr"]:
        return [x for x in self.walk() if x.op == "load"] if self.has_load else []


def constant(value: float, type: Type | None = None) -> Expr:
    if type is None:
        is_int = isinstance(value, int)
        type = Type.BOOL if isinstance(value, bool) else Type.INT if is_int else Type.FLOAT
    convert = {Type.BOOL: bool, Type.INT: int}.get(type, float)
    return Expr("constant", type, data=convert(value))


def _lift(value: Expr | int) -> Expr:
    return value if isinstance(value, Expr) else constant(value)


TRUE, FALSE, ZERO, ONE = map(constant, (True, False, 0, 1))


def size(tensor: str, dimension: int) -> Expr:
    return Expr("size", Type.INT, data=(tensor.partition(":")[0], dimension))


def counter(name: str) -> Expr:
    """A loop's count of finished iterations, which is never negative."""
    return Expr("counter", Type.INT, data=name)


def local(name: str, type: Type) -> Expr:
    return Expr("local", type, data=name)


def load(tensor: str, type: Type, indices: Iterable[Expr], unsure: Iterable[bool] = ()) -> Expr:
    indices = tuple(indices)
    return Expr("load", type, indices, (tensor, tuple(unsure) or (False,) * len(indices)))


Monomial: TypeAlias = tuple[Expr, ...]
Terms: TypeAlias = dict[Monomial, int]


def terms(value: Expr) -> Terms:
    """The coefficients of a static integer. The key of its constant is the empty tuple."""
    if value.op == "constant":
        return {(): value.data} if value.data else {}
    if value.op != "sum":
        return {(value,): 1}
    offset, coefficients = value.data
    found = {x.args: factor for x, factor in zip(value.args, coefficients, strict=True)}
    return found | {(): offset} if offset else found


def from_terms(found: Mapping[Monomial, int]) -> Expr:
    offset = found.get((), 0)
    monomials = sorted((x for x, factor in found.items() if x and factor), key=repr)
    if not monomials:
        return constant(offset)
    if not offset and len(monomials) == len(monomials[0]) == found[monomials[0]] == 1:
        return monomials[0][0]
    products = [Expr("product", Type.INT, monomial) for monomial in monomials]
    return Expr("sum", Type.INT, products, (offset, tuple(found[x] for x in monomials)))


def coefficient(value: Expr, leaf: Expr) -> Expr | None:
    """By how much a static integer grows with `leaf`. None if it is not linear in it."""
    found: Terms = {}
    for monomial, factor in terms(value).items():
        others = tuple(atom for atom in monomial if leaf not in atom.leaves)
        if len(others) < len(monomial):
            if len(others) + 1 < len(monomial) or leaf not in monomial:
                return None
            found[others] = factor
    return from_terms(found)


def is_surely_nonnegative(value: Expr, also: Iterable[Expr] = ()) -> bool:
    """By the signs of its terms alone. `also` has atoms that are known not to be negative."""
    return value.is_static and all(
        factor > 0 and all(atom.op in ("size", "counter") or atom in also for atom in monomial)
        for monomial, factor in terms(value).items()
    )


def _polynomial(op: str, args: tuple[Expr, ...]) -> Expr | None:
    if op == "neg":
        return from_terms({monomial: -factor for monomial, factor in terms(args[0]).items()})
    left, right = map(terms, args)
    if op != "mul":
        for monomial, factor in right.items():
            left[monomial] = left.get(monomial, 0) + (factor if op == "add" else -factor)
        return from_terms(left)
    if len(left) * len(right) > _MAX_TERMS:
        return None
    product: Terms = {}
    for first, a in left.items():
        for second, b in right.items():
            monomial = tuple(sorted(first + second, key=repr))
            product[monomial] = product.get(monomial, 0) + a * b
    return from_terms(product)


def apply(op: str, type: Type, *args: Expr, data: Any = None) -> Expr:
    """An operation, simplified only in ways that cannot change a bit of its result."""
    node = Expr(op, type, args, data)
    if op in ("and", "or"):
        first, second = args
        for known, other in (first, second), (second, first):
            if known.is_constant:
                return other if known.data == (op == "and") else known
    if op == "select" and args[0].is_constant:
        return args[1] if args[0].data else args[2]
    if op == "cast" and args[0].is_constant and type > args[0].type:
        return constant(args[0].data, type)
    if op == "not" and args[0].op == "not":
        return args[0].args[0]
    if not node.is_static:
        return node
    if op in ("add", "sub", "mul", "neg"):
        return _polynomial(op, args) or node
    if op in ("lt", "le", "eq") and args[0].type is Type.INT:
        gap = args[1] - args[0] - int(op == "lt")
        return apply("is_zero" if op == "eq" else "is_nonnegative", Type.BOOL, gap)
    if op == "is_nonnegative" and is_surely_nonnegative(args[0]):
        return TRUE
    if op in ("is_nonnegative", "is_zero") and is_surely_nonnegative(-args[0] - 1):
        return FALSE
    if op == "is_zero" and is_surely_nonnegative(args[0] - 1):
        return FALSE
    if op == "not" and args[0].op == "is_nonnegative":
        return apply("is_nonnegative", Type.BOOL, -args[0].args[0] - 1)
    if op == "wrap" and is_surely_nonnegative(args[0]):
        return args[0]
    if op == "wrap" and is_surely_nonnegative(-args[0] - 1):
        return args[0] + args[1]
    if op in ("floordiv", "udiv") and args[1] == ONE:
        return args[0]
    return node if node.leaves else constant(evaluate(node, {}), type)


def cast(value: Expr, type: Type) -> Expr:
    return value if value.type is type else apply("cast", type, value)


def wide(value: Expr) -> Expr:
    """The same integer. Arithmetic on it has 64 bits, even where indices have fewer."""
    return Expr("wide", Type.INT, [value]) if value.is_static else value


def minimum(first: Expr, second: Expr | int) -> Expr:
    return apply("min", first.type, first, _lift(second))


def maximum(first: Expr, second: Expr | int) -> Expr:
    return apply("max", first.type, first, _lift(second))


def shifted(value: Expr, bits: Expr | int) -> Expr:
    return apply("shift_right", Type.INT, value, _lift(bits))


def low_bits(value: Expr, bits: int) -> Expr:
    return apply("bit_and", Type.INT, value, constant(2**bits - 1))


def select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    return apply("select", if_true.type, condition, if_true, if_false)


def either(first: Expr, second: Expr) -> Expr:
    return apply("or", Type.BOOL, first, second)


def to_bits(value: Expr) -> Expr:
    """A word from which `from_bits` gives it back."""
    return Expr("to_bits", Type.INT, [value])


def from_bits(word: Expr, type: Type) -> Expr:
    return Expr("from_bits", type, [word])


def less(left: Expr, right: Expr) -> Expr:
    return apply("lt", Type.BOOL, left, right)


def at_most(left: Expr, right: Expr) -> Expr:
    return apply("le", Type.BOOL, left, right)


def equal(left: Expr, right: Expr) -> Expr:
    return apply("eq", Type.BOOL, left, right)


def negation(condition: Expr) -> Expr:
    return apply("not", Type.BOOL, condition)


def is_finite(value: Expr) -> Expr:
    return less(apply("call", value.type, value, data="fabs"), constant(math.inf, value.type))


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(lambda a, b: apply("and", Type.BOOL, a, b), conditions, TRUE)


def conjuncts(condition: Expr) -> list[Expr]:
    if condition.op != "and":
        return [condition]
    return [*conjuncts(condition.args[0]), *conjuncts(condition.args[1])]


def rebuild(node: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`node` with `change` applied to its operands. Those of a sum are its atoms."""
    if node.op == "sum":
        changed = {atom: change(atom) for product in node.args for atom in product.args}
        if all(new is old for old, new in changed.items()):
            return node
        total = ZERO
        for monomial, factor in terms(node).items():
            total += functools.reduce(operator.mul, map(changed.get, monomial), constant(factor))
        return total
    args = [change(arg) for arg in node.args]
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    return apply(node.op, node.type, *args, data=node.data)


def substitute(node: Expr, values: Mapping[Expr, Expr]) -> Expr:
    """Replaces leaves."""
    if node.leaves.isdisjoint(values):
        return node
    return values.get(node) or rebuild(node, lambda arg: substitute(arg, values))


def _choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def _clip(count: Any, limit: int) -> Any:
    return _choose(count < 0, 0, _choose(count > limit, limit, count))


_MEANINGS: dict[str, Callable[..., Any]] = {
    "mul": operator.mul,
    "product": lambda *factors: functools.reduce(operator.mul, factors),
    "floordiv": lambda a, b: a // (b + (b == 0)),
    "mod": lambda a, b: a % (b + (b == 0)),
    "udiv": lambda a, b: a // (b + (b == 0)),
    "power": lambda a, b: a ** _clip(b, 64),
    "min": lambda a, b: _choose(b < a, b, a),
    "max": lambda a, b: _choose(b > a, b, a),
    "abs": abs,
    "wrap": lambda index, length: _choose(index < 0, index + length, index),
    "select": _choose,
    "cast": lambda a: a * 1,
    "bit_and": operator.and_,
    "bit_or": operator.or_,
    "bit_xor": operator.xor,
    "shift_left": lambda a, b: a << _clip(b, 64),
    "shift_right": lambda a, b: a >> _clip(b, 63),
    "is_nonnegative": lambda a: a >= 0,
    "is_zero": lambda a: a == 0,
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda a: a ^ True,
}


def evaluate(node: Expr, values: Mapping[Expr, Any]) -> Any:
    """A static expression, given an integer or an array of them for each leaf."""
    if node.op == "constant":
        return node.data
    if node.op in _LEAVES:
        return values[node]
    args = [evaluate(arg, values) for arg in node.args]
    if node.op == "sum":
        return sum(map(operator.mul, args, node.data[1]), node.data[0])
    return _MEANINGS[node.op](*args)


def to_json(node: Expr) -> list[Any]:
    return [node.op, node.type.name, node.data, *map(to_json, node.args)]


def from_json(fields: list[Any]) -> Expr:
    def frozen(data: Any) -> Any:
        return tuple(map(frozen, data)) if isinstance(data, list) else data

    op, type, data, *args = fields
    return Expr(op, Type[type], map(from_json, args), frozen(data))
