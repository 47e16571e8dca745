"""`attention` as an ONNX node: its bodies on the CPU provider, and our kernels on CUDA's."""

import functools

import pytest
import torch

import ort_bridge
import torch_kernels
from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.support import masked_attention
from tests.support.masked_attention import CALL_COUNT
from tests.support.onnx_models import (
    Function,
    bind_tensors,
    cpu_session,
    export_quietly,
    optimised_operators,
    our_node_types,
    run_session,
)

pytestmark = pytest.mark.slow


def export_calls(path, dtype):
    model = Function(functools.partial(masked_attention.run, torch_kernels.attention))
    example, shapes = masked_attention.inputs(2, 3, 5, dtype), masked_attention.dynamic_shapes()
    export_quietly(model, example, path, dynamic_shapes=shapes)
    assert our_node_types(path) == ["Attention"] * CALL_COUNT
    return path


@dtypes(torch.float16)
def test_the_bodies_hold_for_every_size(dtype, tmp_path):
    path = export_calls(tmp_path / "model.onnx", dtype)
    for with_library in False, True:
        session = cpu_session(path, with_library=with_library)
        for sizes in (1, 1, 1), (4, 9, 21), (3, 12, 7), (4, 4, 4), (0, 3, 3), (2, 0, 3), (2, 3, 0):
            inputs = masked_attention.inputs(*sizes, dtype)
            masked_attention.assert_right(run_session(session, inputs), inputs)


def test_the_bodies_of_two_layers_share_the_work_on_their_mask(tmp_path):
    def layers(q, mask):
        for _ in range(2):
            q = torch_kernels.attention(q, q, q, mask)
        return q

    example = Maker("cpu", torch.float16)(2, 2, 5, 8), torch.rand(2, 1, 1, 5) < 0.5
    export_quietly(Function(layers), example, tmp_path / "model.onnx")
    operators = optimised_operators(tmp_path / "model.onnx")
    assert (operators["Softmax"], operators["ReduceMax"]) == (2, 1)


def test_a_call_with_dropout_is_no_node_of_ours(tmp_path):
    model = Function(lambda q: torch_kernels.attention(q, q, q, dropout_p=0.5))
    export_quietly(model, (Maker("cpu", torch.float32)(1, 2, 5, 8),), tmp_path / "model.onnx")
    assert not our_node_types(tmp_path / "model.onnx")


@pytest.mark.ort_cuda
@dtypes(*HALF_DTYPES, torch.float32)
@pytest.mark.parametrize("device", ["cuda"])
def test_our_kernels_run_and_replay_in_a_cuda_graph(dtype, device, on_hopper, tmp_path):
    path = export_calls(tmp_path / "model.onnx", dtype)
    session = ort_bridge.create_session(path, device, use_tf32=False)
    for sizes in (2, 0, 3), (2, 3, 0), (1, 1, 1), (4, 1, 700), (3, 200, 70), (4, 131, 300):
        inputs = masked_attention.inputs(*sizes, dtype, device)
        masked_attention.assert_right(run_session(session, inputs), inputs)
    masked_attention.assert_our_kernels_ran(
        lambda: run_session(session, inputs),
        CALL_COUNT,
        is_fused=on_hopper and dtype in HALF_DTYPES,
    )

    session = ort_bridge.create_session(path, device, use_tf32=False, enable_cuda_graph=True)
    outputs = [inputs[0].new_full((4, 4, 131, 8), torch.nan) for _ in range(CALL_COUNT)]
    binding = bind_tensors(session, inputs, outputs)
    for seed in range(5):
        new_inputs = masked_attention.inputs(*sizes, dtype, device, seed)
        for tensor, values in zip(inputs, new_inputs, strict=True):
            tensor.copy_(values)
        torch.cuda.synchronize()
        session.run_with_iobinding(binding)
        masked_attention.assert_right(outputs, inputs)
