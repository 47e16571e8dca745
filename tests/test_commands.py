"""`python -m torch_kernels demo` and `info`."""

import re

import pytest
import torch

import torch_kernels
from torch_kernels import _demo, _native
from torch_kernels.__main__ import main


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
