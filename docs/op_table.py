"""Rewrites the table in op_table.md from the op table of the build."""

import argparse
from pathlib import Path

import torch

from ort_bridge.exporting._node_types import NodeType, Parameter, node_types
from torch_kernels._gpu import HOPPER
from torch_kernels.benchmark._tables import markdown_table
from torch_kernels.ops._core._support import Backend, for_dtype

PAGE = Path(__file__).with_suffix(".md")

_START = "<!-- generated -->\n"
_AMPERE = 80
_BACKENDS = {Backend.NONE: "", Backend.CUBLASLT: "cuBLASLt"}


def _parameter(each: Parameter, has_default: bool) -> str:
    return f"{each.name}={each.default}" if has_default else each.name + "?" * each.is_optional


def _row(node: NodeType) -> list[str]:
    arguments = getattr(torch.ops.Kernels, node.op_name).default._schema.arguments
    defaults = (each.has_default_value() for each in arguments)
    call = f"`{node.op_name}({', '.join(map(_parameter, node.parameters, defaults))})`"
    narrow = torch.float8_e4m3fn if node.op_name == "scaled_gemm" else torch.bfloat16
    cases = (narrow, HOPPER), (narrow, _AMPERE), (torch.float32, HOPPER)
    backends = (for_dtype(node.op_name, *case).backend for case in cases)
    served = [_BACKENDS.get(backend, "ours") for backend in backends]
    return [call, str(node.output_count), f"`{node.op_type}`", *served]


def page() -> str:
    header = ["Op", "Outputs", "ONNX node", "Hopper", "Other GPUs", "float32"]
    rows = sorted(_row(node) for node in node_types().values() if node.may_be_stored)
    introduction, _ = PAGE.read_text(encoding="utf-8").split(_START)
    return introduction + _START + markdown_table(header, rows)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m docs.op_table", description=__doc__).parse_args()
    PAGE.write_text(page(), encoding="utf-8")
