"""What onnxruntime-genai needs beside a decoder."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ort_bridge._library import library_path
from torch_kernels.frontend.transformers._export import Graphs
from torch_kernels_common import c_api
from torch_kernels_common.files import drafting
from torch_kernels_common.generation.interface import LOGITS, MASK, PAST, PRESENT, TOKENS, is_cache

# It loads no library from outside the model's folder.
_LIBRARIES = "lib"
# It allocates the cache for this many tokens, unless a call asks for another number.
_USUAL_LENGTH = 4096


@contextlib.contextmanager
def genai_files(graphs: Graphs, tokenizer: Any, model_path: Path) -> Iterator[None]:
    """Puts them beside the model, unless the block raises."""
    if graphs.encoder is not None:
        raise ValueError("export: tokenizer is given, but onnxruntime-genai runs no such encoder")
    with drafting(model_path.parent) as folder:
        tokenizer.save_pretrained(folder)
        (folder / _LIBRARIES).mkdir()
        for library in (library_path(), c_api.library_path("libtorch_kernels")):
            shutil.copy(library, folder / _LIBRARIES)
        config = _config(graphs, model_path.name, tokenizer.bos_token_id)
        (folder / "genai_config.json").write_text(json.dumps(config, indent=2) + "\n")
        yield


def _config(graphs: Graphs, file_name: str, bos_token_id: int | None) -> dict[str, Any]:
    def cache_names(prefix: str, key: str) -> dict[str, str]:
        return {f"{key}_{half}_names": f"{prefix}.%d.{half}" for half in ("key", "value")}

    settings = graphs.settings
    caches = [port for name, port in graphs.decoder.inputs.items() if is_cache(name)]
    length = settings.max_length or _USUAL_LENGTH
    # On the CPU a step would copy the whole buffer.
    shares_buffers = caches[0].dtype != torch.float32
    return {
        "model": {
            "type": "decoder",
            "vocab_size": settings.logits_size,
            "context_length": length,
            "bos_token_id": bos_token_id or 0,
            "pad_token_id": settings.pad_token_id,
            "eos_token_id": list(settings.eos_token_id) or [settings.pad_token_id],
            "decoder": {
                "filename": file_name,
                "session_options": {
                    "custom_ops_library": f"{_LIBRARIES}/{Path(library_path()).name}",
                    "provider_options": [],
                },
                "num_hidden_layers": len(caches) // 2,
                "num_key_value_heads": caches[0].shape[1],
                "head_size": caches[0].shape[3],
                "inputs": {TOKENS: TOKENS, MASK: MASK, **cache_names(PAST, "past")},
                "outputs": {LOGITS: LOGITS, **cache_names(PRESENT, "present")},
            },
        },
        "search": {
            "max_length": min(length, _USUAL_LENGTH),
            "past_present_share_buffer": shares_buffers,
        },
    }
