"""Stores weights in the form in which our nodes read them."""

import sys

import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ort_bridge._format import DOMAIN

_REARRANGING = ("Slice", "Transpose")


def pack_weights(model: ir.Model) -> None:
    """Folds the transposes and cuts of constants that lead to our nodes, whatever their size."""
    onnxscript.optimizer.fold_constants(model, output_size_limit=sys.maxsize, should_fold=_packs)
    RemoveUnusedNodesPass()(model)


def _packs(node: ir.Node) -> bool:
    if node.domain != "" or node.op_type not in _REARRANGING:
        return False
    return any(user.domain == DOMAIN or _packs(user) for user in node.successors())
