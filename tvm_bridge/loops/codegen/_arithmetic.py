"""Operations as TIR, with Python's meaning.

Nodes are built directly: TVM's operators would fold `x * 0.0`, and its comparisons ignore NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tvm_bridge.loops._expressions import Expr, Type

DTYPES = {
    Type.BOOL: "bool",
    Type.INT: "int64",
    Type.FLOAT: "float64",
    Type.FLOAT32: "float32",
    Type.FLOAT64: "float64",
}

_NODES = {
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": tirx.Mul,
    "div": tirx.Div,
    "lt": tirx.LT,
    "le": tirx.LE,
    "eq": tirx.EQ,
    "and": tirx.And,
    "or": tirx.Or,
    "not": tirx.Not,
    "select": tirx.Select,
    "bit_and": tirx.BitwiseAnd,
    "bit_or": tirx.BitwiseOr,
    "bit_xor": tirx.BitwiseXor,
}
_EXPONENT_BITS = 7


def dtype_of(value: Any) -> str:
    return str(value.ty.dtype)


def storage_of(dtype: str) -> str:
    """The type in which memory is accessed. Not every target has bfloat16."""
    return {"bfloat16": "uint16", "bool": "uint8"}.get(dtype, dtype)


def number(value: float, dtype: str) -> Any:
    if dtype.startswith("float"):
        with np.errstate(over="ignore"):
            return tirx.FloatImm(dtype, float(np.dtype(dtype).type(value)))
    if dtype != "int64":
        return tirx.IntImm(dtype, int(value))
    wrapped = (int(value) + 2**63) % 2**64 - 2**63
    if wrapped == -(2**63):  # C has no such literal.
        return tirx.Sub(tirx.IntImm(dtype, wrapped + 1), tirx.IntImm(dtype, 1))
    return tirx.IntImm(dtype, wrapped)


def cast(value: Any, dtype: str) -> Any:
    return value if dtype_of(value) == dtype else tirx.Cast(dtype, value)


def reinterpret(value: Any, dtype: str) -> Any:
    return value if dtype_of(value) == dtype else tirx.reinterpret(dtype, value)


def divide_naturals(left: Any, right: Any) -> Any:
    """Cheaper than a signed division."""
    dtype = dtype_of(left)
    return tirx.Cast(dtype, tirx.Div(tirx.Cast(f"u{dtype}", left), tirx.Cast(f"u{dtype}", right)))


def is_index_into(index: Any, length: Any) -> Any:
    return tirx.And(tirx.LE(_like(index, 0), index), tirx.LT(index, length))


def in_unsigned(node: Any, left: Any, right: Any) -> Any:
    """Reinterprets, as TVM's analyser would raise for a cast of a negative constant."""
    dtype = dtype_of(left)
    if node is tirx.Sub and isinstance(left, tirx.IntImm) and isinstance(right, tirx.IntImm):
        return number(left.value - right.value, dtype)  # TVM raises for 0 less an unsigned one.

    def bits(value: Any) -> Any:
        if isinstance(value, tirx.IntImm) and value.value >= 0:
            return tirx.IntImm(f"u{dtype}", value.value)
        return tirx.reinterpret(f"u{dtype}", value)

    return tirx.reinterpret(dtype, node(bits(left), bits(right)))


def in_double_width(node: Any, left: Any, right: Any) -> Any:
    """For LLVM, to which TVM promises that even unsigned integers do not overflow."""
    return tirx.Cast(dtype_of(left), node(tirx.Cast("int128", left), tirx.Cast("int128", right)))


def _like(model: Any, value: float) -> Any:
    return number(value, dtype_of(model))


def _differs(left: Any, right: Any) -> Any:
    return tirx.Not(tirx.EQ(left, right))


def _is_negative(value: Any) -> Any:
    return tirx.LT(value, _like(value, 0))


def _call(name: str, *args: Any) -> Any:
    dtype = dtype_of(args[0])
    if name == "ldexp":
        args = args[0], cast(args[1], "int32")
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *args)


class Arithmetic:
    """
    Args:
        share: Returns an expression that may be used several times at no further cost.
        wrap: Applies a kind of node to two integers, with a result that wraps around.
    """

    def __init__(self, share: Callable[[Any], Any], wrap: Callable[[Any, Any, Any], Any]) -> None:
        self._share, self._wrap = share, wrap

    def apply(self, node: Expr, args: Sequence[Any], *, may_overflow: bool = True) -> Any:
        op = node.op
        is_int = node.type is Type.INT
        if is_int and op in ("add", "sub", "mul") and may_overflow:
            return self.wrapping(op, *args)
        if op in _NODES:
            return _NODES[op](*args)
        match op:
            case "call":
                return _call(node.data, *args)
            case "cast":
                return self._convert(args[0], DTYPES[node.type])
            case "neg":
                sign = _like(args[0], -1)
                return self.wrapping("mul", args[0], sign) if is_int else tirx.Mul(args[0], sign)
            case "is_nonnegative":
                return tirx.LE(_like(args[0], 0), args[0])
            case "is_zero":
                return tirx.EQ(args[0], _like(args[0], 0))
            case "udiv":
                return divide_naturals(*args)
            case "as_stored":
                return self.from_storage(self.to_storage(args[0], node.data), node.data, node.type)
            case "to_bits":
                bits = dtype_of(args[0]).replace("float", "int")
                return cast(reinterpret(self._share(args[0]), bits), "int64")
            case "from_bits":
                dtype = DTYPES[node.type]
                return reinterpret(self._share(cast(args[0], dtype.replace("float", "int"))), dtype)
        return self._compound(op, is_int, *map(self._share, args))

    def _compound(self, op: str, is_int: bool, a: Any, b: Any = None) -> Any:
        match op:
            case "min":
                return tirx.Select(tirx.LT(b, a), b, a)
            case "max":
                return tirx.Select(tirx.LT(a, b), b, a)
            case "abs":
                return tirx.Select(_is_negative(a), self.wrapping("sub", _like(a, 0), a), a)
            case "wrap":
                return tirx.Select(_is_negative(a), self.wrapping("add", a, b), a)
            case "floordiv" | "mod":
                divide = self._divide_integers if is_int else self._divide_floats
                return divide(a, b, op == "mod")
            case "power":
                return self._power(a, b)
            case "shift_left" | "shift_right":
                return self._shift(a, b, op == "shift_left")
        raise AssertionError(f"no code for {op}")

    def wrapping(self, op: str, left: Any, right: Any) -> Any:
        """Plain overflow would be undefined."""
        return self._wrap(_NODES[op], left, right)

    def _convert(self, value: Any, dtype: str) -> Any:
        if dtype != "int64" or not dtype_of(value).startswith("float"):
            return cast(value, dtype)
        # Converting a NaN, or a float that is too large, would be undefined.
        value, limit = self._share(value), _like(value, 2.0**63)
        fits = tirx.LT(_call("fabs", value), limit)
        return tirx.Cast(dtype, tirx.Select(fits, value, _like(value, -(2.0**63))))

    def _divide_integers(self, a: Any, b: Any, wants_remainder: bool) -> Any:
        zero, one = _like(a, 0), _like(a, 1)
        if not (isinstance(b, tirx.IntImm) and b.value > 0):
            # The processor traps on a divisor of 0, and on the least integer over -1.
            is_minus_one = tirx.EQ(b, _like(b, -1))
            a = self._share(tirx.Select(is_minus_one, self.wrapping("sub", zero, a), a))
            b = self._share(tirx.Select(tirx.Or(is_minus_one, tirx.EQ(b, zero)), one, b))
        rest = self._share(tirx.Mod(a, b))
        was_rounded_up = tirx.And(_differs(rest, zero), _is_negative(tirx.BitwiseXor(rest, b)))
        if wants_remainder:
            return tirx.Add(rest, tirx.Select(was_rounded_up, b, zero))
        return tirx.Sub(tirx.Div(a, b), tirx.Select(was_rounded_up, one, zero))

    def _divide_floats(self, a: Any, b: Any, wants_remainder: bool) -> Any:
        zero, one = _like(a, 0), _like(a, 1)
        rest = self._share(_call("fmod", a, b))
        is_exact = tirx.EQ(rest, zero)
        rest_is_opposite = tirx.Or(
            tirx.And(tirx.LT(rest, zero), tirx.LT(zero, b)),
            tirx.And(tirx.LT(zero, rest), tirx.LT(b, zero)),
        )
        if wants_remainder:
            moved = tirx.Select(rest_is_opposite, tirx.Add(rest, b), rest)
            return tirx.Select(is_exact, _call("copysign", zero, b), moved)
        nearly = tirx.Sub(tirx.Div(tirx.Sub(a, rest), b), tirx.Select(rest_is_opposite, one, zero))
        whole, ratio = self._share(_call("rint", nearly)), self._share(tirx.Div(a, b))
        return tirx.Select(tirx.EQ(b, zero), ratio, _call("copysign", whole, ratio))

    def _power(self, base: Any, exponent: Any) -> Any:
        """Past an exponent of 63, only 0, 1 and -1 do not overflow, and only parity matters."""
        one, top = _like(base, 1), _like(base, 2 ** (_EXPONENT_BITS - 1))
        parity = tirx.Add(top, tirx.BitwiseAnd(exponent, one))
        exponent, result = self._share(tirx.Select(tirx.LT(exponent, top), exponent, parity)), one
        for bit in range(_EXPONENT_BITS):
            is_clear = tirx.EQ(tirx.BitwiseAnd(exponent, _like(base, 2**bit)), _like(base, 0))
            result = self._share(self.wrapping("mul", result, tirx.Select(is_clear, one, base)))
            base = self._share(self.wrapping("mul", base, base))
        return result

    def _shift(self, value: Any, count: Any, is_left: bool) -> Any:
        bits = np.iinfo(dtype_of(value)).bits
        fits = is_index_into(count, _like(value, bits))
        count = tirx.Select(fits, count, _like(value, bits - 1))
        if not is_left:
            return tirx.RShift(value, count)
        return tirx.Select(fits, in_unsigned(tirx.LShift, value, count), _like(value, 0))

    def from_storage(self, stored: Any, dtype: str, type: Type) -> Any:
        if dtype == "bool":
            return _differs(stored, _like(stored, 0))
        if dtype == "bfloat16":
            bits = tirx.LShift(cast(stored, "uint32"), number(16, "uint32"))
            stored = tirx.reinterpret("float32", self._share(bits))
        return cast(cast(stored, "float32") if dtype == "float16" else stored, DTYPES[type])

    def to_storage(self, value: Any, dtype: str) -> Any:
        if dtype not in ("float16", "bfloat16"):
            return cast(value, storage_of(dtype))
        value = self._share(cast(value, "float32"))
        if dtype == "float16":
            return cast(value, dtype)
        bits = self._share(tirx.reinterpret("uint32", value))
        sixteen = _like(bits, 16)
        is_odd = tirx.BitwiseAnd(tirx.RShift(bits, sixteen), _like(bits, 1))
        rounded = tirx.RShift(tirx.Add(bits, tirx.Add(_like(bits, 0x7FFF), is_odd)), sixteen)
        return cast(tirx.Select(tirx.EQ(value, value), rounded, _like(bits, 0x7FC0)), "uint16")
