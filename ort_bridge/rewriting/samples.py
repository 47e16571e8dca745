"""Made-up inputs for a file, by the names that exporters give them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ort_bridge.rewriting.probing import Sample

_COLOURS, _SMALLEST_VOCABULARY = 3, 10
# Some files take no other sizes, whatever their axes say.
_BATCHES, _SIDES = ((3, 2, 5), (1, 1, 1)), ((224, 256, 192), (224, 224, 224))


class _Sizes(NamedTuple):
    batch: int
    side: int
    length: int
    past: int = 0
    is_padded: bool = False


def made_up(graph: ir.Graph) -> Iterator[list[Sample]]:
    """Sets of samples, of which the later vary less. The first two of each differ in every size."""
    inputs = [each for each in graph.inputs if not each.is_initializer()]
    step = _Sizes(1, 224, 1, 6) if any(map(_is_cache, inputs)) else _Sizes(1, 224, 19)
    random = np.random.default_rng(0)
    # What it gives at the padding is unspecified, and differs between the providers.
    pads = all(node.op_type != "GroupQueryAttention" for node in graph)
    for batches, sides in itertools.product(_BATCHES, _SIDES):
        prompts = [_Sizes(*x, 0, pads) for x in zip(batches, sides, (11, 13, 17), strict=True)]
        yield [_sample(inputs, x, random) for x in (*prompts, step)]


def _sample(inputs: Sequence[ir.Value], sizes: _Sizes, random: np.random.Generator) -> Sample:
    named: dict[Any, int] = {}
    sample = {}
    for value in inputs:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            raise ValueError(f"its input {value.name!r} is no tensor of a known rank")
        shape = [
            size if isinstance(size, int) else named.setdefault(size.value or object(), usual)
            for size, usual in zip(value.shape, _usual_shape(value, sizes), strict=True)
        ]
        values = _values(str(value.name), value.type.dtype, shape, sizes, random)
        sample[str(value.name)] = np.array(values, value.type.dtype.numpy())
    return sample


def _usual_shape(value: Any, sizes: _Sizes) -> list[int]:
    rank, length = len(value.shape), sizes.length + sizes.past * ("mask" in value.name)
    if _is_cache(value):
        length = sizes.past
    elif rank == 4 and value.dtype.is_floating_point() and "mask" not in value.name:
        return [sizes.batch, _COLOURS, sizes.side, sizes.side]
    return [sizes.batch, *[length] * rank][:rank]


def _values(
    name: str, dtype: ir.DataType, shape: list[int], sizes: _Sizes, random: np.random.Generator
) -> NDArray[Any]:
    if "mask" in name:
        mask = np.ones(shape)
        if len(shape) == 2 and shape[0] > 1 and sizes.is_padded:
            mask[-1, shape[1] // 2 + 1 :] = 0
        return mask
    if dtype.is_floating_point():
        return random.standard_normal(shape)
    if "position" in name and shape:
        return np.broadcast_to(sizes.past + np.arange(shape[-1]), shape)
    is_flag = "type" in name or dtype == ir.DataType.BOOL
    return random.integers(1 if is_flag else _SMALLEST_VOCABULARY, size=shape)


def _is_cache(value: Any) -> bool:
    return value.name.startswith("past") and ".encoder." not in value.name
