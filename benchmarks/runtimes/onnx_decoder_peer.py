"""Llama on ONNX Runtime's own fused operators, in the form that onnxruntime-genai builds."""

from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor

from torch_kernels_common.generation.interface import (
    LOGITS,
    MASK,
    PAST,
    SETTINGS,
    TOKENS,
    Settings,
    present_for,
)

_CONTRIB = "com.microsoft"
_HALF, _LONG = ir.DataType.FLOAT16, ir.DataType.INT64
_POSITIONS = 4096


class _Builder:
    def __init__(self) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 21, _CONTRIB: 1}, name="llama")

    def input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        self.graph.inputs.append(ir.val(name, dtype, shape))
        return self.graph.inputs[-1]

    def output(self, value: ir.Value, name: str, *shape: int | str) -> None:
        value.name, value.dtype, value.shape = name, _HALF, ir.Shape(shape)
        self.graph.outputs.append(value)

    def stored(self, tensor: Tensor) -> ir.Value:
        name = f"weight_{len(self.graph.initializers)}"
        value = ir.val(name, const_value=TorchTensor(tensor.detach().contiguous().cpu(), name))
        self.graph.register_initializer(value)
        return value

    def __call__(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        domain, _, op_type = op.rpartition(".")
        values = [self.stored(x) if isinstance(x, Tensor) else x for x in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs)
        self.graph.append(node)
        return node.outputs if outputs > 1 else node.outputs[0]

    def product(self, x: ir.Value, *layers: Any) -> Any:
        weights = [layer.weight for layer in layers]
        if isinstance(weights[0], Tensor):
            return self("MatMul", x, torch.cat(weights).T)
        values = torch.cat([each.values for each in weights])
        scales, zeros = (
            torch.cat([getattr(each, name).T for each in weights])
            for name in ("scale", "zero_point")
        )
        columns, depth, groups = len(values), 2 * values.shape[1], scales.shape[1]
        pairs = torch.nn.functional.pad(zeros, (0, groups % 2))
        stored = values.view(columns, groups, -1), scales, pairs[:, ::2] | pairs[:, 1::2] << 4
        sizes = {"K": depth, "N": columns, "block_size": depth // groups}
        return self(f"{_CONTRIB}.MatMulNBits", x, *stored, bits=4, **sizes)


def export_on_contrib_operators(model: Any, path: Path) -> None:
    """Of a float16 `LlamaForCausalLM`, which may have int4 weights."""
    config, body, op = model.config, model.model, _Builder()
    tokens = op.input(TOKENS, _LONG, "batch", "length")
    mask, one = op.input(MASK, _LONG, "batch", "total"), torch.tensor([1])
    last = op("Cast", op("Sub", op("ReduceSum", mask, one), one), to=ir.DataType.INT32)
    total = op("Cast", op("Gather", op("Shape", mask), one[0]), to=ir.DataType.INT32)
    angles = torch.arange(_POSITIONS)[:, None] * body.rotary_emb.inv_freq.float().cpu()
    tables = op.stored(angles.cos().half()), op.stored(angles.sin().half())
    heads = {"num_heads": config.num_attention_heads, "kv_num_heads": config.num_key_value_heads}
    cache_shape = "batch", config.num_key_value_heads, "capacity", config.head_dim

    def add_and_norm(x: ir.Value, residual: ir.Value, norm: Any) -> tuple[ir.Value, ir.Value]:
        name, eps = f"{_CONTRIB}.SkipSimplifiedLayerNormalization", config.rms_norm_eps
        out, mean, deviation, total = op(name, x, residual, norm.weight, outputs=4, epsilon=eps)
        mean.name = deviation.name = ""
        return out, total

    residual = op("Gather", body.embed_tokens.weight, tokens)
    norms = [layer.input_layernorm for layer in body.layers] + [body.norm]
    x = op("SimplifiedLayerNormalization", residual, norms[0].weight, epsilon=config.rms_norm_eps)
    for index, layer in enumerate(body.layers):
        attention, mlp = layer.self_attn, layer.mlp
        names = [f"{PAST}.{index}.{half}" for half in ("key", "value")]
        past = [op.input(name, _HALF, *cache_shape) for name in names]
        qkv = op.product(x, attention.q_proj, attention.k_proj, attention.v_proj)
        given = qkv, None, None, *past, last, total, *tables
        x, *present = op(f"{_CONTRIB}.GroupQueryAttention", *given, outputs=3, do_rotary=1, **heads)
        for name, cache in zip(names, present, strict=True):
            op.output(cache, present_for(name), *cache_shape)
        x = op.product(x, attention.o_proj)
        x, residual = add_and_norm(x, residual, layer.post_attention_layernorm)
        gate = op(f"{_CONTRIB}.QuickGelu", op.product(x, mlp.gate_proj), alpha=1.0)
        x = op.product(op("Mul", gate, op.product(x, mlp.up_proj)), mlp.down_proj)
        x, residual = add_and_norm(x, residual, norms[index + 1])
    op.output(op.product(x, model.lm_head), LOGITS, "batch", "length", config.vocab_size)
    settings = Settings(config.vocab_size, config.vocab_size, True, _POSITIONS, (), 0, None)
    written = ir.Model(op.graph, ir_version=10, metadata_props={SETTINGS: settings.to_json()})
    ir.save(written, path, external_data=f"{path.name}.data")
