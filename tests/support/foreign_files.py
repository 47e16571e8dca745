"""ONNX files as others write them."""

import warnings

import numpy as np
import onnx
import onnx.parser
import torch
import transformers

from tests.support.decoders import make_decoder

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


class _FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, mask=None):
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


def _model(name, **options):
    if name in ("gpt2", "llama"):
        return make_decoder(name, use_cache=False, **options)
    if name == "resnet":
        sizes = {"embedding_size": 8, "hidden_sizes": [32, 64], "depths": [2, 1]}
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    else:
        own = {"bert": {"vocab_size": 300}, "vit": {"image_size": 32, "patch_size": 8}}[name]
        config = transformers.AutoConfig.for_model(name, **_SIZES, **own, **options)
        model = transformers.AutoModel.from_config(config)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * (0.2 if weight.dim() == 1 else 0.05)
    return model


def export_stock(name, path, opset, *, dynamo, dtype=torch.float32, **options):
    inputs, axes = {"pixel_values": torch.randn(2, 3, 32, 32, dtype=dtype)}, {0: "batch"}
    if name not in ("vit", "resnet"):
        mask = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])
        inputs = {"input_ids": torch.randint(2, 90, (2, 7)), "attention_mask": mask}
        axes[1] = "length"
    shapes = {"dynamic_shapes": [axes] * len(inputs), "external_data": False, "verbose": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _FirstOutput(_model(name, **options)).eval().to(dtype),
            (*inputs.values(),),
            path,
            dynamo=dynamo,
            opset_version=opset,
            input_names=[*inputs],
            output_names=["out"],
            **shapes if dynamo else {"dynamic_axes": dict.fromkeys([*inputs, "out"], axes)},
        )
    return path


def write_graph(path, text, opset=18, **weights):
    """`text` is in ONNX's syntax. A weight is an array, or the shape of a random one."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]> graph '
    model, random = onnx.parser.parse_model(header + text), np.random.default_rng(0)
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            array = np.float32(random.standard_normal(weight) / weight[0] ** 0.5)
        else:
            array = np.asarray(weight)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path
