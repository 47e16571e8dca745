"""Stand-ins for a call's dynamic sizes. A file names those, but does not say how they are tied."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from ort_bridge.exporting._call import Call, Operand, Symbol
from torch_kernels.ops.vision._images import Sliding

# What a symbol is traced with. It has many divisors, as a number of query heads needs to.
_TRACED_SIZE = 120

# A convolution's image has to hold its window.
_DOUBLINGS = 12


def least_sizes(call: Call, least: int) -> list[int]:
    """Sizes from about `least` on that the op accepts. If there are none, it says why of these."""
    sizes = [least] * call.symbol_count
    if not sizes:
        return sizes
    larger = ([least << step] * call.symbol_count for step in range(_DOUBLINGS))
    return next((fit for each in larger for fit in _accepted(call, each)), sizes)


def sizes_to_trace(call: Call) -> list[int]:
    """Sizes that differ wherever the op lets them.

    A reference takes shortcuts where two sizes are equal, so they must not be equal by chance.
    Yet one size can have two names in a file.
    """
    fixed = {size for operand in call.operands.values() for size in operand.shape}
    unused = (size for size in itertools.count(_TRACED_SIZE, _TRACED_SIZE) if size not in fixed)
    sizes = least_sizes(call, next(unused))
    largest = max(sizes, default=0)
    larger = (size for size in unused if size > largest)
    for index in range(call.symbol_count):
        changed = [*sizes[:index], next(larger), *sizes[index + 1 :]]
        sizes = next(_accepted(call, changed), sizes)
    return sizes


def _accepted(call: Call, sizes: list[int]) -> Iterator[list[int]]:
    """`sizes` if the op accepts them, or else with a residual or offsets that fit the output."""
    if call.node_type.op_name == "deform_conv2d":
        yield from _with_offsets_fitted(call, sizes)
    elif _output_shape(call, sizes) is not None:
        yield sizes
    elif residual := _optional_residual(call):
        arguments = tuple(None if each is residual else each for each in call.arguments)
        shape = _output_shape(dataclasses.replace(call, arguments=arguments), sizes)
        fitted = list(sizes)
        for symbol, size in zip(reversed(residual.shape), reversed(shape or ()), strict=False):
            if isinstance(symbol, Symbol):
                fitted[symbol.index] = size
        # Tracing would make a constant of a size of 1.
        if 1 not in fitted and _output_shape(call, fitted) is not None:
            yield fitted


def _with_offsets_fitted(call: Call, sizes: list[int]) -> Iterator[list[int]]:
    x, _, weight, _, _, *steps = call.bind(call.examples(sizes))
    fitted = list(sizes)
    for side in 0, 1:
        stride, padding, dilation = steps[side::2]
        window = Sliding(weight.shape[2 + side], stride, padding, dilation, rounds_up=False)
        for operand in filter(None, map(call.operands.get, ("offset", "mask"))):
            if isinstance(symbol := operand.shape[2 + side], Symbol):
                fitted[symbol.index] = window.positions(x.shape[2 + side])
    if all(size > 1 for size in fitted) and _output_shape(call, fitted) is not None:
        yield fitted


def _optional_residual(call: Call) -> Operand | None:
    optional = {parameter.name for parameter in call.node_type.inputs if parameter.is_optional}
    return call.operands.get("residual") if "residual" in optional else None


def _output_shape(call: Call, sizes: Sequence[int]) -> Sequence[int] | None:
    try:
        return call.node_type.run(*call.bind(call.examples(sizes)))[0].shape
    except RuntimeError:
        return None
