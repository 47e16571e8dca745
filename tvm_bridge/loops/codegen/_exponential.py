"""`exp` in float32 for the CPU. LLVM cannot vectorise a call of the C library's."""

import math
from collections.abc import Callable
from typing import Any

from tvm import tirx

from tvm_bridge.loops.codegen._arithmetic import number

# Its product with the exponent is exact.
_LN2_HIGH = 0.693359375
# Adding it leaves the nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23
# Beyond these, the result is zero or infinite.
_LEAST, _MOST = -104.0, 89.0
_DEGREE = 7


def exponential(value: Any, share: Callable[[Any], Any]) -> Any:
    """exp(x) = 2^n * exp(r), where r = x - n * ln(2) is small enough for a short Taylor series."""

    def real(constant: float) -> Any:
        return number(constant, "float32")

    def multiply_add(a: Any, b: Any, c: Any) -> Any:
        return share(tirx.call_llvm_pure_intrin("float32", "llvm.fmuladd", a, b, c))

    def power_of_two(exponent: Any) -> Any:
        bits = tirx.LShift(tirx.Add(exponent, number(127, "int32")), number(23, "int32"))
        return tirx.reinterpret("float32", share(bits))

    # To underflow would cost a hundred cycles for each masked score.
    is_zero = tirx.LT(value := share(value), real(_LEAST))
    x = share(tirx.Select(tirx.LT(real(_MOST), value), real(_MOST), value))
    x = share(tirx.Select(is_zero, real(0), x))
    shifted = multiply_add(x, real(1 / math.log(2)), real(_ROUNDER))
    rest = x
    for part in _LN2_HIGH, math.log(2) - _LN2_HIGH:
        rest = multiply_add(tirx.Sub(shifted, real(_ROUNDER)), real(-part), rest)
    result = real(1 / math.factorial(_DEGREE))
    for power in reversed(range(_DEGREE)):
        result = multiply_add(result, rest, real(1 / math.factorial(power)))

    # 2^n itself may be out of range. The low 9 bits are n, whatever a NaN has above them.
    unused = number(23, "int32")
    n = share(tirx.RShift(tirx.LShift(tirx.reinterpret("int32", shifted), unused), unused))
    half = share(tirx.RShift(n, number(1, "int32")))
    result = tirx.Mul(tirx.Mul(result, power_of_two(half)), power_of_two(tirx.Sub(n, half)))
    return tirx.Select(is_zero, real(0), result)
