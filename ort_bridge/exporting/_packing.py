"""Stores weights in the form in which our nodes read them."""

import functools
import sys
from collections.abc import Callable, Mapping

import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor

from ort_bridge._format import DOMAIN

_REARRANGING = ("Slice", "Transpose")


def pack_weights(model: ir.Model) -> None:
    """Folds the transposes and cuts of constants that lead to our nodes, whatever their size."""
    onnxscript.optimizer.fold_constants(model, output_size_limit=sys.maxsize, should_fold=_packs)
    RemoveUnusedNodesPass()(model)


def attach_weights(model: ir.Model, weights: Mapping[str, Callable[[], Tensor]]) -> None:
    """Gives the initializers their values. Each exists only while it is read."""
    for name, value in model.graph.initializers.items():
        assert value.dtype is not None
        assert value.shape is not None
        load = functools.partial(_loaded, weights[name])
        value.const_value = ir.LazyTensor(load, value.dtype, value.shape, name=name)


def _loaded(load: Callable[[], Tensor]) -> ir.TensorProtocol:
    return TorchTensor(load().contiguous())


def _packs(node: ir.Node) -> bool:
    if node.domain != "" or node.op_type not in _REARRANGING:
        return False
    return any(user.domain == DOMAIN or _packs(user) for user in node.successors())
