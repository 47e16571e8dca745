"""A norm that alone reads a layer's result becomes that layer's epilogue."""

import onnx_ir as ir

from ort_bridge.rewriting.editor import (
    Editor,
    arguments_of,
    inputs_of,
    is_private,
    kind,
    maker_of,
    require,
    shape_of,
)

_HALVES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16
# Rows that fill a few whole tiles.
_WIDTHS = 768, 1024, 1152, 1536


def fold_norm(editor: Editor, norm: ir.Node) -> None:
    require(kind(norm) in ("layer_norm", "rms_norm"))
    total, given = inputs_of(norm)[0], arguments_of(norm)
    layer, shape = maker_of(total, "linear", "mlp"), shape_of(total)
    require(is_private(total, norm) and total.dtype in _HALVES and shape[-1] in _WIDTHS)
    require(given.get("dims", 1) == 1 and not given.get("weight_offset"))
    own = arguments_of(layer)
    require("residual" not in own or shape_of(own["residual"]) == shape)
    if kind(layer) == "mlp":
        first = {"x": own["x"], "weight": own["w1"], "bias": own.get("b1")}
        hidden_shape = *shape[:-1], shape_of(own["w1"])[0]
        (x,) = editor.ours("linear", hidden_shape, **first, activation=own["activation"])
        last = {"x": x, "weight": own["w2"], "bias": own.get("b2")}
    else:
        require(not own.get("activation"))
        last = {"x": own["x"], "weight": own["weight"], "bias": own.get("bias")}
    (out,) = editor.ours(
        "linear_norm",
        shape,
        **last,
        residual=own.get("residual"),
        norm_weight=given.get("weight"),
        norm_bias=given.get("bias"),
        eps=given["eps"],
        centered=kind(norm) == "layer_norm",
    )
    editor.replace(norm.outputs[0], out)
