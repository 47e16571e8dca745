"""Follows an operand of attention back through its views, by trying them out on indices."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ort_bridge.rewriting.editor import (
    FLOATS,
    Editor,
    example_shape,
    inputs_of,
    is_constant,
    kind,
    shape_of,
    values_of,
)
from ort_bridge.rewriting.patterns.views import RESHAPES
from ort_bridge.rewriting.probing import first_value


class Source(NamedTuple):
    """An operand is `scale * value.flat[indices]`."""

    value: ir.Value
    indices: NDArray[np.int64]
    scale: float

    def repeats(self) -> int:
        """How many heads in a row are the same."""
        firsts = self.indices[0, :, 0, 0]
        return int((firsts == firsts[0]).sum())

    def is_by_heads(self) -> bool:
        """Whether `value` is (batch, heads, length, size)."""
        return self._is_repeated(_indices_of(self.value))

    def columns(self) -> tuple[int, int] | None:
        """The start and the end of the heads, if `value` is (batch, length, ...)."""
        batch, heads, length, size = self.indices.shape
        if example_shape(self.value)[:2] != (batch, length) or len(shape_of(self.value)) < 3:
            return None
        if not all(isinstance(each, int) for each in shape_of(self.value)[2:]):
            return None
        start, count = int(self.indices.flat[0]), heads // self.repeats() * size
        rows = _indices_of(self.value).reshape(batch, length, -1)[..., start : start + count]
        is_so = rows.shape[2] == count
        is_so = is_so and self._is_repeated(rows.reshape(batch, length, -1, size).swapaxes(1, 2))
        return (start, start + count) if is_so else None

    def _is_repeated(self, heads: NDArray[Any]) -> bool:
        return heads.ndim == 4 and np.array_equal(heads.repeat(self.repeats(), 1), self.indices)


def sources_of(operand: ir.Value) -> list[Source]:
    """The earliest comes first."""
    return list(_follow(Source(operand, _indices_of(operand), 1.0)))[::-1]


def side_by_side(editor: Editor, source: Source) -> ir.Value:
    """The heads as (batch, length, heads * size)."""
    (batch, length, *rest), value = shape_of(source.value), source.value
    (start, end), width = source.columns() or (0, 0), math.prod(rest)
    if len(rest) > 1:
        value = editor.op("Reshape", value, [0, 0, width], shape=(batch, length, width))
    if end - start == width:
        return value
    return editor.op("Slice", value, [start], [end], [2], shape=(batch, length, end - start))


def scaled(node: ir.Node) -> tuple[ir.Value, float] | None:
    """What the node multiplies by a number, or only converts."""
    inputs = inputs_of(node)
    if kind(node) == "Cast" and inputs[0].dtype in FLOATS:
        return inputs[0], 1.0
    for x, factor in {"Mul": [inputs, inputs[::-1]], "Div": [inputs]}.get(kind(node), []):
        if (number := first_value(factor)) and shape_of(x) == shape_of(node.outputs[0]):
            return x, number if kind(node) == "Mul" else 1 / number
    return None


def _follow(source: Source) -> Iterator[Source]:
    yield source
    value, indices, scale = source
    if (node := value.producer()) is None or not node.inputs:
        return
    if found := scaled(node):
        yield from _follow(Source(found[0], indices, scale * found[1]))
    elif (view := _view(node, value)) is not None:
        yield from _follow(Source(inputs_of(node)[0], view.reshape(-1)[indices], scale))


def _view(node: ir.Node, out: ir.Value) -> Any:
    """For each element of `out`, its index in the node's first input."""
    x, *options = inputs_of(node, 5)
    if kind(node) not in (*RESHAPES, "Expand", "Gather", "Slice", "Split", "Transpose"):
        return None
    if is_constant(x) or x.shape is None:
        return None
    indices, shape, axis = _indices_of(x), example_shape(out), node.attributes.get_int("axis", 0)
    if kind(node) in RESHAPES:
        return indices
    if kind(node) == "Transpose":
        return indices.transpose(node.attributes.get_ints("perm"))
    if kind(node) == "Expand":
        return np.broadcast_to(indices, shape)
    if kind(node) == "Split":
        ends = np.cumsum([example_shape(each)[axis] for each in node.outputs])
        return np.split(indices, ends, axis)[node.outputs.index(out)]
    if kind(node) == "Gather":
        return indices.take(values_of(options[0]), axis) if is_constant(options[0]) else None
    # A slice that leaves all at these sizes may cut at larger ones.
    starts, _, axes, steps = options
    if shape == indices.shape or not all(
        is_constant(each) for each in (starts, axes, steps or axes)
    ):
        return None
    if values_of(axes).size != 1 or (steps and values_of(steps).item() != 1):
        return None
    axis = values_of(axes).item()
    kept = np.arange(indices.shape[axis])[values_of(starts).item() :][: shape[axis]]
    return indices.take(kept, axis)


def _indices_of(value: ir.Value) -> NDArray[np.int64]:
    shape = example_shape(value)
    return np.arange(math.prod(shape)).reshape(shape)
