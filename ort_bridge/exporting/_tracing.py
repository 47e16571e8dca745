"""Traces the references of calls into ONNX functions."""

from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import onnxscript.rewriter
import torch
from onnx_ir.passes.common import IdentityEliminationPass
from onnxscript.rewriter.rules.common import squeeze_reshape_1d_rule
from torch import Tensor

from ort_bridge._format import DOMAIN
from ort_bridge.exporting._call import Call, Symbol
from ort_bridge.exporting._log_sums import LOG_SUMS_TRANSLATION
from ort_bridge.exporting._portable import exact_translations, run_portably
from ort_bridge.exporting._prefix import PREFIX_TRANSLATION
from ort_bridge.exporting._sizes import sizes_to_trace
from torch_kernels._torch_compat import check_size

# In elements: a shape is worth storing, and a causal mask is not.
_LARGEST_CONSTANT = 16

_traced: dict[tuple[Call, int], onnx.FunctionProto] = {}


def trace_bodies(calls: Iterable[Call], opset: int) -> dict[Call, onnx.FunctionProto]:
    """A function of standard operators for each call, valid for any value of its symbols."""
    distinct = list(dict.fromkeys(calls))
    # All in one export, most of whose cost is fixed.
    if new := [call for call in distinct if (call, opset) not in _traced]:
        for call, body in zip(new, _trace(new, opset), strict=True):
            _traced[call, opset] = body
    return {call: _traced[call, opset] for call in distinct}


class _References(torch.nn.Module):
    def __init__(self, calls: Sequence[Call]) -> None:
        super().__init__()
        self.calls = calls
        self.examples = [call.examples(sizes_to_trace(call)) for call in calls]
        self.output_dtypes = [
            [out.dtype for out in call.node_type.run(*call.bind(tensors))]
            for call, tensors in zip(calls, self.examples, strict=True)
        ]

    def forward(self, inputs: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
        outputs = []
        for call, tensors, dtypes in zip(self.calls, inputs, self.output_dtypes, strict=True):
            _equate_symbols(call, tensors)
            outputs.append(run_portably(call, tensors, dtypes))
        return outputs


def _equate_symbols(call: Call, tensors: Sequence[Tensor]) -> None:
    first: dict[Symbol, int] = {}
    for operand, tensor in zip(call.operands.values(), tensors, strict=True):
        for symbol, size in zip(operand.shape, tensor.shape, strict=True):
            if isinstance(symbol, Symbol):
                check_size(size == first.setdefault(symbol, size))


def _trace(calls: Sequence[Call], opset: int) -> list[onnx.FunctionProto]:
    references = _References(calls).eval()
    # DYNAMIC makes it an error for a reference to turn a symbol into a constant.
    dynamic = torch.export.Dim.DYNAMIC
    dynamic_shapes = [
        [
            {dim: dynamic for dim, size in enumerate(operand.shape) if isinstance(size, Symbol)}
            for operand in call.operands.values()
        ]
        for call in calls
    ]
    exported = torch.export.export(
        references, (references.examples,), dynamic_shapes=(dynamic_shapes,), strict=False
    )
    program = torch.onnx.export(
        exported,
        opset_version=opset,
        custom_translation_table=exact_translations() | PREFIX_TRANSLATION | LOG_SUMS_TRANSLATION,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    model = program.model
    # A failed conversion is only logged.
    if model.opset_imports[""] != opset:
        raise ValueError(f"opset_version is {opset}, but PyTorch cannot convert our ops to it")
    _simplify(model)

    inputs, outputs = iter(model.graph.inputs), iter(model.graph.outputs)
    return [
        _cut_out(
            call,
            {name: next(inputs) for name in call.operands},
            [next(outputs) for _ in range(call.node_type.output_count)],
            opset,
        )
        for call in calls
    ]


def _simplify(model: ir.Model) -> None:
    """Not the whole optimiser, which may rewrite a Reshape into one that fails when empty."""
    onnxscript.optimizer.fold_constants(
        model, onnx_shape_inference=True, output_size_limit=_LARGEST_CONSTANT
    )
    # Shape inference cannot follow a size that is made a scalar and then a vector again.
    onnxscript.rewriter.rewrite(model, [squeeze_reshape_1d_rule])
    IdentityEliminationPass()(model)


def _cut_out(
    call: Call, inputs: dict[str, ir.Value], outputs: Sequence[ir.Value], opset: int
) -> onnx.FunctionProto:
    """The nodes that lead from `inputs` to `outputs`.

    Names are canonical and shapes are left out, so equal computations give equal functions.
    """
    names = {value: name for name, value in inputs.items()}
    output_names = [f"out_{index}" if index else "out" for index in range(len(outputs))]
    reserved = dict(zip(outputs, output_names, strict=True))
    nodes: list[onnx.NodeProto] = []

    def name_of(value: ir.Value | None) -> str:
        if value is None:
            return ""
        if value not in names:
            copy_producer(value)
        return names[value]

    def copy_producer(value: ir.Value) -> None:
        producer = value.producer()
        if producer is None:
            assert value.const_value is not None, f"{value.name} belongs to another call"
            tensor = ir.serde.serialize_tensor(value.const_value)
            node, results = onnx.helper.make_node("Constant", [], [], value=tensor), [value]
        else:
            node = onnx.helper.make_node(producer.op_type, list(map(name_of, producer.inputs)), [])
            for _, attribute in sorted(producer.attributes.items()):
                node.attribute.append(ir.serde.serialize_attribute(attribute))
            results = list(producer.outputs)
        for constant in (each.t for each in node.attribute if each.HasField("t")):
            constant.ClearField("name")
            constant.ClearField("metadata_props")
        node.name = f"{node.op_type}_{len(nodes)}"
        for index, result in enumerate(results):
            names[result] = reserved.get(result, f"{node.name}_out_{index}")
            node.output.append(names[result])
        nodes.append(node)

    for value, name in zip(outputs, output_names, strict=True):
        if name_of(value) != name:
            nodes.append(onnx.helper.make_node("Identity", [names[value]], [name], name))
    node_type = call.node_type
    return onnx.helper.make_function(
        DOMAIN,
        node_type.op_type,
        [parameter.name for parameter in node_type.inputs],
        output_names,
        nodes,
        [onnx.helper.make_opsetid("", opset)],
        [parameter.name for parameter in node_type.attributes],
    )
