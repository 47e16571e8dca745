"""Converts between float8_e4m3fn and float32 by their bits.

TVM's own casts, wherever the hardware has none, lose NaNs and subnormal numbers.
"""

from typing import Any

import torch
from tvm import relax

FLOAT8 = "float8_e4m3fn"

_NAN_CODE = 0x7F
# Of float32's mantissa: its width, and how much of that FP8 lacks.
_MANTISSA_BITS, _DROPPED_BITS = 23, 20
# The float32 exponent of FP8's least normal number, 2^-6.
_LEAST_EXPONENT = 127 - 6


def from_float8(builder: Any, value: Any) -> Any:
    table = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    codes = relax.op.astype(_reinterpret(builder, value, "uint8"), "int32")
    return builder.emit(relax.op.take(relax.const(table.numpy()), codes, 0))


def to_float8(builder: Any, value: Any) -> Any:
    """Rounds float32 to the nearest, with ties to even. What overflows is NaN, as in PyTorch."""

    def apply(op: Any, *operands: Any) -> Any:
        tensors = (relax.const(x, "int32") if isinstance(x, int) else x for x in operands)
        return builder.emit(op(*tensors))

    op = relax.op
    bits = _reinterpret(builder, value, "int32")
    sign = apply(op.bitwise_and, apply(op.right_shift, bits, 24), 0x80)
    magnitude = apply(op.bitwise_and, bits, 2**31 - 1)
    # A subnormal result keeps its leading 1, and drops a bit more for each power of 2 it is short.
    exponent = apply(op.minimum, apply(op.right_shift, magnitude, _MANTISSA_BITS), _LEAST_EXPONENT)
    offset = apply(op.multiply, apply(op.subtract, exponent, 1), 2**_MANTISSA_BITS)
    fixed = apply(op.subtract, magnitude, offset)
    dropped = apply(op.minimum, apply(op.subtract, _LEAST_EXPONENT + _DROPPED_BITS, exponent), 30)

    is_odd = apply(op.bitwise_and, apply(op.right_shift, fixed, dropped), 1)
    under_half = apply(op.subtract, apply(op.left_shift, 1, apply(op.subtract, dropped, 1)), 1)
    rounded = apply(op.right_shift, fixed + under_half + is_odd, dropped)
    codes = apply(op.bitwise_or, apply(op.minimum, rounded, _NAN_CODE), sign)
    return _reinterpret(builder, builder.emit(op.astype(codes, "uint8")), FLOAT8)


def _reinterpret(builder: Any, value: Any, dtype: str) -> Any:
    return builder.emit(relax.op.memory.view(value, dtype=dtype))
