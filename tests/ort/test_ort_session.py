"""`create_session` and the small helpers around it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import ort_bridge
from ort_bridge import _cuda
from tests.support.toolchain import ROOT, cublaslt_environment
from torch_kernels.reference import gelu_erf

X = np.linspace(-4, 4, 256, dtype=np.float32)[None]


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "a módel [1].onnx"
    ort_bridge.create_gelu_test_model(output_path=path)
    return path


def test_the_gelu_model_is_valid_and_runs_without_the_library(model):
    onnx.checker.check_model(model, full_check=True)
    assert list(model.parent.iterdir()) == [model]
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"input": X})[0], gelu_erf(X), atol=1e-6)


def test_the_gelu_model_may_be_dynamic_but_not_negative():
    dynamic = ort_bridge.create_gelu_test_model(("batch", None)).SerializeToString()
    out = ort_bridge.run_inference(dynamic, X.reshape(32, 8).T, use_cuda=False)
    np.testing.assert_allclose(out, gelu_erf(X.reshape(32, 8).T), atol=1e-6)
    with pytest.raises(ValueError, match=r"input_shape is \(-1, 4\)"):
        ort_bridge.create_gelu_test_model((-1, 4))


@pytest.mark.parametrize("use_cuda", [False, pytest.param(True, marks=pytest.mark.ort_cuda)])
def test_run_inference(use_cuda, model):
    np.testing.assert_allclose(
        ort_bridge.run_inference(model, X.astype(">f4"), use_cuda), gelu_erf(X), atol=1e-6
    )


def test_registering_returns_the_path_and_may_be_repeated(model):
    options = onnxruntime.SessionOptions()
    assert ort_bridge.register_custom_ops(options) == ort_bridge.library_path()
    session = ort_bridge.create_session(model, "cpu", sess_options=options, intra_op_num_threads=2)
    assert session.get_session_options().intra_op_num_threads == 2
    assert session.run(None, {"input": X})[0].shape == X.shape


def test_bad_arguments_are_named(model):
    with pytest.raises(ValueError, match="device is 'gpu', but must be 'auto'"):
        ort_bridge.create_session(model, "gpu")
    with pytest.raises(FileNotFoundError, match=r"no ONNX file at .*missing\.onnx"):
        ort_bridge.create_session(model.with_name("missing.onnx"))
    with pytest.raises(TypeError, match="enable_cuda_graph"):
        ort_bridge.create_session(model, "cpu", enable_cuda_graph=True)
    with pytest.raises(RuntimeError, match=r"device='cuda:99' can only be served on CUDA, but \w"):
        ort_bridge.create_session(model, "cuda:99")


def test_without_a_gpu_only_auto_takes_the_cpu(model, monkeypatch):
    monkeypatch.setattr(_cuda, "why_no_gpu", lambda index: "it is unplugged")
    assert ort_bridge.create_session(model).get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(RuntimeError, match=r"device='cuda' .* but it is unplugged"):
        ort_bridge.run_inference(model, X)
    with pytest.raises(RuntimeError, match=r"enable_cuda_graph.* but it is unplugged"):
        ort_bridge.create_session(model, enable_cuda_graph=True)


def test_a_gpu_that_the_runtime_cannot_use_is_never_silent(model, monkeypatch):
    monkeypatch.setattr(_cuda, "why_no_gpu", lambda index: None)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.warns(RuntimeWarning, match="runs on the CPU.*pip install onnxruntime-gpu"):
        ort_bridge.create_session(model)
    with pytest.raises(RuntimeError, match="has no CUDA provider"):
        ort_bridge.create_session(model, "cuda")


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_does_not_load_is_an_error(model, monkeypatch):
    real = onnxruntime.InferenceSession
    monkeypatch.setattr(_cuda, "why_no_gpu", lambda index: None)
    monkeypatch.setattr(_cuda, "why_no_provider", lambda runtime: None)
    # What ONNX Runtime does when a library of the provider is missing.
    on_cpu = ["CPUExecutionProvider"]
    monkeypatch.setattr(
        onnxruntime, "InferenceSession", lambda path, *_, **__: real(path, None, on_cpu)
    )
    with pytest.raises(RuntimeError, match=r"CUDA provider did not load \(.+\).*cudnn"):
        ort_bridge.create_session(model, "cuda")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.ort_cuda)])
def test_serving_needs_no_torch(device):
    script = Path(__file__).parents[1] / "serve_without_torch.py"
    environment = cublaslt_environment()
    environment["PYTHONPATH"] = f"{ROOT}:{environment.get('PYTHONPATH', '')}"
    result = subprocess.run(
        [sys.executable, script, device],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
