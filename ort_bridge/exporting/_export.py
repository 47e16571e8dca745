"""`torch.onnx.export`, with our ops."""

import contextlib
import copy
import functools
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.onnx.verification import verify_onnx_program

from ort_bridge.exporting._bodies import OLDEST_OPSET, bare_nodes, check_opset, complete
from ort_bridge.exporting._capture import capture, plain_attention
from ort_bridge.exporting._packing import pack_weights
from ort_bridge.exporting._prefix import PREFIX_TRANSLATION, name_prefixes
from ort_bridge.exporting._saving import save_model
from ort_bridge.exporting._translation import translation_table
from torch_kernels._files import check_writable
from torch_kernels._torch_compat import tree_map_only
from torch_kernels.ops._core._registration import ROWS
from torch_kernels.rewrite.export._program import rewritten
from torch_kernels.rewrite.padding._skipping import check_skip_padding

# What torch.onnx.export's own verification accepts.
_VERIFIED_ABSOLUTE_ERROR = 1e-4
_VERIFIED_RELATIVE_ERROR = 1e-1


def export(
    model: torch.nn.Module | ExportedProgram,
    args: tuple[Any, ...] | torch.Tensor,
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    external_data: bool = False,
    optimize: bool = True,
    skip_padding: bool | None = None,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """Writes an ONNX file that runs anywhere, and on our kernels where our library is loaded.

    Args:
        model: A module or an exported program, on any device.
        args: Example inputs.
        path: The file to write. If the export fails, an existing one stays as it was.
        dtype: Exports a copy whose floating parameters, buffers and inputs have this dtype.
        external_data: Puts the weights into `<path>.data`. A model too large for one file always
            has them there.
        optimize: Moves the model's own computations onto our ops. False turns that off, and
            PyTorch's ONNX optimiser too.
        skip_padding: As for `torch_kernels.optimize`: True also where an output shows the padding,
            which is then zeros, and False nowhere.
        **options: Those of `torch.onnx.export`, such as `dynamic_shapes` and `input_names`.

    Returns:
        The program that was saved.
    """
    if not options.get("dynamo", True):
        raise ValueError(
            "export: dynamo is False, but our ops need the torch.export-based exporter"
        )
    check_skip_padding("export", skip_padding, is_rewritten=optimize)
    path = Path(path)
    check_writable(path)
    if dtype is not None:
        model, args, options["kwargs"] = _converted(model, args, options.get("kwargs"), dtype)
    table = (
        translation_table()
        | PREFIX_TRANSLATION
        | (options.pop("custom_translation_table", None) or {})
    )
    # PyTorch would verify the nodes before they have bodies.
    verify = options.pop("verify", False)
    options.setdefault("verbose", False)

    original = _program_to_rewrite(model, args, options) if optimize else None
    options |= {"custom_translation_table": table, "optimize": optimize}
    if original is None:
        program = _translate(model, args, options)
    else:
        # PyTorch traces it again. Its views need the strides of the first time, and in grad mode
        # our attention would be traced as SDPA.
        with contextlib.nullcontext() if original is model else plain_attention(), torch.no_grad():
            program = _translate(rewritten(original, skip_padding), args, options)
        pack_weights(program.model)
        name_prefixes(program.model)
    _check_writes(program.exported_program)
    if options.get("opset_version") is not None and bare_nodes(program.model):
        check_opset(options["opset_version"])
    complete(program.model)
    if verify:
        # Against the graph as it was, so that the rewrite is verified too.
        _verify(program if original is None else torch.onnx.ONNXProgram(program.model, original))

    save = functools.partial(
        program.save,
        include_initializers=options.get("export_params", True),
        keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False),
        external_data=external_data,
    )
    save_model(save, path)
    return program


def _translate(model: Any, args: Any, options: dict[str, Any]) -> torch.onnx.ONNXProgram:
    try:
        program = torch.onnx.export(model, args, None, **options)
    except torch.onnx.OnnxExporterError as error:
        if names := _python_kernels(model, args, options):
            raise NotImplementedError(
                f"export: the model calls {', '.join(names)}, written as Python loops with "
                "tvm_bridge.kernel. ONNX cannot carry such an op. Deploy the model with "
                "tvm_bridge.compile, or give the op an entry in custom_translation_table."
            ) from error
        raise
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


def _python_kernels(model: Any, args: Any, options: dict[str, Any]) -> list[str]:
    """The ops from `tvm_bridge.kernel` that the model calls, and that have no translation."""
    if not isinstance(model, ExportedProgram):
        captured = capture(model, args, options) if isinstance(model, torch.nn.Module) else None
        if captured is None:
            return []
        model = captured.program
    graphs = [x.graph for x in model.graph_module.modules() if isinstance(x, torch.fx.GraphModule)]
    ops = {x.target for graph in graphs for x in graph.nodes if hasattr(x.target, "python_kernel")}
    return sorted(op.name() for op in ops - options["custom_translation_table"].keys())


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
        options["dynamic_shapes"] = captured.dynamic_shapes
        return captured.program
    else:
        reason = "torch.export cannot trace it with these arguments"
    warnings.warn(f"The model is not moved onto our ops: {reason}.", stacklevel=3)
    return None


def _converted(
    model: object, args: Any, kwargs: Any, dtype: torch.dtype
) -> tuple[torch.nn.Module, Any, Any]:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"export: dtype is {dtype!r}, but needs to be a floating torch.dtype")
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"export: dtype converts a Module, but model is a {type(model).__name__}")

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(dtype, copy=True) if tensor.is_floating_point() else tensor

    # Given to deepcopy as already copied, so the weights never exist twice in their old dtype.
    copies: dict[int, Any] = {id(buffer): convert(buffer.clone()) for buffer in model.buffers()}
    for weight in model.parameters():
        copies[id(weight)] = torch.nn.Parameter(convert(weight), weight.requires_grad)
    args, kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs))
    return copy.deepcopy(model, copies), args, kwargs


def _verify(program: torch.onnx.ONNXProgram) -> None:
    for output in verify_onnx_program(program):
        if (
            output.max_abs_diff >= _VERIFIED_ABSOLUTE_ERROR
            or output.max_rel_diff >= _VERIFIED_RELATIVE_ERROR
        ):
            warnings.warn(
                f"ONNX Runtime's {output.name!r} differs from PyTorch's by up to "
                f"{output.max_abs_diff:.3g}, or {output.max_rel_diff:.3g} of its value",
                stacklevel=3,
            )
