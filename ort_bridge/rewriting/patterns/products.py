"""Linear layers and convolutions, with all that their kernels can take in."""

from typing import Any

import onnx_ir as ir

from ort_bridge.rewriting.editor import (
    Editor,
    arguments_of,
    attributes_of,
    broadcast,
    inputs_of,
    is_constant,
    is_private,
    kind,
    made_by,
    maker_of,
    require,
    shape_of,
    values_of,
)
from ort_bridge.rewriting.patterns.activations import activation_of

_LAYERS = "linear", "quantized_linear", "conv2d"
_MOST_SIDE_BY_SIDE = 4


def linear(editor: Editor, node: ir.Node) -> None:
    require(kind(node) in ("MatMul", "Gemm", "com.microsoft.FusedMatMul"))
    (x, matrix, bias), options = inputs_of(node, 3), attributes_of(node)
    is_transposed = options.pop("transB", 0)
    require(all(value == (name in ("alpha", "beta")) for name, value in options.items()))
    require(len(shape_of(matrix)) == 2)
    weight = matrix if is_transposed else editor.transposed(matrix, (1, 0))
    require(is_constant(weight) and (bias is None or shape_of(bias) == shape_of(weight)[:1]))
    _redo(editor, node.outputs[0], "linear", x=x, weight=weight, bias=bias)


def convolution(editor: Editor, node: ir.Node) -> None:
    require(kind(node) == "Conv")
    (x, weight, bias), options = inputs_of(node, 3), attributes_of(node)
    pads = options.get("pads", [0] * 4)
    require(len(shape_of(x)) == 4 and pads[:2] == pads[2:])
    require(options.get("auto_pad", "NOTSET") in ("NOTSET", "VALID"))
    pairs = {
        "stride": options.get("strides"),
        "dilation": options.get("dilations"),
        "padding": pads,
    }
    window = {f"{x}_{side}": y[i] for x, y in pairs.items() if y for i, side in enumerate("hw")}
    arguments = {"x": x, "weight": weight, "bias": bias, "groups": options.get("group", 1)}
    _redo(editor, node.outputs[0], "conv2d", **arguments, **window)


def rows_as_they_were(editor: Editor, node: ir.Node) -> None:
    """Gemm takes only matrices. A reshape after it can come before it, and cancel another."""
    require(kind(node) == "Reshape")
    (product, sizes), shape = inputs_of(node), shape_of(node.outputs[0])
    given = _sole_layer(product, node, "linear")
    require(shape[-1:] == shape_of(product)[-1:] and len(shape_of(product)) == 2 < len(shape))
    depth = shape_of(given["x"])[-1]
    sizes = editor.op("Concat", editor.op("Slice", sizes, [0], [-1]), [depth], axis=0)
    x = editor.op("Reshape", given["x"], sizes, shape=(*shape[:-1], depth), **attributes_of(node))
    _redo(editor, node.outputs[0], "linear", **given | {"x": x})


def columns(editor: Editor, node: ir.Node) -> None:
    """Some of a layer's outputs, where every reader takes only some."""
    require(kind(node) in ("Slice", "Split") and made_by(node.inputs[0], "linear"))
    product, *bounds = inputs_of(node, 5)
    require(is_private(product, *(x for x in product.consumers() if kind(x) == kind(node))))
    given = arguments_of(product.producer())
    require(given.keys() <= {"x", "weight", "bias"})
    require(all(shape_of(out)[:-1] == shape_of(product)[:-1] for out in node.outputs))
    start = 0
    if kind(node) == "Slice":
        first, _, axes = (values_of(each).tolist() for each in bounds[:3])
        require(axes in ([-1], [len(shape_of(product)) - 1]) and first[0] >= 0)
        require(bounds[3] is None or values_of(bounds[3]).tolist() == [1])
        start = first[0]
    for out in node.outputs:
        require(isinstance(count := shape_of(out)[-1], int) and count < shape_of(product)[-1])
        cut = {x: part_of(editor, given[x], start, count) for x in given.keys() - {"x"}}
        _redo(editor, out, "linear", **given | cut)
        start += count


def part_of(editor: Editor, weight: ir.Value, start: int, count: int) -> ir.Value:
    shape = count, *shape_of(weight)[1:]
    return editor.derived(weight, f"{start}_{count}", lambda x: x[start : start + count], shape)


def bias(editor: Editor, node: ir.Node) -> None:
    for product, addend in _sides(node, "Add"):
        if made_by(product, "linear", "quantized_linear") and is_constant(addend):
            given = _sole_layer(product, node, *_LAYERS)
            require(shape_of(addend) == shape_of(product)[-1:])
            require(given.keys().isdisjoint({"bias", "residual", "activation"}))
            _redo(editor, node.outputs[0], kind(product.producer()), **given, bias=addend)


def activation(editor: Editor, node: ir.Node) -> None:
    code, x, nodes = activation_of(node.outputs[0])
    given = arguments_of(layer := maker_of(x, *_LAYERS))
    require("activation" not in given and is_private(x, *nodes))
    if "residual" in given:
        require(kind(layer) == "conv2d")
        given["residual_first"] = True
    _redo(editor, node.outputs[0], kind(layer), **given, activation=code)


def residual(editor: Editor, node: ir.Node) -> None:
    for product, other in _sides(node, "Add"):
        layer = made_by(product, *_LAYERS, "mlp", "gated_mlp")
        if layer is None or not is_private(product, node) or product is other:
            continue
        given, shape = arguments_of(layer), shape_of(product)
        if "residual" not in given and broadcast(shape, shape_of(other)) == shape:
            _redo(editor, node.outputs[0], kind(layer), **given, residual=other)
            return


def mlp(editor: Editor, node: ir.Node) -> None:
    require(kind(node) == "linear")
    down = arguments_of(node)
    require(down.keys() <= {"x", "weight", "bias"})
    if (product := made_by(down["x"], "Mul")) is None:
        up = _sole_layer(down["x"], node, "linear")
        require("activation" in up and "residual" not in up)
        first = {"w1": up["weight"], "b1": up.get("bias"), "activation": up["activation"]}
        second = {"w2": down["weight"], "b2": down.get("bias")}
        _redo(editor, node.outputs[0], "mlp", x=up["x"], **first, **second)
        return
    require(is_private(down["x"], node))
    up, gate = sorted(
        (_sole_layer(each, product, "linear") for each in inputs_of(product)),
        key=lambda layer: "activation" in layer,
    )
    require(up["x"] is gate["x"] and up.keys() <= {"x", "weight", "bias"})
    require("activation" in gate and "residual" not in gate)
    layers = {"gate": gate, "up": up, "down": down}
    tensors = {f"{x[0]}_{name}": layers[name].get(x) for name in layers for x in ("weight", "bias")}
    _redo(editor, node.outputs[0], "gated_mlp", x=up["x"], activation=gate["activation"], **tensors)


def side_by_side(editor: Editor, node: ir.Node) -> None:
    def is_plain(layer: ir.Node) -> bool:
        tensors = [*filter(None, layer.inputs[1:])]
        is_bare = kind(layer) == "linear" and not layer.attributes and len(layer.inputs) <= 3
        return is_bare and all(map(is_constant, tensors))

    require(is_plain(node))
    x = inputs_of(node)[0]
    others = [
        each
        for each in x.consumers()
        if each is not node and is_plain(each) and each.inputs[0] is x
    ]
    layers = [node, *others][:_MOST_SIDE_BY_SIDE]
    require(others)
    tensors = {
        f"{name}{index}": arguments_of(layer).get(name)
        for index, layer in enumerate(layers)
        for name in ("weight", "bias")
    }
    shapes = (shape_of(layer.outputs[0]) for layer in layers)
    outputs = editor.ours(f"multi_linear_{len(layers)}", *shapes, x=x, **tensors)
    for layer, out in zip(layers, outputs, strict=True):
        editor.replace(layer.outputs[0], out)


def _sides(node: ir.Node, operator: str) -> list[Any]:
    return [node.inputs, node.inputs[::-1]] if kind(node) == operator else []


def _sole_layer(value: ir.Value, reader: ir.Node, *kinds: str) -> dict[str, Any]:
    require(is_private(value, reader))
    return arguments_of(maker_of(value, *kinds))


def _redo(editor: Editor, out: ir.Value, op_name: str, **arguments: Any) -> None:
    editor.replace(out, *editor.ours(op_name, shape_of(out), **arguments))
