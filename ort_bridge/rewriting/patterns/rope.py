"""Rotary embeddings."""

import functools
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import pattern

from ort_bridge.rewriting.editor import (
    Editor,
    arguments_of,
    attributes_of,
    inputs_of,
    is_used,
    kind,
    made_by,
    require,
    shape_of,
    values_of,
)

_SWAP = 0, 2, 1, 3


def _rotation(op: Any, x: Any, cos: Any, sin: Any) -> Any:
    first, second = (op.Slice(x, _allow_other_inputs=True, _outputs=[name]) for name in "ab")
    turned = op.Concat(op.Neg(second), first, _outputs=["turned"])
    return op.Add(op.Mul(x, cos), op.Mul(turned, sin))


@functools.cache
def _spelling() -> Any:
    return pattern.Pattern(_rotation)


def spelled_out_rope(editor: Editor, node: ir.Node) -> None:
    match = _spelling().match(editor.model, editor.graph, node, check_nodes_are_removable=False)
    require(match)
    found = match.bindings
    x, cos, sin = (found[name] for name in ("x", "cos", "sin"))
    require(len(shape_of(x)) == 4 and shape_of(x) == shape_of(found["turned"]))
    require(isinstance(shape_of(x)[-1], int))
    half = (*shape_of(x)[:-1], shape_of(x)[-1] // 2)
    for part, start in (found["a"], 0), (found["b"], half[-1]):
        _, first, _, axes, step = inputs_of(part.producer(), 5)
        require(shape_of(part) == half and values_of(axes).tolist() in ([-1], [3]))
        require(step is None or values_of(step).tolist() == [1])
        # A start that the graph computes can only be the one that leaves a half.
        require(values_of(first).item() == start if not start else _ends_late(part))
    require(shape_of(cos) == shape_of(sin) and shape_of(cos)[-1:] == shape_of(x)[-1:])
    editor.replace(node.outputs[0], _rotated(editor, x, cos, sin, interleaved=False))


def rope_operator(editor: Editor, node: ir.Node) -> None:
    require(kind(node) in ("RotaryEmbedding", "com.microsoft.RotaryEmbedding"))
    x, *tables, positions = inputs_of(node, 4)
    if node.domain:
        positions, *tables = *tables, positions
    options, shape = attributes_of(node), shape_of(x)
    require(options.get("scale", 1) == 1 and not options.get("is_packed_batching"))
    require(positions is None or len(shape_of(positions)) == 2)
    half, interleaved = shape_of(tables[0])[-1], options.get("interleaved", 0)
    rows = shape_of(positions or tables[0])[:2]
    require(isinstance(half, int) and (options.get("rotary_embedding_dim") or 2 * half) == 2 * half)

    def whole(table: ir.Value) -> ir.Value:
        table = editor.op("Gather", table, positions) if positions else table
        table = editor.op("Unsqueeze", table, [3 if interleaved else 2])
        both = editor.op("Concat", table, table, axis=3 if interleaved else 2)
        sizes = [0, 0, 1, 2 * half]
        return editor.op("Reshape", both, sizes, shape=(*rows, *sizes[2:]))

    cos, sin = map(whole, tables)
    if len(shape) == 4:
        cos, sin = (editor.transposed(table, _SWAP) for table in (cos, sin))
        editor.replace(node.outputs[0], _rotated(editor, x, cos, sin, interleaved=interleaved))
        return
    require(isinstance(shape[2], int))
    heads = options.get("num_heads") or shape[2] // (2 * half)
    sizes = [heads, shape[2] // heads]
    x = editor.op("Reshape", x, [0, 0, *sizes], shape=(*shape[:2], *sizes))
    out = _rotated(editor, x, cos, sin, interleaved=interleaved)
    editor.replace(node.outputs[0], editor.op("Reshape", out, [0, 0, shape[2]], shape=shape))


def queries_with_keys(editor: Editor, node: ir.Node) -> None:
    """Joins a rope of one tensor with the next that has the same tables."""
    require(_is_single(node))
    given, later = arguments_of(node), {node}
    for other in _following(node):
        if not later.isdisjoint(other.predecessors()):
            later.add(other)
        elif (
            _is_single(other) and arguments_of(other) | {"q": given["q"], "k": given["q"]} == given
        ):
            olds, k = (node.outputs[0], other.outputs[0]), inputs_of(other)[0]
            news = editor.ours("rope", *map(shape_of, olds), **given | {"k": k})
            for old, new in zip(olds, news, strict=True):
                editor.replace(old, new)
            return


def _rotated(editor: Editor, x: ir.Value, cos: ir.Value, sin: ir.Value, interleaved: bool) -> Any:
    """Before the heads are transposed, where it can be, so that attention needs no copy."""
    transpose = made_by(x, "Transpose")
    is_swapped = transpose is not None and (*transpose.attributes.get_ints("perm", ()),) == _SWAP
    if len(shape_of(cos)) < 4:
        axes = list(range(4 - len(shape_of(cos))))
        shape = *[1] * len(axes), *shape_of(cos)
        cos, sin = (editor.op("Unsqueeze", table, axes, shape=shape) for table in (cos, sin))
    if is_swapped:
        x, cos, sin = (editor.transposed(each, _SWAP) for each in (x, cos, sin))
    shape = shape_of(x)
    out, _ = editor.ours("rope", shape, shape, q=x, k=x, cos=cos, sin=sin, interleaved=interleaved)
    return editor.transposed(out, _SWAP) if is_swapped else out


def _ends_late(part: Any) -> bool:
    x, _, end = inputs_of(part.producer())[:3]
    return bool(values_of(end).item() >= shape_of(x)[-1])


def _is_single(node: ir.Node) -> bool:
    return kind(node) == "rope" and not is_used(node.outputs[1])


def _following(node: Any) -> list[ir.Node]:
    nodes = list(node.graph)
    return nodes[nodes.index(node) + 1 :]
