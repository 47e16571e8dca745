"""Packages that may be missing."""

import importlib.util


def require(package: str, purpose: str) -> None:
    """Raises an ImportError that says what to install, unless `package` is there."""
    if importlib.util.find_spec(package) is None:
        extra = "" if package == "torch" else ", or with the extra `torch_kernels[bench]`"
        raise ImportError(
            f"{purpose} needs {package}, which is not installed. "
            f"Install it with `pip install {package}`{extra}.",
            name=package,
        )
