"""Image models to benchmark, from timm."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_kernels.benchmark._optional import require

_TIMM_NAMES = {
    "resnet18": "resnet18",
    "resnet50": "resnet50",
    "resnet101": "resnet101",
    "mobilenet_v2": "mobilenetv2_100",
    "efficientnet_b0": "efficientnet_b0",
}
_PACKAGES = {"pytorch": ("timm",), "onnx": ("timm", "onnx", "onnxscript")}


@dataclass(frozen=True)
class ModelInfo:
    """`input_shape` is for one image, as (1, channels, height, width)."""

    name: str
    input_shape: tuple[int, ...]
    num_params: int
    framework: str


def load_model(
    model_name: str = "resnet50",
    framework: str = "pytorch",
    pretrained: bool = True,
    device: torch.device | str | None = None,
) -> tuple[Any, ModelInfo]:
    """An ImageNet classifier in float32, set up for inference.

    Args:
        model_name: resnet18, resnet50, resnet101, mobilenet_v2 or efficientnet_b0.
        framework: "pytorch" gives a `torch.nn.Module`. "onnx" gives an `onnx.ModelProto` with the
            input "images", of any batch size, and the output "logits".
        pretrained: Whether timm downloads and caches trained weights. If not, they are random.
        device: Where the module goes; by default the GPU, if there is one. An ONNX model has none.
    """
    for argument, value, choices in [
        ("model_name", model_name, list(_TIMM_NAMES)),
        ("framework", framework, list(_PACKAGES)),
    ]:
        if value not in choices:
            raise ValueError(f"{argument} is {value!r}, but must be one of {', '.join(choices)}")
    for package in _PACKAGES[framework]:
        require(package, f"load_model(framework={framework!r})")
    import timm

    try:
        model: Any = timm.create_model(_TIMM_NAMES[model_name], pretrained=pretrained).eval()
    except OSError as error:
        raise OSError(
            f"cannot get the weights of {model_name}; random ones (pretrained=False) take the "
            f"same time to run. The cause: {error}"
        ) from error
    image_shape = model.pretrained_cfg["input_size"]
    num_params = sum(parameter.numel() for parameter in model.parameters())
    info = ModelInfo(model_name, (1, *image_shape), num_params, framework)
    if framework == "onnx":
        return _to_onnx(model, image_shape), info
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return model.to(device), info


def _to_onnx(model: torch.nn.Module, image_shape: tuple[int, ...]) -> Any:
    program: Any = torch.onnx.export(
        model,
        (torch.zeros(2, *image_shape),),  # torch.export takes a size of 1 for a constant
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        dynamo=True,
        verbose=False,
    )
    return program.model_proto
