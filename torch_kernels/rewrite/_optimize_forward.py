"""The names by which `torch.save` of version 0.1.0 stored an optimised model."""

from torch_kernels.frontend.optimize._forward import OptimizedForward, get_compiled_call
from torch_kernels.frontend.optimize._record import Compilation
from torch_kernels.frontend.optimize._runner import Runner as _Runner

__all__ = ["Compilation", "OptimizedForward", "_Runner", "get_compiled_call"]
