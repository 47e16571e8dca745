"""Kernels on disk: the cache, saved files and pickles."""

import copy
import gc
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

import tvm_bridge
from examples import python_kernels as examples
from tests.support.loop_kernels import (
    HOPPER,
    assert_as_python,
    variant_of,
)
from tvm_bridge import KernelError, kernel
from tvm_bridge.loops import _cache, _kernel
from tvm_bridge.runtime import _saved

ROOT = Path(__file__).parents[2]
# `axpy.save(path, {"kind": "llvm"})`, in each earlier format.
EARLIER_FORMATS = [ROOT / f"tests/fixtures/tvm/kernel_version_{n}.tvmlib" for n in (1, 2)]


def axpy(x, out, a=2.0):
    for i in range(len(out)):
        out[i] += a * x[i]


def test_the_cache_outlives_the_kernel_and_survives_damage(builds, cache_folder):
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


def test_a_global_that_changes_costs_bounded_memory_and_disk(cache_folder, monkeypatch):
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


def test_a_method_reads_numbers_from_its_instance(builds):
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
def test_two_processes_without_torch_compile_at_once_and_load(tmp_path, cache_folder):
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
    with pytest.raises(IndexError, match=r"^test_loops_storage.py:\d+: index 4 is out of bounds"):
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
    with pytest.raises(ValueError, match="has format version 5, but this release reads up to 0"):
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


ON_X86_LINUX = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the file is machine code"
)


@ON_X86_LINUX
def test_a_sum_in_format_3_gets_its_temporary_as_zeros():
    loaded = tvm_bridge.load(ROOT / "tests/fixtures/tvm/scatter_version_3.tvmlib")
    for _ in range(3):  # Its memory would be that of the call before.
        loaded(np.float16([2048, 1, 1, 1]), np.zeros(4, int), out := np.zeros(2, np.float16))
        assert out.tolist() == [2052, 0]


@ON_X86_LINUX
def test_a_sum_in_format_4_gets_its_scratch_memory():
    loaded = tvm_bridge.load(ROOT / "tests/fixtures/tvm/sum_version_4.tvmlib")
    loaded(np.ones(99_999, np.float32), out := np.ones(1, np.float32))
    assert out == 100_000


@ON_X86_LINUX
@pytest.mark.parametrize("path", EARLIER_FORMATS, ids=lambda path: path.stem)
def test_earlier_formats_still_load(path):
    loaded, out = tvm_bridge.load(path), np.ones(2, np.float32)
    loaded(np.float32([1, 2]), out)
    assert out.tolist() == [3, 5]
    with pytest.raises(IndexError, match="index 1 is out of bounds for dimension 0 of x"):
        loaded(np.float32([1]), out)


def test_a_kernel_is_copied_and_pickled_like_a_function():
    assert copy.deepcopy(examples.stencil) is examples.stencil
    assert pickle.loads(pickle.dumps(examples.stencil)) is examples.stencil
