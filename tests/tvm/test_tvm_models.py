"""Whole models through TVM: pretrained on the CPU, and with seeded weights on the GPU."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import tvm_bridge
from tests.support.accuracy import assert_accurate

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "minilm.py"


@pytest.fixture(scope="module")
def minilm():
    pytest.importorskip("transformers")
    return runpy.run_path(str(EXAMPLE))


def compile_encoder(encoder, ids, mask, target):
    sizes = {0: Dim("batch"), 1: Dim("tokens", max=512)}
    return tvm_bridge.compile(encoder, (ids[:2, :6], mask[:2, :6]), target, (sizes, sizes))


def test_resnet18(device):
    pytest.importorskip("timm")
    model, shape = tvm_bridge.load_pytorch_model("resnet18", device == "cpu", device)
    assert shape == (1, 3, 224, 224)
    mod, params = tvm_bridge.convert_to_relax(model, shape)
    compiled = tvm_bridge.compile(mod, target="llvm" if device == "cpu" else "cuda", params=params)
    image = torch.randn(shape, device=device)
    with torch.no_grad():
        exact = model.double()(image.double())
    torch.testing.assert_close(compiled(image), exact.float(), rtol=1e-4, atol=1e-4)


def test_minilm_at_other_sizes(minilm):
    bert, batch = minilm["load_pretrained"](minilm["DEFAULT_MODEL"])
    original = minilm["SentenceEncoder"](copy.deepcopy(bert))
    assert minilm["swap_modules"](bert) > 0
    ids, mask = batch["input_ids"], batch["attention_mask"]
    assert not mask.all(), "the batch should be padded"
    compiled = compile_encoder(minilm["SentenceEncoder"](bert), ids, mask, "llvm")
    for rows in (1, 7):
        args = ids[:rows], mask[:rows]
        torch.testing.assert_close(compiled(*args), original(*args))


@pytest.mark.hopper
def test_bert_runs_our_kernels(minilm):
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=2, intermediate_size=1536)
    bert = BertModel(config).to("cuda", torch.float16)
    original = minilm["SentenceEncoder"](copy.deepcopy(bert))
    minilm["swap_modules"](bert)
    ids = torch.randint(1000, (7, 19), device="cuda")
    mask = (torch.arange(19) < torch.arange(13, 20).unsqueeze(1)).long().cuda()
    compiled = compile_encoder(minilm["SentenceEncoder"](bert), ids, mask, "auto")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ours = compiled(ids, mask)
        torch.cuda.synchronize()
    assert sum("tk::" in event.name for event in profile.events()) >= 12
    with torch.no_grad():
        assert_accurate(ours, original(ids, mask), original.float()(ids, mask).double())
