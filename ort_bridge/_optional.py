"""Imports the packages that only some of ort_bridge needs."""

import importlib
from typing import Any


def require(package: str, user: str) -> Any:
    """The module `package`, or an ImportError that says how to get it for `user`."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        distribution = "onnxruntime-gpu" if package == "onnxruntime" else package
        raise ImportError(
            f"{user} needs {package}, which is not installed. Install it with "
            f"`pip install {distribution}`."
        ) from error
