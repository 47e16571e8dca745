"""BERT as PyTorch exports it, and after ONNX Runtime's own transformer optimiser."""

import collections
import math
import warnings
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from benchmarks.runtimes.stock_bert import (
    INPUT_NAMES,
    OUTPUT_NAMES,
    Config,
    make_inputs,
    make_model,
)


def export_plainly(model: torch.nn.Module, args: Any, path: Path, **options: Any) -> None:
    """But for the GatherND that reads the mask: version 1.30 cannot replay one in a CUDA graph."""
    program = torch.onnx.export(model, args, verbose=False, **options)
    assert program is not None
    graph = program.model.graph
    axes = ir.val("mask_axes", const_value=ir.tensor([1, 2], ir.DataType.INT64, "mask_axes"))
    graph.register_initializer(axes)
    for node in graph:
        if node.op_type == "GatherND":
            node.op_type = "Unsqueeze"
            node.attributes.clear()
            node.replace_input_with(1, axes)
    RemoveUnusedNodesPass()(program.model)
    program.save(path, external_data=False)


class _SpelledOut(torch.nn.Module):
    """A `BertModel` with a forward in the style of transformers 4, which the optimiser matches."""

    def __init__(self, bert: Any) -> None:
        super().__init__()
        self.bert: Any = bert
        self.eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        tables = self.bert.embeddings
        x = tables.word_embeddings(input_ids)
        x = x + tables.token_type_embeddings(torch.zeros_like(input_ids))
        x = x + tables.position_embeddings(tables.position_ids[:, : input_ids.size(1)])
        x = tables.LayerNorm(x)
        bias = (1.0 - attention_mask[:, None, None, :].to(x.dtype)) * -10000.0
        for layer in self.bert.encoder.layer:
            x = layer.attention.output(self._attend(layer.attention.self, x, bias), x)
            x = layer.output(layer.intermediate(x), x)
        return x, self.bert.pooler(x)

    def _attend(self, projections: Any, x: Tensor, bias: Tensor) -> Tensor:
        heads, width = self.bert.config.num_attention_heads, self.bert.config.hidden_size

        def split(rows: Tensor) -> Tensor:
            return rows.view(*rows.size()[:-1], heads, width // heads).permute(0, 2, 1, 3)

        q, k, v = (
            split(projections.query(x)),
            split(projections.key(x)),
            split(projections.value(x)),
        )
        scores = q @ k.transpose(-1, -2) / math.sqrt(width // heads) + bias
        out = (scores.softmax(-1) @ v).permute(0, 2, 1, 3).contiguous()
        return out.view(*out.size()[:-2], width)


def export_as_on_a_hub(config: Config, path: Path) -> None:
    """In float32, by PyTorch's older exporter, from a forward in the style of transformers 4."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            _SpelledOut(make_model(config, torch.float32)),
            tuple(tensor.int() for tensor in make_inputs((2, 8))),
            path,
            dynamo=False,
            opset_version=17,
            input_names=INPUT_NAMES,
            output_names=OUTPUT_NAMES,
            dynamic_axes={name: {0: "batch", 1: "length"} for name in INPUT_NAMES},
        )


def export_optimised(
    config: Config, path: Path, *, takes_lengths: bool, packs: bool = False
) -> None:
    """`takes_lengths` reduces the mask to lengths, which suits only padding on the right."""
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    export_as_on_a_hub(config, path)
    bert: Any = make_model(config, torch.float32)
    fusions = FusionOptions("bert")
    fusions.use_raw_attention_mask(not takes_lengths)
    sizes = bert.config.num_attention_heads, bert.config.hidden_size
    model = optimize_model(str(path), "bert", *sizes, fusions, opt_level=0, use_gpu=True)
    model.convert_float_to_float16(keep_io_types=False)
    counts = collections.Counter(node.op_type for node in model.nodes())
    if counts["Attention"] != bert.config.num_hidden_layers:
        raise RuntimeError(f"the optimiser did not fuse every layer's attention: {dict(counts)}")
    if packs:
        model.convert_to_packing_mode(use_symbolic_shape_infer=False)
        if len(model.get_nodes_by_op_type("PackedAttention")) != counts["Attention"]:
            raise RuntimeError("the optimiser did not pack every layer's attention")
    model.save_model_to_file(str(path))
