"""A stock language model as the graphs that the bridges export."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_kernels.decode import _export
from torch_kernels.decode._export import BATCH, SOURCE_LENGTH, Exportable, Port, Weight
from torch_kernels.decode._trace import OurExperts
from torch_kernels.frontend._dtypes import converted, new_dtypes
from torch_kernels.rewrite._finding import Declined
from torch_kernels_common.generation.interface import MASK, TOKENS, Settings

_CACHE_NAMES = "past_key_values", "cache"
# Examples that the graph takes in its own way.
_UNDERSTOOD = {
    *(TOKENS, MASK, "position_ids", "decoder_input_ids", "decoder_attention_mask"),
    *(*_CACHE_NAMES, "use_cache", "logits_to_keep", "return_dict"),
}
# The graph has to hold at least for these: batch, new tokens, capacity and the source's length.
_SIZES = (1, 1, 1, 1), (2**10, 2**15, 2**20, 2**15)


class Graphs(NamedTuple):
    decoder: Exportable
    encoder: Exportable | None
    settings: Settings


def _is_stock(model: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def keeps_cache(model: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether it is a model that generates, and whose call on those would return its cache."""
    if not _is_stock(model) or not model.can_generate():
        return False
    asked = inputs.get("use_cache")
    return bool(
        getattr(model.config.get_text_config(decoder=True), "use_cache", True)
        if asked is None
        else asked
    )


@contextlib.contextmanager
def traceable(model: object) -> Iterator[None]:
    """For `torch.export`, which can neither return a cache nor trace transformers' experts."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    stock: list[Any] = list(filter(_is_stock, modules))
    configs = [each.config for each in stock if vars(each.config).get("use_cache")]
    for config in configs:
        config.use_cache = False
    try:
        with OurExperts() if stock else contextlib.nullcontext():
            yield
    finally:
        for config in configs:
            config.use_cache = True


def graphs_for(
    model: Any, inputs: Mapping[str, Any], dtype: torch.dtype | None, *, grows: bool
) -> Graphs:
    """`inputs` are examples by name, of which only `logits_to_keep` counts."""
    kept = inputs.get("logits_to_keep") or 0
    if kept not in (0, 1):
        raise ValueError(f"logits_to_keep is {kept!r}, but needs to be 0 (all) or 1")
    others = (name for name, each in inputs.items() if each is not None and each is not False)
    try:
        if unknown := [x for x in others if x not in (*_UNDERSTOOD, model.main_input_name)]:
            raise Declined(f"it is given {unknown[0]}")
        if any(module.training for module in model.modules()):
            raise Declined("it is in training mode; call model.eval() first")
        return _trace(model, dtype, keeps_all_logits=not kept, grows=grows)
    except Declined as refusal:
        raise NotImplementedError(
            f"{type(model).__name__} cannot be exported with its cache: {refusal.reason}. "
            "With use_cache=False among its inputs, it is exported without one."
        ) from None


def _trace(model: Any, dtype: torch.dtype | None, *, keeps_all_logits: bool, grows: bool) -> Graphs:
    from torch_kernels.frontend.transformers._decoder import Signature, program_for
    from torch_kernels.frontend.transformers._weights import State

    tensors, parameters = State(model).weights, inspect.signature(model.forward).parameters
    names = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
    dtypes = {} if dtype is None else new_dtypes(model, dtype)
    weights, stand_ins = [], []
    for index, tensor in enumerate(tensors):
        own = dtypes.get(id(tensor), tensor.dtype)
        load = functools.partial(tensor.detach().to, "cpu", own)
        weights.append(Weight(names.get(id(tensor), f"constant_{index}"), load))
        stand_ins.append(torch.empty(tensor.shape, dtype=own, device="cpu"))
    cache_name = next((name for name in _CACHE_NAMES if name in parameters), None)
    if cache_name is None:
        raise Declined("it uses no cache of keys and values")
    encoder = _Encoder(model, dtype) if model.config.is_encoder_decoder else None
    has_positions = "decoder_" * (encoder is not None) + "position_ids" in parameters
    signature = Signature(cache_name, has_positions, keeps_all_logits)
    source = None if encoder is None else encoder.example_result()
    try:
        with torch.no_grad():
            program = program_for(model, tensors, signature, source, None, False, stand_ins)
    except Declined:
        raise
    except Exception as error:
        raise NotImplementedError(
            f"{type(model).__name__} cannot be exported with its cache: its step cannot be traced. "
            "With use_cache=False among its inputs, it is exported without one."
        ) from error
    if not all(program.holds_at(*sizes) for sizes in _SIZES):
        raise Declined("its forward takes another path at other sizes")
    logits = program.module.graph.output_node().all_input_nodes[0].meta["val"]
    return Graphs(
        _export.decoder(program, weights, grows=grows),
        None if encoder is None else encoder.followed_by(_export.projections(program, weights)),
        settings_of(model, logits.shape[-1], keeps_all_logits=keeps_all_logits),
    )


def settings_of(model: Any, logits_size: int, *, keeps_all_logits: bool) -> Settings:
    config, generation = model.config.get_text_config(decoder=True), model.generation_config
    ends = generation.eos_token_id
    ends = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
    lengths = (
        getattr(config, x, None) for x in ("max_target_positions", "max_position_embeddings")
    )
    starts = generation.decoder_start_token_id, generation.bos_token_id
    return Settings(
        vocab_size=model.get_input_embeddings().num_embeddings,
        logits_size=logits_size,
        keeps_all_logits=keeps_all_logits,
        max_length=next(filter(None, lengths), None),
        eos_token_id=ends,
        pad_token_id=next(x for x in (generation.pad_token_id, *ends, 0) if x is not None),
        decoder_start_token_id=next((each for each in starts if each is not None), None),
    )


class _Encoder(nn.Module):
    """The encoder, and then the keys and values that the decoder attends to."""

    def __init__(self, model: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        dtypes = {} if dtype is None else new_dtypes(model, dtype)
        self.encoder: Any = converted(model.get_encoder(), dtypes, "cpu")
        self._ports = encoder_inputs(model, dtype or model.dtype)

    def forward(self, inputs: Tensor, attention_mask: Tensor | None = None) -> Any:
        return self.projections(self._encode(inputs, attention_mask))

    def _encode(self, inputs: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        result: Tensor = self.encoder(inputs, attention_mask=attention_mask)[0]
        return result

    @torch.no_grad()
    def example_result(self) -> Tensor:
        shapes = (
            [x if isinstance(x, int) else 1 for x in each.shape] for each in self._ports.values()
        )
        dtypes = (each.dtype for each in self._ports.values())
        return self._encode(*(torch.ones(x, dtype=y) for x, y in zip(shapes, dtypes, strict=True)))

    def followed_by(self, projections: Exportable) -> Exportable:
        self.projections = projections.loaded()
        return Exportable(self.eval(), {}, self._ports, projections.outputs)


def encoder_inputs(model: Any, dtype: torch.dtype) -> dict[str, Port]:
    config, name = model.config, model.main_input_name
    if name == TOKENS:
        return dict.fromkeys((TOKENS, MASK), Port(torch.int64, (BATCH, SOURCE_LENGTH)))
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return {name: Port(dtype, (BATCH, config.num_mel_bins, 2 * config.max_source_positions))}
    raise Declined(f"its encoder takes {name}, and not text or a spectrogram")
