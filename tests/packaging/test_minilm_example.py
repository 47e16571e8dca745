"""Whole BERT models keep their embeddings and training losses on our modules."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import torch_kernels
from tests.support import c_api
from tests.support.accuracy import assert_accurate
from tests.support.downloads import require_download

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example():
    path = Path(__file__).parents[2] / "examples" / "minilm.py"
    return SimpleNamespace(**runpy.run_path(str(path)))


@pytest.fixture(scope="module")
def minilm(example):
    require_download(example.DEFAULT_MODEL)
    return example.load_pretrained(example.DEFAULT_MODEL)


def compare(example, model, batch, autocast):
    """Returns our result, PyTorch's and PyTorch's in float64."""
    swapped = copy.deepcopy(model)
    assert example.swap_modules(swapped) == 6 * model.config.num_hidden_layers + 1
    assert swapped.encoder.layer[0].intermediate.dense.activation == "gelu"
    assert list(swapped.state_dict()) == list(model.state_dict())
    assert not any(isinstance(module, torch_kernels.nn.Linear) for module in model.modules())
    return (
        example.embed_and_fine_tune(swapped, batch, 3, autocast),
        example.embed_and_fine_tune(copy.deepcopy(model), batch, 3, autocast),
        example.embed_and_fine_tune(copy.deepcopy(model).double(), batch, 3, False),
    )


def test_pretrained_minilm(example, minilm):
    ours, pytorch, exact = compare(example, *minilm, autocast=False)
    assert_accurate(ours, pytorch, exact)
    assert ours.losses[-1] < ours.losses[0]
    nearest_answers = (ours.embeddings[0::2] @ ours.embeddings[1::2].T).argmax(1)
    assert nearest_answers.tolist() == [0, 1, 2, 3]


@pytest.mark.usefixtures("minilm")
def test_the_command(example, capsys):
    assert example.main(["--device", "cpu", "--steps", "2"]) == 0
    assert "OK: embeddings differ" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_bert_base_under_autocast(example, device, on_hopper):
    model, batch = example.make_random_bert_base(device)
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    results = compare(example, model, batch, autocast=True)
    # Both are float32 tensors that carry bfloat16's precision, so they are judged at that.
    ours, pytorch = ([tensor.bfloat16() for tensor in result] for result in results[:2])
    assert_accurate(ours, pytorch, results[2])

    example.swap_modules(model)
    launched = c_api.kernel_launched_by(lambda: example.embed(model, batch, autocast=True))
    assert launched.startswith("gemm_sm90") == on_hopper
