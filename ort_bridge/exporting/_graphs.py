"""From a module to a finished ONNX program, in memory."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram

from ort_bridge._format import OLDEST_OPSET
from ort_bridge.exporting._bodies import bare_nodes, check_opset, complete
from ort_bridge.exporting._capture import capture, plain_attention
from ort_bridge.exporting._packing import attach_weights, pack_weights
from ort_bridge.exporting._prefix import name_prefixes
from ort_bridge.rewriting.channels_last import keep_channels_last
from ort_bridge.rewriting.editor import Editor
from ort_bridge.rewriting.folded_norms import fold_norm
from ort_bridge.rewriting.narrow_floats import widen_bfloat16
from ort_bridge.rewriting.patterns.views import gather_of_rows
from torch_kernels.decode._export import Exportable
from torch_kernels.frontend.transformers._export import (
    Graphs,
    traceable,
)
from torch_kernels.ops._core._registration import ROWS
from torch_kernels.rewrite.export._program import rewritten
from torch_kernels_common.generation.interface import SETTINGS


def to_onnx(
    model: Any, args: Any, options: dict[str, Any], optimize: bool, skip_padding: bool | None
) -> tuple[torch.onnx.ONNXProgram, ExportedProgram | None]:
    """Also gives the traced program, if it was rewritten."""
    options = options | {"optimize": optimize}
    names_outputs = options.pop("names_outputs", False)
    original = _program_to_rewrite(model, args, options) if optimize else None
    if original is None:
        program = _translate(model, args, options)
    else:
        # PyTorch traces it again. Its views need the strides of the first time, and in grad mode
        # our attention would be traced as SDPA.
        with contextlib.nullcontext() if original is model else plain_attention(), torch.no_grad():
            program = _translate(rewritten(original, skip_padding), args, options)
        Editor(program.model).apply(gather_of_rows, fold_norm)
        keep_channels_last(program.model)
        pack_weights(program.model)
        name_prefixes(program.model)
        widen_bfloat16(program.model)
    if names_outputs:
        _name_outputs(program)
    _check_writes(program.exported_program)
    _complete(program, options)
    return program, original


def decoder_to_onnx(
    graphs: Graphs, options: dict[str, Any], *, optimize: bool
) -> tuple[torch.onnx.ONNXProgram, torch.onnx.ONNXProgram | None]:
    """The decoder, and any encoder."""

    def named(graph: Exportable) -> dict[str, Any]:
        names = {"input_names": [*graph.inputs], "output_names": [*graph.outputs]}
        return options | names | {"dynamic_shapes": graph.dynamic_axes(), "dynamic_axes": None}

    if given := [name for name in ("input_names", "output_names") if options.get(name)]:
        raise ValueError(
            f"export: {given[0]} is given, but a model with its cache has fixed names. "
            "With use_cache=False among its inputs, it is exported without one."
        )
    options.pop("names_outputs", None)
    decoder, encoder = graphs.decoder, graphs.encoder
    with torch.no_grad():
        program = _translate(
            decoder.module, decoder.examples(), named(decoder) | {"optimize": False}
        )
    attach_weights(program.model, decoder.weights)
    if optimize:
        program.optimize()
    Editor(program.model).apply(gather_of_rows)
    widen_bfloat16(program.model)
    _complete(program, options)
    program.model.metadata_props[SETTINGS] = graphs.settings.to_json()
    if encoder is None:
        return program, None
    with traceable(encoder.module):
        return program, to_onnx(
            encoder.module, encoder.examples(), named(encoder), optimize, False
        )[0]


def _complete(program: torch.onnx.ONNXProgram, options: dict[str, Any]) -> None:
    if options.get("opset_version") is not None and bare_nodes(program.model):
        check_opset(options["opset_version"])
    complete(program.model, depth=3)


def _name_outputs(program: torch.onnx.ONNXProgram) -> None:
    assert program.exported_program is not None
    graph, spec = program.model.graph, program.exported_program.call_spec.out_spec
    if spec.num_leaves != len(graph.outputs):
        return
    result = spec.unflatten(graph.outputs)
    taken = ir.convenience.create_value_mapping(graph)
    for key, value in result.items() if isinstance(result, Mapping) else ():
        if isinstance(value, ir.Value) and isinstance(key, str) and key not in taken:
            value.name = key


def _translate(model: Any, args: Any, options: dict[str, Any]) -> torch.onnx.ONNXProgram:
    program = torch.onnx.export(model, args, None, **options)
    assert program is not None
    return program


def _check_writes(program: ExportedProgram | None) -> None:
    """A graph has no effect but its outputs, so a cache that is not one would never change."""
    assert program is not None
    if not any(node.target in ROWS and ROWS[node.target].written for node in program.graph.nodes):
        return
    signature = program.graph_signature
    inputs = signature.user_inputs_to_mutate
    lost = [name for value, name in inputs.items() if value not in signature.user_outputs]
    if lost := [*lost, *signature.buffers_to_mutate.values()]:
        raise NotImplementedError(
            f"export: the model changes {', '.join(lost)} in place, which ONNX would lose. Make "
            "each an input of the model, and return it."
        )


def _program_to_rewrite(
    model: torch.nn.Module | ExportedProgram, args: Any, options: dict[str, Any]
) -> ExportedProgram | None:
    """Also leaves in `options` the names that the program's dynamic axes are to have."""
    opset = options.get("opset_version")
    if opset is not None and opset < OLDEST_OPSET:
        reason = f"our ops need an opset_version of at least {OLDEST_OPSET}"
    elif isinstance(model, ExportedProgram):
        return model
    elif captured := capture(model, args, options):
        options["dynamic_shapes"] = shapes = captured.dynamic_shapes
        if isinstance(shapes, Mapping):  # With a number among the inputs, no axis gets its name.
            named = (options.get("kwargs") or {}).items()
            numbers = [name for name, each in named if isinstance(each, bool | int | float | None)]
            options["dynamic_shapes"] = {x: y for x, y in shapes.items() if x not in numbers}
        return captured.program
    else:
        reason = "torch.export cannot trace it with these arguments"
    warnings.warn(f"The model is not moved onto our ops: {reason}.", stacklevel=4)
    return None
