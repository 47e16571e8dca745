"""Stock models are exported onto our ops."""

import copy

import onnx
import pytest
import torch

import ort_bridge
from benchmarks import onnx_bert
from benchmarks.runtimes import stock_bert
from ort_bridge._format import DOMAIN
from ort_bridge.exporting import _graphs
from tests.support.exported_models import LAYERS, MODELS
from tests.support.masked_attention import assert_our_kernels_ran
from tests.support.onnx_models import (
    Function,
    bind_tensors,
    cpu_session,
    export_quietly,
    node_type_of,
    our_node_types,
    run_session,
)
from torch_kernels.benchmark import WrongResultError

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:# The axis name")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def export_stock(name, path, device="cpu", *, is_dynamic=True):
    model = MODELS[name].make(device)
    # A dynamic size of 1 must not become a constant.
    example, shapes = model.inputs(1, 9), model.dynamic_shapes("batch", "length")
    if not is_dynamic:
        example, shapes = model.inputs(3, 150), None
    ort_bridge.export(model, example, path, dynamic_shapes=shapes)
    assert our_node_types(path) == list(map(node_type_of, MODELS[name].rows))
    return model


@pytest.mark.parametrize("name", MODELS)
def test_a_stock_model_runs_at_other_sizes_with_only_our_nodes_in_its_layers(name, path):
    model = export_stock(name, path)
    nodes = onnx.load(path).graph.node
    ours = [index for index, node in enumerate(nodes) if node.domain == DOMAIN]
    assert all(all(nodes[index].output) for index in ours), "our kernels write every output"
    # From the first attention to the last norm. A Reshape is no copy, and its shape is on the host.
    first = next(index for index in ours if nodes[index].op_type == "MultiHeadAttention")
    others = {node.op_type for node in nodes[first : ours[-2]] if node.domain != DOMAIN}
    assert others <= ({"Reshape"} if name == "llama" else set())
    assert "GatherND" not in {node.op_type for node in nodes}
    assert name in ("vit", "llama") or "Transpose" not in {node.op_type for node in nodes}

    session = cpu_session(path, with_library=True)
    assert session.get_inputs()[0].shape[0] == "batch"
    for sizes in (1, 1), (3, 21):
        inputs = model.inputs(*sizes)
        model.assert_accurate(run_session(session, inputs), inputs)


@pytest.mark.ort_cuda
@pytest.mark.parametrize(
    ("name", "is_dynamic"), [("bert", False), *((name, True) for name in MODELS)]
)
@pytest.mark.parametrize("device", ["cuda"])
def test_a_stock_model_replays_our_kernels_in_a_cuda_graph(
    name, is_dynamic, device, on_hopper, path
):
    model = export_stock(name, path, device, is_dynamic=is_dynamic)
    inputs, plain = model.inputs(3, 150), ort_bridge.create_session(path, device)
    assert_our_kernels_ran(lambda: run_session(plain, inputs), LAYERS, is_fused=on_hopper)

    session = ort_bridge.create_session(path, device, enable_cuda_graph=True)
    with torch.no_grad():
        outputs = [torch.full_like(out, torch.nan).contiguous() for out in model(*inputs)]
    binding = bind_tensors(session, inputs, outputs)
    for _ in range(5):
        for tensor, values in zip(inputs, model.inputs(3, 150), strict=True):
            tensor.copy_(values.roll(int(torch.randint(3, ())), 0))
        torch.cuda.synchronize()
        session.run_with_iobinding(binding)
        model.assert_accurate(outputs, inputs)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Linear(128, 128)
        self.eval()

    def forward(self, x, skip):
        return self.dense(x).relu() + skip


def layer_inputs(rows):
    return torch.randn(rows, 128), torch.randn(rows, 128)


def assert_runs(path, model, rows):
    inputs = layer_inputs(rows)
    torch.testing.assert_close(*run_session(cpu_session(path), inputs), model(*inputs))


@pytest.mark.filterwarnings("ignore:from_dynamic_axes_to_dynamic_shapes is deprecated")
def test_dynamic_axes_names_and_keywords_outlive_the_rewrite(path):
    model, (x, skip) = Layer(), layer_inputs(2)
    before = copy.deepcopy(model.state_dict())
    export_quietly(
        model,
        (x, {"skip": skip}),
        path,
        input_names=["tokens", "states"],
        output_names=["result"],
        dynamic_axes={"tokens": {0: "rows"}, "states": [0], "result": {0: "rows"}},
    )
    graph = onnx.load(path).graph
    assert [node.op_type for node in graph.node] == ["Linear"]
    assert [onnx.helper.printable_value_info(each) for each in (*graph.input, *graph.output)] == [
        f"%{name}[FLOAT, rowsx128]" for name in ("tokens", "states", "result")
    ]
    assert_runs(path, model, 7)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_exported_program_is_rewritten_in_a_copy(path):
    model = Layer()
    program = torch.export.export(model, layer_inputs(2))
    before = str(program)
    export_quietly(program, (), path)
    assert str(program) == before
    assert our_node_types(path) == ["Linear"]
    assert_runs(path, model, 2)


def test_verify_compares_with_the_model_before_the_rewrite(path, monkeypatch):
    x = torch.rand(8) + 1
    monkeypatch.setattr(_graphs, "rewritten", lambda *_: torch.export.export(Function(abs), (x,)))
    with pytest.warns(UserWarning, match="differs from PyTorch's"):
        ort_bridge.export(Function(torch.neg), x, path, verify=True)


def test_the_model_is_traced_as_pytorch_would_trace_it(path):
    model = Function(lambda x: -x if torch.onnx.is_in_onnx_export() else x.abs()).train()
    with pytest.warns(UserWarning, match="in training mode"):
        ort_bridge.export(model, torch.ones(2), path)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Neg"]


def test_an_opset_too_old_for_our_ops_gets_the_plain_model(path):
    model = Layer()
    with pytest.warns(UserWarning, match="not moved onto our ops: .* at least 18"):
        ort_bridge.export(model, layer_inputs(2), path, opset_version=17)
    assert not our_node_types(path)
    assert_runs(path, model, 2)


def test_the_benchmarks_variants_agree(tmp_path):
    config = MODELS["bert"].config | {"num_hidden_layers": 1, "vocab_size": 1000}
    shape, ours = (2, 12), onnx_bert.Variant(onnx_bert.OURS, (2, 12))
    variants = ours, ours._replace(exporter=onnx_bert.PLAIN), onnx_bert.Variant(onnx_bert.OPTIMISED)
    stock_bert.save_exact(config, shape, tmp_path)
    servers = {}
    for variant in variants:
        onnx_bert.export(variant, config, "cuda", tmp_path)
        servers[variant.name] = onnx_bert.Server(variant.path(tmp_path, "cuda"), shape, "cpu", 1)
    times, errors = onnx_bert.measure(servers, shape, tmp_path, rounds=1)
    assert times.keys() == servers.keys()
    stock_bert.check_errors(errors, [ours.name])
    with pytest.raises(WrongResultError, match="against float64"):
        stock_bert.check_errors(errors | {ours.name: 0.005}, [ours.name])
