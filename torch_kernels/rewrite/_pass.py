"""The pass: every pattern in turn, over a graph and its subgraphs."""

import re
from collections.abc import Callable, Iterable, Iterator

from torch import fx
from torch.fx import Node

from torch_kernels._torch_compat import OpOverload
from torch_kernels.ops.activation import _CODES
from torch_kernels.ops.attention._meaning import UNLIMITED
from torch_kernels.ops.fp8.linear import Precision
from torch_kernels.rewrite._finding import Declined, Finding
from torch_kernels.rewrite._selective import extend_policy
from torch_kernels.rewrite._target import Target
from torch_kernels.rewrite.graph._effects import Mode, bodies_of
from torch_kernels.rewrite.graph._graph import IN_FP8, Graph
from torch_kernels.rewrite.graph._nodes import arguments
from torch_kernels.rewrite.graph._regions import CHECKPOINTS
from torch_kernels.rewrite.graph._tidy import tidy
from torch_kernels.rewrite.patterns import (
    activation,
    attention,
    batch_norm,
    channels_last,
    convolution,
    experts,
    fp8,
    fp8_blocks,
    grouped,
    images,
    layers,
    linear,
    lookups,
    loss,
    modulation,
    norm,
    patches,
    references,
    rope,
)
from torch_kernels.rewrite.patterns._scores import bias_by_window

_FP8 = "fp8"
# In order. What a pattern declines is reported under its name; one without only fuses further.
_PATTERNS: list[tuple[str | None, Callable[[Graph, Node], None]]] = [
    (None, attention.smaller_mask),
    ("attention", attention.sdpa),
    (None, bias_by_window),
    ("attention", attention.spelled_out),
    ("rope", rope.rope),
    (None, activation.spelled_out),
    (None, activation.squared_relu),
    (None, convolution.folded_batch_norm),
    (None, convolution.activation),
    (None, convolution.residual),
    (None, convolution.activation),
    (None, convolution.bias),
    (None, patches.embedding),
    (None, convolution.trained),
    (None, channels_last.chain),
    (None, convolution.folds_together),
    ("conv2d", convolution.left),
    ("batch_norm", batch_norm.batch_norm),
    ("max_pool2d", images.max_pool),
    ("adaptive_avg_pool2d", images.adaptive_pool),
    ("interpolate", images.interpolation),
    ("grid_sample", images.grid_sample),
    ("deform_conv2d", images.deformable_convolution),
    (None, patches.dense_stream),
    ("grouped_gemm", grouped.product),
    ("moe", experts.moe),
    (None, grouped.bias),
    (None, grouped.activation),
    ("scaled_gemm", fp8.scaled_product),
    (_FP8, fp8_blocks.large_layer),
    (_FP8, fp8.stored_layer),
    ("linear", linear.product),
    (None, linear.outer_product),
    (None, linear.bias),
    (None, linear.activation),
    (None, linear.quantized_activation),
    (None, linear.scaled_update),
    (None, layers.gated_mlp),
    (None, layers.mlp),
    ("linear_cross_entropy", loss.linear_cross_entropy),
    ("linear_cross_entropy", loss.log_probabilities),
    (None, modulation.modulated_norm),
    ("layer_norm", norm.layer_norm),
    ("rms_norm", norm.rms_norm),
    (None, rope.normalized_rope),
    (None, linear.residual),
    (None, norm.add_norm),
    (None, layers.multi_linear),
    (_FP8, fp8_blocks.mark),
    (None, linear.dequantized),
    ("gelu", activation.gelu),
    (None, activation.unfused),
    (None, lookups.unchecked_ranges),
]

# The higher-order operators whose bodies we rewrite. All pass their last arguments on to it.
_WRAPPERS = (
    *CHECKPOINTS,
    "wrap_with_autocast",
    "wrap_with_set_grad_enabled",
    "invoke_subgraph",
)
_WITH_BIAS = (
    "linear",
    "quantized_linear",
    "conv2d",
    "grouped_gemm",
    "scaled_gemm",
    "gated_mlp",
    "moe",
)
_BIASES = ("bias", "b_gate", "b_up", "b_down", "b_in", "b_out")
_ACTIVATIONS = {code: name for name, code in _CODES.items()}


def rewrite(
    module: fx.GraphModule, target: Target, precision: Precision | None = None
) -> list[Finding]:
    """Puts our ops into a pre-dispatch ATen graph, in place. Its inputs and outputs stay.

    The nodes need their fake values, and the caller the autocast state that they were traced in.
    """
    outputs = module.graph.output_node().all_input_nodes
    names = [node.name for node in outputs]
    findings = list(_rewrite(Graph(module, target, Mode.current(), precision=precision), set()))
    # An exported program's signature knows the outputs by name.
    for node, name in zip(module.graph.output_node().all_input_nodes, names, strict=True):
        node.name = name
    module.recompile()
    return findings


def _rewrite(graph: Graph, done: set[fx.GraphModule]) -> Iterator[Finding]:
    nodes = graph.module.graph.nodes
    tidy(graph)
    for node in nodes:
        for body in bodies_of(node) if getattr(node.target, "__name__", "") in _WRAPPERS else ():
            if body not in done:
                extend_policy(body)
                done.add(body)
                yield from _rewrite(_subgraph(graph, node, body), done)
                body.recompile()

    left: dict[Node, Finding] = {}
    unrounded: dict[Node, Finding] = {}
    last = [(None, references.reference)] if graph.target is Target.DEVICE else []
    for name, pattern in (*_PATTERNS, *last):
        for node in list(nodes):
            if node.op != "call_function" or node._erased:
                continue
            try:
                graph.attempt(pattern, node)
            except Declined as refusal:
                if name is not None:
                    finding = Finding(name, _module_path(node), "", refusal.reason)
                    (unrounded if name == _FP8 else left)[node] = finding
    # A layer that was not quantised may have become another op since.
    yield from dict.fromkeys(unrounded.values())
    for node in nodes:
        if node in left:
            yield left[node]
        elif node in graph.added or node.meta.get(IN_FP8):
            yield from findings_of([node])


def findings_of(nodes: Iterable[Node]) -> Iterator[Finding]:
    """Those of the nodes that call our ops."""
    return (_replaced(n) for n in nodes if getattr(n.target, "namespace", None) == "Kernels")


def _subgraph(graph: Graph, call: Node, body: fx.GraphModule) -> Graph:
    mode, name = graph.modes[call], getattr(call.target, "__name__", "")
    if name == "wrap_with_autocast":
        mode = mode.with_autocast(*call.args[:3])  # type: ignore[arg-type]
    elif name == "wrap_with_set_grad_enabled":
        mode = mode._replace(has_grad=bool(call.args[0]))
    inputs = body.graph.find_nodes(op="placeholder")
    pairs = zip(inputs, call.args[len(call.args) - len(inputs) :], strict=True)
    passed = {inner: outer for inner, outer in pairs if isinstance(outer, Node)}
    # That operator's body may have other callers, with other arguments.
    return Graph(body, graph.target, mode, graph, {} if name == "invoke_subgraph" else passed)


def _replaced(node: Node) -> Finding:
    assert isinstance(node.target, OpOverload)
    name, _, count = node.target._opname.partition("multi_linear_")
    given, is_training = arguments(node), name == "_batch_norm_training"
    is_folded = name == "conv2d" and given["weight"].meta.get("is_folded")
    epilogue = [
        (str(_ACTIVATIONS.get(given.get("activation", 0))), given.get("activation")),
        ("residual", given.get("residual") is not None and not name.startswith("add_")),
    ]
    details = {
        f"{count} layers": count,
        "training": is_training,
        "batch_norm": is_folded,
        "bias": name in _WITH_BIAS and any(map(given.get, _BIASES)) and not is_folded,
        **dict(reversed(epilogue) if given.get("residual_first") else epilogue),
        "scale + residual": name == "gemm",
        "causal": given.get("is_causal"),
        "window": given.get("window_left", UNLIMITED) != UNLIMITED,
        "mask": given.get("attn_mask") is not None,
        "dropout": given.get("dropout_p"),
        "limit": given.get("limit"),
        "scale": given.get("logit_scale", 1) != 1 and not given.get("softcap"),
        "softcap": given.get("softcap"),
        "sinks": given.get("sinks") is not None,
        "grouped": given.get("enable_gqa"),
        "fp8": node.meta.get(IN_FP8),
    }
    detail = " + ".join(text for text, applies in details.items() if applies)
    name = "batch_norm" if is_training else name
    return Finding(name or "multi_linear", _module_path(node), detail, None)


def _module_path(node: Node) -> str:
    """Dynamo gives the expression that reaches a module, and torch.export its path."""
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path = str(stack[-1][0]) if stack else ""
    if re.match(r"(getattr\()*[LG]\[", path):
        path = re.sub(r"^(getattr\()*[LG]\['[^']*'\]|\._modules|\.forward\.__self__", "", path)
        path = re.sub(r"\['([^']*)'\]|\[(\d+)\]|, '([^']*)'\)", r".\1\2\3", path).lstrip(".")
    return path
