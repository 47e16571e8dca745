"""A CUDA graph has fixed sizes, so in one a file cannot leave out its padding."""

from pathlib import Path
from typing import Any

from ort_bridge._format import COUNTING_NODE, contains
from ort_bridge._optional import require

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def with_every_token(model: str | bytes, session_options: Any) -> str | bytes:
    """The model itself unless it counts its tokens. The results are the same."""
    if not contains(model, COUNTING_NODE.encode()):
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
