"""Users' kernels on the CUDA provider's streams, and in its graphs."""

import onnxruntime
import pytest
import torch

from tests.support.exported_kernels import (
    add_rows,
    assert_as_pytorch,
    export,
    less_first,
    serve,
    session_of,
    wave,
)
from tests.support.onnx_models import bind_tensors

pytestmark = [pytest.mark.ort_cuda, pytest.mark.slow]


def unchecked(x):
    """Between two of the runtime's own nodes, with zeros to fill in and scratch memory."""
    return less_first(wave(x * 2)) - x


@pytest.fixture(scope="module")
def unchecked_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("unchecked") / "model.onnx"
    export(unchecked, [torch.ones(2, 12)], path, cuda_kernels=True)
    return path


def test_a_users_stream(unchecked_model):
    stream = torch.cuda.Stream()
    session = session_of(unchecked_model, "cuda", user_compute_stream=stream.cuda_stream)
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    x, new, out = (torch.randn(30, 12, device="cuda") for _ in range(3))
    binding = bind_tensors(session, [x], [out])
    session.run_with_iobinding(binding)
    torch.cuda._sleep(1)  # Loading its kernel would wait for the GPU.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # A kernel on any other stream would overtake this wait and read the old values.
        torch.cuda._sleep(400_000_000)
        x.copy_(new)
        session.run_with_iobinding(binding, options)
        assert not stream.query(), "the run waited for the stream"
    stream.synchronize()
    assert_as_pytorch([out.cpu()], unchecked, [new.cpu()])


def test_a_cuda_graph_replays_with_new_values(unchecked_model):
    """The provider refuses to capture a graph that has a node on the CPU."""
    session = session_of(unchecked_model, "cuda", enable_cuda_graph=True)
    x, out = (torch.empty(30, 12, device="cuda") for _ in range(2))
    binding = bind_tensors(session, [x], [out])
    for _ in range(4):
        x.normal_()
        torch.cuda.synchronize()
        session.run_with_iobinding(binding)
        assert_as_pytorch([out.cpu()], unchecked, [x.cpu()])


def test_a_kernel_that_checks_is_never_replayed_in_a_graph(tmp_path):
    """In a process of its own, as the capture fails."""
    script = """if True:
        import os, numpy as np, onnxruntime, ort_bridge
        session = ort_bridge.create_session(
            "model.onnx", "cuda", kernels="model.kernels.so", enable_cuda_graph=True
        )
        arrays = np.ones((2, 3), "f"), np.int64([0, 1]), np.ones((5, 3), "f")
        x, rows, out = (onnxruntime.OrtValue.ortvalue_from_numpy(x, "cuda") for x in arrays)
        binding = session.io_binding()
        binding.bind_ortvalue_input("x0", x)
        binding.bind_ortvalue_input("x1", rows)
        binding.bind_ortvalue_output("out", out)
        for _ in range(2):
            try:
                session.run_with_iobinding(binding)
            except Exception as error:
                print("refused:", error, flush=True)
        os._exit(0)
    """
    args, path = (torch.ones(2, 3), torch.tensor([0, 1])), tmp_path / "model.onnx"
    export(lambda *x: add_rows(*x, 5), args, path, cuda_kernels=True, output_names=["out"])
    done = serve(script, tmp_path)
    assert done.stdout.count("refused:") == 2, done.stdout + done.stderr
    assert "cannot be captured in a CUDA graph" in done.stdout + done.stderr
