"""Writes files. Imports only the standard library.

A path is treated as `open` would treat it, but a write that fails leaves the old file. So does a
kill, wherever a rename can replace the file.
"""

import contextlib
import errno
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

StrPath = str | os.PathLike[str]


def write_file(path: StrPath, content: str | bytes | Iterable[bytes | memoryview]) -> None:
    if isinstance(content, str | bytes):
        content = [content.encode() if isinstance(content, str) else content]
    with errors_naming(path), _draft_of(path) as draft:
        if draft is None and Path(path).is_file():
            _overwrite(Path(path), b"".join(content))
            return
        with (draft or Path(path)).open("wb") as file:
            file.writelines(content)
        if draft:
            commit(draft, Path(os.path.realpath(path)))


def check_writable(path: StrPath) -> None:
    """Raises now the OSError that writing would raise after a long run."""
    with errors_naming(path), _draft_of(path):
        pass


@contextlib.contextmanager
def drafting(folder: StrPath) -> Iterator[Path]:
    """An empty folder, whose files move into `folder` unless the block raises."""
    target, is_new = Path(folder), not Path(folder).exists()
    with errors_naming(folder):
        target.mkdir(parents=True, exist_ok=True)
        drafts = Path(tempfile.mkdtemp(prefix=".", suffix=".partial", dir=target))
    try:
        yield drafts
        with errors_naming(folder):
            for draft in sorted(drafts.rglob("*")):
                final = target / draft.relative_to(drafts)
                final.mkdir(exist_ok=True) if draft.is_dir() else commit(draft, final)
    finally:
        shutil.rmtree(drafts)
        if is_new and not any(target.iterdir()):
            target.rmdir()


def without_folders(message: str) -> str:
    """For an error that is stored: each absolute path in it is cut down to the file's name."""
    return re.sub(
        r"""(?<=["'])/[^"'\n]*/|(?<![/*])(?:(?<!\w)|(?<=-[IL]))/(?:[^\s/]+/)+""", "", message
    )


def commit(draft: Path, target: Path) -> None:
    """Renames it once its content is on the disk."""
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    draft.replace(target)


def copy_access(old: Path, new: Path) -> None:
    """The owner, the mode and the access control list."""
    owner = old.stat()
    os.chown(new, owner.st_uid, owner.st_gid)
    shutil.copystat(old, new)
    os.utime(new)


@contextlib.contextmanager
def errors_naming(path: StrPath) -> Iterator[None]:
    """Users know no draft's name."""
    try:
        yield
    except OSError as error:
        named = type(error)(f"cannot write {path}: {error.strerror or error}")
        named.errno = error.errno
        raise named from error


@contextlib.contextmanager
def _draft_of(path: StrPath) -> Iterator[Path | None]:
    """An empty file to rename over the one that `path` leads to, unless that must be kept."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{uuid.uuid4().hex}.partial"
    old = _status(Path(path))
    if old is None and not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "its folder does not exist")
    if old and (not stat.S_ISREG(old.st_mode) or old.st_nlink != 1):
        yield None  # A pipe, a device, or a file with other names.
        return
    with contextlib.ExitStack() as cleanup:
        try:
            draft.touch(0o600 if old else 0o666, exist_ok=False)
            cleanup.callback(draft.unlink, missing_ok=True)
            if old:
                copy_access(target, draft)
            # A file that is mounted on its own, as in a container, cannot be renamed over.
            can_rename = old is None or old.st_dev == draft.stat().st_dev
        except PermissionError:
            if old is None:
                raise
            can_rename = False  # The folder is read-only, or the file is another user's.
        yield draft if can_rename else None


def _status(path: Path) -> os.stat_result | None:
    """None for a new file. Raises for one that `open` would refuse."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "it is not a file")
    if not os.access(path, os.W_OK, effective_ids=True):
        raise PermissionError(errno.EACCES, "it is read-only")
    return status


def _overwrite(path: Path, data: bytes) -> None:
    """Puts back what it overwrote if it fails, which takes no new space."""
    with path.open("r+b", buffering=0) as file:
        old, written = file.read(), 0
        try:
            while written < len(data):
                written += os.pwrite(file.fileno(), memoryview(data)[written:], written)
            os.fsync(file.fileno())
        except BaseException:
            file.truncate(len(old))
            os.pwrite(file.fileno(), old[:written], 0)
            raise
        file.truncate(written)
