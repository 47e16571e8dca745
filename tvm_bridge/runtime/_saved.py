"""Saved models and kernels. Imports no torch.

A file is a shared library from TVM, followed by bytes that the dynamic loader ignores: attachments,
metadata as JSON, and `_FOOTER`. Those are read first, because loading a damaged library can crash
the process. The library holds the code and the weights, but a language model's weights are
attachments, and so is the whole file of its encoder.
"""

import ctypes
import dataclasses
import functools
import hashlib
import itertools
import json
import math
import mmap
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tvm

from torch_kernels_common.files import write_file
from tvm_bridge.runtime._decoder import Decoder
from tvm_bridge.runtime._library import load_library
from tvm_bridge.runtime._machine import Machine
from tvm_bridge.runtime._model import Model, Weight
from tvm_bridge.runtime._signature import Signature
from tvm_bridge.runtime._targets import exact_cuda_math

# From version 2 on, a model may call `_checks`. From 3 on, a file may have attachments.
FORMAT_VERSION = 3
# Of the metadata and the calling convention of a kernel that was written as Python loops. From
# version 3 on, its metadata may hold code for OpenCL or ROCm.
KERNEL_FORMAT_VERSION = 5

_MAGIC = b"TKTVMLIB"
_OBJECT_HEADERS = 2**14

# The SHA-256 of all before it, the metadata's length, the version and `_MAGIC`. Every version of
# the format must end with the last two.
_FOOTER = struct.Struct("<32sQI8s")


Pieces = Iterable[bytes | memoryview]


class Saved(NamedTuple):
    """What `write_library` was given."""

    module: Any
    machine: Machine
    metadata: dict[str, Any]
    attachments: list[memoryview]


class CompiledModel(Model):
    """A `Model` that can be saved."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one library for `load`. `path` keeps its old content if that fails."""
        write_file(path, _pieces_of(self, {}))


class CompiledDecoder(Decoder):
    """A `Decoder` that can be saved."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one library for `load`. `path` keeps its old content if that fails."""
        encoders = [] if self.encoder is None else [_pieces_of(self.encoder, {})]
        write_file(path, _pieces_of(self._step, {"generation": self._settings}, *encoders))


def as_model(saved: Saved, path: Path) -> Any:
    """The `Model` or the `Decoder`."""
    module, machine, metadata, attachments = saved
    weights = [
        Weight(shape, dtype, functools.partial(_tensor_of, shape, dtype, stored)).loaded()
        for (shape, dtype), stored in zip(metadata.get("weights", ()), attachments, strict=False)
    ]
    model = Model(module, Signature.from_json(metadata["signature"]), machine, weights=weights)
    if "generation" not in metadata:
        return model
    encoders = (as_model(_open(each, path), path) for each in attachments[len(weights) :])
    return Decoder(model, metadata["generation"], next(encoders, None))


def write_library(module: Any, machine: Machine, metadata: dict[str, Any], path: Path) -> None:
    """`metadata` starts with the key "signature". `path` keeps its old content if this fails."""
    write_file(path, _pieces(module, machine, metadata, ()))


def open_library(path: Path) -> Saved:
    with path.open("rb") as file:
        # Neither an empty file nor a pipe can be mapped.
        has_size = os.fstat(file.fileno()).st_size > 0
        content = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if has_size else file.read()
    return _open(memoryview(content), path)


def _memory_of(tensor: Any) -> memoryview:
    size = math.prod(tensor.shape) * tensor.dtype.itemsize
    memory: Any = (ctypes.c_char * size).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")


def _tensor_of(shape: list[int], dtype: str, stored: memoryview) -> Any:
    tensor = tvm.runtime.empty(shape, dtype)
    _memory_of(tensor)[:] = stored
    return tensor


def _pieces_of(model: Model, facts: dict[str, Any], *more: Pieces) -> Pieces:
    """The weights are read one at a time."""
    weights = [[list(each.shape), each.dtype] for each in model._weights]
    metadata = {"signature": dataclasses.asdict(model.signature), **facts, "weights": weights}
    stored = ([_memory_of(each.load())] for each in model._weights)
    return _pieces(model._module, model._machine, metadata, itertools.chain(stored, more))


def _pieces(
    module: Any, machine: Machine, metadata: dict[str, Any], attachments: Iterable[Pieces]
) -> Iterator[bytes | memoryview]:
    checksum, sizes = hashlib.sha256(), []
    for part in itertools.chain([[_link(module)]], attachments):
        sizes.append(0)
        for piece in part:
            sizes[-1] += len(piece)
            checksum.update(piece)
            yield piece
    built = {"machine": dataclasses.asdict(machine), "tvm_version": tvm.__version__}
    text = json.dumps(metadata | built | {"attachments": sizes[1:]}).encode()
    checksum.update(text)
    yield text + _FOOTER.pack(checksum.digest(), len(text), FORMAT_VERSION, _MAGIC)


def _open(content: memoryview, path: Path) -> Saved:
    body, metadata = _read(content, path)
    sizes = metadata.get("attachments", [])
    ends = itertools.accumulate([0, len(body) - sum(sizes), *sizes])
    library, *attachments = (body[start:end] for start, end in itertools.pairwise(ends))
    _check_version(path, metadata.get("kernel_format_version", 1), KERNEL_FORMAT_VERSION)
    machine = Machine(*(metadata["machine"][each.name] for each in dataclasses.fields(Machine)))
    machine.check()
    if machine.gpu is not None:
        load_library()  # It lends the module workspaces that a CUDA graph can own.
    # From a copy: the dynamic loader answers a path that it has seen with the old library.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "model.so")
        copy.write_bytes(library)
        try:
            # CUDA code that was saved without a GPU is compiled now.
            with exact_cuda_math():
                module = tvm.runtime.load_module(str(copy))
        except RuntimeError as error:
            raise RuntimeError(
                f"TVM {tvm.__version__} cannot load {path}, which TVM {metadata['tvm_version']} "
                f"compiled: {error}"
            ) from error
    return Saved(module, machine, metadata, attachments)


def _link(module: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "model.so")
        # LLVM ends the process if it cannot write an object file, so the room is tried first.
        with library.open("wb") as file:
            for size in _object_sizes(module):
                file.write(bytes(size))
        library.unlink()
        module.export_library(str(library), workspace_dir=folder)
        return library.read_bytes()


def _object_sizes(module: Any) -> list[int]:
    """Bounds for the code, and for the weights and GPU code that are packed beside it."""
    sizes = [len(each.inspect_source("s")) for each in module._collect_dso_modules()]
    if module.imports:
        sizes += tvm.get_global_func("runtime.ModulePackImportsToTensor")(module).shape
    return [*sizes, _OBJECT_HEADERS]


def _read(content: memoryview, path: Path) -> tuple[memoryview, dict[str, Any]]:
    """All before the metadata, and the metadata."""
    if len(content) < _FOOTER.size or content[-len(_MAGIC) :] != _MAGIC:
        raise ValueError(f"{path} is not a model that tvm_bridge saved, or its end was cut off")
    body = content[: -_FOOTER.size]
    digest, length, version, _ = _FOOTER.unpack(content[-_FOOTER.size :])
    _check_version(path, version, FORMAT_VERSION)
    if hashlib.sha256(body).digest() != digest or not _is_metadata(body, length):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    return body[:-length], json.loads(bytes(body[-length:]))


def _check_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"{path} has format version {version}, but this release reads up to {newest}. Upgrade "
            "torch_kernels."
        )


def _is_metadata(body: memoryview, length: int) -> bool:
    """The checksum does not cover the length."""
    return 0 < length < len(body) and bytes(body[-length:]).startswith(b'{"signature"')
