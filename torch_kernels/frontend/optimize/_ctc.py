"""PyTorch's CTC loss reads its lengths on the host, so it never reaches a graph, nor the pass."""

import torch.nn.functional as F
from torch import nn

from torch_kernels.ops.loss.ctc import ctc_loss

_STOCK = F.ctc_loss


def computes_ctc(model: nn.Module) -> bool:
    return any(
        isinstance(each, nn.CTCLoss) or type(each).__name__.endswith("ForCTC")
        for each in model.modules()
    )


def use_our_ctc() -> bool:
    """Whether it did so: another call may have, or someone may have replaced the function."""
    if is_stock := F.ctc_loss is _STOCK:
        vars(F)["ctc_loss"] = ctc_loss
    return is_stock


def restore_ctc() -> None:
    vars(F)["ctc_loss"] = _STOCK
