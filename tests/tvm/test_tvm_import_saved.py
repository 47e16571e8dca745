"""`.save` and `load`."""

import platform
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import tvm

import tvm_bridge
from tests.op_table import Maker
from tests.support.tvm_models import HOPPER, Block, Function, block_args, compile_block, without_gpu
from tvm_bridge.runtime import _machine

# `{"y": (x @ [[0, 2, 4], [1, 3, 5]] + 1, None)}` at any batch size, compiled for any x86-64 CPU.
# Never rewrite it: it stands for the files that users have.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "tvm" / "version_1.tvmlib"

# tvm-ffi imports torch wherever it can, so this makes torch look absent.
SERVE_WITHOUT_TORCH = """
import sys

sys.modules["torch"] = None
import numpy as np
import tvm_bridge

library, inputs, output = sys.argv[1:]
np.save(output, tvm_bridge.load(library)(**np.load(inputs)))
assert not {"tvm_bridge.importing", "tvm_bridge.tuning", "xgboost"} & sys.modules.keys()
"""


def compile_scaling(factor):
    return tvm_bridge.compile(Function(lambda x: x * factor), torch.ones(2), "llvm")


@pytest.fixture(scope="module")
def doubling():
    return compile_scaling(2)


@pytest.mark.slow
def test_a_process_without_torch(device, tmp_path):
    _, compiled = compile_block(device, torch.float16)
    x, skip = block_args(7, device, torch.float16)
    paths = [tmp_path / name for name in ("block.so", "inputs.npz", "output.npy")]
    compiled.save(paths[0])
    np.savez(paths[1], x=x.cpu().numpy(), skip=skip.cpu().numpy())
    subprocess.run([sys.executable, "-c", SERVE_WITHOUT_TORCH, *paths], check=True)
    np.testing.assert_array_equal(np.load(paths[2]), compiled(x, skip).cpu().numpy())
    assert torch.equal(tvm_bridge.load(paths[0])(x, skip), compiled(x, skip))


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the file is machine code"
)
def test_version_1_still_loads():
    out = tvm_bridge.load(VERSION_1)(x=np.array([[1, 0], [0, 1], [1, 1]], np.float32))
    assert out["y"][0].tolist() == [[1, 3, 5], [2, 4, 6], [2, 6, 10]]
    assert out["y"][1] is None


def test_an_overwritten_path_gives_the_new_model(doubling, tmp_path):
    path, x = tmp_path / "model.so", torch.ones(2)
    doubling.save(path)
    old = tvm_bridge.load(path)
    compile_scaling(3).save(path)
    assert tvm_bridge.load(path)(x).tolist() == [3, 3]
    assert old(x).tolist() == [2, 2]


def test_a_failed_save_keeps_the_old_file(doubling, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    path = tmp_path / "model.so"
    path.write_text("old")
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="the disk is full"):
        doubling.save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: b"", "is not a model that tvm_bridge saved"),
        (lambda content: content[: len(content) // 2], "or its end was cut off"),
        (lambda content: b"\0" + content[1:], "is damaged"),
        (lambda content: content[:-20] + struct.pack("<Q", 9) + content[-12:], "is damaged"),
        (lambda content: content[:-12] + struct.pack("<I", 4) + content[-8:], "version 4.*Upgrade"),
    ],
    ids=["empty", "truncated", "changed", "wrong_length", "newer"],
)
def test_bad_files(change, message, tmp_path):
    path = tmp_path / "model.so"
    path.write_bytes(change(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=message):
        tvm_bridge.load(path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_a_cpu_without_the_models_features(tmp_path, monkeypatch):
    target = {"kind": "llvm", "mcpu": "haswell"}
    tvm_bridge.compile(Function(torch.neg), torch.ones(2), target).save(tmp_path / "model.so")
    (tmp_path / "cpuinfo").write_text("flags : sse2 avx f16c")
    monkeypatch.setattr(_machine, "_CPU_INFO", tmp_path / "cpuinfo")
    with pytest.raises(RuntimeError, match="a CPU with avx2, fma, which this one lacks"):
        tvm_bridge.load(tmp_path / "model.so")


@without_gpu
def test_a_cuda_library_without_a_gpu(tmp_path):
    tvm_bridge.compile(Block(), block_args(2), HOPPER).save(tmp_path / "model.so")
    with pytest.raises(RuntimeError, match=r"a CUDA GPU \(sm_90\), but TVM finds none"):
        tvm_bridge.load(tmp_path / "model.so")


def arguments_of_every_op():
    """For the model in `every_op_version_1.tvmlib`, which calls each public op of that release."""
    t = Maker("cpu", torch.float16)
    return t(2, 16, 64), t.weight(64, 64), t(64), t.targets(64, 2, 16), torch.tensor([20, 32])


def call_every_op(x, weight, vector, target, ends):
    ops, heads = torch.ops.Kernels, x.view(2, 2, 16, 32)
    (q, scale), (b, b_scale) = ops.quantize(x), ops.quantize(weight, False)
    return [
        ops.gemm(x, weight),
        ops.linear(x, weight, vector, x, 1),
        ops.gelu(x),
        ops.mlp(x, weight, vector, weight, None),
        ops.gated_mlp(x, weight, weight, weight),
        *ops.multi_linear_2(x, weight, weight),
        *ops.multi_linear_3(x, weight, weight, weight),
        *ops.multi_linear_4(x, weight, weight, weight, weight),
        ops.linear_cross_entropy(x, weight, target),
        ops.layer_norm(x, vector, vector, 1, 1e-5),
        ops.rms_norm(x, vector, 1, 1e-5),
        *ops.add_layer_norm(x, x, vector, vector, 1, 1e-5),
        *ops.add_rms_norm(x, x, vector, 1, 1e-5),
        *ops.rope(heads, heads, weight.view(8, 16, 32)[0], weight.view(8, 16, 32)[1]),
        ops.attention(heads, heads, heads, None, 0.0, True),
        ops.multi_head_attention(x, x, x, 2, 2),
        ops.grouped_gemm(x.view(32, 64), weight.view(2, 64, 32), ends),
        ops.scaled_gemm(q, b, scale, b_scale),
        ops.conv2d(x.view(2, 16, 8, 8), weight.view(64, 16, 2, 2)),
        ops.batch_norm(x.view(32, 64), vector, vector.abs()),
    ]


@pytest.mark.hopper
def test_a_released_library_that_calls_every_op_still_runs():
    arguments = [each.cuda() for each in arguments_of_every_op()]
    found = tvm_bridge.load(VERSION_1.with_name("every_op_version_1.tvmlib"))(*arguments)
    torch.testing.assert_close(list(found), call_every_op(*arguments))


def test_the_binding_gives_the_last_parameters_their_defaults():
    tvm_bridge.load_library()
    gemm, a = tvm.get_global_func("torch_kernels.gemm"), tvm_bridge.to_tvm(torch.ones(2, 2))
    for arguments in (a, a), (a, a, None, 2.0):
        with pytest.raises(RuntimeError, match="need CUDA tensors"):
            gemm(*arguments, a)
    with pytest.raises(TypeError, match="got 2 arguments"):
        gemm(a, a)
