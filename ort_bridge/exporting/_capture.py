"""Traces a module as `torch.onnx.export` does, so that its graph can be rewritten first.

PyTorch has no public way to stop after that step.
"""

import warnings
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_kernels._torch_compat import onnx_capture_strategies, onnx_dynamic_shapes, onnx_flags


class Captured(NamedTuple):
    program: ExportedProgram
    dynamic_shapes: Any  # With the names that the user gave to axes.


def plain_attention() -> AbstractContextManager[object]:
    """SDPA's choice of a fused kernel makes a constant of a dynamic batch that is traced at 1."""
    context: AbstractContextManager[object] = sdpa_kernel(SDPBackend.MATH)
    return context


def capture(model: torch.nn.Module, args: Any, options: dict[str, Any]) -> Captured | None:
    """None if the model cannot be traced. `torch.onnx.export` then explains why."""
    args, kwargs = (args,) if isinstance(args, torch.Tensor) else args, options.get("kwargs")
    if not kwargs and args and isinstance(args[-1], dict):
        args, kwargs = args[:-1], args[-1]
    shapes = options.get("dynamic_shapes")
    if shapes is None and options.get("dynamic_axes") is not None:
        shapes, args, kwargs = onnx_dynamic_shapes.from_dynamic_axes_to_dynamic_shapes(
            model,
            args,
            kwargs,
            dynamic_axes=options["dynamic_axes"],
            input_names=options.get("input_names"),
            output_names=set(options.get("output_names") or ()),
        )
    with plain_attention():
        program = _trace(
            model, args, kwargs, onnx_dynamic_shapes.convert_str_to_export_dim(shapes)[0]
        )
    if program is None:
        return None
    if model.training:
        warnings.warn(
            "The model is exported in training mode. For inference, call model.eval() first.",
            stacklevel=5,
        )
    return Captured(program, shapes)


@onnx_flags.set_onnx_exporting_flag  # type: ignore[untyped-decorator]
def _trace(model: torch.nn.Module, args: Any, kwargs: Any, shapes: Any) -> ExportedProgram | None:
    for strategy in onnx_capture_strategies.CAPTURE_STRATEGIES:
        program: ExportedProgram | None = strategy()(model, args, kwargs, shapes).exported_program
        if program is not None:
            return program
    return None
