"""Exported files leave out their padding, with our library and without."""

import functools

import onnx
import pytest
import torch

import ort_bridge
from ort_bridge._every_token import with_every_token
from ort_bridge._format import COUNTING_NODE
from tests.op_table import OPS
from tests.support.onnx_models import (
    bind_tensors,
    cpu_session,
    export_quietly,
    export_samples,
    kept_by_cuda_session,
    run_session,
    stock_cuda_session,
)
from tests.support.padded import MASKS, assert_berts_states, ragged_batches, small_bert

pytestmark = pytest.mark.slow

DYNAMIC = ({0: "batch", 1: "length"},) * 2


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(dtype):
        stock, path = small_bert(), tmp_path_factory.mktemp("bert") / "model.onnx"
        options = {"dtype": dtype, "skip_padding": True, "external_data": True}
        export_quietly(stock, ragged_batches()[0], path, dynamic_shapes=DYNAMIC, **options)
        return stock, path

    return export


def counts_tokens(path):
    return any(node.name.startswith(COUNTING_NODE) for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_on_the_cpu(exported, dtype):
    stock, path = exported(dtype)
    onnx.checker.check_model(path, full_check=True)
    session = cpu_session(path)
    for batch in ragged_batches():
        assert_berts_states(run_session(session, batch), stock, *batch)


def test_packed_attention_without_our_library(tmp_path):
    op = next(each for each in OPS if each.name == "attention")
    packed = [name for name in op.samples if name.startswith("sequences")]
    assert packed
    exported = export_samples(op, torch.float16, tmp_path / "samples.onnx", samples=packed)
    exported.assert_accurate(cpu_session(exported.path))


def test_the_products_take_the_real_tokens(exported):
    model = onnx.load(exported(torch.float16)[1])
    names = [x.output[0] for x in model.graph.node if x.op_type in ("Mlp", "MultiHeadAttention")]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = ort_bridge.create_session(model.SerializeToString(), "cpu")
    outputs = run_session(session, ragged_batches()[0])[2:]
    assert [x.shape for x in outputs] == [(1, MASKS["right"].sum(), 128)] * 2


def test_with_every_token_the_results_stay(exported):
    onnxruntime, (stock, path) = pytest.importorskip("onnxruntime"), exported(torch.float32)
    options = onnxruntime.SessionOptions()
    session = onnxruntime.InferenceSession(with_every_token(str(path), options), options)
    for batch in ragged_batches():
        assert_berts_states(run_session(session, batch), stock, *batch)


@pytest.mark.parametrize(
    ("class_name", "skip_padding", "skips"),
    [
        ("BertForSequenceClassification", None, True),
        ("BertForSequenceClassification", False, False),
        ("BertModel", None, False),
    ],
)
def test_by_default_no_output_changes(class_name, skip_padding, skips, tmp_path, monkeypatch):
    monkeypatch.setattr("torch_kernels.rewrite.padding._worth._LEAST_FLOPS_ON_CPU", 1e6)
    stock, batch, path = small_bert(class_name), ragged_batches()[1], tmp_path / "model.onnx"
    export_quietly(stock, batch, path, skip_padding=skip_padding)
    assert counts_tokens(path) == skips
    torch.testing.assert_close(run_session(cpu_session(path), batch)[0], stock(*batch)[0])


class Ends(torch.nn.Module):
    def __init__(self, part):
        super().__init__()
        self.bert, self.part = small_bert(), part
        self.eval()

    def forward(self, ids, mask):
        return self.bert(ids, mask)[0][:, self.part]


@pytest.mark.parametrize(("part", "batch"), [(0, 1), (slice(4), 4), (slice(-2, None), 4)])
def test_dynamic_sizes_stay_dynamic(part, batch, tmp_path, monkeypatch):
    monkeypatch.setattr("torch_kernels.rewrite.padding._worth._LEAST_FLOPS_ON_CPU", 1e6)
    stock, (first, second, *_, last) = Ends(part), ragged_batches()
    example = tuple(x[:batch] for x in first)
    export_quietly(stock, example, tmp_path / "model.onnx", dynamic_shapes=DYNAMIC)
    session = cpu_session(tmp_path / "model.onnx")
    for each in second, last:
        torch.testing.assert_close(run_session(session, each)[0], stock(*each))


def test_an_option_that_can_have_no_effect(tmp_path):
    model, x, path = torch.nn.ReLU().eval(), torch.ones(2), tmp_path / "model.onnx"
    with pytest.raises(ValueError, match="skip_padding=True needs optimize=True"):
        ort_bridge.export(model, x, path, skip_padding=True, optimize=False)
    with pytest.raises(ValueError, match="dynamic sizes are at least 2"):
        ort_bridge.export(model, x[:1], path, skip_padding=True, dynamic_shapes=({0: "batch"},))
    with pytest.warns(UserWarning, match="skip_padding=True has no effect: no attention"):
        ort_bridge.export(model, x, path, skip_padding=True)


@pytest.mark.ort_cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_on_a_gpu(exported, device, on_hopper):
    stock, path = exported(torch.float16)
    ours, kept = kept_by_cuda_session(path)
    assert ("MultiHeadAttention" in kept) or not on_hopper
    for session in ours, stock_cuda_session(path):
        for batch in ragged_batches():
            assert_berts_states(run_session(session, batch), stock, *batch)


@pytest.mark.ort_cuda
@pytest.mark.hopper
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_in_a_cuda_graph(exported, dtype):
    stock, path = exported(dtype)
    session = ort_bridge.create_session(path, "cuda", enable_cuda_graph=True)
    batches = ragged_batches()[: len(MASKS)]
    inputs = [x.cuda() for x in batches[0]]
    outputs = [x.to("cuda", dtype).detach() for x in stock(*batches[0]).to_tuple()]
    binding = bind_tensors(session, inputs, outputs)
    for batch in batches:
        for bound, x in zip(inputs, batch, strict=True):
            bound.copy_(x)
        torch.cuda.synchronize()
        session.run_with_iobinding(binding)
        assert_berts_states(outputs, stock, *batch)
