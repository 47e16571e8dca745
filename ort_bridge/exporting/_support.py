"""Whether the native library would serve a node, at every size that the file allows."""

import torch

from ort_bridge.exporting._call import Call
from ort_bridge.exporting._sizes import least_sizes
from torch_kernels._gpu import HOPPER
from torch_kernels.ops._core._support import ANY_SIZE, Backend, for_call, may_export


def backend_of(call: Call) -> Backend:
    """`Backend.NONE` if the call has to be stored as standard ONNX."""
    dtypes = {operand.dtype for operand in call.operands.values()}
    dtypes |= {argument for argument in call.arguments if isinstance(argument, torch.dtype)}
    if not call.node_type.may_be_stored or not may_export(dtypes):
        return Backend.NONE

    arguments = call.bind(call.examples(least_sizes(call, ANY_SIZE)))
    return for_call(call.node_type.op_name, arguments, HOPPER).backend
