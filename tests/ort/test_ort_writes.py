"""A model that writes to a cache."""

import onnx
import pytest
import torch

import ort_bridge
from tests.support.cached_attention import Step, assert_decodes, step_inputs
from tests.support.onnx_models import cpu_session, export_quietly
from torch_kernels import write_cache_

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path, length = tmp_path_factory.mktemp("step") / "step.onnx", {2: "length"}
    shapes = None, None, None, length, length, None
    export_quietly(Step(returns_caches=True), step_inputs("cpu"), path, dynamic_shapes=shapes)
    return path


def in_place(session, device):
    """The session as a step, with each cache bound as an input and as an output."""

    def step(*inputs):
        binding, outputs = session.io_binding(), (torch.empty_like(inputs[0]), *inputs[3:5])
        for bind, values, tensors in [
            (binding.bind_input, session.get_inputs(), inputs),
            (binding.bind_output, session.get_outputs(), outputs),
        ]:
            for value, x in zip(values, tensors, strict=True):
                dtype = (
                    onnx.TensorProto.FLOAT16 if x.is_floating_point() else onnx.TensorProto.INT64
                )
                bind(value.name, device, 0, dtype, x.shape, x.data_ptr())
        if device == "cuda":
            torch.cuda.synchronize()
        session.run_with_iobinding(binding)
        return outputs[0]

    return step


def test_the_writes_are_the_outputs(path):
    graph = onnx.load(path).graph
    written = [node.output[0] for node in graph.node if node.op_type == "WriteCache"]
    assert written == [value.name for value in graph.output[1:]]


@pytest.mark.parametrize("with_library", [False, True])
def test_the_bodies_work_in_place(path, with_library):
    assert_decodes(in_place(cpu_session(path, with_library=with_library), "cpu"), "cpu", length=9)


@pytest.mark.ort_cuda
def test_the_kernel_works_in_place(path):
    session = ort_bridge.create_session(path, "cuda")
    assert_decodes(in_place(session, "cuda"), "cuda", length=9)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        in_place(session, "cuda")(*step_inputs("cuda"))
    names = [event.name for event in profile.events()]
    assert sum("write_cache_kernel" in name for name in names) == 2
    assert not any("Memcpy DtoD" in name for name in names)


class OwnCache(torch.nn.Module):
    def __init__(self, cache):
        super().__init__()
        self.register_buffer("cache", cache)

    def forward(self, values, starts):
        return write_cache_(self.cache, values, starts)


def test_a_write_that_would_be_lost_is_refused(tmp_path):
    _, values, _, cache, _, starts = inputs = step_inputs("cpu")
    with pytest.raises(NotImplementedError, match="changes keys, values in place"):
        export_quietly(Step(), inputs, tmp_path / "model.onnx")
    with pytest.raises(NotImplementedError, match="changes cache in place"):
        export_quietly(OwnCache(cache).eval(), (values, starts), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
