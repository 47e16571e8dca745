"""The options of `ort_bridge.export`, and what it does to the files around it."""

import copy
import warnings
from pathlib import Path

import onnx
import onnxscript.version_converter
import pytest
import torch
from onnxscript import opset18

import ort_bridge
import torch_kernels
from ort_bridge._format import DOMAIN
from tests.support.accuracy import assert_accurate
from tests.support.onnx_models import Function, cpu_session, export_quietly, run_session

pytestmark = pytest.mark.slow


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(10, 32)
        self.up = torch_kernels.nn.Linear(32, 64, activation="gelu")
        self.down = torch_kernels.nn.Linear(64, 32)
        self.register_buffer("order", torch.arange(32).flip(0))
        self.register_buffer("shift", torch.randn(32))
        self.eval()

    def forward(self, ids, x):
        x = self.embedding(ids) + x[:, self.order] + self.shift
        return self.down(self.up(x), residual=x)


@pytest.fixture
def model():
    return Block()


@pytest.fixture
def args():
    return torch.tensor([1, 7, 3]), torch.randn(3, 32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@torch.no_grad()
def assert_runs(path, model, args):
    onnx.checker.check_model(path, full_check=True)
    ids, x = args
    exact = copy.deepcopy(model).double()(ids, x.double())
    assert_accurate(*run_session(cpu_session(path), args), model(*args), exact)


def node_types_in(path):
    return [node.op_type for node in onnx.load(path).graph.node if node.domain == DOMAIN]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_options_pass_through(model, args, path):
    def add_as_sum(left, right):
        return opset18.Sum(left, right)

    ids, x = args
    batch = {0: torch.export.Dim("batch")}
    program = export_quietly(
        model,
        (ids,),
        str(path),
        kwargs={"x": x},
        dynamic_shapes={"ids": batch, "x": batch},
        input_names=["tokens", "states"],
        output_names=["result"],
        custom_translation_table={torch.ops.aten.add.Tensor: add_as_sum},
    )
    assert isinstance(program, torch.onnx.ONNXProgram)
    assert list(contents(path.parent)) == ["model.onnx"]
    graph = onnx.load(path).graph
    assert [each.name for each in (*graph.input, *graph.output)] == ["tokens", "states", "result"]
    assert [node.name for node in graph.node if node.domain] == ["up/Linear", "down/Linear"]
    assert "Sum" in {node.op_type for node in graph.node}
    assert_runs(path, model, (torch.arange(7), torch.randn(7, 32)))


def test_weights_can_be_inputs(model, args, path):
    export_quietly(model, args, path, export_params=False, keep_initializers_as_inputs=True)
    graph = onnx.load(path).graph
    assert not graph.initializer
    assert "up.weight" in {each.name for each in graph.input}


def test_an_exported_program_without_the_optimiser(model, args, path):
    export_quietly(torch.export.export(model, args), (), path, optimize=False)
    assert node_types_in(path) == ["Linear", "Linear"]
    assert_runs(path, model, args)


def test_verify_runs_the_finished_model(path):
    def negate_wrongly(x):
        return opset18.Abs(x)

    wrong = {torch.ops.aten.neg.default: negate_wrongly}
    model = Function(lambda x: (torch_kernels.gelu(x), -x))
    with pytest.warns(UserWarning, match="differs from PyTorch's") as caught:
        ort_bridge.export(
            model,
            torch.rand(8) + 1,
            path,
            verify=True,
            custom_translation_table=wrong,
            output_names=["right", "wrong"],
        )
    (message,) = (str(each.message) for each in caught if "differs" in str(each.message))
    assert "'wrong'" in message


def test_dtype_converts_a_copy(model, args, path):
    before = copy.deepcopy((model.state_dict(), args))
    ids, x = args
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*tensor-core")
        ort_bridge.export(model, (ids,), path, kwargs={"x": x}, dtype=torch.float16)
    torch.testing.assert_close((model.state_dict(), args), before, rtol=0, atol=0)
    stored = {each.data_type for each in onnx.load(path).graph.initializer}
    assert stored == {onnx.TensorProto.FLOAT16, onnx.TensorProto.INT64}
    assert_runs(path, model.half(), (ids, x.half()))


def test_bfloat16_weights_in_external_data(path):
    model, x = torch_kernels.nn.Linear(32, 64, activation="gelu").eval(), torch.randn(3, 32)
    ort_bridge.export(model, x, path, dtype=torch.bfloat16, external_data=True)
    assert len(contents(path.parent)["model.onnx.data"]) >= 32 * 64 * 2
    model, x = model.bfloat16(), x.bfloat16()
    (ours,) = run_session(cpu_session(path), (x,))
    assert_accurate(ours, model(x), model.double()(x.double()))


def test_each_float32_export_gives_one_notice(model, args, path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            ort_bridge.export(model, args, path)
    notices = [each for each in caught if "tensor-core kernels need float16" in str(each.message)]
    assert [notice.filename for notice in notices] == [__file__] * 2


def test_torch_onnx_export_gives_the_same(model, args, path):
    table = ort_bridge.translation_table()
    program = torch.onnx.export(model, args, custom_translation_table=table, verbose=False)
    with pytest.warns(UserWarning, match="tensor-core kernels"):
        ort_bridge.add_function_bodies(program).save(path)
    assert b".py" not in path.read_bytes()
    assert_runs(path, model, args)
    ours = export_quietly(model, args, path).model_proto
    theirs = program.model_proto
    assert theirs.functions == ours.functions
    assert [x for x in theirs.graph.node if x.domain] == [x for x in ours.graph.node if x.domain]
    assert "GatherND" not in [node.op_type for node in ours.graph.node]


def test_without_optimize_a_stock_model_exports_as_in_pytorch(path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()
    args = (torch.randn(2, 8),)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*tensor-core")
        ort_bridge.export(model, args, path, optimize=False)
    theirs = torch.onnx.export(model, args, verbose=False, optimize=False).model_proto
    assert onnx.printer.to_text(onnx.load(path)) == onnx.printer.to_text(theirs)


@pytest.mark.parametrize("opset", [18, 23])
def test_opsets(model, args, path, opset):
    export_quietly(model, args, path, opset_version=opset)
    stored = onnx.load(path)
    for scope in stored, *stored.functions:
        assert {entry.domain: entry.version for entry in scope.opset_import}[""] == opset
    assert_runs(path, model, args)


def test_an_opset_that_pytorch_fails_to_reach_is_refused(monkeypatch):
    monkeypatch.setattr(onnxscript.version_converter, "convert_version", lambda *_, **__: None)
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 22, "torch_kernels" : 1]>
        main (float[3] x) => (float y) { y = torch_kernels.Linear(x, x) }"""
    )
    with pytest.raises(ValueError, match="opset_version is 22, but PyTorch cannot convert"):
        ort_bridge.add_function_bodies(model)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dynamo": False}, ValueError, "dynamo is False"),
        ({"opset_version": 17}, ValueError, "opset_version is 17, but .* need 18 to"),
        ({"opset_version": 99}, ValueError, "opset_version is 99, but"),
        ({"dtype": torch.int8}, TypeError, "dtype is torch.int8, but needs to be a floating"),
        ({"dtype": "float16"}, TypeError, "dtype is 'float16'"),
        ({"no_such_option": 1}, TypeError, "no_such_option"),
        ({"kwargs": {"y": 1}}, torch.onnx.OnnxExporterError, "'y'"),
    ],
)
def test_a_refused_export_changes_no_file(model, args, path, options, error, message):
    path.write_bytes(b"old model")
    path.with_name("model.onnx.data").write_bytes(b"old data")
    before = contents(path.parent)
    with pytest.raises(error, match=message):
        ort_bridge.export(model, args, path, external_data=True, **options)
    assert contents(path.parent) == before


def test_wrong_kinds_of_model_are_refused(model, args, path):
    with pytest.raises(TypeError, match="dtype converts a Module, but model is a ExportedProgram"):
        ort_bridge.export(torch.export.export(model, args), (), path, dtype=torch.float16)
    with pytest.raises(TypeError, match="model is a str, but needs to be an ONNXProgram"):
        ort_bridge.add_function_bodies("model.onnx")


@pytest.mark.parametrize(
    ("name", "message"), [("missing/model.onnx", "folder does not exist"), (".", "not a file")]
)
def test_a_bad_path_is_refused_before_tracing(tmp_path, name, message):
    with pytest.raises(OSError, match=f"cannot write .*{message}"):
        ort_bridge.export(Function(pytest.fail), (), tmp_path / name)


def test_external_data_under_an_awkward_name(model, args, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "-modèle [v1] 100%"
    for stale in name, f"{name}.data":
        Path(stale).write_bytes(b"old")
    export_quietly(model, args, name, external_data=True)
    assert sorted(contents(tmp_path)) == [name, f"{name}.data"]
    assert len(contents(tmp_path)[f"{name}.data"]) >= 2 * 32 * 64 * 4
    assert_runs(tmp_path / name, model, args)
