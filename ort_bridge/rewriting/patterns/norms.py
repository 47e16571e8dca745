"""Layer norms and RMS norms over the last dimension."""

import functools
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import pattern

from ort_bridge.rewriting.editor import (
    Declined,
    Editor,
    arguments_of,
    attributes_of,
    before_casts,
    inputs_of,
    is_constant,
    is_private,
    is_used,
    kind,
    made_by,
    maker_of,
    require,
    scalar,
    shape_of,
    values_of,
)

_NORMS = "layer_norm", "rms_norm"
_OPERATORS = {
    "LayerNormalization": "layer_norm",
    "RMSNormalization": "rms_norm",
    "SimplifiedLayerNormalization": "rms_norm",
}


def _root_mean_square(op: Any, x: Any, power: Any, axes: Any, eps: Any) -> Any:
    squares = pattern.OrValue([op.Pow(pattern.Var("base"), power), op.Mul(x, x)])
    return op.Sqrt(op.Add(op.ReduceMean(squares, axes, _outputs=["mean"]), eps))


def _quotient(op: Any, x: Any, power: Any, axes: Any, eps: Any) -> Any:
    return op.Div(x, _root_mean_square(op, x, power, axes, eps))


def _product(op: Any, x: Any, power: Any, axes: Any, eps: Any) -> Any:
    root = _root_mean_square(op, x, power, axes, eps)
    return op.Mul(x, pattern.OrValue([op.Reciprocal(root), op.Div(1.0, root)]))


@functools.cache
def _spellings() -> list[Any]:
    return [pattern.Pattern(each) for each in (_quotient, _product)]


def norm_operator(editor: Editor, node: ir.Node) -> None:
    require(kind(node) in _OPERATORS and not any(map(is_used, node.outputs[1:])))
    (x, weight, bias), options = inputs_of(node, 3), attributes_of(node)
    require(options.get("axis", -1) in (-1, len(shape_of(x)) - 1))
    given = {"weight": weight, "eps": options.get("epsilon", 1e-5)} | (
        {"bias": bias} if bias else {}
    )
    replace_with_norm(editor, node.outputs[0], _OPERATORS[kind(node)], x=x, **given)


def spelled_out_norm(editor: Editor, node: ir.Node) -> None:
    for spelling in _spellings():
        if match := spelling.match(
            editor.model, editor.graph, node, check_nodes_are_removable=False
        ):
            break
    else:
        raise Declined
    found = match.bindings
    x, eps = before_casts(found["x"]), scalar(found["eps"])
    require(eps is not None and _is_over_features(found["mean"]))
    if found.get("base") is not None:
        require(before_casts(found["base"]) is x and scalar(found["power"]) == 2)
    op_name = "rms_norm"
    if difference := made_by(x, "Sub"):
        whole, mean = inputs_of(difference)
        if _is_over_features(mean) and mean.producer().inputs[0] is whole:
            op_name, x = "layer_norm", before_casts(whole)
    replace_with_norm(editor, node.outputs[0], op_name, x=x, eps=eps)


def affine(editor: Editor, node: ir.Node) -> None:
    require(kind(node) in ("Mul", "Add"))
    value, vector = sorted(inputs_of(node), key=is_constant)
    norm = maker_of(before_casts(value), *_NORMS)
    require(
        is_constant(vector) and is_private(value, node) and shape_of(vector) == shape_of(value)[-1:]
    )
    given, name = arguments_of(norm), "weight" if kind(node) == "Mul" else "bias"
    require(given.keys().isdisjoint({name, "bias"}) and (name, kind(norm)) != ("bias", "rms_norm"))
    replace_with_norm(editor, node.outputs[0], kind(norm), **given | {name: vector})


def norm_of_a_sum(editor: Editor, node: ir.Node) -> None:
    require(kind(node) in _NORMS)
    given = arguments_of(node)
    total = given.pop("x")
    (x, residual), shape = inputs_of(maker_of(total, "Add")), shape_of(total)
    require(shape_of(x) == shape_of(residual))
    out, new = editor.ours(f"add_{kind(node)}", shape, shape, x=x, residual=residual, **given)
    editor.replace(node.outputs[0], out)
    editor.replace(total, new)


def replace_with_norm(editor: Editor, out: ir.Value, op_name: str, **arguments: Any) -> None:
    editor.replace(out, *editor.ours(op_name, shape_of(out), **arguments | {"dims": 1}))


def _is_over_features(mean: ir.Value) -> bool:
    if (node := made_by(mean, "ReduceMean")) is None or not node.attributes.get_int("keepdims", 1):
        return False
    return values_of(inputs_of(node, 2)[1]).tolist() in ([-1], [len(shape_of(mean)) - 1])
