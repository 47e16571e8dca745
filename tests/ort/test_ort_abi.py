"""The ONNX Runtime library as a native program sees it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import ort_bridge
import torch_kernels
from tests.op_table import Maker
from tests.support.onnx_models import Function, export_quietly
from tests.support.toolchain import ROOT, build_with_onnxruntime, onnxruntime_include_flags, run

ASSERTIONS = ROOT / "tests/native/ort_abi.cpp"


def test_declarations_match_the_real_header():
    includes = onnxruntime_include_flags()
    run("c++", "-std=c++17", "-fsyntax-only", f"-I{ROOT / 'csrc'}", *includes, ASSERTIONS)


def test_every_declaration_is_checked():
    declarations = (ROOT / "csrc/bindings/ort/ort_abi.h").read_text()
    names = re.findall(r"\b(k[A-Z]\w*) =", declarations) + re.findall(r"\(\*(\w+)\)", declarations)
    assert len(names) > 15
    assert [name for name in names if not re.search(rf"\b{name}\b", ASSERTIONS.read_text())] == []


def test_the_library_links_only_the_core_and_the_system():
    needed = re.findall(r"NEEDED.*\[lib([\w+]+)", run("readelf", "-d", ort_bridge.library_path()))
    assert "torch_kernels" in needed
    assert set(needed) <= {"torch_kernels", "stdc++", "m", "gcc_s", "c", "dl", "pthread"}


@pytest.mark.slow
def test_the_cpp_example_runs_an_export_on_a_copy_of_the_library_folder(tmp_path):
    program = build_with_onnxruntime(ROOT / "examples/onnxruntime/run_model.cpp", tmp_path)
    library = Path(ort_bridge.library_path())
    copy = shutil.copytree(library.parent, tmp_path / "copy") / library.name

    make = Maker("cpu", torch.float32)
    table, weight = make(10, 8), make(4, 8)
    model = Function(lambda ids: torch_kernels.gelu(torch_kernels.linear(table[ids], weight)))
    path, ids = tmp_path / "model.onnx", torch.tensor([[3, 1, 4], [1, 5, 9]])
    export_quietly(model, (ids,), path, optimize=False)  # The pass would fuse the GELU away.

    def run_model(text):
        options = {"input": text, "env": os.environ | {"TORCH_KERNELS_LOG": "1"}, "text": True}
        return subprocess.run([program, copy, path], capture_output=True, check=False, **options)

    result = run_model("2 3  3 1 4 1 5 9")
    assert "-> gelu_cpu" in result.stderr
    shape, values = (line.split() for line in result.stdout.splitlines())
    out = torch.tensor([*map(float, values)]).view(*map(int, shape))
    torch.testing.assert_close(out, model(ids))
    assert "error: expected more numbers" in run_model("2 3 1").stderr
