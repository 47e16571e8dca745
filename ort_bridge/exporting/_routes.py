"""Whether the native library would serve a node, at every size that the file allows."""

import enum

import torch

from ort_bridge.exporting._call import Call
from ort_bridge.exporting._sizes import least_sizes
from torch_kernels.ops._routes import has_kernels_for, route_on_hopper

# The core's choices tell a size of 1, which broadcasts, from all the larger ones.
_ANY_SIZE = 2


class Route(enum.IntEnum):
    """TkRoute."""

    NONE = 0
    VENDOR = 1
    KERNEL = 2


def route_of(call: Call) -> Route:
    """`Route.NONE` if the call has to be stored as standard ONNX."""
    dtypes = {operand.dtype for operand in call.operands.values()}
    dtypes |= {argument for argument in call.arguments if isinstance(argument, torch.dtype)}
    if not call.node_type.may_be_stored or not has_kernels_for(dtypes):
        return Route.NONE

    arguments = call.bind(call.examples(least_sizes(call, _ANY_SIZE)))
    return Route(route_on_hopper(call.node_type.op_name, arguments))
