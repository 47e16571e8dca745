"""Stores the bodies of our nodes as model-local functions."""

import collections
import hashlib

import onnx
import onnx_ir as ir

from ort_bridge._format import DOMAIN

REFUSAL = "ThisFileNeedsOnnxRuntime_1_27_OrLater"
_IR_VERSION_WITH_OVERLOADS = 10


def attach(model: ir.Model, node: ir.Node, body: onnx.FunctionProto) -> None:
    model.ir_version = max(model.ir_version, _IR_VERSION_WITH_OVERLOADS)
    # Named by its content, so that equal bodies are stored once, even when models are merged.
    node.overload = hashlib.sha256(body.SerializeToString()).hexdigest()[:12]
    if node.op_identifier() not in model.functions:
        function = ir.serde.deserialize_function(body)
        function.overload = node.overload
        model.functions[function.identifier()] = function


def refuse_runtimes_without_overloads(model: ir.Model) -> None:
    """Before 1.27, ONNX Runtime silently gives every node the last function of its name.

    Where there are several, the last is therefore one that no node calls and no runtime can load.
    """
    ours = [key for key in model.functions if key[0] == DOMAIN and key[2] != REFUSAL]
    for name, count in collections.Counter(name for _, name, _ in ours).items():
        if count == 1:
            continue
        siblings = [model.functions[key] for key in ours if key[1] == name]
        widest = max(siblings, key=lambda function: len(function.inputs))
        inputs, outputs = (
            [str(value.name) for value in side] for side in (widest.inputs, widest.outputs)
        )
        refusal = onnx.helper.make_function(
            DOMAIN,
            name,
            inputs,
            outputs,
            [onnx.helper.make_node(REFUSAL, inputs[:1], outputs, domain=DOMAIN)],
            [onnx.helper.make_opsetid(name, model.opset_imports[name]) for name in ("", DOMAIN)],
            sorted({attribute for function in siblings for attribute in function.attributes}),
            overload=REFUSAL,
        )
        model.functions.pop((DOMAIN, name, REFUSAL), None)
        model.functions[DOMAIN, name, REFUSAL] = ir.serde.deserialize_function(refusal)
