"""Grouped and FP8 products, convolutions and batch norms in ONNX Runtime."""

import onnx
import pytest
import torch

import torch_kernels
from tests.support.exported_layers import (
    Experts,
    Float8,
    Images,
    assert_quantized,
    every_model,
    hard_rows,
    with_statistics,
)
from tests.support.onnx_models import (
    Function,
    cpu_session,
    export_quietly,
    kept_by_cuda_session,
    node_type_of,
    our_node_types,
    run_session,
    stock_cuda_session,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def export(model, path, **options):
    export_quietly(model, model.inputs(), path, dynamic_shapes=model.dynamic_shapes(), **options)


def node_types_of(rows):
    return [node_type_of(row.replace("conv2d", "conv2d_nhwc")) for row in rows]


def assert_runs(model, session):
    for sizes in model.sizes:
        inputs = model.inputs(*sizes)
        model.assert_accurate(run_session(session, inputs), inputs)


@every_model
def test_bfloat16_bodies_hold_at_other_sizes(model_type, path):
    model = model_type(torch.bfloat16)
    export(model, path)
    assert our_node_types(path) == node_types_of(model.rows)
    for with_library in False, True:
        assert_runs(model, cpu_session(path, with_library=with_library))


@pytest.mark.ort_cuda
@every_model
@pytest.mark.parametrize("device", ["cuda"])
def test_our_kernels_and_the_bodies_run_on_a_gpu(model_type, device, on_hopper, path):
    model = model_type(torch.float16)
    export(model, path)
    session, kept = kept_by_cuda_session(path)
    served = [row for row in model.rows if on_hopper or row in ("quantize", "batch_norm")]
    assert sorted(kept) == sorted(node_types_of(served))
    assert_runs(model, session)
    assert_runs(model, stock_cuda_session(path))


@pytest.mark.parametrize(("model_type", "kept"), [(Experts, []), (Images, ["BatchNorm"])])
def test_float32_products_are_standard_onnx(model_type, kept, path):
    model = model_type(torch.float32)
    export(model, path)
    assert set(our_node_types(path)) == set(kept)
    assert_runs(model, cpu_session(path))


def test_weights_are_stored_in_float8(path):
    model = Float8(torch.float16)
    export(model, path)
    weights = {each.name: each.data_type for each in onnx.load(path).graph.initializer}
    assert weights["layer.quantized_weight"] == onnx.TensorProto.FLOAT8E4M3FN
    assert weights["stored_quantized_weight"] == onnx.TensorProto.FLOAT8E4M3FN
    assert not weights.keys() & {"layer.weight", "stored"}
    assert_runs(model, cpu_session(path))


def test_quantizing_gives_pytorchs_bits(path):
    x = hard_rows()
    model = Function(
        lambda x: [*torch_kernels.quantize(x), *torch_kernels.quantize(x, per_row=False)]
    )
    export_quietly(model, (x,), path, dynamic_shapes=(({0: "rows", 1: "columns"},),))
    session = cpu_session(path)
    for part in x, x[:3], x[2:3], x[:0], x[:, :0]:
        outputs = run_session(session, (part,))
        assert_quantized(outputs[:2], part)
        assert_quantized(outputs[2:], part, per_row=False)


def test_float8_needs_opset_19(path):
    with pytest.raises(ValueError, match=r"is 18, but node .* has an FP8 tensor, which needs 19"):
        export_quietly(
            Function(torch_kernels.quantize), (torch.ones(2, 8),), path, opset_version=18
        )


def test_a_training_batch_norm_uses_each_batchs_statistics(path):
    model = with_statistics(torch_kernels.nn.BatchNorm2d(4, activation="relu"))
    with pytest.warns(UserWarning, match="in training mode"):
        export_quietly(model, (torch.randn(2, 4, 3, 3),), path, dynamic_shapes=({0: "batch"},))
    assert not our_node_types(path)
    x = torch.randn(5, 4, 3, 3) + 2
    torch.testing.assert_close(*run_session(cpu_session(path), (x,)), model(x))
