"""What transformers does that would split a graph, or get around it. Nothing here imports it."""

import contextlib
import inspect
import logging
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_T5 = "T5ForConditionalGeneration", "T5Model", "MT5ForConditionalGeneration", "MT5Model"
_T5_CACHE_POSITION = 5
# The argument's name depends on the version and the model.
_CACHE_NAMES = "cache", "past_key_values", "cache_params"


def generators(root: nn.Module) -> list[Any]:
    """The models in `root` whose `generate` may be called."""
    generation = sys.modules.get("transformers.generation.utils")
    if generation is None:
        return []
    return [module for module in root.modules() if isinstance(module, generation.GenerationMixin)]


def logger_methods() -> set[Any]:
    """transformers adds these to Logger, and calls them in the middle of its forwards."""
    names = "warning_once", "info_once"
    return {getattr(logging.Logger, name) for name in names if hasattr(logging.Logger, name)}


def needless_hooks(model: nn.Module, *, may_run_eagerly: bool) -> set[Any]:
    """The hooks that make frozen embeddings require a gradient under gradient checkpointing.

    Dynamo cannot trace them, and only a reentrant checkpoint that runs eagerly needs them.
    """
    checkpoints = [
        getattr(vars(module).get("_gradient_checkpointing_func"), "keywords", {})
        for module in model.modules()
        if vars(module).get("gradient_checkpointing")
    ]
    is_reentrant = any(options.get("use_reentrant") is not False for options in checkpoints)
    if not checkpoints or (is_reentrant and may_run_eagerly):
        return set()
    return {
        hook
        for module in model.modules()
        for hook in module._forward_hooks.values()
        if getattr(hook, "__name__", None) == "make_inputs_require_grads"
    }


def flagged_t5_attentions(model: nn.Module) -> list[Any]:
    """Their `gradient_checkpointing` only makes a bias of zeros require a gradient.

    That gradient goes nowhere, and Dynamo would give up the whole stack of layers over it.
    """
    return [
        module
        for module in model.modules()
        if type(module).__name__ in ("T5Attention", "MT5Attention")
        and vars(module).get("gradient_checkpointing")
    ]


def with_t5_cache(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Adds the cache that T5 would make itself, by a deep copy that Dynamo cannot trace."""
    if type(model).__name__ not in _T5 or not type(model).__module__.startswith("transformers."):
        return kwargs
    if len(args) > _T5_CACHE_POSITION or any(kwargs.get(name) is not None for name in _CACHE_NAMES):
        return kwargs
    decoder, asked = model.decoder, kwargs.get("use_cache")
    uses_cache = decoder.config.use_cache if asked is None else asked
    is_checkpointed = decoder.gradient_checkpointing and decoder.training
    if not uses_cache or is_checkpointed or not decoder.config.is_encoder_decoder:
        return kwargs
    caches = sys.modules["transformers.cache_utils"]
    halves = (caches.DynamicCache(config=decoder.config) for _ in range(2))
    name = list(inspect.signature(type(model).forward).parameters)[1 + _T5_CACHE_POSITION]
    others = {key: value for key, value in kwargs.items() if key not in _CACHE_NAMES}
    return others | {name: caches.EncoderDecoderCache(*halves)}


def asks_for_chunked_head(kwargs: dict[str, Any]) -> bool:
    """TRL's forward then picks rows by their labels and loops over them, which no graph holds."""
    return bool(kwargs.get("fused_lm_head"))


def given_cache(kwargs: dict[str, Any]) -> Any:
    """The call's transformers cache, if it has one."""
    for name in _CACHE_NAMES:
        if name in kwargs and hasattr(kwargs[name], "is_compileable"):
            return kwargs[name]
    return None


def cached_tensors(cache: Any) -> list[Tensor]:
    """The keys and values of a cache that grows. Empty for any other object."""
    if type(cache).__name__ == "EncoderDecoderCache":
        return cached_tensors(cache.self_attention_cache) + cached_tensors(
            cache.cross_attention_cache
        )
    if type(cache).__name__ != "DynamicCache":
        return []
    held = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    return [each for each in held if isinstance(each, Tensor)]


def is_unallocated(cache: Any) -> bool:
    """Whether the next call allocates this static cache, whose addresses CUDA graphs must know."""
    return not getattr(getattr(cache, "self_attention_cache", cache), "is_initialized", True)


def default_compile_config() -> Any:
    return sys.modules["transformers.generation.configuration_utils"].CompileConfig()


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is `(in, out)`."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and type(module) is utilities.Conv1D


def pretrained_models(root: nn.Module) -> list[Any]:
    """Those of transformers in `root`, the outermost first."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return [x for x in root.modules() if modeling and isinstance(x, modeling.PreTrainedModel)]


def head_modules(root: nn.Module) -> Iterator[nn.Module]:
    """What a model for a task adds to its base model."""
    for model in pretrained_models(root)[:1]:
        if model.base_model is not model:
            yield from set(model.modules()) - set(model.base_model.modules())
        if (head := model.get_output_embeddings()) is not None:
            yield from head.modules()


def token_embeddings(root: nn.Module) -> list[nn.Module]:
    """Without those of positions, whose weights transformers' models often read themselves."""
    if models := pretrained_models(root):
        with contextlib.suppress(NotImplementedError):  # It has none.
            return [models[0].get_input_embeddings()]
        return []
    return [module for module in root.modules() if isinstance(module, nn.Embedding)]


def sensitive_modules(root: nn.Module) -> Iterator[nn.Module]:
    """Not to be quantised: PEFT's adapters, routers, and what a model keeps in float32."""
    for module in root.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            yield from getattr(module, name).modules()
        if "experts" in module._modules:
            yield from (child for child in module.children() if isinstance(child, nn.Linear))
    for model in pretrained_models(root):
        names = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
        yield from (x for path, x in model.named_modules() if names & {*path.split(".")})
