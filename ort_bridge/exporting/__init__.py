"""From PyTorch to an ONNX file in which our ops are nodes with portable bodies."""

from ort_bridge.exporting._bodies import add_function_bodies
from ort_bridge.exporting._export import export
from ort_bridge.exporting._translation import translation_table

__all__ = ["add_function_bodies", "export", "translation_table"]
