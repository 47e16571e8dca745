"""`torch.onnx.export`, with our ops."""

import copy
import functools
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.onnx.verification import verify_onnx_program
from torch.utils._pytree import tree_map_only

from ort_bridge.exporting._bodies import all_nodes, bare_nodes, check_opset, complete
from ort_bridge.exporting._saving import save_atomically
from ort_bridge.exporting._translation import translation_table
from torch_kernels.benchmark._files import check_writable

# What torch.onnx.export's own verification accepts.
_VERIFIED_ABSOLUTE_ERROR = 1e-4
_VERIFIED_RELATIVE_ERROR = 1e-1


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: tuple[Any, ...] | torch.Tensor,
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    external_data: bool = False,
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
        **options: Those of `torch.onnx.export`, such as `dynamic_shapes` and `input_names`.

    Returns:
        The program that was saved.
    """
    if not options.get("dynamo", True):
        raise ValueError(
            "export: dynamo is False, but our ops need the torch.export-based exporter"
        )
    path = Path(path)
    check_writable(path)
    if dtype is not None:
        model, args, options["kwargs"] = _converted(model, args, options.get("kwargs"), dtype)
    table = translation_table() | (options.pop("custom_translation_table", None) or {})
    # PyTorch would verify the nodes before they have bodies.
    verify = options.pop("verify", False)
    options.setdefault("verbose", False)

    program = torch.onnx.export(model, args, None, custom_translation_table=table, **options)  # type: ignore[arg-type]
    assert program is not None
    if options.get("opset_version") is not None and bare_nodes(program.model):
        check_opset(options["opset_version"])
    complete(program.model)
    for node in all_nodes(program.model):
        # It holds the paths and the source lines of the machine that exports.
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
    if verify:
        _verify(program)

    save = functools.partial(
        program.save,
        include_initializers=options.get("export_params", True),
        keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False),
        external_data=external_data,
    )
    save_atomically(save, path)
    return program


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
