"""`torch.onnx.export`, with our ops."""

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ort_bridge._generate import encoder_path
from ort_bridge._noise import without_noise
from ort_bridge._saving import save_model
from ort_bridge.exporting._genai import genai_files
from ort_bridge.exporting._graphs import decoder_to_onnx, to_onnx
from ort_bridge.exporting._prefix import PREFIX_TRANSLATION
from ort_bridge.exporting._translation import translation_table
from ort_bridge.exporting._user_kernels import kernel_library, user_kernel_translations
from ort_bridge.exporting._verifying import verify_decoder, verify_program
from torch_kernels._torch_compat import tree_map_only
from torch_kernels.frontend._dtypes import converted, new_dtypes
from torch_kernels.frontend.transformers._export import (
    graphs_for,
    keeps_cache,
    traceable,
)
from torch_kernels.rewrite.padding._skipping import check_skip_padding
from torch_kernels_common.files import check_writable


def export(
    model: torch.nn.Module | ExportedProgram,
    args: tuple[Any, ...] | Mapping[str, Any] | torch.Tensor = (),
    path: str | os.PathLike[str] | None = None,
    *,
    dtype: torch.dtype | None = None,
    external_data: bool = False,
    optimize: bool = True,
    skip_padding: bool | None = None,
    tokenizer: Any = None,
    cuda_kernels: bool | None = None,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """Writes an ONNX file that runs anywhere, and on our kernels where our library is loaded.

    Ops from `tvm_bridge.kernel` are compiled into `<stem>.kernels.so`, which the file then needs.

    Args:
        model: A module or an exported program, on any device. A stock language model is exported
            with its cache, and an encoder-decoder's encoder to `<stem>_encoder.onnx`.
        args: Example inputs, by position or by name. A model with its cache needs none.
        path: The file to write. If the export fails, an existing one stays as it was.
        dtype: Exports a copy whose floating parameters, buffers and inputs have this dtype.
        external_data: Puts the weights into `<path>.data`. A model too large for one file always
            has them there.
        optimize: Moves the model's own computations onto our ops. False turns that off, and
            PyTorch's ONNX optimiser too.
        skip_padding: As for `torch_kernels.optimize`: True also where an output shows the padding,
            which is then zeros, and False nowhere.
        tokenizer: Of a decoder-only model. It is saved beside the file, with all else that
            onnxruntime-genai needs.
        cuda_kernels: Whether that library has CUDA code. By default it has if nvcc is on PATH.
        **options: Those of `torch.onnx.export`, such as `dynamic_shapes` and `input_names`.

    Returns:
        The program that was saved.
    """
    if not options.get("dynamo", True):
        raise ValueError(
            "export: dynamo is False, but our ops need the torch.export-based exporter"
        )
    check_skip_padding("export", skip_padding, is_rewritten=optimize)
    if path is None:
        raise TypeError("export: path is missing; without example inputs, give it by name")
    path = Path(path)
    check_writable(path)
    if dtype is not None:
        _check_conversion(model, dtype)
    own_table = options.pop("custom_translation_table", None) or {}
    our_table = translation_table() | PREFIX_TRANSLATION | user_kernel_translations()
    options["custom_translation_table"] = our_table | own_table
    # PyTorch would verify the nodes before they have bodies.
    verify = options.pop("verify", False)
    options.setdefault("verbose", False)
    saving = {
        "include_initializers": options.get("export_params", True),
        "keep_initializers_as_inputs": options.get("keep_initializers_as_inputs", False),
        "external_data": external_data,
    }
    if isinstance(args, Mapping):
        options["kwargs"] = {**args, **(options.get("kwargs") or {})}
        args = ()
        _name_by_keys(options)
    with without_noise():
        if keeps_cache(model, options.get("kwargs") or {}):
            graphs = graphs_for(model, options.pop("kwargs", None) or {}, dtype, grows=True)
            program, encoder = decoder_to_onnx(graphs, options, optimize=optimize)
            sidecars = (
                contextlib.nullcontext()
                if tokenizer is None
                else genai_files(graphs, tokenizer, path)
            )
            with sidecars, kernel_library([program, encoder], path, cuda_kernels) as kernels:
                if kernels and tokenizer is not None:
                    raise NotImplementedError(
                        "export: tokenizer is given, but onnxruntime-genai would not load the "
                        "library of the model's own kernels"
                    )
                if verify:
                    verify_decoder(model, program, encoder, kernels)
                if encoder is not None:
                    save_model(functools.partial(encoder.save, **saving), encoder_path(path))
                save_model(functools.partial(program.save, **saving), path)
            return program
        if tokenizer is not None:
            raise ValueError("export: tokenizer is for a language model that keeps its cache")
        if dtype is not None:
            model, args, options["kwargs"] = _converted(model, args, options.get("kwargs"), dtype)
        with traceable(model):
            program, original = to_onnx(model, args, options, optimize, skip_padding)
        with kernel_library([program], path, cuda_kernels) as kernels:
            if verify:
                # Against the graph as it was, so that the rewrite is verified too.
                traced = original or program.exported_program
                verify_program(torch.onnx.ONNXProgram(program.model, traced), kernels)
            save_model(functools.partial(program.save, **saving), path)
    return program


def _name_by_keys(options: dict[str, Any]) -> None:
    """Inputs that come by name need no entry for fixed sizes, and outputs get names too."""
    options["names_outputs"] = not options.get("output_names")
    if isinstance(shapes := options.get("dynamic_shapes"), Mapping):
        options["dynamic_shapes"] = dict.fromkeys(options["kwargs"]) | dict(shapes)


def _check_conversion(model: object, dtype: object) -> None:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"export: dtype is {dtype!r}, but needs to be a floating torch.dtype")
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"export: dtype converts a Module, but model is a {type(model).__name__}")


def _converted(model: Any, args: Any, kwargs: Any, dtype: torch.dtype) -> tuple[Any, Any, Any]:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(dtype, copy=True) if tensor.is_floating_point() else tensor

    args, kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs))
    return converted(model, new_dtypes(model, dtype)), args, kwargs
