"""What an exported file holds. Every later release has to run these nodes as they are.

`python tests/ort/test_ort_export_format.py` writes the fixtures of a new format version.
"""

import functools
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest
import torch
from onnx import AttributeProto, TensorProto, helper

import ort_bridge
import torch_kernels
from ort_bridge._format import DOMAIN, VERSION
from ort_bridge.exporting import _tracing
from ort_bridge.exporting._node_types import node_types
from tests.op_table import (
    GELU,
    SILU,
    Maker,
    pytorch_attention,
    pytorch_gelu,
    pytorch_gemm,
    pytorch_linear,
)
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.bridge_table import OPS_BY_NAME
from tests.support.differentiation import as_tuple
from tests.support.masked_attention import assert_our_kernels_ran
from tests.support.onnx_models import Function, cpu_session, export_quietly, run_session

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures" / "onnx"
KERNELS = torch.ops.Kernels
OURS = KERNELS.gemm, KERNELS.linear, KERNELS.gelu, KERNELS.flash_attention
PYTORCH = pytorch_gemm, pytorch_linear, pytorch_gelu, pytorch_attention
INPUT_NAMES = ["x", "w", "bias", "skip", "q", "kv"]


def every_node_type(ops, x, w, bias, skip, q, kv):
    gemm, linear, gelu, attention = ops
    return [
        gemm(x, w),
        gemm(x, w, bias, 0.5, 2.0, torch.float32),
        linear(x, w, bias),
        linear(x, w, None, skip, SILU),
        gelu(x),
        gelu(x, True),
        attention(q, q, q),
        attention(q, kv, kv, 0.25, True),
    ]


def inputs_of(batch):
    t = Maker("cpu", torch.float16)
    return t(batch, 8), t.weight(8, 8), t(8), t(batch, 8), t(batch, 4, 3, 8), t(batch, 2, 5, 8)


def export_every_node_type(path):
    batch = {0: torch.export.Dim("batch")}
    export_quietly(
        Function(lambda *tensors: every_node_type(OURS, *tensors)),
        inputs_of(2),
        path,
        input_names=INPUT_NAMES,
        dynamic_shapes=((batch, None, None, batch, batch, batch),),
    )


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    path = tmp_path_factory.mktemp("format") / "model.onnx"
    export_every_node_type(path)
    return path


@pytest.fixture(params=["fresh", "stored"])
def path(request):
    is_fresh = request.param == "fresh"
    return request.getfixturevalue("fresh") if is_fresh else FIXTURES / "version_1.onnx"


def our_nodes(graph):
    return [node for node in graph.node if node.domain == DOMAIN]


def is_stored(path):
    return path.parent == FIXTURES


def test_nodes_follow_the_schemas(path):
    def describe(node):
        values = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        return node.op_type, list(node.input), values

    # The stored nodes leave these attributes at their defaults.
    unbounded = {"dropout_p": 0, "window_left": -1, "window_right": -1, "lower_right": 0}
    others = {} if is_stored(path) else {**unbounded, "enable_gqa": 1, "softcap": 0}
    model = onnx.load(path)
    assert {entry.domain: entry.version for entry in model.opset_import}["torch_kernels"] == 1
    assert list(map(describe, model.graph.node)) == [
        ("Gemm", ["x", "w"], {"alpha": 1, "beta": 1}),
        ("Gemm", ["x", "w", "bias"], {"alpha": 0.5, "beta": 2, "out_dtype": TensorProto.FLOAT}),
        ("Linear", ["x", "w", "bias"], {"activation": 0}),
        ("Linear", ["x", "w", "", "skip"], {"activation": 4}),
        ("Gelu", ["x"], {"approximate": 0}),
        ("Gelu", ["x"], {"approximate": 1}),
        ("Attention", ["q", "q", "q"], {"is_causal": 0, "enable_gqa": 0, **others}),
        (
            "Attention",
            ["q", "kv", "kv"],
            {"is_causal": 1, "scale": 0.25, "enable_gqa": 1, **others},
        ),
    ]
    for attribute in (each for node in model.graph.node for each in node.attribute):
        is_float = attribute.name in ("alpha", "beta", "scale", "dropout_p", "softcap")
        assert attribute.type == (AttributeProto.FLOAT if is_float else AttributeProto.INT)


def test_every_node_has_a_standard_function(path):
    signatures = {
        "Gemm": (["a", "b", "c"], ["alpha", "beta", "out_dtype"]),
        "Linear": (["x", "weight", "bias", "residual"], ["activation"]),
        "Gelu": (["x"], ["approximate"]),
        "Attention": (["q", "k", "v"], ["is_causal", "scale", "enable_gqa"]),
    }
    if not is_stored(path):
        signatures["Attention"] = layer_signature(
            "q k v attn_mask key_lengths offsets key_offsets sinks seed",
            "dropout_p is_causal scale enable_gqa window_left window_right lower_right softcap",
        )
    stored = {name for name, each in node_types().items() if each.may_be_stored}
    assert stored >= {*signatures, *LAYER_SIGNATURES, *MATRIX_FAMILY, "MultiHeadAttention"}
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    for node in model.graph.node:
        function = functions[DOMAIN, node.op_type, node.overload]
        assert (function.input, function.attribute) == signatures[node.op_type]
        assert {inner.domain for inner in function.node} == {""}


@pytest.mark.parametrize("with_library", [False, True], ids=["stock", "library"])
@pytest.mark.parametrize("batch", [1, 7])
def test_the_file_runs(path, batch, with_library):
    inputs = inputs_of(batch)
    ours = run_session(cpu_session(path, with_library=with_library), inputs)
    exact = every_node_type(PYTORCH, *map(to_float64, inputs))
    assert_accurate(ours, every_node_type(PYTORCH, *inputs), exact)


@pytest.mark.ort_cuda
@pytest.mark.parametrize("device", ["cuda"])
def test_the_stored_file_runs_our_kernels(device, on_hopper):
    session = ort_bridge.create_session(FIXTURES / "version_1.onnx", device)
    inputs = [tensor.to(device) for tensor in inputs_of(7)]
    ours = [out.to(device) for out in run_session(session, inputs)]
    exact = every_node_type(PYTORCH, *map(to_float64, inputs))
    assert_accurate(ours, every_node_type(PYTORCH, *inputs), exact)
    assert_our_kernels_ran(lambda: run_session(session, inputs), 2, is_fused=on_hopper)


def layer_signature(inputs, attributes=""):
    return inputs.split(), attributes.split()


LAYER_SIGNATURES = {
    "Mlp": layer_signature("x w1 b1 w2 b2 residual", "activation"),
    "GatedMlp": layer_signature("x w_gate w_up w_down residual", "activation"),
    "MultiLinear2": layer_signature("x weight0 weight1 bias0 bias1"),
    "MultiLinear3": layer_signature("x weight0 weight1 weight2 bias0 bias1 bias2"),
    "MultiLinear4": layer_signature("x weight0 weight1 weight2 weight3 bias0 bias1 bias2 bias3"),
    "LinearCrossEntropy": layer_signature(
        "x weight target bias", "ignore_index reduction label_smoothing out_dtype"
    ),
    "LayerNorm": layer_signature("x weight bias", "dims eps weight_offset"),
    "RmsNorm": layer_signature("x weight", "dims eps weight_offset"),
    "AddLayerNorm": layer_signature("x residual weight bias", "dims eps weight_offset"),
    "AddRmsNorm": layer_signature("x residual weight", "dims eps weight_offset"),
    "Rope": layer_signature("q k cos sin", "interleaved"),
}


def every_layer(find_op, x, w, bias, skip, target):
    calls = {
        "mlp": (x, w, None, w, bias, skip, SILU),
        "gated_mlp": (x, w, w, w, None, GELU),
        "multi_linear_2": (x, w, w, None, bias),
        "multi_linear_3": (x, w, w, w),
        "multi_linear_4": (x, w, w, w, w, bias, None, None, bias),
        "linear_cross_entropy": (x, w, target, bias, 1, 0, 0.125),
        "layer_norm": (x, None, bias, 1, 0.25),
        "rms_norm": (x, bias, 1, 0.25, 1.0),
        "add_layer_norm": (x, skip, bias, bias),
        "add_rms_norm": (x, skip, None, 1, 0.25),
        "rope": (x, skip, skip, x, True),
    }
    return [out for name, args in calls.items() for out in as_tuple(find_op(name)(*args))]


def layer_inputs_of(batch):
    return *inputs_of(batch)[:4], torch.arange(batch) % 8


def export_every_layer(path):
    batch = {0: torch.export.Dim("batch")}
    export_quietly(
        Function(lambda *tensors: every_layer(lambda name: getattr(KERNELS, name), *tensors)),
        layer_inputs_of(2),
        path,
        input_names=[*INPUT_NAMES[:4], "target"],
        dynamic_shapes=((batch, None, None, batch, batch),),
    )


def assert_only_appended(function):
    node_type = node_types()[function.name]
    sides = (function.input, node_type.inputs), (function.attribute, node_type.attributes)
    for stored, parameters in sides:
        assert stored == [parameter.name for parameter in parameters[: len(stored)]]


def test_the_stored_layers_have_the_signatures_of_the_ops():
    functions = onnx.load(FIXTURES / "version_1_layers.onnx").functions
    assert {each.name: (each.input, each.attribute) for each in functions} == LAYER_SIGNATURES
    for function in functions:
        assert_only_appended(function)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.ort_cuda)])
def test_the_stored_layers_run(device):
    def pytorch(*tensors):
        return every_layer(lambda name: OPS_BY_NAME[name].pytorch, *tensors)

    session = ort_bridge.create_session(FIXTURES / "version_1_layers.onnx", device)
    inputs = layer_inputs_of(37)
    exact = pytorch(*map(to_float64, inputs))
    assert_accurate(run_session(session, inputs), pytorch(*inputs), exact)


def multi_head_calls(attention, q, kv, mask, lengths):
    return [
        attention(q, q, q, 4, 4),
        attention(q, kv, kv, 4, 2, mask, True, 0.25, lengths, 3, 1, True),
    ]


def multi_head_inputs_of(batch):
    t = Maker("cpu", torch.float16)
    return t(batch, 3, 32), t(batch, 5, 16), t(batch, 1, 1, 5) > -0.5, 5 - torch.arange(batch) % 6


def export_multi_head_attention(path):
    export_quietly(
        Function(lambda *tensors: multi_head_calls(KERNELS.multi_head_attention, *tensors)),
        multi_head_inputs_of(2),
        path,
        input_names=["q", "kv", "mask", "lengths"],
        dynamic_shapes=(({0: torch.export.Dim("batch")},) * 4,),
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.ort_cuda)])
def test_the_stored_multi_head_attention_has_the_ops_signature_and_runs(device):
    path = FIXTURES / "version_1_multi_head.onnx"
    assert_only_appended(onnx.load(path).functions[0])

    pytorch = functools.partial(multi_head_calls, OPS_BY_NAME["multi_head_attention"].pytorch)
    inputs = multi_head_inputs_of(7)
    ours = run_session(ort_bridge.create_session(path, device), inputs)
    assert_accurate(ours, pytorch(*inputs), pytorch(*map(to_float64, inputs)))


MATRIX_FAMILY = {"Quantize", "GroupedGemm", "ScaledGemm", "Conv2d", "BatchNorm"}


def matrix_family_calls(find_op, x, experts, ends, images, filters, vector):
    q, scale = find_op("quantize")(x, True)
    return [
        find_op("grouped_gemm")(x, experts, ends, vector, SILU),
        find_op("scaled_gemm")(q, q.T, scale, scale.T, None, torch.float16),
        find_op("conv2d")(images, filters, vector, images, 1, 1, 1, 2, 1, 2, 1, GELU, True),
        find_op("batch_norm")(images, vector, vector.abs(), vector, None, 0.25, SILU),
    ]


def matrix_family_inputs_of(batch):
    t, ends = Maker("cpu", torch.float16), torch.tensor([1, batch - 1])
    return t(batch, 16), t(2, 16, 8), ends, t(batch, 8, 5, 6), t(8, 8, 3, 3), t(8)


def export_the_matrix_family(path):
    batch = {0: torch.export.Dim("batch")}
    export_quietly(
        Function(lambda *tensors: matrix_family_calls(KERNELS.__getattr__, *tensors)),
        matrix_family_inputs_of(3),
        path,
        input_names=["x", "experts", "ends", "images", "filters", "vector"],
        dynamic_shapes=((batch, None, None, batch, None, None),),
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.ort_cuda)])
def test_the_stored_matrix_family_has_the_ops_signatures_and_runs(device):
    path = FIXTURES / "version_1_matrix_family.onnx"
    functions = {each.name: each for each in onnx.load(path).functions}
    assert functions.keys() == MATRIX_FAMILY
    for name, stored in functions.items():
        assert stored.input == [parameter.name for parameter in node_types()[name].inputs]
        assert stored.attribute == [parameter.name for parameter in node_types()[name].attributes]

    pytorch = functools.partial(matrix_family_calls, lambda name: OPS_BY_NAME[name].pytorch)
    inputs = matrix_family_inputs_of(7)
    ours = run_session(ort_bridge.create_session(path, device), inputs)
    assert_accurate(
        ours, pytorch(*inputs), list(map(to_float64, pytorch(*map(to_float64, inputs))))
    )


def test_shapes_are_inferred_through_the_bodies(path):
    model = onnx.load(path)
    declared = [output.type.SerializeToString() for output in model.graph.output]
    for output in model.graph.output:
        output.ClearField("type")
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
    assert [output.type.SerializeToString() for output in inferred.graph.output] == declared


def test_no_path_of_the_exporting_machine_is_stored(path):
    content = path.read_bytes()
    assert b".py" not in content.replace(b".pytorch", b"")
    assert bytes(Path(__file__).parent) not in content


def test_identical_layers_are_traced_and_stored_once(tmp_path, monkeypatch):
    traced, trace = [], _tracing._trace
    monkeypatch.setattr(_tracing, "_traced", {})
    monkeypatch.setattr(
        _tracing, "_trace", lambda calls, opset: traced.append(len(calls)) or trace(calls, opset)
    )
    shared = torch_kernels.nn.Linear(8, 8)
    layers = [torch_kernels.nn.Linear(8, 8) for _ in range(6)]
    model = torch.nn.Sequential(*layers, shared, shared, torch_kernels.nn.Linear(8, 4)).eval()
    batch = {0: "batch"}
    export_quietly(model, (torch.randn(2, 3, 8),), tmp_path / "model.onnx", dynamic_shapes=(batch,))

    stored = onnx.load(tmp_path / "model.onnx")
    assert traced == [2]
    assert len(stored.functions) == 1
    names = [node.name for node in stored.graph.node]
    assert names[:6] == [f"{index}/Linear" for index in range(6)]
    assert len(set(names)) == 9
    shapes = {each.name: helper.printable_type(each.type) for each in stored.graph.value_info}
    assert {shapes[node.output[0]] for node in stored.graph.node[:-1]} == {"FLOAT, batchx3x8"}


def test_nodes_in_branches_get_bodies(tmp_path):
    def choose(linear, gelu, x, w):
        branches = lambda x, w: linear(gelu(x), w, None, None, GELU), lambda x, w: linear(x, w, x)
        return torch.cond(x.sum() > 0, *branches, (x, w))

    x, w = torch.rand(3, 8), torch.randn(8, 8)
    model = Function(lambda x, w: choose(KERNELS.linear, KERNELS.gelu, x, w))
    program = export_quietly(model, (x, w), tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    nested = ir.traversal.RecursiveGraphIterator(program.model.graph)
    assert [node.op_type for node in nested if node.domain == DOMAIN] == ["Gelu", "Linear"]
    session = cpu_session(tmp_path / "model.onnx")
    for signed in x, -x:
        torch.testing.assert_close(*run_session(session, (signed, w)), model(signed, w))


def parse(graph, functions="", *, opset=20, version=VERSION):
    imports = f'["" : {opset}, "{DOMAIN}" : {version}, "user" : 1]'
    header = f'<domain: "user", opset_import: {imports}>'
    bodies = "".join(f"{header} {function}" for function in functions)
    return onnx.parser.parse_model(f"<ir_version: 9, opset_import: {imports}> {graph} {bodies}")


def test_nodes_in_a_users_functions_get_bodies(tmp_path):
    model = parse(
        """main (float[n, 8] x, float16[2, n, 8] y) => (float[n, 8] a, float16[2, n, 8] b) {
            first = user.Outer(x)
            a = user.Plain(first)
            b = user.Twice(y)
        }""",
        [
            """Twice (x) => (out) {
                once = torch_kernels.Gelu(x)
                out = torch_kernels.Gelu<approximate = 1>(once)
            }""",
            "Outer (x) => (out) { out = user.Twice(x) }",
            "Plain (x) => (out) { out = Neg(x) }",
        ],
    )
    assert ort_bridge.add_function_bodies(model) is model
    onnx.checker.check_model(model, full_check=True)
    assert {function.name for function in model.functions} == {"Gelu", "Plain"}
    assert len({node.name for node in our_nodes(model.graph)}) == 4

    def twice(x):
        return pytorch_gelu(pytorch_gelu(x), True)

    x, y = torch.randn(3, 8), torch.randn(2, 3, 8).half()
    ours = run_session(cpu_session(model.SerializeToString()), (x, y))
    assert_accurate(ours, (-twice(x), twice(y)), (-twice(x.double()), twice(y.double())))

    completed = model.SerializeToString()
    assert ort_bridge.add_function_bodies(model).SerializeToString() == completed


@pytest.mark.parametrize(
    ("node", "x_type", "versions", "message"),
    [
        ("Gelu(x)", "float[3]", {"opset": 17}, "opset_version is 17, but .* need 18"),
        ("Gelu(x)", "float[3]", {"version": 2}, "version 2 of torch_kernels, but needs 1"),
        ("Gelu(x)", "float[]", {}, "'bad' has an input of unknown dtype or rank"),
        ("Nothing(x)", "float[3]", {}, "'bad' has the type Nothing"),
        ("Linear(x, x)", "float[2, 2, 2]", {}, "'bad'.*weight has shape"),
    ],
)
def test_bad_models_are_refused(node, x_type, versions, message):
    graph = f"main ({x_type} x) => (float[] y) {{ [bad] y = torch_kernels.{node} }}"
    with pytest.raises(ValueError, match=message):
        ort_bridge.add_function_bodies(parse(graph, **versions))


def test_a_runtime_that_takes_the_last_function_of_a_name_finds_one_it_cannot_load(path):
    last = {function.name: function for function in onnx.load(path).functions}
    assert {function.node[0].op_type for function in last.values()} == {
        "ThisFileNeedsOnnxRuntime_1_27_OrLater"
    }


if __name__ == "__main__":
    export_every_node_type(FIXTURES / f"version_{VERSION}.onnx")
    export_every_layer(FIXTURES / f"version_{VERSION}_layers.onnx")
    export_multi_head_attention(FIXTURES / f"version_{VERSION}_multi_head.onnx")
    export_the_matrix_family(FIXTURES / f"version_{VERSION}_matrix_family.onnx")
