"""The `build_ext` command: runs ninja, and puts the products in the package."""

import fcntl
import filecmp
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from build_support import cuda, machine
from build_support.ninja_file import NinjaFile
from build_support.stub import write_stub
from build_support.targets import CORE, Targets

PACKAGE = "torch_kernels"
NATIVE_DIR = Path("build/native")

_CCACHE_DEFAULTS = {
    # Hash the sources: the preprocessor's output shows only one of nvcc's several passes.
    "CCACHE_DEPEND": "1",
    # nvcc may be a wrapper script, whose size and date say nothing of the compiler.
    "CCACHE_COMPILERCHECK": "%compiler% --version",
}


class NinjaBuild(build_ext):
    def run(self) -> None:
        # The checkout always gets the products, because Python started there imports its
        # package and not the installed one.
        packages = [Path(PACKAGE)]
        if not self.inplace:
            packages.append(Path(self.build_lib, PACKAGE))
        with _build_lock():
            for name, product in _build().items():
                for package in packages:
                    replace_atomically(product, package / name)


def replace_atomically(source: Path, destination: Path) -> None:
    """Writing over a library in place would crash the processes that have it loaded."""
    if destination.exists() and filecmp.cmp(source, destination, shallow=False):
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(f".partial.{destination.name}")
    shutil.copy(source, partial)
    partial.replace(destination)


def _build() -> dict[Path, Path]:
    toolkit = cuda.find_toolkit() if cuda.wanted() else None
    if toolkit:
        print(f"{PACKAGE}: building for CUDA {toolkit.version} with {toolkit.nvcc}", flush=True)
    else:
        print(f"{PACKAGE}: building for the CPU alone; FORCE_CUDA=1 adds the kernels", flush=True)

    build_dir = NATIVE_DIR / (f"cuda-{toolkit.version}" if toolkit else "cpu")
    build_dir.mkdir(exist_ok=True)
    ninja_file = NinjaFile(build_dir, toolkit.nvcc if toolkit else None)
    products = Targets(ninja_file, toolkit).declare()

    command = [_find_ninja(), "-f", str(ninja_file.write()), "-j", str(machine.job_count())]
    if subprocess.run(command, env=_CCACHE_DEFAULTS | dict(os.environ), check=False).returncode:
        raise CompileError("the native build failed; the compiler's messages are above")
    stub = write_stub(products[Path("lib", CORE)], build_dir / "dlpack.pyi")
    return products | {Path(stub.name): stub}


def _find_ninja() -> str:
    """The wheel's before the system's: a ninja of another version discards the build log."""
    for distribution in metadata.distributions(name="ninja"):
        for file in distribution.files or ():
            if file.match("bin/ninja"):
                return str(file.locate())
    if on_path := shutil.which("ninja"):
        return on_path
    raise CompileError("the build needs ninja: pip install ninja")


@contextmanager
def _build_lock() -> Iterator[None]:
    """Two ninjas in one directory would corrupt its dependency log."""
    NATIVE_DIR.mkdir(parents=True, exist_ok=True)
    with (NATIVE_DIR / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
