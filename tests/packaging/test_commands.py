"""`python -m torch_kernels bench`, `demo` and `info`."""

import re
import sys

import pytest
import torch

import torch_kernels
from torch_kernels import _demo, _native
from torch_kernels.__main__ import main
from torch_kernels.benchmark import BenchmarkReport, _command, _shapes, workloads
from torch_kernels.ops.backends import BACKENDS, why_unavailable


def test_info(device, on_hopper, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    for fact in (torch_kernels.__version__, torch.__version__, torch_kernels.library_path()):
        assert fact in out
    assert (_native.cuda_unavailable_reason() or "available") in out
    assert (torch.cuda.get_device_name() if device == "cuda" else "none found") in out
    assert bool(re.search(r"gemm +our kernel for float16, bfloat16\n", out)) == on_hopper


@pytest.mark.slow
def test_demo(device, on_hopper, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    if device == "cuda":
        # Keeps the GPU suite short; test_compile.py covers Inductor there.
        monkeypatch.setattr(_demo, "_choose_backend", lambda: "aot_eager")
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    rows = re.findall(r"(?:PyTorch|torch_kernels), (?:eager|compiled) +(\S+) +(\S+) +\S+", out)
    assert len(rows) == 4
    assert all(float(last_loss) < float(first_loss) for first_loss, last_loss in rows)
    assert "OK: losses differ" in out
    assert ("No GPU found" in out) == (device == "cpu")
    assert bool(re.search(r"x tk::.*gemm", out, re.IGNORECASE)) == on_hopper


@pytest.mark.slow
def test_demo_without_a_compiler_says_so_and_still_catches_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(_demo._OurBlock, "forward", lambda self, x: self.down(self.up(x)))
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert main(["demo"]) == 1
    out = capsys.readouterr().out
    assert "Inductor needs a C++ compiler" in out
    assert "FAILED" in out


QUICK_SETTINGS = """
benchmark: {rounds: 1, round_ms: 1}
modules:
  gemm: {shapes: [[256, 256, 256]]}
  linear: {shapes: [[256, 256, 256]]}
  gelu: {shapes: [[1024, 1024]]}
  flash_attention: {shapes: [[2, 2, 256, 64]], causal: true, backward: true}
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quick.yaml").write_text(QUICK_SETTINGS)
    return lambda options: main(["bench", "--config", "quick.yaml", *options.split()])


def test_bench(bench, device, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    assert bench("--json out.json --plot out.png") == 0
    out, err = capsys.readouterr()
    report = BenchmarkReport.from_json("out.json")
    assert {entry.module_name for entry in report.entries} == set(_shapes.DIMENSIONS)
    for entry in report.entries:
        share = report.rooflines[entry.dtype].share(entry)
        cells = entry.test_name, entry.variant, f"{1000 * entry.latency_ms:.1f}"
        row = " +".join(map(re.escape, (*cells, f"{entry.speedup:.2f}x")))
        assert re.search(rf"{row} .* {share:.0%} +(memory|compute)\n", out)

    kernels = {e.variant: e.kernel for e in report.entries if e.module_name == "gemm"}
    for backend in BACKENDS:
        dtype = getattr(torch, report.entries[0].dtype)
        if reason := why_unavailable(backend, dtype, torch.device(device)):
            assert f"{backend} is unavailable: {reason}" in out
        else:
            assert kernels[backend].startswith(f"gemm_{backend}".replace("cutlass", "sm90"))
    assert ("references ran" in out) == (device == "cpu")
    assert "%|" in err
    assert "%|" not in out
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_bench_reports_a_wrong_result_and_keeps_the_rest(bench, capsys, monkeypatch):
    def wrong_on_seven_rows(a, b):
        return a @ b + (len(a) == 7)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(workloads._ops, "gemm", wrong_on_seven_rows)
    assert bench("--shape 7 8 8 --shape 9x8x8 --json out.json") == 1
    assert "FAILED: torch_kernels is wrong in float32 on gemm 7 x 8 x 8" in capsys.readouterr().err
    assert {e.test_name for e in BenchmarkReport.from_json("out.json").entries} == {"9 x 8 x 8"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            "gemm --shape 8 8",
            "--shape is '8 8', but for gemm must be 3 positive integers (M, N, K)",
        ),
        ("linear --shape 8 0 8", "3 positive integers"),
        ("gemm --shape 8 -8 8", "3 positive integers"),
        ("gelu --shape 1.5", "one or more positive integers"),
        ("flash_attention --shape 1x1x8x512", "head size of at most 256"),
        ("gemm --shape 9999999x9999999x8", "GiB of memory"),
        ("--json absent/out.json", "cannot write absent/out.json: its folder does not exist"),
        ("--json .", "it is not a file"),
        ("--json quick.yaml", "must be different files"),
        ("--plot absent/out.png", "cannot write absent/out.png"),
        ("--plot out.txt", "must end in .png, .svg, .pdf"),
        ("--config absent.yaml", "absent.yaml"),
    ],
)
def test_bench_refuses_before_timing(bench, options, message, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(_command, "_race_all", lambda *_: pytest.fail("the timing started"))
    assert bench(options) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["quick.yaml"]


def test_bench_needs_matplotlib_only_to_plot(bench, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert bench("gelu --plot out.png") == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert "pip install matplotlib" in err
    assert bench("gelu") == 0


@pytest.mark.parametrize(
    "words", [["1", "2", "3"], ["1x2x3"], ["1,2,3"], ["1 x 2 x 3"], ["1,", "2,", "3"]]
)
def test_a_shape_can_be_spelled_in_several_ways(words):
    assert _shapes.parse_shapes("gemm", words) == [(1, 2, 3)]


def test_whole_shapes_can_follow_each_other():
    assert _shapes.parse_shapes("gelu", ["1x2", "3x4"]) == [(1, 2), (3, 4)]
