"""The image ops and `ctc_loss`, imported with dynamic sizes."""

import pytest

import tvm_bridge
from tests.support.dynamic_images import MODELS
from tests.support.tvm_models import HOPPER, Function, library_calls

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)]


def compile_for(target, model):
    return tvm_bridge.compile(Function(model.function), model.inputs(), target, (model.axes,))


def test_calls_of_the_library(model):
    module, shapes = Function(model.function), (model.axes,)
    mod, params = tvm_bridge.convert_to_relax(module, model.inputs(), dynamic_shapes=shapes)
    assert library_calls(mod, params, HOPPER) == [f"torch_kernels.{row}" for row in model.rows]
    assert tvm_bridge.compile(mod, target=HOPPER, params=params).signature.outputs


def test_references_at_other_sizes(model):
    compiled = compile_for("llvm", model)
    model.assert_accurate(lambda inputs: compiled(*inputs))


@pytest.mark.gpu
def test_our_kernels_at_other_sizes(model):
    compiled = compile_for("cuda", model)
    model.assert_accurate(lambda inputs: compiled(*inputs), "cuda")
