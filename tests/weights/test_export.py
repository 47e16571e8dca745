"""A quantised model stays small outside PyTorch."""

import copy

import onnx
import pytest
import torch
from torch import nn

import ort_bridge
import torch_kernels

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    layers = nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 256), nn.Linear(256, 256)
    model = nn.Sequential(*layers).half().eval()
    for index, form in (0, "int4"), (2, "int8"), (3, "fp8"):
        torch_kernels.quantize_weights(model[index], form, progress=False)
    return model


@pytest.mark.filterwarnings("ignore:This model is exported in float32")
@pytest.mark.parametrize(
    ("dtype", "op_type"), [(torch.float16, "QuantizedLinear"), (torch.float32, "Linear")]
)
def test_onnx(model, dtype, op_type, tmp_path):
    model = copy.deepcopy(model).to(dtype)
    x, path = torch.randn(3, 512, dtype=dtype), tmp_path / "model.onnx"
    ort_bridge.export(model, (x,), path, input_names=["x"])
    assert [node.op_type for node in onnx.load(path).graph.node if node.domain] == [op_type] * 3
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    assert size < 1.3 * sum(each.nbytes for each in model.parameters())
    (found,) = ort_bridge.create_session(path, "cpu").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x), rtol=0, atol=2e-3)


def test_tvm(model):
    import tvm_bridge

    x = torch.randn(3, 512).half()
    torch.testing.assert_close(tvm_bridge.compile(model, (x,))(x), model(x), rtol=0, atol=2e-3)
