"""The native products: their sources, their flags and their place in the package."""

import sys
from collections.abc import Iterable
from pathlib import Path

from build_support.cuda import Toolkit
from build_support.ninja_file import NinjaFile
from build_support.staging import stage

CORE = "libtorch_kernels.so"
TORCH_BINDING = "libtorch_kernels_torch.so"

_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
_WARNINGS = ("-Wall", "-Wextra")
_HOPPER_CODE = ("-gencode=arch=compute_90a,code=sm_90a",)
_PORTABLE_CODE = (
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=sm_90",
    "-gencode=arch=compute_90,code=compute_90",  # PTX, which newer GPUs compile on first use
)
_MACOS = sys.platform == "darwin"


class Targets:
    def __init__(self, ninja: NinjaFile, toolkit: Toolkit | None) -> None:
        self._ninja = ninja
        self._toolkit = toolkit
        self._dlpack_include = stage(["apache-tvm-ffi"], "tvm_ffi/include/dlpack", "dlpack")
        self._common_flags = [
            *("-std=c++17", "-O3", "-DNDEBUG", f"-DTK_WITH_CUDA={int(toolkit is not None)}"),
            *("-Icsrc", "-Icsrc/include", *_system_includes([self._dlpack_include])),
        ]
        self._cxx_flags = [*self._common_flags, *_HOST_FLAGS, *_WARNINGS]

    def declare(self) -> dict[Path, Path]:
        """Adds every step. Maps each product's path in the package to the file that it is."""
        core = self._core()
        return {
            Path("lib", CORE): core,
            Path("lib", TORCH_BINDING): self._torch_binding(core),
            Path("include/torch_kernels/c_api.h"): Path("csrc/include/torch_kernels/c_api.h"),
            Path("include/dlpack/dlpack.h"): self._dlpack_include / "dlpack/dlpack.h",
        }

    def _core(self) -> Path:
        folders = ("csrc/kernels", "csrc/ops")
        objects = []
        if self._toolkit:
            cutlass = stage(["nvidia-cutlass"], "cutlass_library/source/include")
            flags = [
                *self._common_flags,
                *_system_includes([cutlass]),
                "--expt-relaxed-constexpr",
                f"-Xcompiler={','.join(_HOST_FLAGS)}",
            ]
            for source in _sources("*.cu", *folders):
                code = _HOPPER_CODE if source.stem.endswith("_sm90") else _PORTABLE_CODE
                objects.append(self._ninja.compile(source, [*flags, *code]))
        objects += [self._ninja.compile(s, self._cxx_flags) for s in _sources("*.cpp", *folders)]

        # Visibility flags alone would leave the CUDA runtime and std:: templates exported.
        if _MACOS:
            identity = [f"-Wl,-install_name,@rpath/{CORE}", "-Wl,-exported_symbol,_tk_*"]
        else:
            exports = "-Wl,--version-script=build_support/core_exports.map"
            identity = [f"-Wl,-soname,{CORE}", exports, "-Wl,--no-undefined"]
        return self._ninja.link(CORE, objects, [*identity, *self._runtime_libraries()])

    def _torch_binding(self, core: Path) -> Path:
        sources = _sources("*.cpp", "csrc/bindings/torch")
        objects = [self._ninja.compile(source, self._cxx_flags) for source in sources]
        return self._ninja.link(TORCH_BINDING, [*objects, core], [_rpath(""), "-ldl"])

    def _runtime_libraries(self) -> list[str]:
        if self._toolkit is None:
            return ["-ldl", "-pthread"]
        search = [f"-L{directory}" for directory in self._toolkit.library_dirs]
        return [*search, "-lcudart_static", "-Wl,--exclude-libs,ALL", "-ldl", "-lrt", "-pthread"]


def _sources(pattern: str, *folders: str) -> list[Path]:
    return sorted(source for folder in folders for source in Path(folder).rglob(pattern))


def _system_includes(directories: Iterable[Path]) -> list[str]:
    return [word for directory in directories for word in ("-isystem", str(directory))]


def _rpath(subdirectory: str) -> str:
    return f"-Wl,-rpath,{'@loader_path' if _MACOS else '$ORIGIN'}{subdirectory}"
