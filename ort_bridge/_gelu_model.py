"""The smallest file with one of our nodes, for checking an installation without PyTorch."""

import operator
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ort_bridge._format import DOMAIN, VERSION
from ort_bridge._optional import require
from torch_kernels_common.files import write_file

if TYPE_CHECKING:
    import onnx

_OPSET, _IR_VERSION = 20, 10


def create_gelu_test_model(
    input_shape: Sequence[int | str | None] = (1, 256),
    output_path: str | os.PathLike[str] | None = None,
) -> "onnx.ModelProto":
    """A model of one float32 `Gelu` node from "input" to "output", saved if a path is given.

    A dimension that is a string or None is dynamic.
    """
    require("onnx", "ort_bridge.create_gelu_test_model")
    import onnx

    make = onnx.helper
    shape = [size if isinstance(size, str | None) else operator.index(size) for size in input_shape]
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"input_shape is {input_shape!r}, but a size cannot be negative")

    opsets = [make.make_opsetid("", _OPSET), make.make_opsetid(DOMAIN, VERSION)]
    body = [make.make_node("Gelu", ["x"], ["out"])]
    function = make.make_function(DOMAIN, "Gelu", ["x"], ["out"], body, opsets[:1], ["approximate"])
    node = make.make_node("Gelu", ["input"], ["output"], "gelu", domain=DOMAIN, approximate=0)
    inputs, outputs = (
        [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name in ("input", "output")
    )
    model: onnx.ModelProto = make.make_model(
        make.make_graph([node], "gelu", inputs, outputs),
        opset_imports=opsets,
        functions=[function],
        ir_version=_IR_VERSION,
        producer_name=DOMAIN,
    )
    if output_path is not None:
        write_file(output_path, model.SerializeToString())
    return model
