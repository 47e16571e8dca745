"""Kernels on disk, as ops, in other runtimes, and under the profiler and the tuner."""

import copy
import gc
import json
import os
import pickle
import platform
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import ort_bridge
import tvm_bridge
from benchmarks import python_kernels as benchmark
from examples import python_kernels as examples
from tests.support.loop_kernels import (  # noqa: F401
    HOPPER,
    assert_as_python,
    builds,
    cache_folder,
    raises_at,
    variant_of,
)
from torch_kernels.benchmark import BenchmarkReport, Roofline
from tvm_bridge import KernelError, kernel
from tvm_bridge.loops import _cache, _kernel, _tune
from tvm_bridge.runtime import _saved

ROOT = Path(__file__).parents[2]
# `axpy.save(path, {"kind": "llvm"})`, by the first release that could.
VERSION_1 = ROOT / "tests/fixtures/tvm/kernel_version_1.tvmlib"


def axpy(x, out, a=2.0):
    for i in range(len(out)):
        out[i] += a * x[i]


def test_the_cache_outlives_the_kernel_and_survives_damage(builds, cache_folder):  # noqa: F811
    args = np.arange(4.0), np.ones(4)
    for _ in range(2):
        assert_as_python(kernel(axpy), *args)
    assert len(builds) == 1
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:100] + b"?" + entry.read_bytes()[101:])
    with pytest.warns(UserWarning, match="compiled again.*damaged"):
        assert_as_python(kernel(axpy), *args)
    assert_as_python(kernel(axpy), *args)
    assert len(builds) == 2


def test_a_global_that_changes_costs_bounded_memory_and_disk(cache_folder, monkeypatch):  # noqa: F811
    monkeypatch.setattr(_kernel, "_MAX_VERSIONS", 2)
    monkeypatch.setattr(_cache, "_MAX_ENTRIES_OF_A_KERNEL", 3)

    @kernel
    def add(x, out):
        out[0] = x[0] + step

    op, x, variants = add.as_op("test_loops::add", lambda x: x), torch.ones(1), weakref.WeakSet()
    kernel(axpy)(x, x.clone())
    (other,) = cache_folder.iterdir()
    for step in 0, 1, 2, 3, 4, 2, 0:
        assert op(x) == 1 + step
        variants.add(variant_of(add, x, x.clone()))
    gc.collect()
    assert len(variants) == 2
    assert len(list(cache_folder.iterdir())) == 1 + 3
    assert other.exists()
    monkeypatch.setattr(_cache, "_MAX_ENTRIES", 2)
    step = 9
    assert op(x) == 10
    assert len(list(cache_folder.iterdir())) == 2


@pytest.mark.gpu
def test_a_cuda_graph_outlives_the_globals_that_it_was_captured_with(monkeypatch):
    monkeypatch.setattr(_kernel, "_MAX_VERSIONS", 1)

    @kernel
    def add(out):
        out[0] += step

    out, step = torch.zeros(1, device="cuda"), 1
    add(out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        add(out)
    for step in 10, 100:  # noqa: B007
        add(out)
    gc.collect()
    graph.replay()
    assert out == 112


class Scaler:
    def __init__(self, gain):
        self.gain = gain

    @kernel
    def scale(self, x, out, shift=0):
        for i in range(len(x)):
            out[i] = self.gain * x[i] + shift

    plain = kernel(axpy)


def test_a_method_reads_numbers_from_its_instance(builds):  # noqa: F811
    x, out = np.ones(1), np.zeros(1)
    for gain in 2, 3, 2:
        Scaler(gain).scale(x, out)
        assert out == gain
    Scaler.scale(Scaler(3), x, out, shift=1)
    assert (out, len(builds)) == (4, 2)
    pickle.loads(pickle.dumps(Scaler(2).scale))(x, out)
    Scaler(0).plain(x, out)
    assert out == 4
    with pytest.raises(TypeError, match="scale is a method; take it from an instance"):
        Scaler.scale.source(x, out)


def test_a_cache_that_cannot_be_written_is_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(_cache.VARIABLE, str(tmp_path / "file"))
    with pytest.warns(UserWarning, match=f"cannot be cached.*{_cache.VARIABLE}"):
        assert_as_python(kernel(axpy), np.arange(4.0), np.ones(4))


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy as np
import tvm_bridge

@tvm_bridge.kernel
def square(x):
    for i in range(len(x)):
        x[i] = x[i] ** 2

x = np.float32([1, 2, 3])
print(flush=True)
sys.stdin.read()
square(x)
tvm_bridge.load(sys.argv[1])(np.ones(3, np.float32), x)
assert x.tolist() == [3, 6, 11]
"""


@pytest.mark.slow
def test_two_processes_without_torch_compile_at_once_and_load(tmp_path, cache_folder):  # noqa: F811
    kernel(axpy).save(tmp_path / "axpy.so", "llvm")
    (tmp_path / "serve.py").write_text(WITHOUT_TORCH)
    command = [sys.executable, tmp_path / "serve.py", tmp_path / "axpy.so"]
    path = [str(Path(tvm_bridge.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    options = {"env": os.environ | {"PYTHONPATH": os.pathsep.join(path)}, "stdin": subprocess.PIPE}
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, **options) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0, 0]
    assert len(list(cache_folder.iterdir())) == 1


FORKING = """
import os, signal, sys
import numpy as np
import tvm_bridge

def run():
    x = np.ones(2**16, np.float32)
    out = np.zeros_like(x)
    loaded(x, out)
    assert (out == 2).all()

loaded = tvm_bridge.load(sys.argv[1])
run()
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(20)
run()
"""


@pytest.mark.slow
def test_a_forked_process_runs_a_kernel_that_its_parent_ran_on_threads(tmp_path):
    kernel(axpy).save(tmp_path / "axpy.so", "llvm")
    command = [sys.executable, "-c", FORKING, tmp_path / "axpy.so"]
    environment = os.environ | {"TVM_NUM_THREADS": "2"}
    assert subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode == 0


def test_save_and_load(device, tmp_path):
    kernel(axpy).save(tmp_path / "axpy.so", "llvm" if device == "cpu" else "cuda")
    loaded = tvm_bridge.load(tmp_path / "axpy.so")
    x, out = torch.arange(5.0, device=device), torch.zeros(5, device=device)
    loaded(x, out)
    loaded(x, a=3, out=out)
    assert torch.equal(out, 5 * x)
    with pytest.raises(IndexError, match=r"^test_loops_tools.py:\d+: index 4 is out of bounds"):
        loaded(x[:4], out)
    with pytest.raises(TypeError, match=r"x is a tensor of float64.*saved for a tensor of float32"):
        loaded(x.double(), out)
    with pytest.raises(TypeError, match="out is the same tensor as x"):
        loaded(out, out)


def test_saving_for_other_dtypes_and_machines(tmp_path, monkeypatch):
    path, x = tmp_path / "axpy.so", np.arange(3)
    kernel(axpy).save(path, {"kind": "llvm"}, x, x.copy(), 1)
    tvm_bridge.load(path)(x.copy(), x, 2)
    assert x.tolist() == [0, 3, 6]
    monkeypatch.setattr(_saved, "KERNEL_FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="has format version 2, but this release reads up to 0"):
        tvm_bridge.load(path)
    monkeypatch.undo()
    if not torch.cuda.is_available():
        kernel(axpy).save(path, HOPPER)
        with pytest.raises(RuntimeError, match=r"compiled for a CUDA GPU \(sm_90\)"):
            tvm_bridge.load(path)


def test_save_says_which_types_it_guessed(tmp_path):
    @kernel
    def delay(x, steps, out):
        for i in range(len(out)):
            j = i - steps
            out[i] = x[j]

    with pytest.raises(KernelError, match="took the types to be x: float32, steps: float"):
        delay.save(tmp_path / "delay.so", "llvm")


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the file is machine code"
)
def test_version_1_still_loads():
    loaded, out = tvm_bridge.load(VERSION_1), np.ones(2, np.float32)
    loaded(np.float32([1, 2]), out)
    assert out.tolist() == [3, 5]
    with pytest.raises(IndexError, match="index 1 is out of bounds for dimension 0 of x"):
        loaded(np.float32([1]), out)


@kernel
def sum_and_positives(x, sums, limit: float, positives):
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            sums[i] += x[i, j]
            if x[i, j] > limit:
                positives[i, j] = x[i, j]


split = sum_and_positives.as_op("test_loops::split", [lambda x, limit: x[:, 0], lambda x, limit: x])


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 3, 3))

    def forward(self, image):
        image = examples.depthwise_conv(image.sin(), self.weight)
        sums, positives = split(image.flatten(1), 0.5)
        return sums[:, None] + positives

    def reference(self, image):
        rows = examples.depthwise_by_conv2d(image.sin(), self.weight).flatten(1)
        return rows.sum(1, keepdim=True) + rows * (rows > 0.5)


def test_an_ops_outputs_start_as_zeros(monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda shape, **options: torch.full(shape, 9, **options))
    sums, positives = torch.ops.test_loops.split(torch.tensor([[1.0, -2], [3, 4]]).T, 0)
    assert (sums.tolist(), positives.tolist()) == ([4, 2], [[1, 3], [0, 4]])

    @kernel
    def assign(x, out):
        for i in range(len(x)):
            out[i] = x[i]

    padded = assign.as_op("test_loops::padded", lambda x: x.new_empty(3))
    assert padded(torch.ones(2)).tolist() == [1, 1, 0]
    assert padded(torch.ones(3)).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="stores to sums, positives, so outputs needs 2"):
        sum_and_positives.as_op("test_loops::wrong", lambda x, limit: x)


@kernel
def affine(x, out, shift=1, scale=1):
    for i in range(len(x)):
        out[i] = scale * x[i] + shift


affine_op = affine.as_op(
    "test_loops::affine", lambda x, shift, scale: x, lambda grad, x, shift, scale: scale * grad
)


class Affine(torch.nn.Module):
    def forward(self, x):
        return affine_op(x) + affine_op(x, scale=0.5) + affine_op(x, 3)


def test_an_ops_scalars_keep_their_types_and_defaults():
    assert affine_op(torch.tensor([2**60 + 1])).item() == 2**60 + 2
    assert affine_op(torch.ones(1), 0.25).item() == 1.25
    x = torch.tensor([2.0], requires_grad=True)
    out = Affine()(x)
    out.backward()
    assert (out.item(), x.grad.item()) == (10, 2.5)
    torch.library.opcheck(affine_op, (x, 2))


@pytest.mark.slow
def test_the_compilers_keep_those_too():
    x = torch.tensor([2.0, 4.0])
    by_length = torch.compile(
        lambda x: Affine()(x) + affine_op(x, len(x), 0), dynamic=True, fullgraph=True
    )
    assert by_length(x).tolist() == [12, 17]
    assert by_length(torch.zeros(3)).tolist() == [8] * 3
    assert tvm_bridge.compile(Affine(), x, "llvm")(x).tolist() == [10, 15]


@pytest.mark.slow
def test_an_op_under_torch_compile():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(examples.depthwise_conv, backend=backend, dynamic=True, fullgraph=True)
    weight = torch.randn(4, 3, 3, requires_grad=True)
    for batch in 2, 5:
        inputs = torch.randn(batch, 4, 6, 7, requires_grad=True), weight
        results = compiled(*inputs), examples.depthwise_by_conv2d(*inputs)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), inputs) for x in results))
    assert len(graphs) == 1

    plain = kernel(axpy)

    @torch.compile(backend="eager")
    def with_a_plain_call(x):
        out = x + 1
        plain(x, out)
        return out * 2

    assert with_a_plain_call(torch.ones(2)).tolist() == [8, 8]


@pytest.mark.slow
def test_compile_inlines_it(device, tmp_path):
    model, image = Model().to(device), torch.randn(2, 3, 9, 5, device=device)
    compiled = tvm_bridge.compile(model, image, "llvm" if device == "cpu" else "cuda")
    compiled.save(tmp_path / "model.so")
    for run in compiled, tvm_bridge.load(tmp_path / "model.so"):
        torch.testing.assert_close(run(image), model.reference(image), rtol=1e-4, atol=1e-4)


@kernel
def zero_or_nan(x, out):
    for i in range(len(x)):
        out[i] = x[i] * 0.0


class OfAWeight(torch.nn.Module):
    op = zero_or_nan.as_op("test_loops::zero_or_nan", lambda x: x)

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([1, torch.inf, 2]))

    def forward(self, x):
        return self.op(self.weight) + self.op(x) + x


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_an_inlined_kernel_keeps_its_meaning_on_weights_and_in_half_precision(dtype, device):
    x = torch.tensor([3, 4, torch.inf]).to(device, dtype)
    compiled = tvm_bridge.compile(OfAWeight().to(x), x, "llvm" if device == "cpu" else "cuda")
    expected = x.new_tensor([3, torch.nan, torch.nan])
    torch.testing.assert_close(compiled(x), expected, equal_nan=True)


def test_a_kernel_is_copied_and_pickled_like_a_function():
    assert copy.deepcopy(examples.stencil) is examples.stencil
    assert pickle.loads(pickle.dumps(examples.stencil)) is examples.stencil


@pytest.mark.slow
def test_an_inlined_kernel_with_a_dynamic_batch_and_for_either_target():
    model, shapes = Model(), ({0: torch.export.Dim("batch")},)
    mod, params = tvm_bridge.convert_to_relax(model, (2, 3, 9, 5), dynamic_shapes=shapes)
    assert sum("depthwise_forward" in name.name_hint for name in mod.functions) == 1
    compiled = tvm_bridge.compile(mod, target="llvm", params=params)
    for image in torch.randn(1, 3, 9, 5), torch.randn(7, 3, 9, 5):
        torch.testing.assert_close(compiled(image), model.reference(image), rtol=1e-4, atol=1e-4)
    assert "threadIdx.x" in tvm_bridge.importing.lower(mod, params, HOPPER).script()
    with pytest.raises(
        NotImplementedError, match=r"python_kernels.py:\d+: index 3 is out of bounds"
    ):
        tvm_bridge.compile(model, torch.randn(2, 4, 9, 5), "llvm")


@pytest.mark.slow
@pytest.mark.parametrize("optimize", [True, False])
def test_onnx_export_says_that_it_cannot_carry_it(optimize, tmp_path):
    with pytest.raises(
        NotImplementedError, match=r"depthwise_conv, test_loops::split.*cannot carry"
    ):
        ort_bridge.export(
            Model().eval(), torch.ones(2, 3, 4, 4), tmp_path / "a.onnx", optimize=optimize
        )
    assert not list(tmp_path.glob("a.*"))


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
    found = examples.suppress.profile(torch.rand(10, 4), 0.5, np.ones(10, bool), roofline=roofline)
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
    with raises_at(KernelError, examples.suppress.function, "def", "cannot tune suppress, as it"):
        examples.suppress.tune(torch.rand(9, 4), 0.5, torch.ones(9, dtype=torch.bool))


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
    assert capsys.readouterr().out.count("match") == 3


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


def test_the_benchmark(tmp_path, monkeypatch):
    assert benchmark.main(["--tiny", "--output", str(tmp_path / "run.json")]) == 0
    entries = BenchmarkReport.from_json(tmp_path / "run.json").entries
    peers = [x.variant for x in entries if x.variant != benchmark.AUTOMATIC]
    assert peers == ["a plain stream", "a plain stream", "F.conv2d", "NumPy slices"]
    monkeypatch.setattr(examples, "scaled_silu_add", lambda *args: None)
    with pytest.raises(benchmark.WrongResultError, match="fused chain"):
        benchmark.main(["--tiny"])
