"""A CUDA graph has fixed sizes, so in one a file cannot leave out its padding."""

import mmap
from pathlib import Path
from typing import Any

from ort_bridge._format import COUNTING_NODE
from ort_bridge._optional import require

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def with_every_token(model: str | bytes, session_options: Any) -> str | bytes:
    """The model itself unless it counts its tokens. The results are the same."""
    if not _counts_tokens(model):
        return model
    onnx = require("onnx", "A CUDA graph of a model that skips padding")
    if isinstance(model, bytes):
        loaded = onnx.load_from_string(model)
    else:
        loaded = onnx.load(model, "protobuf", load_external_data=False)
        session_options.add_session_config_entry(_WEIGHTS_FOLDER, str(Path(model).parent))
    for node in loaded.graph.node:
        if node.op_type == "Slice" and node.name.startswith(COUNTING_NODE):
            node.op_type = "Identity"
            del node.input[1:]
    return bytes(loaded.SerializeToString())


def _counts_tokens(model: str | bytes) -> bool:
    """Without parsing it, for which a server need not have the package."""
    if isinstance(model, bytes):
        return COUNTING_NODE.encode() in model
    if Path(model).stat().st_size == 0:
        return False
    with Path(model).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data.find(COUNTING_NODE.encode()) >= 0
