"""Stock image classifiers, and what the bridges make of them."""

import copy
from typing import NamedTuple

import pytest
import torch

from tests.support.accuracy import assert_accurate
from tests.support.exported_layers import with_statistics


class Classifier(NamedTuple):
    name: str
    side: int
    rows: dict[str, int]  # How often an export in half precision calls each row of the op table.

    def make(self, *, pretrained=False):
        """In float32 on the CPU, and channels-last, as the models that are served on a GPU are."""
        if self.name == "alexnet":
            model = pytest.importorskip("torchvision").models.alexnet()
            for weight in (each for each in model.parameters() if each.dim() > 1):
                # As initialised, the logits would be little more than the last bias.
                torch.nn.init.kaiming_normal_(weight)
        else:
            model = pytest.importorskip("timm").create_model(self.name, pretrained=pretrained)
        for name, module in () if pretrained else model.named_modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                with_statistics(module)
                if name.endswith(("bn2", "bn3")):
                    module.weight.data *= 0.5  # Or the blocks' sums would overflow float16.
        return model.to(memory_format=torch.channels_last).requires_grad_(False).eval()

    def images(self, batch):
        return torch.randn(batch, 3, self.side, self.side).half()

    def assert_gives_the_cpus_logits(self, run, model):
        """`run` is `model` in float16. Its folded weights are judged by the unrounded ones."""
        x = self.images(3)
        logits, exact = run(x).cpu(), copy.deepcopy(model).double()(x.double())
        assert_accurate(logits, copy.deepcopy(model).half()(x), exact)
        assert exact.std(0).mean() > 8 * (logits - exact).abs().mean(), "the images hardly matter"


RESNET18 = Classifier("resnet18.a1_in1k", 64, {"conv2d": 20, "linear": 1})
RESNET50 = Classifier("resnet50", 64, {"conv2d": 53, "linear": 1})
ALEXNET = Classifier("alexnet", 224, {"conv2d": 5, "mlp": 1, "linear": 1})


def classifiers(*choices):
    return pytest.mark.parametrize("classifier", choices, ids=lambda each: each.name)


every_classifier = classifiers(RESNET18, RESNET50, ALEXNET)
# ResNet-50 takes long, and shows the CPU nothing that ResNet-18 does not.
quick_classifiers = classifiers(RESNET18, ALEXNET)
