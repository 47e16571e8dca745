"""Opens a file that anyone may have written."""

import os
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError


def read_model(path: Path) -> tuple[ir.Model, set[Path]]:
    """The model, and all the files that it is made of."""
    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
        if not proto.HasField("graph") or not proto.opset_import:
            raise DecodeError("it has no graph, or names no operator set")
        model = ir.serde.deserialize_model(proto)
    except (DecodeError, ir.serde.SerdeError) as error:
        raise ValueError(f"{path} is damaged, or is not an ONNX file: {error}") from error
    tensors = [x.const_value for graph in model.graphs() for x in graph.initializers.values()]
    graphs: list[Any] = [model.graph, *model.functions.values()]
    for graph in graphs:
        for node in ir.traversal.RecursiveGraphIterator(graph):
            tensors += [each.value for each in node.attributes.values()]
    external = (each for each in tensors if isinstance(each, ir.ExternalTensor))
    return model, {path.resolve(), *(_locate(each, path) for each in external)}


def _locate(tensor: Any, path: Path) -> Path:
    """In a hub's cache, the file and its data are links into one other folder."""
    name = Path(os.path.normpath(tensor.location))
    data, subject = (path.parent / name).resolve(), f"{path} keeps {tensor.name!r} in {str(name)!r}"
    folders = path.parent.resolve(), path.resolve().parent
    if name.is_absolute() or ".." in name.parts or not any(map(data.is_relative_to, folders)):
        raise ValueError(f"{subject}, which lies outside its folder")
    if not data.is_file():
        raise FileNotFoundError(f"{subject}, which is missing")
    if (tensor.offset or 0) + tensor.nbytes > data.stat().st_size:
        raise ValueError(f"{subject}, which is cut short")
    tensor.base_dir, tensor._location = data.parent, data.name
    return data
