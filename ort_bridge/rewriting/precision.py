"""Runs our nodes in half precision, and the arithmetic between them.

All else stays in float32: masks, angles and sums would overflow, or lose their digits.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ort_bridge._format import DOMAIN
from ort_bridge.rewriting.editor import (
    Editor,
    arguments_of,
    inputs_of,
    is_constant,
    kind,
    made_by,
    require,
    shape_of,
    values_of,
)

_WIDE = ir.DataType.FLOAT
_FOLLOWING = {
    *("Add", "AveragePool", "Clip", "Concat", "Conv", "Expand", "Flatten", "Gather", "MaxPool"),
    *("GlobalAveragePool", "Relu", "Reshape", "Sigmoid", "Slice", "Split", "Squeeze", "Tanh"),
    *("Transpose", "Unsqueeze", "Shape", "HardSigmoid", "HardSwish", "LeakyRelu"),
}
_EMBEDDINGS = "Gather", "com.microsoft.EmbedLayerNormalization"
# Embeddings stay below it. A table of angles or positions does not, and needs its digits.
_LARGEST_IN_A_TABLE = 32


def narrow_floats(model: ir.Model, dtype: ir.DataType) -> None:
    def source_of(value: ir.Value | None) -> Any:
        cast = made_by(value, "Cast")
        return cast and inputs_of(cast)[0].dtype == dtype and cast.inputs[0]

    def fits(value: ir.Value) -> bool:
        """A mask's lowest value does not, and nor does an epsilon."""
        with np.errstate(over="ignore"):
            ends = _ends(value)
            rounded = ends.astype(dtype.numpy()).astype(ends.dtype)
        return bool(np.allclose(rounded, ends, rtol=0.01, atol=0))

    def gains(node: ir.Node, inputs: list[ir.Value]) -> bool:
        constants, computed = ([x for x in inputs if is_constant(x) == y] for y in (True, False))
        if kind(node) in _EMBEDDINGS and not computed and any(map(_is_table, constants)):
            return all(map(fits, constants))
        # A product of two activations may overflow, unless it is a gate's.
        is_gate = kind(node) == "Mul" and len(set(inputs)) == 2
        is_narrow = computed and all(map(source_of, computed))
        return bool((kind(node) in _FOLLOWING or is_gate) and is_narrow) and all(
            map(fits, constants)
        )

    def convert(editor: Editor, node: ir.Node) -> None:
        mask = arguments_of(node).get("attn_mask") if node.domain == DOMAIN else None
        inputs = [x for x in node.inputs if x is not None and x.dtype == _WIDE and x is not mask]
        require(inputs and (node.domain == DOMAIN or gains(node, inputs)))
        for index, value in enumerate(node.inputs):
            if value in inputs and is_constant(value):
                new = editor.derived(value, dtype.name.lower(), lambda x: x, shape_of(value), dtype)
                node.replace_input_with(index, new)
            elif value in inputs:
                node.replace_input_with(index, source_of(value) or editor.cast(value, dtype))
        for out in [each for each in node.outputs if each.dtype == _WIDE]:
            wide = editor.op("Cast", out, to=int(_WIDE), shape=out.shape)
            editor.replace(out, wide)
            wide.producer().replace_input_with(0, out)  # type: ignore[union-attr]
            out.type = ir.TensorType(dtype)

    Editor(model).apply(convert)


def _is_table(value: ir.Value) -> bool:
    return len(shape_of(value)) == 2 and np.abs(_ends(value)).max() < _LARGEST_IN_A_TABLE


def _ends(value: ir.Value) -> Any:
    return np.array([values_of(value).min(initial=0), values_of(value).max(initial=0)])
