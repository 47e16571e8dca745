"""Saved models and kernels. Imports no torch.

A file is a shared library from TVM, which holds the code and the weights, followed by bytes that
the dynamic loader ignores: metadata as JSON, then `_FOOTER`. Those are read first, because loading
a damaged library can crash the process.
"""

import dataclasses
import hashlib
import json
import os
import struct
import tempfile
from pathlib import Path
from typing import Any

import tvm

from tvm_bridge.runtime._machine import Machine
from tvm_bridge.runtime._model import Model
from tvm_bridge.runtime._targets import exact_cuda_math

# From version 2 on, a model may call `_checks`.
FORMAT_VERSION = 2
# Of the metadata and the calling convention of a kernel that was written as Python loops.
KERNEL_FORMAT_VERSION = 2

_MAGIC = b"TKTVMLIB"
_OBJECT_HEADERS = 2**14

# The SHA-256 of all before it, the metadata's length, the version and `_MAGIC`. Every version of
# the format must end with the last two.
_FOOTER = struct.Struct("<32sQI8s")


class CompiledModel(Model):
    """A `Model` that can be saved."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one library for `load`. `path` keeps its old content if that fails."""
        metadata = {"signature": dataclasses.asdict(self.signature)}
        write_library(self._module, self._machine, metadata, Path(path))


def write_library(module: Any, machine: Machine, metadata: dict[str, Any], path: Path) -> None:
    """`metadata` starts with the key "signature". `path` keeps its old content if this fails."""
    from torch_kernels._files import errors_naming, write_file  # Loading needs no such package.

    metadata = metadata | {"machine": dataclasses.asdict(machine), "tvm_version": tvm.__version__}
    text = json.dumps(metadata).encode()
    with errors_naming(path):
        body = _link(module) + text
    footer = _FOOTER.pack(hashlib.sha256(body).digest(), len(text), FORMAT_VERSION, _MAGIC)
    write_file(path, body + footer)


def open_library(path: Path) -> tuple[Any, Machine, dict[str, Any]]:
    """The module, the machine and the metadata that `write_library` was given."""
    library, metadata = _read(path)
    _check_version(path, metadata.get("kernel_format_version", 1), KERNEL_FORMAT_VERSION)
    machine = Machine(**metadata["machine"])
    machine.check()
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
    return module, machine, metadata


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


def _read(path: Path) -> tuple[memoryview, dict[str, Any]]:
    """The library and the metadata."""
    content = memoryview(path.read_bytes())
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
