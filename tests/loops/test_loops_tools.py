"""The profiler, the tuner, the examples and their benchmark."""

import json

import numpy as np
import pytest
import torch

from benchmarks import python_kernels as benchmark
from benchmarks import python_reductions
from examples import python_kernels as examples
from tests.support.loop_kernels import (
    assert_as_python,
    raises_at,
    suppress_in_order,
)
from torch_kernels.benchmark import BenchmarkReport, Roofline
from tvm_bridge import KernelError, kernel
from tvm_bridge.loops import _tune


def test_profile(device):
    roofline = Roofline(flops_per_second=1e12, bytes_per_second=1e9)
    x, residual, out = torch.ones(3, 1000, device=device)
    found = examples.scaled_silu_add.profile(x, residual, 0.5, out, roofline=roofline)
    # exp, +, /, *, + and max; `out` is written once, and not read.
    assert (found.flops, found.bytes_moved) == (6 * 1000, 3 * 4000)
    assert found.is_exact
    assert found.is_memory_bound
    assert found.share == pytest.approx(12e-6 / (found.entry.latency_ms / 1000))
    assert "6,000 FLOPs and 12,000 bytes" in str(found)
    assert found.to_report().rooflines == {"float32": roofline}
    assert (out == 1).all()


def test_profile_counts_conditions_and_triangles():
    roofline, image = Roofline(1e12, 1e9), torch.ones(2, 3, 5, 6)
    found = examples.depthwise_forward.profile(
        image, torch.ones(3, 3, 3), image.clone(), roofline=roofline
    )
    assert (found.flops, found.is_exact) == (2 * 6 * (3 * 5 - 2) * (3 * 6 - 2), True)
    assert found.bytes_moved == 4 * (2 * image.numel() + 27)
    found = suppress_in_order.profile(torch.rand(10, 4), 0.5, np.ones(10, bool), roofline=roofline)
    assert (found.flops, found.is_exact) == (3 * 10 + 15 * 45, False)


@kernel
def product(a, b, out):
    for i in range(len(a)):
        for j in range(b.shape[1]):
            for k in range(len(b)):
                out[i, j] += a[i, k] * b[k, j]


@pytest.mark.slow
def test_tune(device, tmp_path, monkeypatch):
    a, b, out = (torch.randint(5, (32, 32), device=device).float() for _ in range(3))
    before, log = out.clone(), tmp_path / "log.json"
    result = product.tune(a, b, out, num_trials=2, log_file=log)
    assert torch.equal(out, before)
    assert result.is_used == (result.tuned_ms < result.default_ms)
    trials = [json.loads(line) for line in log.read_text().splitlines()[1:]]
    assert sum(bool(x["trace"] and x["seconds"]) for x in trials) == 2

    # From the log, and with a race that the tuned kernel wins.
    monkeypatch.setattr(_tune, "race_runs", lambda *_, **__: {"default": 2, "tuned": 1})
    assert product.tune(a, b, out, num_trials=2, log_file=log).is_used
    assert len(log.read_text().splitlines()) == 1 + len(trials)
    monkeypatch.setattr("tvm_bridge.loops._compiled.CompiledKernel.run", None)
    product(a, b, out)
    assert torch.equal(out, before + a @ b)
    assert_as_python(product, *(x.cpu().numpy() for x in (a.T, b, before)), device=device)
    with raises_at(KernelError, suppress_in_order.function, "def", "cannot tune supp.*, as it"):
        suppress_in_order.tune(torch.rand(9, 4), 0.5, torch.ones(9, dtype=torch.bool))


@pytest.mark.parametrize("name", ["chain", "stencil", "depthwise"])
def test_what_is_tuned_computes_the_same(name):
    size = {"chain": 64, "stencil": 6, "depthwise": (1, 2, 5, 4)}[name]
    case = getattr(benchmark, name)(size, "cpu")
    call = case.kernel._describe(case.arguments, {})
    function, inputs, outputs = _tune._as_function(case.kernel._variant(call.parameters), call)
    _tune._Tuned(_tune.tirx.build(function, "llvm")["main"], inputs, outputs)(call)
    torch.testing.assert_close(case.arguments[-1][case.inside], case.expected)


def test_the_examples(device, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    examples.main()
    assert capsys.readouterr().out.count("match") == 5


def test_nms_against_a_library(device):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    corners, scores = 50 * torch.rand(150, 2), torch.rand(150)
    boxes = torch.cat([corners, corners + 5 + 20 * torch.rand(150, 2)], dim=1)
    feeds = {
        "boxes": boxes[None].numpy(),
        "scores": scores[None, None].numpy(),
        "most": np.array([150]),
        "threshold": np.float32([0.4]),
    }
    node = onnx.helper.make_node("NonMaxSuppression", list(feeds), ["kept"])
    (expected,) = ReferenceEvaluator(node).run(None, feeds)
    assert 10 < len(expected) < 140
    assert (
        examples.nms(boxes.to(device), scores.to(device), 0.4).tolist() == expected[:, 2].tolist()
    )


def test_the_benchmark_of_reductions(capsys, monkeypatch):
    assert python_reductions.main(["--tiny"]) == 0
    assert capsys.readouterr().out.count("x |") == 11
    monkeypatch.setattr(examples, "total", lambda *args: None)
    with pytest.raises(benchmark.WrongResultError, match="sum of"):
        python_reductions.main(["--tiny"])


def test_the_benchmark(tmp_path, monkeypatch):
    assert benchmark.main(["--tiny", "--output", str(tmp_path / "run.json")]) == 0
    entries = BenchmarkReport.from_json(tmp_path / "run.json").entries
    peers = [x.variant for x in entries if x.variant != benchmark.AUTOMATIC]
    assert peers == ["a plain stream", "a plain stream", "F.conv2d", "NumPy slices"]
    monkeypatch.setattr(examples, "scaled_silu_add", lambda *args: None)
    with pytest.raises(benchmark.WrongResultError, match="fused chain"):
        benchmark.main(["--tiny"])
