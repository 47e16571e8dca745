"""`GroupQueryAttention`, which writes its cache in place. Its batches are padded on the right."""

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
from ort_bridge.rewriting.patterns.attention import replace_used

_INDEX = ir.DataType.INT64
_PLAIN = {
    "causal": 1,
    "qk_output": 0,
    "rotary_interleaved": 0,
    "sliding_window_cache": 0,
    "k_quant_type": "NONE",
    "v_quant_type": "NONE",
}


def group_query_attention(editor: Editor, node: ir.Node) -> None:
    require(kind(node) == "com.microsoft.GroupQueryAttention")
    q, k, v, keys, values, last, length, cos, sin, positions, *others = inputs_of(node, 10)
    options = attributes_of(node)
    require(keys and not any(others) and not any(map(is_used, node.outputs[3:])))
    require(options.pop("smooth_softmax", 0) != 1)
    given = {name: options.pop(name, 0) or None for name in ("scale", "softcap")}
    given["window"] = max(options.pop("local_window_size", 0), 0)
    rotates, _, _ = (options.pop(x, 0) for x in ("do_rotary", "num_heads", "kv_num_heads"))
    require(options.items() <= _PLAIN.items() and not (rotates and positions))
    batch, count, _ = shape_of(q)
    if k:
        require(shape_of(k)[1] == count)
        columns = sum(shape_of(each)[2] for each in (q, k, v))
        q = editor.op("Concat", q, k, v, axis=2, shape=(batch, count, columns))

    # The first layer's nodes serve all, once equal ones are merged.
    new = _count_of(editor, q)
    ends = editor.op("Add", editor.op("Reshape", editor.cast(last, _INDEX), [-1, 1]), 1)
    ends = editor.op("Max", ends, new)
    firsts = editor.op("Sub", ends, new)
    given["spans"] = editor.op("Concat", firsts, ends, axis=1, shape=(batch, 2))
    # Only its shape counts, so it has no rows.
    sizes = editor.op("Mul", editor.cast(length, _INDEX), [0, 1])
    zero, capacity = ir.tensor(np.zeros(1, np.int64)), shape_of(node.outputs[1])[2]
    given["mask"] = editor.op("ConstantOfShape", sizes, value=zero, shape=(0, capacity))
    if rotates:
        steps = editor.op("Range", 0, editor.op("Squeeze", new), 1)
        positions = editor.op("Add", firsts, steps)
        for name, table in ("cos", cos), ("sin", sin):
            rows, shape = (
                editor.op("Gather", table, positions),
                (batch, count, 2 * shape_of(table)[1]),
            )
            given[name] = editor.op("Concat", rows, rows, axis=2, shape=shape)
    outputs: Any = (*node.outputs[1:3], node.outputs[0])
    caches = {"key_cache": keys, "value_cache": values}
    results = editor.ours("cached_attention", *map(shape_of, outputs), qkv=q, **caches, **given)
    replace_used(editor, outputs, results)


def _count_of(editor: Editor, x: ir.Value) -> ir.Value:
    """Its second size, from the earliest value that is known to have it."""
    tokens = (y for y in editor.graph.inputs if y.name == "input_ids")
    source = next((y for y in tokens if shape_of(y) == shape_of(x)[:2]), x)
    return editor.op("Shape", source, start=1, end=2, dtype=_INDEX)
