"""Links compiled kernels and the sources of `csrc/bindings/ort_user` into a custom-op library."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from ort_bridge._library import library_path
from ort_bridge._user_kernels import domain_for
from torch_kernels_common.user_kernels import NativeCode, Operand

_DIGEST_DIGITS = 16
_TABLE = """\
#include "bindings/ort_user/registration.h"

extern "C" tk::ort::user::Function {functions};

const tk::ort::user::Table& tk::ort::user::table() {{
  static const Table& table = *new Table{{{domain}, {calls}}};
  return table;
}}
"""
# Every such library has the same symbols, so each keeps its own.
_EXPORTS = "{ global: RegisterCustomOps; local: *; };"
# Sessions keep pointers into the library after ONNX Runtime has closed it.
_LINKER_FLAGS = ("--version-script=exports.map", "--no-undefined", "--strip-all", "-znodelete")
_NVCC_FLAGS = (
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",  # With PTX, for newer GPUs.
    "--ptxas-options=--register-usage-level=10",  # As TVM compiles them.
    "--expt-relaxed-constexpr",
    "--threads=0",
    "--no-device-link",  # That step would record the toolkit's paths.
    "-Xcompiler=-fPIC",
)


def with_cuda(wanted: bool | None) -> bool:
    """`wanted` is the argument `cuda_kernels` of `export`."""
    if wanted is not None and not wanted:
        return False
    if shutil.which("nvcc"):
        return True
    if wanted:
        raise RuntimeError("export: cuda_kernels is True, but nvcc is not on PATH")
    warnings.warn(
        "The model's own kernels are compiled for the CPU alone, as nvcc is not on PATH. If that "
        "is all they need, pass cuda_kernels=False.",
        stacklevel=5,
    )
    return False


def op_type(code: NativeCode, number: int) -> str:
    return f"{code.calls[number].name}_{number}"


def link(code: NativeCode, library: Path) -> str:
    """Writes the library, and returns the domain of its nodes."""
    calls = _braces(_call(code, number) for number in range(len(code.calls)))
    digest = hashlib.sha256(b"".join([calls.encode(), *code.files.values()])).hexdigest()
    domain = domain_for(library, digest[:_DIGEST_DIGITS])
    names = (name for call in code.calls for each in call.functions.values() for name in each)
    table = _TABLE.format(
        functions=", ".join(dict.fromkeys(names)), domain=_literal(domain), calls=calls
    )
    sources = {"table.cpp": table.encode(), **code.files}
    has_cuda = "cuda" in code.calls[0].functions
    command = [
        *_compiler(has_cuda),
        *("-std=c++17", "-O2", "-shared", f"-DTK_WITH_CUDA={has_cuda:d}"),
        *(f"-I{Path(library_path()).with_name('src')}", "-o", str(library.absolute())),
        *(word for flag in _LINKER_FLAGS for word in ("-Xlinker", flag)),
        *sources,
    ]
    # With relative names, so that the library holds no path of this machine.
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {**sources, "exports.map": _EXPORTS.encode()}.items():
            Path(folder, name).write_bytes(content)
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"export: `{shlex.join(command)}` failed:\n{done.stdout}{done.stderr}")
    return domain


def _compiler(has_cuda: bool) -> list[str]:
    name, *flags = ["nvcc"] if has_cuda else shlex.split(os.environ.get("CXX") or "c++")
    if (found := shutil.which(name)) is None:
        raise RuntimeError(
            f"export: the model's own kernels need a C++17 compiler: install {name}, or set CXX"
        )
    compiler = Path(found).absolute()
    if not has_cuda:
        return [str(compiler), *flags, "-fPIC", "-pthread"]
    # The nvcc of NVIDIA's wheels looks for its runtime in lib64, but has it in lib.
    return [str(compiler), *_NVCC_FLAGS, f"-L{compiler.resolve().parents[1] / 'lib'}"]


def _call(code: NativeCode, number: int) -> str:
    """The initialiser of a `Call` in table.h."""
    call = code.calls[number]
    return _braces(
        [
            _literal(op_type(code, number)),
            _braces(f"int64_t({word % 2**64}u)" for word in call.scalars),
            _tensors(call.inputs),
            _tensors(call.outputs),
            _braces(map(_literal, call.errors)),
            *(_braces(call.functions.get(device, ())) for device in ("cpu", "cuda")),
        ]
    )


def _tensors(operands: Sequence[Operand]) -> str:
    def tensor(operand: Operand) -> str:
        dtype = getattr(torch, operand.dtype)
        element_type = f"ElementType({from_torch_dtype(dtype):d})"
        shape = _braces("kDynamic" if size is None else str(size) for size in operand.shape)
        return _braces([_literal(operand.name), element_type, str(dtype.itemsize), shape])

    return _braces(map(tensor, operands))


def _braces(items: Iterable[str]) -> str:
    return f"{{{', '.join(items)}}}"


def _literal(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode(errors="replace")) + '"'
