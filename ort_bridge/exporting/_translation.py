"""Turns each call of one of our ops into a node.

The nodes have no bodies yet, which is what keeps the exporter's optimiser from inlining them.
"""

from collections.abc import Callable
from typing import Any

import onnxscript
import torch
from onnx.defs import OpSchema

from ort_bridge._format import DOMAIN, VERSION
from ort_bridge.exporting._node_types import (
    ONNX_DTYPES,
    NodeType,
    Parameter,
    node_arguments,
    node_type_of,
    parameters_of,
)
from torch_kernels.ops._core._registration import ROWS
from torch_kernels.ops._core._row import Row


def translation_table() -> dict[Callable[..., Any], Callable[..., Any]]:
    """The `custom_translation_table` for `torch.onnx.export`.

    Pass what that returns to `add_function_bodies` before saving it.
    """
    return {op: _translator(row) for op, row in ROWS.items()}


def _translator(row: Row) -> Callable[..., Any]:
    node_type = node_type_of(row)
    opset = onnxscript.values.Opset(DOMAIN, VERSION)
    emit = onnxscript.values.Op(opset, node_type.op_type, _onnx_schema(node_type))
    op_parameters = parameters_of(row.op._schema)

    def translate(*args: Any, **kwargs: Any) -> Any:
        rest = [kwargs.get(each.name, each.default) for each in op_parameters[len(args) :]]
        inputs, attributes = [], {}
        values = node_arguments(row, [*args, *rest])
        for parameter, value in zip(node_type.parameters, values, strict=True):
            if parameter.kind is torch.Tensor:
                inputs.append(value)
            elif value is not None:
                # The exporter has already turned a dtype into ONNX's number for it.
                attributes[parameter.name] = float(value) if parameter.kind is float else int(value)
        return emit(*inputs, **attributes)

    return translate


def _onnx_schema(node_type: NodeType) -> OpSchema:
    def formal(name: str, is_optional: bool = False) -> OpSchema.FormalParameter:
        options = OpSchema.FormalParameterOption
        option = options.Optional if is_optional else options.Single
        return OpSchema.FormalParameter(name, f"T_{name}", param_option=option)

    def attribute(parameter: Parameter) -> OpSchema.Attribute:
        kind = OpSchema.AttrType.FLOAT if parameter.kind is float else OpSchema.AttrType.INT
        return OpSchema.Attribute(parameter.name, kind, required=False)

    inputs = [formal(parameter.name, parameter.is_optional) for parameter in node_type.inputs]
    outputs = [formal(f"out_{index}") for index in range(node_type.output_count)]
    dtypes = [f"tensor({dtype.name.lower()})" for dtype in ONNX_DTYPES.values()]
    return OpSchema(
        node_type.op_type,
        DOMAIN,
        VERSION,
        inputs=inputs,
        outputs=outputs,
        type_constraints=[(tensor.type_str, dtypes, "") for tensor in (*inputs, *outputs)],
        attributes=[attribute(parameter) for parameter in node_type.attributes],
    )
