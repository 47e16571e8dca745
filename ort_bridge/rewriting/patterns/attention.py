"""Attention, spelled out or as ONNX's operator."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_bridge.rewriting.editor import (
    Declined,
    Editor,
    attributes_of,
    before_casts,
    broadcast,
    inputs_of,
    is_private,
    is_used,
    kind,
    made_by,
    maker_of,
    require,
    scalar,
    shape_of,
    total,
)
from ort_bridge.rewriting.patterns.heads import scaled, side_by_side, sources_of
from ort_bridge.rewriting.patterns.masks import smallest_form
from ort_bridge.rewriting.probing import first_value

_HOPPER_KERNEL = 4
# Beside it, a score is lost in any dtype, whether it is added or takes the score's place.
_HIDING = -65504


def spelled_out_attention(editor: Editor, node: ir.Node) -> None:
    require(kind(node) == "MatMul" and len(shape_of(node.outputs[0])) == 4)
    weights, v = inputs_of(node)
    require(is_private(weights, node))
    softmax = maker_of(_without_nan_guard(before_casts(weights)), "Softmax")
    require(softmax.attributes.get_int("axis", -1) in (-1, 3))
    scores, scale, masks = inputs_of(softmax)[0], 1.0, []
    while (step := scores.producer()) and kind(step) != "MatMul":
        if found := scaled(step):
            scores, scale = found[0], scale * found[1]
        else:
            require(scale == 1)
            scores, mask = _masked(editor, step)
            masks.append(mask)
    require(step and shape_of(scores) == shape_of(weights))
    q, keys = step.inputs
    require(len(shape_of(keys)) == 4)
    order = [0, 1, 3, 2]
    k = editor.op("Transpose", keys, perm=order, shape=[shape_of(keys)[axis] for axis in order])
    attend(editor, node.outputs[0], (q, k, v), masks, scale)


def attention_operator(editor: Editor, node: ir.Node) -> None:
    require(kind(node) == "Attention" and not any(map(is_used, node.outputs[3:])))
    inputs, options = inputs_of(node, 6), attributes_of(node)
    (q, k, v, mask), past = inputs[:4], inputs[4:6]
    require(not any(inputs[6:]))
    counts = [options.pop("q_num_heads", None), *[options.pop("kv_num_heads", None)] * 2]
    operands = [by_heads(editor, x, heads) for x, heads in zip((q, k, v), counts, strict=True)]
    require(not any(past) or shape_of(operands[0])[2] == shape_of(operands[1])[2])
    operands[1:] = after(editor, past, operands[1:])
    require(mask is None or shape_of(mask)[-1] == shape_of(operands[1])[2])
    scale, is_causal = options.pop("scale", None), options.pop("is_causal", 0)
    defaults = {"softcap": 0, "qk_matmul_output_mode": 0, "softmax_precision": ir.DataType.FLOAT}
    require(options.items() <= defaults.items())
    seen = {"is_causal": is_causal, "lower_right": (is_causal and any(past)) or None}
    attend(editor, node.outputs[0], operands, [mask] if mask else [], scale, **seen)
    replace_used(editor, node.outputs[1:], operands[1:])


def after(editor: Editor, caches: Sequence[Any], halves: Sequence[ir.Value]) -> list[ir.Value]:
    """The keys and the values, each after its cache if it has one."""

    def joined(cache: ir.Value, new: ir.Value) -> ir.Value:
        (batch, heads, past, size), count = shape_of(cache), shape_of(new)[2]
        return editor.op(
            "Concat", cache, new, axis=2, shape=(batch, heads, total(past, count), size)
        )

    return [joined(x, y) if x else y for x, y in zip(caches, halves, strict=True)]


def replace_used(editor: Editor, outputs: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
    for pair in zip(outputs, new, strict=False):
        if is_used(pair[0]):
            editor.replace(*pair)


def by_heads(editor: Editor, x: ir.Value, heads: int) -> ir.Value:
    if len(shape_of(x)) == 4:
        return x
    batch, length, width = shape_of(x)
    require(isinstance(width, int))
    sizes = heads, width // heads
    x = editor.op("Reshape", x, [0, 0, *sizes], shape=(batch, length, *sizes))
    return editor.transposed(x, (0, 2, 1, 3))


def attend(
    editor: Editor,
    out: ir.Value,
    operands: Sequence[ir.Value],
    masks: Sequence[ir.Value],
    scale: float | None,
    **options: Any,
) -> None:
    """`operands` are (batch, heads, length, size). A result of rank 3 has its heads in a row."""
    require(all(len(shape_of(each)) == 4 for each in operands))
    (batch, heads, length, size), value_size = shape_of(operands[0]), shape_of(operands[2])[3]
    require(all(isinstance(each, int) for each in (heads, size, value_size)))
    require(all(shape_of(each)[0] == batch for each in operands))
    scale, options["attn_mask"] = scale or size**-0.5, _joined(editor, masks)
    # The queries are never repeated, and the values never scaled.
    choices = list(map(sources_of, operands))
    choices[0] = [each for each in choices[0] if each.repeats() == 1]
    choices[2] = [each for each in choices[2] if each.scale == 1]
    sources = list(filter(None, (next((x for x in y if x.columns()), None) for y in choices)))
    shape: Sequence[Any]
    if len(sources) == len(operands):
        tensors = [side_by_side(editor, each) for each in sources]
        op_name, shape = "multi_head_attention", (batch, length, heads * value_size)
        options |= {"heads": heads, "key_heads": shape_of(tensors[1])[2] // size}
        require(shape_of(tensors[2])[2] == options["key_heads"] * value_size)
    else:
        sources = [next(x for x in each if x.is_by_heads()) for each in choices]
        tensors, options["enable_gqa"] = [each.value for each in sources], True
        op_name, shape = "attention", (batch, heads, length, value_size)
    options |= dict(zip("qkv", tensors, strict=True))
    options["scale"] = scale * math.prod(each.scale for each in sources)
    require(editor.backend(op_name, options) == _HOPPER_KERNEL)
    (result,) = editor.ours(op_name, shape, **options)
    if len(shape_of(out)) == 4:
        result = by_heads(editor, result, heads)
    elif len(shape) == 4:
        merged = editor.transposed(result, (0, 2, 1, 3))
        result = editor.op("Reshape", merged, [0, 0, heads * value_size], shape=shape_of(out))
    editor.replace(out, result)


def additive(
    editor: Editor, is_seen: ir.Value, hidden: float, *, inverts: bool = False
) -> ir.Value:
    numbers = np.array([0, hidden], np.float32)[:: -1 if inverts else 1]
    return editor.op("Where", is_seen, *numbers, shape=shape_of(is_seen), dtype=ir.DataType.FLOAT)


def _without_nan_guard(weights: ir.Value) -> ir.Value:
    """PyTorch's exporters give zeros to a query that sees no key, as our kernel does."""
    if (choice := made_by(weights, "Where")) is None:
        return weights
    is_nan, zero, probabilities = inputs_of(choice)
    require(maker_of(is_nan, "IsNaN").inputs[0] is probabilities)
    require(first_value(zero) == 0 or _is_zeros(zero))
    return before_casts(probabilities)


def _is_zeros(value: ir.Value) -> bool:
    fill = made_by(value, "ConstantOfShape")
    return fill is not None and not any(x.numpy().any() for x in attributes_of(fill).values())


def _masked(editor: Editor, node: ir.Node) -> tuple[ir.Value, ir.Value]:
    """The scores, and what is added to them."""
    inputs = inputs_of(node)
    if kind(node) == "Add":
        scores, mask = sorted(inputs, key=_is_product, reverse=True)
        return scores, mask
    require(kind(node) == "Where")
    for inverts, (scores, hidden) in enumerate((inputs[1:], inputs[:0:-1])):
        if (scalar(hidden) or 0) <= _HIDING:
            return scores, additive(editor, inputs[0], scalar(hidden) or 0, inverts=bool(inverts))
    raise Declined


def _is_product(value: ir.Value) -> bool:
    node = made_by(value, "Add", "Cast", "Div", "MatMul", "Mul", "Where")
    return node is not None and (kind(node) == "MatMul" or any(map(_is_product, inputs_of(node))))


def _joined(editor: Editor, masks: Sequence[ir.Value]) -> ir.Value | None:
    if not masks:
        return None
    both, *others = (smallest_form(editor, each) for each in masks)
    for mask in others:
        terms = [
            additive(editor, x, -math.inf) if x.dtype == ir.DataType.BOOL else x
            for x in (both, mask)
        ]
        terms = [editor.cast(each, ir.DataType.FLOAT) for each in terms]
        both = editor.op("Add", *terms, shape=broadcast(*map(shape_of, terms)))
    return both
