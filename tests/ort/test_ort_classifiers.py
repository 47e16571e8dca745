"""ResNets and AlexNet in ONNX Runtime."""

from collections import Counter

import onnx
import pytest
import torch

import ort_bridge
from ort_bridge._format import DOMAIN
from tests.support.exported_classifiers import RESNET18, every_classifier, quick_classifiers
from tests.support.onnx_models import cpu_session, kept_by_cuda_session, node_type_of, run_session

pytestmark = pytest.mark.slow


def export(classifier, model, path):
    """Returns how many of each of our nodes the file has."""
    options = {"dtype": torch.float16, "dynamic_shapes": ({0: "batch"},)}
    graph = ort_bridge.export(model, classifier.images(2), path, **options).model.graph
    assert not {"BatchNormalization", "Conv"} & {node.op_type for node in graph}
    for node in (node for node in graph if node.op_type == "Transpose"):
        ends = {each.op_type for each in (*node.predecessors(), *node.successors())}
        assert ends != {"Conv2dNhwc"} or node.inputs[0].is_graph_input()
    for node in (node for node in graph if node.op_type == "Conv2dNhwc"):
        assert all(value.is_initializer() for value in node.inputs[1:3])
    assert not any("running_" in name for name in graph.initializers)
    return Counter(node.op_type for node in graph if node.domain == DOMAIN)


def assert_runs(classifier, model, session):
    classifier.assert_gives_the_cpus_logits(lambda x: run_session(session, (x,))[0], model)


def nodes_of(classifier):
    return {
        node_type_of(row.replace("conv2d", "conv2d_nhwc")): count
        for row, count in classifier.rows.items()
    }


@quick_classifiers
def test_on_the_cpu(classifier, tmp_path):
    model = classifier.make(pretrained=classifier is RESNET18)
    assert export(classifier, model, tmp_path / "model.onnx") == nodes_of(classifier)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    assert_runs(classifier, model, cpu_session(tmp_path / "model.onnx"))


@pytest.mark.ort_cuda
@every_classifier
@pytest.mark.parametrize("device", ["cuda"])
def test_on_a_gpu(classifier, device, on_hopper, tmp_path):
    model = classifier.make()
    assert export(classifier, model, tmp_path / "model.onnx") == nodes_of(classifier)
    session, kept = kept_by_cuda_session(tmp_path / "model.onnx")
    assert kept.count("Conv2dNhwc") == classifier.rows["conv2d"] * on_hopper
    assert_runs(classifier, model, session)
