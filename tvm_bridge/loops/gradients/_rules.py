"""The derivative of each operation, with PyTorch's choice where there is none."""

import math
from collections.abc import Callable

from tvm_bridge.loops._expressions import (
    Expr,
    Type,
    all_of,
    apply,
    at_most,
    cast,
    constant,
    equal,
    less,
)

# Digamma's asymptotic series, in 1 / x^2, has float64's accuracy from `_SHIFT` on.
_SERIES = 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12
_SHIFT = 10


class _Real:
    """A float expression that takes Python's operators and numbers."""

    def __init__(self, node: Expr) -> None:
        self.node = node

    def lift(self, value: "_Real | float") -> Expr:
        return value.node if isinstance(value, _Real) else constant(value, self.node.type)

    def apply(self, op: str, *args: "_Real | float", data: str | None = None) -> "_Real":
        return _Real(apply(op, self.node.type, *map(self.lift, args), data=data))

    def call(self, name: str, *others: "_Real | float") -> "_Real":
        return self.apply("call", self, *others, data=name)

    def unless(self, condition: Expr, other: "_Real | float") -> "_Real":
        return _Real(apply("select", self.node.type, condition, self.lift(other), self.node))

    def equals(self, other: "_Real | float") -> Expr:
        return equal(self.node, self.lift(other))

    def __add__(self, other: "_Real | float") -> "_Real":
        return self.apply("add", self, other)

    def __sub__(self, other: "_Real | float") -> "_Real":
        return self.apply("sub", self, other)

    def __mul__(self, other: "_Real | float") -> "_Real":
        return self.apply("mul", self, other)

    def __truediv__(self, other: "_Real | float") -> "_Real":
        return self.apply("div", self, other)

    def __rtruediv__(self, other: float) -> "_Real":
        return self.apply("div", other, self)

    def __neg__(self) -> "_Real":
        return self.apply("neg", self)


def _sign(x: _Real) -> _Real:
    zero = x.lift(0)
    return _Real(cast(less(zero, x.node), zero.type) - cast(less(x.node, zero), zero.type))


def _digamma(narrow: _Real) -> _Real:
    x = _Real(cast(narrow.node, Type.FLOAT64))
    is_negative = less(x.node, x.lift(0))
    positive = x.unless(is_negative, -x + 1)
    far = positive + _SHIFT
    series = _Real(x.lift(0))
    for factor in reversed(_SERIES):
        series = (series + factor) / (far * far)
    result = far.call("log") - 0.5 / far - series
    for step in range(_SHIFT):
        result -= 1 / (positive + step)
    reflection = math.pi / (x.call("fmod", 1) * math.pi).call("tan")
    return _Real(cast(result.unless(is_negative, result - reflection).node, narrow.node.type))


def _extreme(g: _Real, y: _Real, a: _Real, b: _Real) -> list[_Real]:
    """A tie is shared, as in `torch.maximum`. Against a constant it gives nothing, as in `relu`."""
    tie = 0 if a.node.is_invariant or b.node.is_invariant else g * 0.5
    is_max = y.node.op == "max"
    losses = less(a.node, b.node), less(b.node, a.node)
    return [g.unless(x, 0).unless(a.equals(b), tie) for x in (losses if is_max else losses[::-1])]


def _power(g: _Real, y: _Real, a: _Real, b: _Real) -> list[_Real]:
    is_flat = all_of([a.equals(0), at_most(b.lift(0), b.node)])
    by_base = g * b * a.call("pow", b - 1)
    return [by_base.unless(b.equals(0), 0), (g * y * a.call("log")).unless(is_flat, 0)]


def _angle(g: _Real, y: _Real, a: _Real, b: _Real) -> list[_Real]:
    square = a * a + b * b
    return [(g * x / square).unless(square.equals(0), 0) for x in (b, -a)]


# From the result's gradient, the result and the operands to the operands' gradients. Those that are
# left out at the end are zero.
_RULES: dict[str, Callable[..., list[_Real]]] = {
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [g * b, g * a],
    "div": lambda g, y, a, b: [g / b, -g * (y / b)],
    "neg": lambda g, y, x: [-g],
    "cast": lambda g, y, x: [_Real(cast(g.node, x.node.type))],
    "as_stored": lambda g, y, x: [g],
    "floordiv": lambda g, y, a, b: [],
    "mod": lambda g, y, a, b: [g, -g * a.apply("floordiv", a, b)],
    "min": _extreme,
    "max": _extreme,
    "acos": lambda g, y, x: [-g / (-x * x + 1).call("sqrt")],
    "acosh": lambda g, y, x: [g / (x * x - 1).call("sqrt")],
    "asin": lambda g, y, x: [g / (-x * x + 1).call("sqrt")],
    "asinh": lambda g, y, x: [g / x.call("hypot", 1)],
    "atan": lambda g, y, x: [g / (x * x + 1)],
    "atan2": _angle,
    "atanh": lambda g, y, x: [g / (-x * x + 1)],
    "cbrt": lambda g, y, x: [g / (y * y * 3)],
    "copysign": lambda g, y, a, b: [g * _sign(a) * _sign(y)],
    "cos": lambda g, y, x: [-g * x.call("sin")],
    "cosh": lambda g, y, x: [g * x.call("sinh")],
    "erf": lambda g, y, x: [g * (-x * x).call("exp") * (2 / math.sqrt(math.pi))],
    "erfc": lambda g, y, x: [g * (-x * x).call("exp") * (-2 / math.sqrt(math.pi))],
    "exp": lambda g, y, x: [g * y],
    "exp2": lambda g, y, x: [g * y * math.log(2)],
    "expm1": lambda g, y, x: [g * x.call("exp")],
    "fabs": lambda g, y, x: [g * _sign(x)],
    "fma": lambda g, y, a, b, c: [g * b, g * a, g],
    "fmod": lambda g, y, a, b: [g, -g * ((a - y) / b).call("rint")],
    "hypot": lambda g, y, a, b: [(g * (x / y)).unless(y.equals(0), 0) for x in (a, b)],
    "ldexp": lambda g, y, x, exponent: [g.call("ldexp", exponent)],
    "lgamma": lambda g, y, x: [g * _digamma(x)],
    "log": lambda g, y, x: [g / x],
    "log10": lambda g, y, x: [g / (x * math.log(10))],
    "log1p": lambda g, y, x: [g / (x + 1)],
    "log2": lambda g, y, x: [g / (x * math.log(2))],
    "nextafter": lambda g, y, a, b: [g],
    "pow": _power,
    "remainder": lambda g, y, a, b: [g, -g * ((a - y) / b).call("rint")],
    "sin": lambda g, y, x: [g * x.call("cos")],
    "sinh": lambda g, y, x: [g * x.call("cosh")],
    "sqrt": lambda g, y, x: [g / (y * 2)],
    "tan": lambda g, y, x: [g * (y * y + 1)],
    "tanh": lambda g, y, x: [g * (-y * y + 1)],
    "tgamma": lambda g, y, x: [g * y * _digamma(x)],
}


def operand_gradients(node: Expr, gradient: Expr) -> list[Expr] | None:
    """Those of its first operands; the others have none. None if the operation is unknown."""
    rule = _RULES.get(node.data if node.op == "call" else node.op)
    return rule and [x.node for x in rule(*map(_Real, (gradient, node, *node.args)))]
