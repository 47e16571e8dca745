"""DETR and wav2vec2 keep their outputs when optimised, and wav2vec2 trains reproducibly."""

import copy

import pytest
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image

from benchmarks.harness.case import deterministically
from tests.support.downloads import require_download
from tests.support.rewriting import summary
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._target import Target

pytestmark = pytest.mark.slow

DETR, WAV2VEC2 = "facebook/detr-resnet-50", "facebook/wav2vec2-base-960h"


def optimized(model, backend):
    return optimize_with(copy.deepcopy(model), backend)


def replaced(backend):
    return {each.split(":")[0] for graph in backend.graphs for each in summary(graph)}


def ops_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, {event.name for event in profile.events()}


def speech(device="cpu"):
    labels = torch.randint(1, 32, (2, 9), device=device)
    labels[1, 5:] = -100
    return {"input_values": torch.randn(2, 8000, device=device), "labels": labels}


@torch.no_grad()
def test_detr_finds_the_person():
    require_download(DETR)
    model = transformers.AutoModelForObjectDetection.from_pretrained(DETR)
    size = {"shortest_edge": 256, "longest_edge": 320}
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as photograph:
        inputs = transformers.AutoImageProcessor.from_pretrained(DETR, size=size)(
            photograph, return_tensors="pt"
        )
    backend = Backend(Target.ANY_DTYPE, "eager")
    ours, stock = optimized(model, backend)(**inputs), model(**inputs)
    for name in "logits", "pred_boxes":
        torch.testing.assert_close(ours[name], stock[name], rtol=1e-3, atol=1e-3)
    assert "person" in {
        model.config.id2label.get(each) for each in ours.logits[0].argmax(1).tolist()
    }
    assert {"attention", "multi_linear"} <= replaced(backend)


@torch.no_grad()
def test_wav2vec2_keeps_its_logits_and_its_loss():
    require_download(WAV2VEC2)
    model, inputs = transformers.AutoModelForCTC.from_pretrained(WAV2VEC2), speech()
    backend = Backend(Target.ANY_DTYPE, "eager")
    ours, ops = ops_of(lambda: optimized(model, backend)(**inputs))
    torch.testing.assert_close(dict(ours), dict(model(**inputs)), rtol=1e-3, atol=1e-3)
    assert "Kernels::ctc_loss" in ops
    assert "attention" in replaced(backend)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_fine_tuning_step_repeats_in_deterministic_mode(device):
    """On a GPU, PyTorch's own CTC raises in that mode."""
    config = transformers.Wav2Vec2Config(
        hidden_size=128, num_attention_heads=2, intermediate_size=256, num_hidden_layers=2,
        conv_dim=[32] * 7, layerdrop=0,
    )  # fmt: skip
    model, inputs = transformers.Wav2Vec2ForCTC(config).to(device), speech(device)
    model.freeze_feature_encoder()
    backend = Backend() if device == "cuda" else Backend(Target.ANY_DTYPE, "aot_eager")
    ours = optimized(model, backend)

    def gradients():
        transformers.set_seed(0)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = ours(**inputs).loss
        return torch.autograd.grad(loss, [x for x in ours.parameters() if x.requires_grad])

    first = deterministically(gradients)
    second, ops = ops_of(lambda: deterministically(gradients))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert all(each.isfinite().all() for each in first)
    assert first[-1].any()
    assert "Kernels::_ctc_loss_backward" in ops
