from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.nn._linear import Linear
from torch_kernels.nn._plain import is_packed, require_plain
from torch_kernels.ops.loss.function import Reduction, linear_cross_entropy, reduction_code


class LinearCrossEntropy(torch.nn.Module):
    """An output head and its loss, with `torch.nn.Linear`'s initialisation and state-dict keys."""

    def __init__(
        self,
        in_features: int,
        classes: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        # Report a bad name here, not at the first call.
        reduction_code("LinearCrossEntropy", reduction)
        super().__init__()
        head = torch.nn.Linear(in_features, classes, bias, device, dtype)
        self.weight = head.weight
        self.bias: torch.nn.Parameter | None
        self.register_parameter("bias", head.bias)
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.out_dtype = label_smoothing, out_dtype

    @classmethod
    def from_torch(
        cls,
        head: torch.nn.Linear,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        out_dtype: torch.dtype | None = None,
    ) -> "LinearCrossEntropy":
        """A module that shares the parameters of `head`, so optimizers and tied weights hold."""
        require_plain("LinearCrossEntropy", {"head": head}, torch.nn.Linear, Linear)
        module = cls(
            head.in_features,
            head.out_features,
            device="meta",
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            out_dtype=out_dtype,
        )
        module.weight, module.bias = head.weight, head.bias
        return module.train(head.training)

    def reset_parameters(self) -> None:
        torch.nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        weight = self.weight
        options: dict[str, Any] = {
            "ignore_index": self.ignore_index,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
        }
        if not is_packed(weight):
            return linear_cross_entropy(
                input, weight, target, self.bias, out_dtype=self.out_dtype, **options
            )
        logits = F.linear(input, weight, self.bias).reshape(-1, weight.shape[0])
        loss = F.cross_entropy(logits.to(self.out_dtype), target.flatten().long(), **options)
        return loss.view(target.shape) if self.reduction == "none" else loss

    def extra_repr(self) -> str:
        classes, in_features = self.weight.shape
        return (
            f"in_features={in_features}, classes={classes}, bias={self.bias is not None}, "
            f"reduction={self.reduction!r}"
        )
