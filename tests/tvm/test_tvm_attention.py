"""`attention` in TVM: a call to the library on a GPU, and its reference elsewhere."""

import functools

import pytest
import torch

import torch_kernels
import tvm_bridge
from tests.op_table import HALF_DTYPES, Maker, dtypes
from tests.support import masked_attention
from tests.support.masked_attention import CALL_COUNT
from tests.support.tvm_models import HOPPER, Function, library_calls

pytestmark = pytest.mark.slow


def import_calls(dtype):
    model = Function(functools.partial(masked_attention.run, torch_kernels.attention))
    example, shapes = masked_attention.inputs(2, 3, 5, dtype), masked_attention.dynamic_shapes()
    return tvm_bridge.convert_to_relax(model, example, dynamic_shapes=shapes)


@dtypes(torch.float16)
def test_it_calls_the_library_on_a_gpu_and_is_accurate_on_llvm(dtype):
    mod, params = import_calls(dtype)
    assert library_calls(mod, params, HOPPER) == ["torch_kernels.attention"] * CALL_COUNT
    compiled = tvm_bridge.compile(mod, target="llvm", params=params)
    for sizes in (1, 1, 1), (4, 9, 21), (3, 12, 7):
        inputs = masked_attention.inputs(*sizes, dtype)
        masked_attention.assert_right(compiled(*inputs), inputs)


def test_dropout_is_refused():
    model = Function(lambda q: torch_kernels.attention(q, q, q, dropout_p=0.5))
    with pytest.raises(NotImplementedError, match=r"dropout|bernoulli"):
        tvm_bridge.convert_to_relax(model, Maker("cpu", torch.float16)(1, 2, 5, 8))


@pytest.mark.gpu
@dtypes(*HALF_DTYPES, torch.float32)
@pytest.mark.parametrize("device", ["cuda"])
def test_our_kernels_run(dtype, device, on_hopper):
    mod, params = import_calls(dtype)
    compiled = tvm_bridge.compile(mod, target=device, params=params)
    for sizes in (1, 1, 1), (4, 1, 700), (3, 200, 70), (4, 131, 300):
        inputs = masked_attention.inputs(*sizes, dtype, device)
        masked_attention.assert_right(compiled(*inputs), inputs)
    masked_attention.assert_our_kernels_ran(
        lambda: compiled(*inputs), CALL_COUNT, is_fused=on_hopper and dtype in HALF_DTYPES
    )
