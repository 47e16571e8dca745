"""The library of a model's own kernels, on the serving side.

Their nodes are in a domain that has a digest of the library's code, so no other library serves
them. It also has the library's name, which is only ever shown: no path is taken from a model.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ort_bridge._format import DOMAIN
from torch_kernels_common.files import StrPath

Libraries = StrPath | Sequence[StrPath]

# So that stock ONNX Runtime's error, which quotes the domain, says what to do.
_PREFIX = f"{DOMAIN}.register."
_UNREGISTERED = re.compile(rf"{re.escape(_PREFIX)}([\w.-]+)\.[0-9a-f]+:\S+ is not a registered")

# The files that this process has seen under each path, as devices and inodes.
_FILES: dict[Path, list[tuple[int, int]]] = {}


def domain_for(library: Path, digest: str) -> str:
    return f"{_PREFIX}{re.sub(r'[^A-Za-z0-9_.-]', '_', library.name)}.{digest}"


def register_kernels(session_options: Any, kernels: Libraries) -> None:
    for path in _paths(kernels):
        if not path.is_file():
            raise FileNotFoundError(f"there is no library of kernels at {path}")
        session_options.register_custom_ops_library(_spelling(path.resolve()))


@contextlib.contextmanager
def explaining_missing_kernels(kernels: Libraries) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's have no other base.
        if (found := _UNREGISTERED.search(str(error))) is None:
            raise
        given = ", ".join(map(str, _paths(kernels)))
        advice = (
            f"{given} is from another export, or another model's"
            if given
            else "It is native code, so it is loaded only when named. If you trust it, pass its "
            "path: create_session(model, kernels=path)"
        )
        raise RuntimeError(
            f"the model has kernels of its own, which its export wrote to {found[1]}. {advice}."
        ) from error


def _paths(kernels: Libraries) -> list[Path]:
    return [Path(x) for x in ([kernels] if isinstance(kernels, str | os.PathLike) else kernels)]


def _spelling(path: Path) -> str:
    """One for each file that has had the path, as the loader never reads a known name again."""
    status, seen = path.stat(), _FILES.setdefault(path, [])
    if (file := (status.st_dev, status.st_ino)) not in seen:
        seen.append(file)
    return f"{path.parent}{'/.' * (seen.index(file) + 1)}/{path.name}"
