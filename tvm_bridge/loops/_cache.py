"""Compiled kernels on disk, in the format of saved libraries.

An entry appears whole or not at all, and is verified before it is loaded. So processes need no
lock: two that miss at once both compile, and either result serves.
"""

import contextlib
import functools
import hashlib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tvm

from tvm_bridge.runtime._machine import Machine
from tvm_bridge.runtime._saved import open_library, write_library

VARIABLE = "TORCH_KERNELS_CACHE_DIR"

_MAX_ENTRIES = 1024
_MAX_ENTRIES_OF_A_KERNEL = 32


def cache_folder() -> Path:
    if not (root := os.environ.get(VARIABLE)):
        base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        root = str(Path(base, "torch_kernels"))
    return Path(root, "python_kernels_v1")


@functools.cache
def _compiler_digest() -> str:
    """Any change to this package may change the code that it generates."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def key_for(kernel: Iterable[object], code: Iterable[object]) -> str:
    """Entries of one `kernel`, such as those for the values of a global, share a prefix."""
    return f"{_digest(kernel)[:16]}-{_digest([_compiler_digest(), tvm.__version__, *code])[:40]}"


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()


def read(key: str) -> tuple[Any, dict[str, Any]] | None:
    """The module, and what was stored with it."""
    path = cache_folder() / f"{key}.so"
    try:
        module, _, metadata, _ = open_library(path)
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
        _keep_newest(folder.glob(f"{key.partition('-')[0]}-*.so"), _MAX_ENTRIES_OF_A_KERNEL)
        _keep_newest(folder.glob("*.so"), _MAX_ENTRIES)
    except (OSError, ValueError, RuntimeError) as error:
        warnings.warn(
            f"A kernel cannot be cached in {folder}, which needs a C++ compiler and the right to "
            f"write there. {VARIABLE} names another folder. The error: {error}",
            stacklevel=2,
        )


def _keep_newest(entries: Iterable[Path], count: int) -> None:
    times = {}
    for entry in entries:
        with contextlib.suppress(FileNotFoundError):  # Another process was quicker.
            times[entry] = entry.stat().st_mtime_ns
    for entry in sorted(times, key=times.__getitem__)[:-count]:
        entry.unlink(missing_ok=True)
