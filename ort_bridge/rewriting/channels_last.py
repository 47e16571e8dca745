"""Keeps images channels-last from one convolution to the next.

Each convolution gets a transpose before and after it. The one after it then moves down through the
operators that work in either layout, until it meets its inverse. ONNX Runtime cancels those
around a pooling itself, if it is given `prefer_nhwc`.
"""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, RemoveUnusedNodesPass

from ort_bridge.rewriting.editor import (
    Editor,
    arguments_of,
    attributes_of,
    kind,
    made_by,
    require,
    shape_of,
)

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
_POINTWISE = {
    *("Add", "Clip", "Div", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Relu"),
    *("Sigmoid", "Sub", "Tanh", "gelu"),
}


def keep_channels_last(model: ir.Model, narrow: ir.DataType | None = None) -> None:
    """A convolution on its own stays as it is: its kernel's copies are faster than transposes."""
    chained, sources = set[ir.Node](), dict[ir.Node, set[ir.Node]]()
    for node in model.graph:
        earlier = {conv for each in node.predecessors() for conv in sources.get(each, ())}
        if kind(node) == "conv2d":
            chained |= {node, *earlier} if earlier else set()
            sources[node] = {node}
        elif kind(node) in (*_POINTWISE, "AveragePool", "Concat", "MaxPool"):
            sources[node] = earlier

    def move(editor: Editor, node: ir.Node) -> None:
        require(kind(node) != "conv2d" or node in chained)
        _move(editor, node)

    if chained:
        Editor(model, narrow).apply(move)
        CommonSubexpressionEliminationPass()(model)
        RemoveUnusedNodesPass()(model)


def _move(editor: Editor, node: ir.Node) -> None:
    require(len(node.outputs) == 1 and len(shape_of(node.outputs[0])) == 4)
    shape = [shape_of(node.outputs[0])[axis] for axis in _TO_LAST]
    if kind(node) == "conv2d":
        arguments = arguments_of(node)
        for name in arguments.keys() & {"x", "weight", "residual"}:
            arguments[name] = _channels_last(editor, arguments[name])
        (out,) = editor.ours("conv2d_nhwc", shape, **arguments)
    else:
        require(any(map(_was_channels_last, node.inputs)))
        out = _without_transposes(editor, node, shape)
    editor.replace(node.outputs[0], editor.transposed(out, _TO_FIRST))


def _without_transposes(editor: Editor, node: ir.Node, shape: Any) -> ir.Value:
    attributes = attributes_of(node)
    if kind(node) == "Concat":
        attributes["axis"] = _TO_FIRST[attributes["axis"]]
    else:
        require(kind(node) in _POINTWISE)
    inputs = [x and (_channels_last(editor, x) if shape_of(x) else x) for x in node.inputs]
    if kind(node) == "gelu":
        return editor.ours("gelu", shape, x=inputs[0], **attributes)[0]
    return editor.op(node.op_type, *inputs, shape=shape, **attributes)


def _channels_last(editor: Editor, image: ir.Value) -> ir.Value:
    require(len(shape_of(image)) == 4)
    return editor.transposed(image, _TO_LAST)


def _was_channels_last(value: ir.Value | None) -> bool:
    transpose = made_by(value, "Transpose")
    return transpose is not None and (*transpose.attributes.get_ints("perm", ()),) == _TO_FIRST
