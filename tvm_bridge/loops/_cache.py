"""Compiled kernels on disk, in the format of saved libraries.

An entry appears whole or not at all, and is verified before it is loaded. So processes need no
lock: two that miss at once both compile, and either result serves.
"""

import functools
import hashlib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tvm

from tvm_bridge._machine import Machine
from tvm_bridge._saved import KERNEL_FORMAT_VERSION, open_library, write_library

VARIABLE = "TORCH_KERNELS_CACHE_DIR"


def cache_folder() -> Path:
    if not (root := os.environ.get(VARIABLE)):
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        root = str(Path(base, "torch_kernels"))
    return Path(root, f"python_kernels_v{KERNEL_FORMAT_VERSION}")


@functools.cache
def _compiler_digest() -> str:
    """Any change to this package may change the code that it generates."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def key_for(parts: Iterable[object]) -> str:
    text = "\0".join(map(str, (_compiler_digest(), tvm.__version__, *parts)))
    return hashlib.sha256(text.encode()).hexdigest()[:40]


def read(key: str) -> tuple[Any, dict[str, Any]] | None:
    """The module, and what was stored with it."""
    path = cache_folder() / f"{key}.so"
    try:
        module, _, metadata = open_library(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RuntimeError) as error:
        warnings.warn(f"A cached kernel is compiled again: {error}", stacklevel=2)
        return None
    return module, metadata["signature"]


def write(key: str, module: Any, machine: Machine, facts: dict[str, Any]) -> None:
    """Only warns if it fails, as the kernel can run all the same."""
    folder = cache_folder()
    try:
        # Entries are machine code, so no other user may add one.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_library(module, machine, {"signature": facts}, folder / f"{key}.so")
    except (OSError, ValueError, RuntimeError) as error:
        warnings.warn(
            f"A kernel cannot be cached in {folder}, which needs a C++ compiler and the right to "
            f"write there. {VARIABLE} names another folder. The error: {error}",
            stacklevel=2,
        )
