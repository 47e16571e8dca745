"""Products in FP8: those that a model has, and its layers by rows if the user asks for it."""

import math

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true
from torch.nn import Parameter

from torch_kernels.ops.activation import NONE, activate
from torch_kernels.ops.gemv.quantized import MOST_UNPACKED_ROWS
from torch_kernels.rewrite._finding import Declined
from torch_kernels.rewrite._target import HALVES, Target
from torch_kernels.rewrite.graph._graph import Graph
from torch_kernels.rewrite.graph._nodes import (
    arguments,
    aten,
    calls,
    dtype,
    equal,
    needs_gradient,
    ours,
    rank,
    shape,
    value,
)
from torch_kernels.rewrite.patterns.linear import Layer, check_unquantised

_OUTPUT_DTYPES = (*HALVES, torch.float32)
_SMALLEST_VOCABULARY = 20_000
_MOST_ROWS_BOUND_BY_MEMORY = 64
_LAYERS = (
    *(aten.linear, aten.matmul, aten.mm, aten.addmm, ours.linear, ours.quantized_linear),
    *(ours.mlp, ours.gated_mlp, ours.moe, ours.linear_cross_entropy, ours.scaled_gemm),
    *(ours.multi_linear_2, ours.multi_linear_3, ours.multi_linear_4),
)
_PLAIN_RECIPES = ([0], [1])  # ScalingType.TensorWise and RowWise


def scaled_product(graph: Graph, node: Node) -> None:
    """`torch._scaled_mm` and `F.scaled_mm`."""
    if not calls(node, aten._scaled_mm, aten._scaled_mm_v2):
        return
    given = arguments(node)
    a, b, scale_a, scale_b = (given[name] for name in ("self", "mat2", "scale_a", "scale_b"))
    if calls(node, aten._scaled_mm_v2):
        is_plain = all(list(given[f"recipe_{side}"]) in _PLAIN_RECIPES for side in "ab")
        if not is_plain or any(
            (*given["swizzle_a"], *given["swizzle_b"], *given["contraction_dim"])
        ):
            raise Declined("the kernel needs scales per tensor, or per row and column")
        (scale_a,), (scale_b,) = scale_a, scale_b
    require_kernel(graph, node)
    if {dtype(a), dtype(b)} != {torch.float8_e4m3fn} or given.get("scale_result") is not None:
        raise Declined("the kernel needs float8_e4m3fn operands, and does not scale its result")
    if not (_is_scale(scale_a, (shape(a)[0], 1)) and _is_scale(scale_b, (1, shape(b)[1]))):
        raise Declined("the kernel needs scales per tensor, or per row and column")
    if given["use_fast_accum"]:
        raise Declined("it asks for fast accumulation, which the kernel does not have")
    if needs_gradient(node):
        raise Declined("it needs gradients")
    args = a, b, scale_a, scale_b, given["bias"], dtype(node)
    graph.replace({node: graph.call(ours.scaled_gemm.default, *args)})


def may_train(graph: Graph) -> bool:
    """Also in a reentrant checkpoint's first pass, which has to round as its second does."""
    inputs = map(value, graph.module.graph.find_nodes(op="placeholder"))
    given = (x for x in inputs if isinstance(x, torch.Tensor) and not isinstance(x, Parameter))
    return graph.mode.has_grad or (graph.target.may_train and any(x.requires_grad for x in given))


def quantised_layer(graph: Graph, node: Node, result: Node, layer: Layer) -> None:
    """For inference. The weight is quantised in every call."""
    require_kernel(graph, node, is_asked=True)
    check_unquantised(layer.weight)
    if hasattr(value(layer.weight), "placements"):
        raise Declined("its weight is sharded")
    if layer.bias is not None and not equal(shape(layer.bias), shape(layer.weight)[:1]):
        raise Declined("its bias is not a vector")
    require_not_head(node)
    columns, scales = _quantised_columns(graph, layer.weight)
    graph.replace({result: _quantised_product(graph, layer, columns, scales, dtype(node))})


def stored_layer(graph: Graph, node: Node) -> None:
    """The same for a stored weight. Unless the product takes it as it is, it is converted."""
    if graph.precision != "fp8" or not calls(node, ours.quantized_linear):
        return
    given = arguments(node)
    layer, scale = Layer(*(given[name] for name in Layer._fields)), given["scale"]
    if may_train(graph):
        raise Declined("a stored weight runs in FP8 only under torch.no_grad()")
    require_kernel(graph, node, is_asked=True)
    if given["offsets"] is not None:
        raise Declined("it has experts")
    require_not_head(node)
    is_ready = dtype(layer.weight) == torch.float8_e4m3fn and any(
        equal(shape(scale), (1, across)) for across in (1, shape(layer.weight)[0])
    )
    rows = math.prod(shape(node)[:-1])
    if is_ready:
        has_few_rows = statically_known_true(rows <= _MOST_ROWS_BOUND_BY_MEMORY)
    elif graph.target is Target.EXPORT:
        has_few_rows = not statically_known_true(rows > MOST_UNPACKED_ROWS)
    else:
        # A conversion is worth a guard. The generation loop picks its prompts itself.
        has_few_rows = graph.target is not Target.DECODE and guard_or_true(
            rows <= MOST_UNPACKED_ROWS
        )
    if has_few_rows:
        raise Declined("with so few rows the stored weight is faster")
    if is_ready:
        columns = graph.call(aten.t.default, layer.weight)
        scales = graph.call(aten.to.dtype, scale, torch.float)
    else:
        stored = layer.weight, scale, given["zero_point"], given["group_size"]
        columns, scales = _quantised_columns(graph, graph.call(ours.dequantize.default, *stored))
    graph.replace({node: _quantised_product(graph, layer, columns, scales, dtype(node))})


def require_not_head(node: Node) -> None:
    # Logits are small differences of large sums. In FP8 they double GPT-2's perplexity.
    if _is_head(node):
        raise Declined("a language model's head is too sensitive for FP8")


def _is_head(node: Node) -> bool:
    """Whether no later layer reads its result, which is as wide as a vocabulary or meets a loss."""
    is_wide = statically_known_true(shape(node)[-1] >= _SMALLEST_VOCABULARY)
    later, stack = set(node.users), list(node.users)
    while stack:
        user = stack.pop()
        if calls(user, *_LAYERS):
            return False
        stack += (each for each in user.users if each not in later)
        later.update(user.users)
    is_scored = any(calls(x, aten.cross_entropy_loss, aten.log_softmax) for x in later)
    return (is_wide or is_scored) and not calls(node, ours.mlp, ours.gated_mlp)


def _quantised_product(
    graph: Graph, layer: Layer, columns: Node, column_scales: Node, out_dtype: torch.dtype
) -> Node:
    rows, row_scales = _quantised(graph, layer.x)
    args = rows, columns, row_scales, column_scales, layer.bias, out_dtype
    out = graph.call(ours.scaled_gemm.default, *args)
    if rank(layer.x) == 1:
        out = graph.call(aten.squeeze.dim, out, 0)
    if layer.activation != NONE:
        out = graph.call(activate, out, layer.activation)
    return out if layer.residual is None else graph.call(aten.add.Tensor, out, layer.residual)


def _quantised_columns(graph: Graph, weight: Node) -> list[Node]:
    return [graph.call(aten.t.default, each) for each in _quantised(graph, weight)]


def _quantised(graph: Graph, node: Node) -> list[Node]:
    call = graph.call if graph.is_written(node) else graph.call_shared
    matrix = call(aten.unsqueeze.default, node, 0) if rank(node) == 1 else node
    return graph.unpack(call(ours.quantize.default, matrix))


def _is_scale(scale: Node, per_line: tuple[object, ...]) -> bool:
    fits = equal(value(scale).numel(), 1) or equal(shape(scale), per_line)
    return fits and dtype(scale) == torch.float32


def require_kernel(graph: Graph, node: Node, *, is_asked: bool = False) -> None:
    """What is asked for also runs on the CPU, so that its accuracy can be judged there."""
    device = value(node).device
    if dtype(node) not in _OUTPUT_DTYPES:
        raise Declined("the kernel's result is float16, bfloat16 or float32")
    reason = graph.target.why_unserved("scaled_gemm", torch.float8_e4m3fn, device)
    if reason and not (is_asked and device.type == "cpu"):
        raise Declined(reason)
