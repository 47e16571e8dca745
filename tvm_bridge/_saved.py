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
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import tvm

from tvm_bridge._machine import Machine
from tvm_bridge._model import Model
from tvm_bridge._signature import Signature
from tvm_bridge._targets import exact_cuda_math

FORMAT_VERSION = 1
# Of the metadata and the calling convention of a kernel that was written as Python loops.
KERNEL_FORMAT_VERSION = 1

_MAGIC = b"TKTVMLIB"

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
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: its folder does not exist")
    metadata = metadata | {"machine": dataclasses.asdict(machine), "tvm_version": tvm.__version__}
    # Beside the destination, as a rename is atomic only within one file system.
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft = Path(folder, "model.so")
        module.export_library(str(draft))
        _append_metadata(draft, metadata)
        draft.replace(path)


def load(path: str | os.PathLike[str]) -> Any:
    """The `Model` or the kernel that `save(path)` wrote. It needs neither torch nor tuning.

    The file is machine code, so load only what you trust.

    Raises:
        ValueError: The file is not a saved model, is damaged, or has a newer format.
        RuntimeError: This machine cannot run it.
    """
    module, machine, metadata = open_library(Path(path))
    if "kernel_format_version" in metadata:
        from tvm_bridge.loops._compiled import SavedKernel

        return SavedKernel(module, machine, metadata)
    return Model(module, Signature.from_json(metadata["signature"]), machine)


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
            with exact_cuda_math() if "kernel_format_version" in metadata else nullcontext():
                module = tvm.runtime.load_module(str(copy))
        except RuntimeError as error:
            raise RuntimeError(
                f"TVM {tvm.__version__} cannot load {path}, which TVM {metadata['tvm_version']} "
                f"compiled: {error}"
            ) from error
    return module, machine, metadata


def _append_metadata(path: Path, metadata: dict[str, Any]) -> None:
    text = json.dumps(metadata).encode()
    digest = hashlib.sha256(path.read_bytes())
    digest.update(text)
    with path.open("ab") as file:
        file.write(text + _FOOTER.pack(digest.digest(), len(text), FORMAT_VERSION, _MAGIC))
        file.flush()
        os.fsync(file.fileno())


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
