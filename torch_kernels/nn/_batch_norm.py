from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_kernels._torch_compat import BatchNormBase
from torch_kernels.nn._conversions import FusedActivation
from torch_kernels.nn._plain import require_plain
from torch_kernels.ops.activation import Activation, activation_code
from torch_kernels.ops.vision.batch_norm import batch_norm

_Layer = TypeVar("_Layer", bound="_FusedBatchNorm")


class _FusedBatchNorm(BatchNormBase):
    def __init__(self, *args: Any, activation: Activation | None = None, **kwargs: Any) -> None:
        # Report a bad name here, not at the first call.
        activation_code(type(self).__name__, activation)
        super().__init__(*args, **kwargs)
        self.activation = activation
        if activation is not None:
            self.fused_activation = FusedActivation(activation)

    @classmethod
    def from_torch(
        cls: type[_Layer], module: BatchNormBase, *, activation: Activation | None = None
    ) -> _Layer:
        """A layer that shares the parameters and the buffers of `module`."""
        require_plain(cls.__name__, {"module": module}, BatchNormBase, cls, activation=activation)
        options = module.eps, module.momentum, module.affine, module.track_running_stats
        layer = cls(module.num_features, *options, device="meta", activation=activation)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(layer, name, getattr(module, name))
        return layer.train(module.training)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        mean, var, momentum = self.running_mean, self.running_var, self.momentum
        if self.training and not self.track_running_stats:
            mean = var = None
        elif self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if momentum is None:  # All batches so far count alike.
                momentum = 1 / float(self.num_batches_tracked)
        training = self.training or (mean is None and var is None)
        return batch_norm(
            *(input, mean, var, self.weight, self.bias, training, momentum or 0.0, self.eps),
            activation=self.activation,
        )

    def extra_repr(self) -> str:
        fused = f", activation={self.activation!r}" if self.activation else ""
        return f"{super().extra_repr()}{fused}"  # type: ignore[no-untyped-call]


class BatchNorm1d(_FusedBatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on `torch_kernels.batch_norm`, with an optional fused activation."""


class BatchNorm2d(_FusedBatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on `torch_kernels.batch_norm`, with an optional fused activation."""


class BatchNorm3d(_FusedBatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on `torch_kernels.batch_norm`, with an optional fused activation."""
