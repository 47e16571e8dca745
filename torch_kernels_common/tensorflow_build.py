"""Compiles the TensorFlow binding against the installed TensorFlow."""

import argparse
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from torch_kernels_common import c_api, command, files

COMMAND = "python -m torch_kernels.tensorflow"


def library_path() -> Path:
    """Where the build for this TensorFlow and this installation is, or will be."""
    if importlib.util.find_spec("tensorflow") is None:
        raise ImportError(
            "TensorFlow is not installed. Install torch_kernels with its [tensorflow] extra."
        )
    import tensorflow as tf

    digest = hashlib.sha256(repr([tf.__version__, tf.__git_version__, _arguments()]).encode())
    for source in sorted(_core().parent.glob("src/*/*/*")):
        digest.update(source.read_bytes())
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache = Path(os.environ.get("TORCH_KERNELS_CACHE_DIR") or Path(base, "torch_kernels"))
    return cache.absolute() / "tensorflow" / f"binding-{digest.hexdigest()[:16]}.so"


def build() -> Path:
    library = library_path()
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise command.Refused(f"it needs a C++17 compiler: install {compiler[0]}, or set CXX")
    with command.step("Compile the binding"), files.drafting(library.parent) as draft:
        words = [*compiler, *_arguments(), "-o", str(draft / library.name)]
        if subprocess.run(words, check=False).returncode != 0:
            raise command.Refused("the compiler failed; its messages are above")
    return library


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=COMMAND, description=f"{__doc__} Prints its path.")
    parser.set_defaults(action=lambda _: build())
    return command.run(parser, argv)


def _core() -> Path:
    return c_api.library_path("libtorch_kernels")


def _arguments() -> list[str]:
    import tensorflow as tf

    core = _core()
    sources = core.parent / "src"
    return [
        # NDEBUG as in TensorFlow's own build: it changes the layout of Abseil's types.
        *("-shared", "-fPIC", "-O2", "-DNDEBUG", "-fvisibility=hidden"),
        *(f"-I{sources}", f"-I{core.parents[1] / 'include'}"),
        *("-isystem", tf.sysconfig.get_include(), *tf.sysconfig.get_compile_flags()),
        str(sources / "bindings/tensorflow/binding.cpp"),
        *(str(core), f"-Wl,-rpath,{core.parent}", *tf.sysconfig.get_link_flags()),
    ]
