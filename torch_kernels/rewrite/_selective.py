"""A selective checkpoint's policy names PyTorch's ops. It is asked about those that we replace."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

aten = torch.ops.aten

_CONTEXTS = "_checkpoint_context_fn"
_SAVING = True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE
_ATTENTIONS = (
    aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_cudnn_attention,
    aten._scaled_dot_product_efficient_attention,
)
_LAYERS = "linear", "mlp", "gated_mlp", "multi_linear", "gemm"
_EXPERTS = "moe", "grouped_gemm"


def extend_policy(body: fx.GraphModule) -> None:
    """One of our ops is then saved if any of those that it replaces would be."""
    if _CONTEXTS in body.meta:
        body.meta[_CONTEXTS] = functools.partial(_contexts, body.meta[_CONTEXTS])


def _contexts(make: Callable[[], Any]) -> Any:
    contexts = make()
    for context in contexts:
        if hasattr(context, "policy_fn"):
            context.policy_fn = functools.partial(_decide, context.policy_fn)
    return contexts


def _decide(policy: Callable[..., Any], ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Each is asked, because a policy may count products.
    answers = [policy(ctx, op, *args, **kwargs)]
    if getattr(op, "namespace", None) == "Kernels":
        answers += [policy(ctx, stock.default, *given) for stock, *given in _replaced(op, args)]
    return next((answer for answer in answers if answer in _SAVING), answers[0])


def _replaced(op: Any, args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """The costly calls that PyTorch would have made, each as its op and its first arguments."""
    name = op._opname.removeprefix("_").removesuffix("_forward").rstrip("_234")
    given = {each.name: arg for each, arg in zip(op._schema.arguments, args, strict=False)}
    tensors = {key: x for key, x in given.items() if isinstance(x, Tensor) and x.dim() > 0}
    if name == "attention":
        yield from ((stock, *args[:3]) for stock in _ATTENTIONS)
    elif name in _EXPERTS:
        yield from ((aten._grouped_mm, args[0], x) for x in tensors.values() if x.dim() == 3)
    elif name == "gemm":
        yield aten.mm if args[1].dim() == 2 else aten.bmm, *args[:2]
    elif name in _LAYERS:
        for key, weight in tensors.items():
            if key.startswith("w") and weight.dim() == 2:
                bias = tensors.get(key.replace("weight", "bias").replace("w", "b", 1))
                rows = args[0].new_empty(math.prod(args[0].shape[:-1]), weight.shape[1])
                factors = rows, weight.t()
                yield (aten.mm, *factors) if bias is None else (aten.addmm, bias, *factors)
    elif name.endswith("layer_norm"):
        yield aten.native_layer_norm, args[0], args[0].shape[-1:]
