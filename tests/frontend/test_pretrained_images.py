"""ResNet-18, ResNet-50 and AlexNet keep their outputs when optimised, on the CPU and on a GPU."""

import copy
from collections import Counter

import pytest
import timm
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch import nn
from torchvision.models import AlexNet

from tests.support.accuracy import assert_accurate
from tests.support.downloads import require_download
from tests.support.rewriting import summary
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target

pytestmark = pytest.mark.slow

PRETRAINED = "timm/resnet18.a1_in1k"
MILITARY_UNIFORM = 652


def resnet_counts(blocks, depth, shortcuts):
    """A block ends in one op with its sum. Where the shortcut is a convolution, that op is it."""
    return {
        "conv2d: batch_norm + relu": 1 + blocks * (depth - 1),
        "conv2d: batch_norm + residual + relu": blocks,
        "conv2d: batch_norm": shortcuts,
        "linear: bias": 1,
    }


COUNTS = {
    "resnet18": resnet_counts(blocks=8, depth=2, shortcuts=3),
    "resnet50": resnet_counts(blocks=16, depth=3, shortcuts=4),
    "alexnet": {"conv2d: bias + relu": 5, "linear: bias + relu": 1, "mlp: relu": 1},
}


def seeded(name):
    if name == "alexnet":
        return AlexNet().eval()
    model = timm.create_model(name).eval()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.bias, norm.running_mean):
            nn.init.normal_(tensor, std=0.2)
        for tensor in (norm.weight, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)
    return model


@torch.no_grad()
def check(model, name, images, backend):
    """Against the stock model on the images' device, and in float64 on the CPU."""
    model = model.to(images.dtype)
    exact = copy.deepcopy(model).double()(images.cpu().double()).to(images.device)
    stock = model.to(images.device)(images)
    ours = optimize_with(model, backend)(images)
    assert_accurate(ours, stock, exact)
    assert [Counter(summary(graph)) for graph in backend.graphs] == [COUNTS[name]]
    return ours


def test_resnet18_classifies_the_photograph():
    require_download(PRETRAINED)
    model = timm.create_model(f"hf-hub:{PRETRAINED}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as photograph:
        images = transform(photograph)[None].bfloat16()
    logits = check(model, "resnet18", images, Backend(Target.HOPPER, "eager"))
    assert MILITARY_UNIFORM in logits[0].topk(5).indices


@pytest.mark.parametrize("name", ["resnet50", "alexnet"])
def test_on_the_references(name):
    check(seeded(name), name, torch.randn(2, 3, 64, 64), Backend(Target.ANY_DTYPE, "eager"))


@pytest.mark.hopper
@pytest.mark.parametrize("name", COUNTS)
def test_on_the_kernels(name):
    images = torch.randn(4, 3, 64, 64).bfloat16().cuda()
    check(seeded(name), name, images, Backend(Target.DEVICE, "eager"))


@pytest.mark.hopper
def test_under_inductor():
    check(seeded("resnet18"), "resnet18", torch.randn(4, 3, 64, 64).bfloat16().cuda(), Backend())
