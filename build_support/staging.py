"""Gives the files of build requirements a path that outlives pip's build environment.

pip installs build requirements under a new temporary directory each time. Were those paths on
the compiler's command line, ninja would rebuild everything on every `pip install`.
"""

import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

STAGING_DIR = Path("build/third_party")


def stage(distributions: Sequence[str], subdirectory: str, into: str = "", label: str = "") -> Path:
    """Copies what `distributions` installed under `subdirectory`, once per set of versions.

    The files lie in the folder `into` of the directory returned, which is named after `label`
    or the first distribution.
    """
    installed = [_find_distribution(name) for name in distributions]
    versions = "-".join(distribution.version for distribution in installed)
    staged = STAGING_DIR / f"{label or distributions[0]}-{versions}"
    if staged.exists():
        return staged

    # Renamed when complete, so that an interrupted copy is never taken for a whole one.
    partial = staged.with_name(f"{staged.name}.partial")
    for name, distribution in zip(distributions, installed, strict=True):
        files = [file for file in distribution.files or () if file.is_relative_to(subdirectory)]
        if not files:
            raise RuntimeError(f"{name} {distribution.version} has no files in {subdirectory}")
        for file in files:
            copy = partial / into / file.relative_to(subdirectory)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file.locate(), copy)
    return partial.rename(staged)


def _find_distribution(name: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise RuntimeError(
            f"the build needs the package {name}. `pip install .` fetches it; without build "
            "isolation, install the build requirements listed in docs/install.md first"
        ) from None
