"""Removes the casts, transposes and reshapes that cancel."""

import onnx_ir as ir

from ort_bridge.rewriting.editor import (
    Editor,
    inputs_of,
    kind,
    made_by,
    maker_of,
    require,
    shape_of,
)

RESHAPES = "Flatten", "Reshape", "Squeeze", "Unsqueeze"


def needless_view(editor: Editor, node: ir.Node) -> None:
    require(node.inputs and not node.outputs[0].is_graph_output())
    x, out = inputs_of(node)[0], node.outputs[0]
    if kind(node) in ("Cast", "CastLike", "Identity"):
        require(x.dtype is not None and x.dtype == out.dtype)
    elif kind(node) == "Transpose" and made_by(x, "Transpose"):
        x = editor.transposed(x, node.attributes.get_ints("perm", range(len(shape_of(x)))[::-1]))
    else:
        require(kind(node) in RESHAPES)
        while shape_of(x) != shape_of(out):
            x = inputs_of(maker_of(x, *RESHAPES))[0]
    editor.replace(out, x)


def softmax_of_a_matrix(editor: Editor, node: ir.Node) -> None:
    """As the conversion from before opset 13 leaves it."""
    require(kind(node) == "Reshape")
    softmax = maker_of(node.inputs[0], "Softmax")
    rows, shape = inputs_of(softmax)[0], shape_of(node.outputs[0])
    require(softmax.attributes.get_int("axis", -1) in (-1, len(shape_of(rows)) - 1))
    x = inputs_of(maker_of(rows, *RESHAPES))[0]
    require(shape_of(x) == shape and shape_of(rows)[-1] == shape[-1])
    editor.replace(node.outputs[0], editor.op("Softmax", x, shape=shape))


def gather_of_rows(editor: Editor, node: ir.Node) -> None:
    """ONNX Runtime 1.30 reads freed host memory when it replays a GatherND in a CUDA graph."""
    require(kind(node) == "GatherND" and not node.attributes.get_int("batch_dims", 0))
    table, index = inputs_of(node)
    require(shape_of(index)[-1] == 1)
    rows = editor.op(
        "Gather", table, editor.op("Squeeze", index, [-1]), shape=node.outputs[0].shape
    )
    editor.replace(node.outputs[0], rows)
