"""Gives each of our nodes a model-local function, or replaces it with standard ONNX."""

import ast
import itertools
import warnings
from collections.abc import Iterator
from typing import TypeVar

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass, NameFixPass, ShapeInferencePass

from ort_bridge._format import DOMAIN, OLDEST_OPSET, VERSION
from ort_bridge.exporting._call import Call, has_typed_inputs, read_call
from ort_bridge.exporting._node_types import node_types
from ort_bridge.exporting._support import backend_of
from ort_bridge.exporting._tracing import trace_bodies
from ort_bridge.rewriting.functions import REFUSAL, attach, refuse_runtimes_without_overloads
from ort_bridge.rewriting.narrow_floats import widen_float8_moves
from torch_kernels.ops._core._support import Backend

_Model = TypeVar("_Model", torch.onnx.ONNXProgram, ir.Model, onnx.ModelProto)


def add_function_bodies(model: _Model) -> _Model:
    """Completes, in place, a model that was exported with `translation_table()`, and returns it.

    A node that the native library serves gets a function in standard ONNX, which runs where the
    library is not loaded. Any other is replaced with that function's nodes. Do this last: ONNX
    optimisers and version converters inline functions.
    """
    if isinstance(model, onnx.ModelProto):
        completed = ir.serde.deserialize_model(model)
        complete(completed)
        onnx.ModelProto.CopyFrom(model, ir.serde.serialize_model(completed))
    elif isinstance(model, torch.onnx.ONNXProgram):
        complete(model.model)
    elif isinstance(model, ir.Model):
        complete(model)
    else:
        raise TypeError(
            f"add_function_bodies: model is a {type(model).__name__}, but needs to be an "
            "ONNXProgram, an onnx.ModelProto or an onnx_ir.Model"
        )
    return model


def complete(model: ir.Model, depth: int = 1) -> None:
    """`add_function_bodies`. Its notice points at the user's call, `depth` of ours further up."""
    if bare_nodes(model):
        _give_bodies(model, depth)
    for node in all_nodes(model):
        # It holds the paths and the source lines of the machine that exports.
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)


def _give_bodies(model: ir.Model, depth: int) -> None:
    _check_versions(model)
    _inline_callers(model)
    _name_nodes(model)
    widen_float8_moves(all_nodes(model), model.opset_imports[""])

    backends: dict[Call, Backend] = {}
    while nodes := bare_nodes(model):
        calls = {node: _read(node) for node in _typed(model, nodes)}
        backends |= {call: _backend(node, call) for node, call in calls.items()}
        bodies = trace_bodies(calls.values(), model.opset_imports[""])
        for node, call in calls.items():
            if backends[call] == Backend.NONE:
                _inline(node, bodies[call])
            else:
                attach(model, node, bodies[call])

    NameFixPass()(model)
    refuse_runtimes_without_overloads(model)
    if not any(node.domain == DOMAIN for node in all_nodes(model)):
        del model.opset_imports[DOMAIN]
    if any(_misses_tensor_cores(call, backend) for call, backend in backends.items()):
        warnings.warn(
            "This model is exported in float32, but torch_kernels' tensor-core kernels need "
            "float16 or bfloat16. To use them, pass dtype=torch.float16 to ort_bridge.export.",
            stacklevel=3 + depth,
        )


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Those in subgraphs and functions too."""
    yield from ir.traversal.RecursiveGraphIterator(model.graph)
    for function in model.functions.values():
        yield from ir.traversal.RecursiveGraphIterator(function)


def bare_nodes(model: ir.Model) -> list[ir.Node]:
    """Our nodes that have no function yet."""
    ours = filter(_is_op, all_nodes(model))
    return [node for node in ours if node.op_identifier() not in model.functions]


def _is_op(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type != REFUSAL


def check_opset(opset: int) -> None:
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise ValueError(
            f"opset_version is {opset}, but torch_kernels' ops need {OLDEST_OPSET} to {newest}"
        )


def _check_versions(model: ir.Model) -> None:
    # A graph of nothing but our nodes need not import the standard domain.
    opset = model.opset_imports.setdefault("", OLDEST_OPSET)
    check_opset(opset)
    if (version := model.opset_imports.setdefault(DOMAIN, VERSION)) != VERSION:
        raise ValueError(f"the model has version {version} of {DOMAIN}, but needs {VERSION}")


def _inline_callers(model: ir.Model) -> None:
    """Inlines the user's functions that hold our nodes: a body depends on each caller's types."""

    def reaches_bare_node(function: ir.Function) -> bool:
        for node in ir.traversal.RecursiveGraphIterator(function):
            callee = model.functions.get(node.op_identifier())
            if _is_op(node) if callee is None else reaches_bare_node(callee):
                return True
        return False

    if callers := {key for key, each in model.functions.items() if reaches_bare_node(each)}:
        InlinePass(criteria=lambda function: function.identifier() in callers)(model)


def _typed(model: ir.Model, nodes: list[ir.Node]) -> list[ir.Node]:
    """At least one of `nodes`. Inference passes a node only once that has its body."""
    if not any(map(has_typed_inputs, nodes)):
        ShapeInferencePass(strict_mode=False)(model)
    if typed := list(filter(has_typed_inputs, nodes)):
        return typed
    raise ValueError(f"node {nodes[0].name!r} has an input of unknown dtype or rank")


def _read(node: ir.Node) -> Call:
    node_type = node_types().get(node.op_type)
    if node_type is None:
        raise ValueError(f"node {node.name!r} has the type {node.op_type}, which {DOMAIN} lacks")
    return read_call(node, node_type)


def _backend(node: ir.Node, call: Call) -> Backend:
    try:
        return backend_of(call)
    except ValueError as error:
        raise ValueError(f"node {node.name!r} is invalid: {error}") from error


def _name_nodes(model: ir.Model) -> None:
    """Names nodes after the modules that call them, for profiles and error messages."""
    taken = {node.name for node in all_nodes(model)}
    for node in bare_nodes(model):
        scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes")
        if scopes is None and node.name:
            continue
        # The modules' paths, outermost first, and then the call's own name.
        module = "".join(ast.literal_eval(scopes or "[]")[-2:-1])
        stem = f"{module}/{node.op_type}" if module else node.op_type
        candidates = (f"{stem}_{count}" if count else stem for count in itertools.count())
        node.name = next(name for name in candidates if name not in taken)
        taken.add(node.name)


def _inline(node: ir.Node, body: onnx.FunctionProto) -> None:
    function = ir.serde.deserialize_function(body)
    for formal, actual in zip(function.inputs, node.inputs, strict=False):
        if actual is not None:
            ir.convenience.replace_all_uses_with(formal, actual)
    new_nodes, results = list(function), list(function.outputs)
    function.outputs.clear()
    function.remove(new_nodes)
    for new_node in new_nodes:
        new_node.name = f"{node.name}/{new_node.name}"
        for value in new_node.outputs:
            value.name = f"{node.name}/{value.name}"
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], new_nodes, node.outputs, results
    )


def _misses_tensor_cores(call: Call, backend: Backend) -> bool:
    first, *_ = call.operands.values()
    return first.dtype == torch.float32 and backend <= Backend.CUBLASLT
