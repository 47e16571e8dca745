"""`load_model`."""

import sys

import onnx
import pytest
import timm
import torch
from onnx.reference import ReferenceEvaluator

from torch_kernels.benchmark import ModelInfo, load_model

PARAMETERS = {
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "resnet101": 44_549_160,
    "mobilenet_v2": 3_504_872,
    "efficientnet_b0": 5_288_548,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_each_name_gives_its_architecture(name):
    with torch.device("meta"):
        model, info = load_model(name, pretrained=False, device="meta")
    assert info == ModelInfo(name, (1, 3, 224, 224), PARAMETERS[name], "pytorch")
    assert not model.training


@pytest.mark.slow
def test_the_model_runs_on_the_default_device(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    model, info = load_model("resnet18", pretrained=False)
    assert model(torch.zeros(info.input_shape, device=device)).shape == (1, 1000)


@pytest.mark.slow
def test_both_frameworks_give_the_same_trained_model():
    model, _ = load_model("resnet18", device="cpu")
    proto, info = load_model("resnet18", "onnx")
    assert model.bn1.running_mean.abs().max() > 0  # zero in a new model
    assert (info.framework, info.num_params) == ("onnx", PARAMETERS["resnet18"])
    onnx.checker.check_model(proto)
    images = torch.randn(1, *info.input_shape[1:])
    (logits,) = ReferenceEvaluator(proto).run(["logits"], {"images": images.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(images), atol=1e-3, rtol=1e-3)
    assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_wrong_names_list_the_right_ones():
    with pytest.raises(ValueError, match="model_name is 'vgg', but must be one of resnet18, "):
        load_model("vgg")
    with pytest.raises(ValueError, match="framework is 'tvm', but must be one of pytorch, onnx"):
        load_model(framework="tvm")


@pytest.mark.parametrize("package", ["timm", "onnx", "onnxscript"])
def test_a_missing_package_says_what_to_install(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"pip install {package}`.*torch_kernels\[bench\]"):
        load_model(framework="onnx")


def test_a_failed_download_offers_random_weights(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(OSError, match=r"weights of resnet50.*pretrained=False.*no route"):
        load_model()
