"""The image ops and `ctc_loss`, exported with dynamic sizes."""

import functools

import pytest

from tests.support.dynamic_images import MODELS
from tests.support.onnx_models import (
    Function,
    cpu_session,
    export_quietly,
    kept_by_cuda_session,
    node_type_of,
    our_node_types,
    run_session,
)

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)]


@pytest.fixture
def path(model, tmp_path):
    path = tmp_path / "model.onnx"
    export_quietly(Function(model.function), model.inputs(), path, dynamic_shapes=(model.axes,))
    return path


def test_bodies_at_other_sizes(model, path):
    assert our_node_types(path) == list(map(node_type_of, model.rows))
    for with_library in False, True:
        session = cpu_session(path, with_library=with_library)
        model.assert_accurate(functools.partial(run_session, session))


@pytest.mark.ort_cuda
def test_our_kernels_at_other_sizes(model, path):
    session, kept = kept_by_cuda_session(path)
    assert sorted(kept) == sorted(map(node_type_of, model.rows))
    model.assert_accurate(functools.partial(run_session, session), "cuda")
