"""Saves a model and its external data, so that a graph never meets another export's weights.

No rename replaces two files. So the model is first saved with data under a name of its own, and
one rename, of the graph, replaces the old pair. The usual name is then free for the new data.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from torch_kernels_common.files import (
    check_writable,
    commit,
    copy_access,
    errors_naming,
    write_file,
)

# Writes a graph to the path, and any external data to `<path>.data`.
Save = Callable[[Path], None]


def save_model(save: Save, path: Path) -> None:
    target = Path(os.path.realpath(path))
    has_folder = (path.is_file() or not path.exists()) and os.access(target.parent, os.W_OK)
    with _drafts_in(target.parent if has_folder else None) as drafts:
        draft = drafts / target.name
        with errors_naming(path):
            save(draft)
        if not _data_of(draft).exists():
            write_file(path, draft.read_bytes())
            return
        check_writable(_data_of(target))
        with errors_naming(path):
            if not has_folder:
                raise OSError(errno.EINVAL, "external data needs a file in a writable folder")
            with _locked(target.parent):
                _replace_pair(save, draft, target, path.parent.resolve() / path.name)


def _replace_pair(save: Save, draft: Path, target: Path, link: Path) -> None:
    earlier = _data_with_unique_names(target)
    unique = draft.with_stem(f"{draft.stem}.export-{uuid.uuid4().hex[:12]}")
    if link.parent != target.parent:
        # A reader looks beside the path that it was given, and follows no link to data. Under the
        # usual name, one of two copies could be left behind by a later export.
        save(unique)
        name = _data_of(unique).name
        with _drafts_in(link.parent) as drafts:
            shutil.copyfile(_data_of(unique), drafts / name)
            _put(drafts / name, link.with_name(name), _data_of(target), target)
        _put_pair(unique, target)
        earlier += [link.with_name(each.name) for each in earlier]
        earlier += map(_data_of, (target, link))
    else:
        if target.exists():
            save(unique)
            _put_pair(unique, target)
            earlier.append(target.with_name(_data_of(unique).name))
        _put_pair(draft, target)
    for each in earlier:
        each.unlink(missing_ok=True)


def _put_pair(draft: Path, target: Path) -> None:
    _put(_data_of(draft), target.with_name(_data_of(draft).name), _data_of(target), target)
    _put(draft, target, target)


def _put(draft: Path, target: Path, *models: Path) -> None:
    """It gets the permissions of the first of `models` that exists."""
    if model := next(filter(Path.exists, models), None):
        shutil.copymode(model, draft)
        with contextlib.suppress(PermissionError):  # Only root can give a file away.
            copy_access(model, draft)
    commit(draft, target)


def _data_of(graph: Path) -> Path:
    return graph.with_name(f"{graph.name}.data")


def _data_with_unique_names(graph: Path) -> list[Path]:
    pattern = rf"{re.escape(graph.stem)}\.export-[0-9a-f]{{12}}{re.escape(graph.suffix)}\.data"
    return [each for each in graph.parent.iterdir() if re.fullmatch(pattern, each.name)]


@contextlib.contextmanager
def _drafts_in(folder: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=folder) as drafts:
        yield Path(drafts)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps two exports from mixing their renames."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
