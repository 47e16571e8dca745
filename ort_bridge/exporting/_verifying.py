"""`verify=True`: the finished model in ONNX Runtime, against PyTorch."""

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.onnx.verification import verify_onnx_program

from ort_bridge._generate import SessionRuntime
from ort_bridge._session import open_session
from torch_kernels.frontend.transformers._checking import decoder_check

# What torch.onnx.export's own verification accepts.
_VERIFIED_ABSOLUTE_ERROR = 1e-4
_VERIFIED_RELATIVE_ERROR = 1e-1


def verify_program(program: torch.onnx.ONNXProgram, kernels: Sequence[Path]) -> None:
    if kernels:
        program.initialize_inference_session(lambda model: open_session(model, "cpu", {}, kernels))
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


def verify_decoder(
    model: Any,
    decoder: torch.onnx.ONNXProgram,
    encoder: torch.onnx.ONNXProgram | None,
    kernels: Sequence[Path],
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sessions = []
        for index, program in enumerate(filter(None, (decoder, encoder))):
            program.save(path := Path(folder, f"{index}.onnx"))
            sessions.append(open_session(path, "cpu", {}, kernels))
        (comparison,) = decoder_check(model)(*map(SessionRuntime, sessions))
    if not comparison.is_close:
        warnings.warn(f"ONNX Runtime's {comparison}", stacklevel=3)
