"""The native products: their sources, their flags and their place in the package."""

import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from build_support.cuda import Toolkit
from build_support.ninja_file import NinjaFile
from build_support.staging import stage

_MACOS = sys.platform == "darwin"
_LIBRARY_SUFFIX = ".dylib" if _MACOS else ".so"

CORE = f"libtorch_kernels{_LIBRARY_SUFFIX}"
TORCH_BINDING = f"libtorch_kernels_torch{_LIBRARY_SUFFIX}"
ORT_BINDING = f"libtorch_kernels_ort{_LIBRARY_SUFFIX}"
TVM_BINDING = f"libtorch_kernels_tvm{_LIBRARY_SUFFIX}"
DLPACK_MODULE = f"dlpack{sysconfig.get_config_var('EXT_SUFFIX')}"

# Compiled where it is installed, against that TensorFlow: the binding and its private headers.
_TENSORFLOW_SOURCES = (
    "bindings/tensorflow/binding.cpp",
    "ops/core/binding_api.h",
    "kernels/common/host.h",
)
# Compiled by ort_bridge.export, into the library of a model's own kernels.
_USER_KERNEL_SOURCES = (
    *(f"bindings/ort/{name}.h" for name in ("domain", "ort_abi", "runtime", "scratch")),
    *(f"bindings/ort_user/{name}.h" for name in ("cpu", "gpu", "node", "registration", "table")),
)

_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden")
# psabi objects to vectors as parameters, though only inlined functions have them.
_WARNINGS = ("-Wall", "-Wextra", "-Wno-psabi", "-Wno-missing-field-initializers")
_HOPPER_CODE = ("-gencode=arch=compute_90a,code=sm_90a",)
_PORTABLE_CODE = (
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=sm_90",
    "-gencode=arch=compute_90,code=compute_90",  # PTX, which newer GPUs compile on first use
)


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
        headers = _sources("*.h", "csrc/include")
        shipped = (*_TENSORFLOW_SOURCES, *_USER_KERNEL_SOURCES)
        return {
            Path("lib", CORE): core,
            Path("lib", TORCH_BINDING): self._binding("torch", TORCH_BINDING, core, _row_bound()),
            Path("lib", ORT_BINDING): self._binding("ort", ORT_BINDING, core),
            Path("lib", TVM_BINDING): self._tvm_binding(core),
            Path(DLPACK_MODULE): self._dlpack_module(core),
            **{header.relative_to("csrc"): header for header in headers},
            **{Path("lib/src", name): Path("csrc", name) for name in shipped},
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
        for source in _sources("*.cpp", *folders):
            if not source.stem.endswith("_cuda"):
                objects.append(self._ninja.compile(source, self._cxx_flags))
            elif self._toolkit:
                cuda_headers = _system_includes(self._toolkit.include_dirs)
                objects.append(self._ninja.compile(source, [*self._cxx_flags, *cuda_headers]))

        # Visibility flags alone would leave the CUDA runtime and std:: templates exported.
        if _MACOS:
            identity = [f"-Wl,-install_name,@rpath/{CORE}", "-Wl,-exported_symbol,_tk_*"]
        else:
            exports = "-Wl,--version-script=build_support/core_exports.map"
            identity = [f"-Wl,-soname,{CORE}", exports, "-Wl,--no-undefined"]
        # Where dlopen finds cuBLASLt among NVIDIA's wheels, for CUDA 13 and 12.
        wheels = [_rpath(f"/../../nvidia/{folder}/lib") for folder in ("cu13", "cublas")]
        return self._ninja.link(CORE, objects, [*identity, *wheels, *self._runtime_libraries()])

    def _binding(self, folder: str, name: str, core: Path, *flags: str) -> Path:
        """A library that links only the core, and finds its runtime's functions when loaded."""
        sources = _sources("*.cpp", f"csrc/bindings/{folder}")
        objects = [self._ninja.compile(source, [*self._cxx_flags, *flags]) for source in sources]
        return self._ninja.link(name, [*objects, core], [_rpath(""), "-ldl"])

    def _tvm_binding(self, core: Path) -> Path:
        # Staged under another name than dlpack.h, which comes from the same package.
        includes = [stage(["apache-tvm-ffi"], "tvm_ffi/include/tvm", "tvm", label="tvm-ffi")]
        includes += self._toolkit.include_dirs if self._toolkit else []
        flags = [*self._cxx_flags, *_system_includes(includes)]
        objects = [self._ninja.compile(s, flags) for s in _sources("*.cpp", "csrc/bindings/tvm")]
        # The process supplies tvm-ffi's symbols, and keeps pointers into the library for good.
        loading = ["-undefined", "dynamic_lookup"] if _MACOS else ["-Wl,-z,nodelete"]
        link_flags = [_rpath(""), *loading, *self._runtime_libraries()]
        return self._ninja.link(TVM_BINDING, [*objects, core], link_flags)

    def _dlpack_module(self, core: Path) -> Path:
        folder = Path("csrc/bindings/python")
        sources = sorted(folder.glob("*.cpp"))
        includes = [stage(["pybind11"], "pybind11/include"), Path(sysconfig.get_path("include"))]
        if self._toolkit:
            sources += sorted(folder.glob("cuda/*.cpp"))
            includes += self._toolkit.include_dirs
        # pybind11's templates compile much faster at -Os, and no arithmetic is done here.
        flags = [*self._cxx_flags, "-Os", *_system_includes(includes)]
        python_abi = sysconfig.get_config_var("SOABI")
        # As one translation unit, because parsing pybind11 is most of a file's time.
        flags += (word for source in sources[1:] for word in ("-include", str(source)))
        objects = [self._ninja.compile(sources[0], flags, variant=python_abi)]
        # The interpreter supplies Python's own symbols.
        unresolved = ["-undefined", "dynamic_lookup"] if _MACOS else []
        link_flags = [_rpath("/lib"), *unresolved, *self._runtime_libraries()]
        return self._ninja.link(DLPACK_MODULE, [*objects, core], link_flags)

    def _runtime_libraries(self) -> list[str]:
        if self._toolkit is None:
            return ["-ldl", "-pthread"]
        search = [f"-L{directory}" for directory in self._toolkit.library_dirs]
        return [*search, "-lcudart_static", "-Wl,--exclude-libs,ALL", "-ldl", "-lrt", "-pthread"]


def _sources(pattern: str, *folders: str) -> list[Path]:
    return sorted(source for folder in folders for source in Path(folder).rglob(pattern))


def _row_bound() -> str:
    """Counts the rows of the op table by their quoted names, given to `signature` or a `row`."""
    sources = (source.read_text(encoding="utf-8") for source in _sources("*.cpp", "csrc/ops"))
    rows = sum(len(re.findall(r'(?:signature|row(?:<[^>]*>)?)\("', source)) for source in sources)
    return f"-DTK_MAX_ROWS={rows}"


def _system_includes(directories: Iterable[Path]) -> list[str]:
    # Naming /usr/include, where Debian keeps CUDA, would break libstdc++'s #include_next.
    others = (directory for directory in directories if directory.resolve() != Path("/usr/include"))
    return [word for directory in others for word in ("-isystem", str(directory))]


def _rpath(subdirectory: str) -> str:
    return f"-Wl,-rpath,{'@loader_path' if _MACOS else '$ORIGIN'}{subdirectory}"
