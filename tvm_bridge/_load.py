"""Opens a saved file of either kind. Imports no torch."""

import os
from pathlib import Path
from typing import Any

from tvm_bridge.loops._compiled import SavedKernel
from tvm_bridge.runtime._saved import as_model, open_library


def load(path: str | os.PathLike[str]) -> Any:
    """The model or the kernel that `save(path)` wrote. It needs neither torch nor tuning.

    The file is machine code, so load only what you trust.

    Raises:
        ValueError: The file is not a saved model, is damaged, or has a newer format.
        RuntimeError: This machine cannot run it.
    """
    saved = open_library(Path(path))
    if "kernel_format_version" in saved.metadata:
        return SavedKernel(saved.module, saved.machine, saved.metadata)
    return as_model(saved, Path(path))
