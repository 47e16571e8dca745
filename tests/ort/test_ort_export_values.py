"""Exported ops give PyTorch's results in ONNX Runtime, with our library and without."""

import functools
import math

import onnx
import pytest
import torch

from ort_bridge._format import DOMAIN
from tests.op_table import (
    GELU,
    HALF_DTYPES,
    Maker,
    pytorch_attention,
    pytorch_gelu,
    pytorch_gemm,
    pytorch_linear,
)
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.bridge_table import BASIC_OPS, OPS_BY_NAME
from tests.support.onnx_models import (
    Function,
    cpu_session,
    export_quietly,
    export_samples,
    run_session,
)

pytestmark = pytest.mark.slow

KERNELS = torch.ops.Kernels
NODE_TYPES = {"gemm_triton": "Gemm", "gemm_cutile": "Gemm"}

# Exports are slow. These ops share their nodes or their references with one that gets every dtype.
_FEWER_DTYPES = {
    "gemm_triton": [torch.float16],
    "gemm_cutile": [torch.bfloat16],
    "_linear_forward": [torch.float16],
}
every_file = pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(op.name, dtype, id=f"{op.name}-{str(dtype).removeprefix('torch.')}")
        for op in BASIC_OPS
        for dtype in _FEWER_DTYPES.get(op.name, (torch.float32, *HALF_DTYPES))
    ],
)
with_and_without_library = pytest.mark.parametrize(
    "with_library", [False, True], ids=["stock", "library"]
)


@pytest.fixture(scope="module")
def samples_of(tmp_path_factory):
    @functools.cache
    def export(name, dtype):
        path = tmp_path_factory.mktemp("samples") / "model.onnx"
        return export_samples(OPS_BY_NAME[name], dtype, path)

    return export


@every_file
@with_and_without_library
def test_every_sample(samples_of, name, dtype, with_library):
    samples = samples_of(name, dtype)
    samples.assert_accurate(cpu_session(samples.path, with_library=with_library))


@every_file
def test_exactly_the_served_samples_are_nodes(samples_of, name, dtype):
    samples = samples_of(name, dtype)
    onnx.checker.check_model(samples.path, full_check=True)
    graph = onnx.load(samples.path).graph
    nodes = [node for node in graph.node if node.domain == DOMAIN]
    if name.startswith("_"):
        assert not nodes
        return
    assert {node.op_type for node in nodes} == {NODE_TYPES.get(name, name.capitalize())}
    from_nodes = {node.output[0] for node in nodes}
    pairs = zip(samples.cases, graph.output, strict=True)
    standard = [case.sample for case, output in pairs if output.name not in from_nodes]
    assert standard == (["matrix_bias"] if name == "linear" else [])


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("gemm", ["odd_tt", "alpha", "addmm", "batched_bias", "dot", "beta_of_0", "empty_k"]),
        # ONNX Runtime has no GELU at float64's precision.
        ("linear", ["bias", "relu_residual", "silu", "vector_weight"]),
        ("attention", ["padded", "bias", "lengths", "unaligned_head_size"]),
    ],
)
def test_float64_is_standard_onnx_at_full_precision(tmp_path, name, samples):
    path = tmp_path / "model.onnx"
    exported = export_samples(OPS_BY_NAME[name], torch.float64, path, samples=samples)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert [entry.domain for entry in model.opset_import] == [""]
    assert not model.functions
    # That fusion rounds the scale to float32.
    exported.assert_accurate(cpu_session(path, disabled_optimizers=["MatMulScaleFusion"]))


def _shape_sensitive_calls(gemm, linear, gelu, attention, x, w, bias, wide, column, q, kv):
    """Each takes a branch of its reference that depends on sizes."""
    return [
        gemm(x, w.T, bias),
        gemm(x, w.T, column, 0.5, 2.0),
        gemm(x, x.mT, None, 0.25),
        gemm(x, w.T, wide),
        gemm(x, w[0], column[:, 0]),
        linear(x, w, bias, wide, GELU),
        linear(x, w, bias, column),
        linear(x, w, column),
        gelu(x),
        attention(q, kv, kv, None, True),
        attention(q, q, q, 0.3),
    ]


def _shape_sensitive_inputs(batch, rows, keys, width):
    t = Maker("cpu", torch.float16)
    return (
        t(batch, rows, 16),
        t.weight(8, 16),
        t(8),
        t(batch, rows, 8, dtype=t.wide),
        t(rows, 1),
        t(batch, 4, rows, width),
        t(batch, 2, keys, width),
    )


@pytest.fixture(scope="module")
def dynamic_file(tmp_path_factory):
    ours = KERNELS.gemm, KERNELS.linear, KERNELS.gelu, KERNELS.flash_attention
    batch, rows, keys = torch.export.dims("batch", "rows", "keys")
    width = torch.export.Dim("width", max=256)
    tokens = {0: batch, 1: rows}
    heads = {0: batch, 2: rows, 3: width}, {0: batch, 2: keys, 3: width}
    path = tmp_path_factory.mktemp("dynamic") / "model.onnx"
    export_quietly(
        Function(functools.partial(_shape_sensitive_calls, *ours)),
        _shape_sensitive_inputs(2, 3, 5, 6),
        path,
        dynamic_shapes=((tokens, None, None, tokens, {0: rows}, *heads),),
    )
    onnx.checker.check_model(path, full_check=True)
    return path


@with_and_without_library
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1), (7, 9, 2, 32), (8, 8, 8, 8), (0, 3, 3, 8), (2, 0, 3, 8), (2, 3, 0, 8)],
    ids=str,
)
def test_bodies_hold_for_every_size(dynamic_file, sizes, with_library):
    counterparts = pytorch_gemm, pytorch_linear, pytorch_gelu, pytorch_attention
    pytorch = functools.partial(_shape_sensitive_calls, *counterparts)
    inputs = _shape_sensitive_inputs(*sizes)
    ours = run_session(cpu_session(dynamic_file, with_library=with_library), inputs)
    assert_accurate(ours, pytorch(*inputs), pytorch(*map(to_float64, inputs)))


def test_a_bias_whose_rows_may_differ_is_standard_onnx(dynamic_file):
    nodes = [node for node in onnx.load(dynamic_file).graph.node if node.op_type == "Linear"]
    assert [node.input[2] for node in nodes] == ["tensors_2", "tensors_2"]


def test_dynamic_numbers_of_heads(tmp_path):
    t, any_size = Maker("cpu", torch.float16), torch.export.Dim.DYNAMIC
    export_quietly(
        Function(lambda q, kv: KERNELS.flash_attention(q, kv, kv)),
        (t(1, 6, 5, 8), t(1, 2, 7, 8)),
        tmp_path / "model.onnx",
        dynamic_shapes=(({1: any_size}, {1: any_size}),),
    )
    session = cpu_session(tmp_path / "model.onnx")
    for heads, key_heads in (4, 4), (4, 1), (15, 3):
        q, kv = t(1, heads, 5, 8), t(1, key_heads, 7, 8)
        exact = pytorch_attention(q.double(), kv.double(), kv.double())
        assert_accurate(*run_session(session, (q, kv)), pytorch_attention(q, kv, kv), exact)


def test_bodies_keep_gemms_accuracy_rules(tmp_path):
    def products(large, nan, ones, odd):
        return [
            KERNELS.gemm(large, large, None, 2.0**-10),
            KERNELS.gemm(large[0], large[0], ones, 2.0**-10),
            KERNELS.gemm(large, large, nan, 2.0**-10, 0.0),
            KERNELS.gemm(large[0], large[0], nan.float(), 2.0**-10, 0.0),
            KERNELS.gemm(odd, ones, None, 1.0, 1.0, torch.float32),
            # A float64 c is past the core's epilogue.
            KERNELS.gemm(odd, ones, ones.double()),
        ]

    inputs = (
        torch.full((2, 4, 4), 256.0).half(),  # The unscaled product overflows.
        torch.full((4, 4), math.nan).half(),
        torch.ones(4, 4).half(),
        torch.tensor([[2048.0, 1, 0, 0]] * 4).half(),  # float16 cannot hold the sum.
    )
    program = export_quietly(Function(products), inputs, tmp_path / "model.onnx")
    outputs = run_session(cpu_session(tmp_path / "model.onnx"), inputs)
    assert [output.unique().tolist() for output in outputs[:5]] == [
        [256],
        [257],
        [256],
        [256],
        [2049],
    ]
    assert outputs[5].dtype == torch.float64
    ours = [node for node in program.model.graph if node.domain == DOMAIN]
    assert len(ours) == 5
    # The CPU provider computes float16 in float32, and would hide a product that a GPU rounds.
    for function in (program.model.functions[node.op_identifier()] for node in ours):
        (product,) = (node for node in function if node.op_type in ("MatMul", "Gemm"))
        casts = [value.producer() for value in product.inputs]
        assert [cast.attributes["to"].value for cast in casts] == [onnx.TensorProto.FLOAT] * 2
