"""The fused layers as ONNX nodes, and their bodies on the CPU provider."""

import pytest
import torch

from tests.op_table import dtypes
from tests.support import hard_layers
from tests.support.bridge_table import FAMILIES, few_cases, native_name
from tests.support.onnx_models import (
    Function,
    cpu_session,
    export_block,
    export_cases,
    export_quietly,
    node_type_of,
    our_node_types,
    run_session,
)
from tests.support.transformer_blocks import Bert, Llama

pytestmark = pytest.mark.slow


# Exports are slow, and the transformers below cover the other dtypes.
@pytest.mark.parametrize("family", FAMILIES)
@dtypes(torch.float16)
def test_samples_are_nodes_with_accurate_bodies(family, dtype, tmp_path):
    samples = export_cases(few_cases(family), dtype, tmp_path / "model.onnx")
    assert our_node_types(samples.path) == [
        node_type_of(native_name(case.op)) for case in samples.cases
    ]
    for with_library in False, True:
        samples.assert_accurate(cpu_session(samples.path, with_library=with_library))


@pytest.mark.parametrize(
    ("block_type", "dtype"),
    [(Llama, torch.bfloat16), (Bert, torch.float32)],
    ids=["llama-bfloat16", "bert-float32"],
)
def test_a_transformer_at_other_sizes(block_type, dtype, tmp_path):
    model, path = block_type("cpu", dtype), tmp_path / "model.onnx"
    export_block(model, path)
    assert our_node_types(path) == list(map(node_type_of, model.rows))
    for with_library in False, True:
        session = cpu_session(path, with_library=with_library)
        for sizes in (1, 1), (1, 37), (5, 131):
            inputs = model.inputs(*sizes)
            model.assert_accurate(run_session(session, inputs), inputs)


def test_hard_calls(tmp_path):
    path, inputs = tmp_path / "model.onnx", hard_layers.inputs()
    # The first opset with operators of its own for RMSNorm and rotary embedding.
    export_quietly(Function(hard_layers.run), inputs, path, opset_version=23)
    assert len(our_node_types(path)) == 7
    outputs = run_session(cpu_session(path), inputs)
    hard_layers.assert_right(outputs)
    assert outputs[-1][::2].isnan().all()
