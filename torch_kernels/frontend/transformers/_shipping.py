"""The command `export`, for either bridge."""

import argparse
import gc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_kernels.frontend.transformers._checking import decoder_check, outputs_check
from torch_kernels.frontend.transformers._export import keeps_cache
from torch_kernels.frontend.transformers._hub import load, make_inputs
from torch_kernels.frontend.weights._quantize import quantize_weights
from torch_kernels_common.command import Refused, step
from torch_kernels_common.files import drafting
from torch_kernels_common.generation.interface import Runtime

# From a model, its inputs by name and its processor, to files in a folder. A decoder has no inputs.
Write = Callable[[Any, Mapping[str, Any], Any, Path], None]
# From that folder to the model's runtime, and then any encoder's.
Open = Callable[[Path], list[Runtime]]


def ship(options: argparse.Namespace, write: Write, open_written: Open) -> str:
    """The folder gets nothing unless the check passes."""
    with drafting(options.folder) as folder:
        with step(f"Loading {options.model_id}"):
            model = load(options.model_id, options.dtype and getattr(torch, options.dtype))
            processor = _processor_of(options.model_id)
        if options.weights:
            with step(f"Quantising its weights to {options.weights}"):
                quantize_weights(model, options.weights)
        is_decoder = keeps_cache(model, {})
        with step("Exporting"):
            write(model, {} if is_decoder else make_inputs(model, 2, 8), processor, folder)
            for each in processor, model.config:
                each.save_pretrained(folder)
        with step("Checking its outputs against PyTorch's"):
            check = (
                decoder_check(model)
                if is_decoder
                else outputs_check(model, make_inputs(model, 3, 11))
            )
            del model  # The runtime is about to hold the weights.
            gc.collect()
            comparisons = check(*open_written(folder))
        if wrong := [each for each in comparisons if not each.is_close]:
            advice = " Try another --dtype." * (not np.isfinite(wrong[0].error))
            raise Refused(f"the export is not the model. Its {wrong[0]}.{advice}")
    return "\n".join([*map(str, comparisons), f"Wrote {options.folder}"])


def dynamic_axes(inputs: Mapping[str, Any], batch: Any, length: Any) -> dict[str, dict[int, Any]]:
    """Text has a length, and images a fixed size."""
    return {
        name: {0: batch} | ({} if each.is_floating_point() else {1: length})
        for name, each in inputs.items()
    }


def _processor_of(model_id: str) -> Any:
    import transformers

    loader: Any = transformers.AutoProcessor
    try:
        return loader.from_pretrained(model_id, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise Refused(f"cannot load the tokenizer of {model_id!r}: {error}") from error
