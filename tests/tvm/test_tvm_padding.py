"""Compiled models leave out their padding."""

import copy

import pytest
import torch
from torch.export import Dim

import tvm_bridge
from tests.support.padded import assert_berts_states, ragged_batches, small_bert
from tests.support.tvm_models import TARGETS

pytestmark = pytest.mark.slow


def test_a_saved_model_takes_any_batch(device, tmp_path):
    stock, batches = small_bert(), ragged_batches()
    shapes = ({0: Dim("batch"), 1: Dim("length", max=512)},) * 2
    half = copy.deepcopy(stock).half()
    model = tvm_bridge.compile(half, batches[0], TARGETS[device], shapes, skip_padding=True)
    model.save(tmp_path / "model.so")
    loaded = tvm_bridge.load(tmp_path / "model.so")
    for batch in batches:
        assert_berts_states(loaded(*(x.to(device) for x in batch)).values(), stock, *batch)


def test_a_classifier_skips_unasked(device, monkeypatch):
    monkeypatch.setattr("torch_kernels.rewrite.padding._worth._LEAST_FLOPS_ON_CPU", 1e6)
    stock, (example, batch, *_) = small_bert("BertForSequenceClassification"), ragged_batches()
    mod, params = tvm_bridge.convert_to_relax(stock, example, skip_padding=None)
    products = [line for line in mod["main"].script().splitlines() if "R.matmul" in line]
    assert any("R.Tensor((s" in line for line in products)
    assert not any("R.Tensor((160," in line for line in products)
    model = tvm_bridge.compile(mod, target=TARGETS[device], params=params)
    found = model(*(x.to(device) for x in batch))
    torch.testing.assert_close(found["logits"].cpu(), stock(*batch).logits, rtol=1e-3, atol=1e-4)
