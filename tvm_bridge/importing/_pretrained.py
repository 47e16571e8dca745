"""Models to try the bridge on."""

import torch

from torch_kernels.benchmark import load_model


def load_pytorch_model(
    model_name: str = "resnet50", pretrained: bool = True, device: torch.device | str | None = None
) -> tuple[torch.nn.Module, tuple[int, ...]]:
    """An ImageNet classifier in float32, set up for inference, and the shape of a batch of one.

    The arguments are those of `torch_kernels.benchmark.load_model`.
    """
    model, info = load_model(model_name, "pytorch", pretrained, device)
    return model, info.input_shape
