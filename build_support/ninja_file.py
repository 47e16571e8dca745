"""Writes a build.ninja of compile and link steps."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from build_support import machine

# ptxas reports registers and spills on stderr. That is kept beside the object, and only the
# lines that need attention are shown.
_RULES = r"""
rule cxx
  command = $cxx $flags -MD -MF $out.d -c $in -o $out
  description = CXX $in
  depfile = $out.d
  deps = gcc

rule nvcc
  command = $nvcc $flags -Xptxas -v -MD -MF $out.d -c $in -o $out 2> $out.ptxas; status=$$?; $
    awk '/Performance Loss/ || !/^ptxas info|bytes stack frame/' $out.ptxas; exit $$status
  description = NVCC $in
  depfile = $out.d
  deps = gcc
  pool = nvcc_memory

rule link
  command = $linker -shared $in $flags -o $out
  description = LINK $out
"""


class NinjaFile:
    """Paths are relative to the checkout, so that ccache is shared between checkouts."""

    def __init__(self, build_dir: Path, nvcc: Path | None) -> None:
        self.build_dir = build_dir
        cxx = shlex.split(os.environ.get("CXX") or "c++")
        if shutil.which(cxx[0]) is None:
            raise RuntimeError(f"the build needs a C++17 compiler: install {cxx[0]}, or set CXX")
        cache = ["ccache"] if shutil.which("ccache") and "ccache" not in cxx[0] else []
        host_compiler = ["-ccbin", cxx[-1]] if os.environ.get("CXX") else []
        self._lines = [
            f"builddir = {build_dir}",
            f"cxx = {_words([*cache, *cxx])}",
            f"nvcc = {_words([*cache, str(nvcc or 'nvcc'), *host_compiler])}",
            f"linker = {_words(cxx)}",
            "pool nvcc_memory",
            f"  depth = {machine.cuda_job_count() if nvcc else 1}",
            _RULES,
        ]

    def compile(self, source: Path, flags: Sequence[str], variant: str = "") -> Path:
        """Adds a step and returns its object. Each `variant` of a source has its own."""
        output = self.build_dir / variant / f"{source}.o"
        if source.suffix == ".cu":
            self._add(f"{output} | {output}.ptxas", "nvcc", [source], flags)
        else:
            self._add(str(output), "cxx", [source], flags)
        return output

    def link(self, name: str, inputs: Sequence[Path], flags: Sequence[str]) -> Path:
        output = self.build_dir / name
        self._add(str(output), "link", inputs, flags)
        return output

    def write(self) -> Path:
        path = self.build_dir / "build.ninja"
        path.write_text("\n".join(self._lines) + "\n")
        return path

    def _add(self, outputs: str, rule: str, inputs: Sequence[Path], flags: Sequence[str]) -> None:
        self._lines += [
            f"build {outputs}: {rule} {' '.join(map(str, inputs))}",
            f"  flags = {_words(flags)}",
        ]


def _words(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")
