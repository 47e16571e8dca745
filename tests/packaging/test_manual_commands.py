"""The commands, and the C and C++ blocks, of the README and the docs work as they are written.

`.ci/run` has the commands that install and test.
"""

import argparse
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import torch_kernels
from tests.support.downloads import require_download
from tests.support.manual import PAGES, blocks, run_shell, shell_block
from tests.support.toolchain import ROOT, cuda_include_flags, run


class Outcome(NamedTuple):
    """`shortening` is options that are added to save time."""

    prints: str
    shortening: str = ""
    download: str | None = None


# The others are forms of these, are in `.ci/run`, need a GPU, take minutes or rewrite the docs.
RUN_ON_THE_CPU = {
    "python -m torch_kernels bench": Outcome("references ran"),
    "python -m torch_kernels bench gemm --shape 16 4096 4096 --shape 4096x4096x4096": Outcome(
        "4096 x 4096 x 4096", "--config one_round.yaml"
    ),
    "python -m torch_kernels bench --config mine.yaml --json run.json --plot roofline.png": Outcome(
        "references ran"
    ),
    "python -m torch_kernels optimize google-t5/t5-small --length 16": Outcome(
        blocks("docs/explain.md", "")[0].partition("Largest difference")[0],
        download="google-t5/t5-small",
    ),
    "python -m benchmarks.onnx_cpu": Outcome(
        "| 8 x 128 |", "--rounds 1", "sentence-transformers/all-MiniLM-L6-v2"
    ),
    "python -m benchmarks.python_kernels --output run.json": Outcome("NumPy slices"),
    "python -m benchmarks.tvm_schedule --rounds 3": Outcome("| Scheduled |", "--size 128"),
    "python examples/gpt2_fp8.py": Outcome(
        "float32 and fp8", "--windows 1 --length 32", "openai-community/gpt2"
    ),
}

C_INCLUDES = ["#include <stdio.h>\n", "#include <torch_kernels/c_api.h>\n"]

# What each block of C or C++ takes as given.
VARIABLES = {
    ("docs/c_api.md", "c"): [
        "void* stream; DLTensor a, b, out;",
        "TkContext context; DLTensor x, residual, weight, normed, sum;",
    ],
    ("docs/cpp.md", "cpp"): ["half *A, *B, *C; int M, N, K; cudaStream_t stream;"],
}


def _python_commands():
    """Those in blocks and those in sentences, without variables and comments."""
    commands = []
    for page in PAGES:
        text = (ROOT / page).read_text(encoding="utf-8")
        for line in "".join(blocks(page, "sh")).splitlines() + re.findall(r"`(python .*?)`", text):
            commands += re.findall(r"python (?:-m |examples/)[^#]*[^#\s]", line)
    return list(dict.fromkeys(commands))


class _ParsedError(Exception):
    pass


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", _python_commands())
def test_a_command_takes_its_options(command, monkeypatch):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *arguments):
        raise _ParsedError(parse(parser, *arguments))

    is_module = command.startswith("python -m")
    name, *options = shlex.split(command)[1 + is_module :]
    start, source = (runpy.run_module, name) if is_module else (runpy.run_path, str(ROOT / name))
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", [name, *options])
    with pytest.raises(_ParsedError):
        start(source, run_name="__main__")


@pytest.mark.slow
@pytest.mark.parametrize("command", RUN_ON_THE_CPU)
def test_a_command_runs_without_a_gpu(command, tmp_path):
    assert command in _python_commands()
    outcome = RUN_ON_THE_CPU[command]
    if outcome.download:
        require_download(outcome.download)
    (tmp_path / "mine.yaml").write_text(blocks("docs/benchmarking.md", "yaml")[0])
    (tmp_path / "one_round.yaml").write_text("benchmark: {rounds: 1}")
    # Without vector instructions, Inductor takes half the time.
    settings = {"CUDA_VISIBLE_DEVICES": "", "ATEN_CPU_CAPABILITY": "default"}
    result = run_shell(f"{command} {outcome.shortening}", tmp_path, **settings)
    assert result.returncode == 0, result.stderr
    assert outcome.prints in result.stdout
    for name in re.findall(r"--(?:json|plot|output) (\S+)", command):
        assert (tmp_path / name).stat().st_size > 0


def test_the_commands_that_install_agree_with_the_project():
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    manual = "".join((ROOT / page).read_text(encoding="utf-8") for page in PAGES)
    extras = ",".join(re.findall(r'pip install (?:-e )?"\.\[(.*?)\]"', manual)).split(",")
    assert set(extras) <= set(re.findall(r"^(\w+) = \[", project, re.MULTILINE))
    build = project + (ROOT / "build_support/cuda.py").read_text(encoding="utf-8")
    pins = re.findall(r"\S+==[\w.]+", shell_block("CONTRIBUTING.md", mentioning="build_ext"))
    assert pins
    assert [pin for pin in pins if pin not in build] == []


@pytest.mark.parametrize(("page", "language"), VARIABLES)
def test_a_native_block_compiles(page, language):
    compiler = ["cc", "-xc", "-std=c99"] if language == "c" else ["c++", "-xc++", "-std=c++17"]
    flags = ["-fsyntax-only", "-Werror", f"-I{torch_kernels.include_dir()}", *cuda_include_flags()]
    for variables, block in zip(VARIABLES[page, language], blocks(page, language), strict=True):
        includes = re.findall(r"^#include.*\n", block, re.MULTILINE) or C_INCLUDES
        body = re.sub(r"^#include.*\n", "", block, flags=re.MULTILINE)
        source = f"{''.join(includes)}{variables}\nvoid manual(void) {{\n{body}}}\n"
        run(*compiler, *flags, "-", input=source)


@pytest.mark.slow
@pytest.mark.parametrize(
    "has_gpu", [False, pytest.param(True, marks=pytest.mark.hopper)], ids=["cpu", "cuda"]
)
@pytest.mark.parametrize("page", ["docs/c_api.md", "docs/cpp.md"])
def test_a_native_example_builds_and_starts(page, has_gpu, tmp_path):
    if not shutil.which("nvcc") or not Path("/usr/local/cuda/include").is_dir():
        pytest.skip("the commands take a CUDA toolkit in /usr/local/cuda, and its nvcc on PATH")
    variables = {} if has_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    result = run_shell(shell_block(page, mentioning="examples/"), tmp_path, **variables)
    if has_gpu:
        assert result.returncode == 0, result.stderr
        assert " right" in result.stdout
    else:
        assert result.returncode == 1
        assert result.stderr.startswith("torch_kernels: ")


@pytest.mark.ort_cuda
def test_the_servers_check_of_its_gpu(tmp_path):
    block = shell_block("docs/onnx_runtime.md", mentioning="run_inference")
    result = run_shell(block[block.index("python -c") :], tmp_path)
    assert result.returncode == 0, result.stderr
    assert "0.841" in result.stdout
