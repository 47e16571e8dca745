"""Saves a model and its external data so that a failure leaves the old files as they were."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from torch_kernels.benchmark._files import check_writable


def save_atomically(save: Callable[[Path], None], path: Path) -> None:
    """Calls `save` on a draft of `path`, and moves what it wrote into place."""
    # A link keeps pointing at the model. The data goes beside the link, where a reader looks.
    target = path.resolve()
    with _folder_beside(path) as drafts, _folder_beside(target) as landing:
        # Under its final name, since a model finds its data by name.
        save(drafts / path.name)
        model = Path(shutil.move(drafts / path.name, landing / "model"))
        if target.exists():
            shutil.copymode(target, model)
        with contextlib.ExitStack() as replacements:
            for data in list(drafts.iterdir()):
                replacements.enter_context(_replacing(path.with_name(data.name), data))
            model.replace(target)


@contextlib.contextmanager
def _folder_beside(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as folder:
        yield Path(folder)


@contextlib.contextmanager
def _replacing(path: Path, new: Path) -> Iterator[None]:
    """Moves `new` to `path`, and undoes that if the block fails."""
    check_writable(path)
    with _folder_beside(path) as folder:
        old = None
        if path.exists():
            shutil.copymode(path, new)
            old = path.replace(folder / "old")
        try:
            new.replace(path)
            yield
        except BaseException:
            if old is None:
                path.unlink(missing_ok=True)
            else:
                old.replace(path)
            raise
