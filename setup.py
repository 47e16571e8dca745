"""Metadata is in pyproject.toml, and the native build in build_support/."""

import sys

from setuptools import Extension, setup

if sys.platform == "win32":
    sys.exit("torch_kernels builds on Linux and macOS. On Windows, use WSL 2.")

from build_support.command import NinjaBuild

setup(
    # ninja knows the sources; declaring the module makes setuptools build a platform wheel.
    ext_modules=[Extension("torch_kernels.dlpack", sources=[])],
    cmdclass={"build_ext": NinjaBuild},
)
