"""ONNX Runtime's own fused operators. Most are taken apart, for the other patterns to fuse."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ort_bridge.rewriting.editor import (
    Editor,
    attributes_of,
    inputs_of,
    is_used,
    kind,
    require,
    shape_of,
)
from ort_bridge.rewriting.patterns.attention import additive, after, attend, by_heads, replace_used
from ort_bridge.rewriting.patterns.norms import replace_with_norm
from ort_bridge.rewriting.patterns.products import part_of


def _name(node: ir.Node) -> str:
    return node.op_type if node.domain == "com.microsoft" else ""


def gelu_with_bias(editor: Editor, node: ir.Node) -> None:
    require(_name(node) in ("BiasGelu", "FastGelu") and any(node.inputs[1:]))
    total = editor.op("Add", *node.inputs, shape=shape_of(node.outputs[0]))
    node.op_type = node.op_type.removeprefix("Bias")
    node.replace_input_with(0, total)
    node.resize_inputs(1)


def product_with_relu(editor: Editor, node: ir.Node) -> None:
    require(_name(node) in ("FusedConv", "FusedGemm"))
    options, shape = attributes_of(node), shape_of(node.outputs[0])
    require(options.pop("activation", "") == "Relu")
    options.pop("activation_params", None)
    out = editor.op(node.op_type.removeprefix("Fused"), *node.inputs[:3], shape=shape, **options)
    for addend in filter(None, node.inputs[3:]):
        out = editor.op("Add", out, addend, shape=shape)
    editor.replace(node.outputs[0], editor.op("Relu", out, shape=shape))


def skip_norm(editor: Editor, node: ir.Node) -> None:
    op_name = {
        "SkipLayerNormalization": "layer_norm",
        "SkipSimplifiedLayerNormalization": "rms_norm",
    }.get(_name(node))
    require(op_name and not any(map(is_used, node.outputs[1:3])))
    (x, skip, weight, *others), shape = inputs_of(node, 5), shape_of(node.outputs[0])
    given = {"weight": weight, "eps": node.attributes.get_float("epsilon", 1e-12)}
    if op_name == "layer_norm":
        given["bias"] = others.pop(0)
    for addend in filter(None, (others[0], skip)):
        x = editor.op("Add", x, addend, shape=shape)
    replace_with_norm(editor, node.outputs[0], str(op_name), x=x, **given)
    for total in filter(is_used, node.outputs[3:]):
        editor.replace(total, x)


def fused_attention(editor: Editor, node: ir.Node) -> None:
    require(_name(node) in ("Attention", "MultiHeadAttention"))
    options, inputs = attributes_of(node), inputs_of(node, 8)
    require(not options.get("do_rotary") and not any(inputs[8:]))
    require(not any(map(is_used, node.outputs[3:])))
    past, presents = inputs[6:8], node.outputs[1:]
    if node.op_type == "Attention":
        x, matrix, bias, padding, stacked, scores = inputs[:6]
        require(not any(past) and not options.get("past_present_share_buffer"))
        if stacked:
            past = [editor.op("Gather", stacked, x, shape=shape_of(stacked)[1:]) for x in (0, 1)]
        sizes = options.get("qkv_hidden_sizes", [shape_of(matrix)[1] // 3] * 3)
        weight = editor.transposed(matrix, (1, 0))
        operands = [
            editor.ours("linear", (*shape_of(x)[:2], size), x=x, weight=part)[0]
            for size, part in zip(sizes, _parts(editor, weight, sizes), strict=True)
        ]
    else:
        *operands, bias, padding, scores = inputs[:6]
        require(all(len(shape_of(each)) == 3 for each in operands))
    if bias is not None:
        biases = _parts(editor, bias, [shape_of(each)[2] for each in operands])
        pairs = zip(operands, biases, strict=True)
        operands = [editor.op("Add", x, y, shape=shape_of(x)) for x, y in pairs]
    heads = [by_heads(editor, each, options["num_heads"]) for each in operands]
    masks, seen = [scores] if scores else [], {"is_causal": options.get("unidirectional", 0)}
    require(shape_of(heads[0])[2] == shape_of(heads[1])[2] or not seen["is_causal"])
    seen["lower_right"] = (seen["is_causal"] and any(past)) or None
    heads[1:] = cache = after(editor, past, heads[1:])
    batch, _, keys, _ = shape_of(heads[1])
    if padding and shape_of(padding) == (batch,):
        seen["key_lengths"] = padding
    elif padding:
        require(shape_of(padding) == (batch, keys))
        rows = editor.op("Unsqueeze", padding, [1, 2])
        like = {"shape": (batch, 1, 1, keys), "dtype": ir.DataType.BOOL}
        is_seen = editor.op("Greater", rows, np.int32(0), **like)
        masks.append(additive(editor, is_seen, options.get("mask_filter_value", -10000)))
    attend(editor, node.outputs[0], heads, masks, options.get("scale"), **seen)
    if node.op_type == "Attention":
        cache = [editor.op("Concat", *(editor.op("Unsqueeze", x, [0]) for x in cache), axis=0)]
    replace_used(editor, presents, cache)


def four_bit_product(editor: Editor, node: ir.Node) -> None:
    require(kind(node) == "com.microsoft.MatMulNBits")
    (x, packed, scales, zeros, order, bias), options = inputs_of(node, 6), attributes_of(node)
    columns, depth, group = (options[name] for name in ("N", "K", "block_size"))
    require(options.get("bits", 4) == 4 and order is None and depth % group == 0)
    require(not options.get("weight_prepacked"))
    by_groups = depth // group, columns

    def unpacked(pairs: Any) -> Any:
        return np.stack([pairs & 15, pairs >> 4], -1).reshape(columns, -1)[:, : by_groups[0]].T

    stored = {
        "weight": editor.derived(
            packed, "rows", lambda x: x.reshape(columns, -1), (columns, depth // 2)
        ),
        "scale": editor.derived(scales, "by_groups", lambda x: x.reshape(columns, -1).T, by_groups),
        "zero_point": zeros and editor.derived(zeros, "by_groups", unpacked, by_groups),
    }
    out = node.outputs[0]
    new = editor.ours("quantized_linear", shape_of(out), x=x, bias=bias, group_size=group, **stored)
    editor.replace(out, *new)


def _parts(editor: Editor, weight: ir.Value, sizes: list[int]) -> list[ir.Value]:
    return [part_of(editor, weight, sum(sizes[:i]), size) for i, size in enumerate(sizes)]
