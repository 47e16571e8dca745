"""ResNets and AlexNet in TVM."""

import copy
from collections import Counter

import pytest
from torch.export import Dim

import tvm_bridge
from tests.support.exported_classifiers import RESNET18, every_classifier, quick_classifiers
from tests.support.tvm_models import HOPPER, assert_cuda_compiles
from tvm_bridge.importing import _translation

pytestmark = pytest.mark.slow


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of our library that are imported."""
    counts, op_name = Counter(), _translation.op_name

    def counting(node):
        counts[op_name(node)] += 1
        return op_name(node)

    monkeypatch.setattr(_translation, "op_name", counting)
    return counts


def compile_in_float16(classifier, model, target):
    shapes = ({0: Dim("batch", max=1024)},)
    return tvm_bridge.compile(copy.deepcopy(model).half(), classifier.images(2), target, shapes)


@quick_classifiers
def test_on_the_cpu(classifier):
    model = classifier.make(pretrained=classifier is RESNET18)
    classifier.assert_gives_the_cpus_logits(compile_in_float16(classifier, model, "llvm"), model)


def test_folded_convolutions_are_library_calls_on_hopper(calls, monkeypatch):
    monkeypatch.delenv("TORCH_KERNELS_ARCH", raising=False)
    assert_cuda_compiles(compile_in_float16(RESNET18, RESNET18.make(), HOPPER))
    assert calls == RESNET18.rows


@pytest.mark.hopper
@every_classifier
def test_on_a_gpu(classifier, calls):
    model = classifier.make()
    compiled = compile_in_float16(classifier, model, "cuda")
    assert calls == classifier.rows
    classifier.assert_gives_the_cpus_logits(lambda x: compiled(x.cuda()), model)
