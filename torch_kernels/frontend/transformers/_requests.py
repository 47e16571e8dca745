"""The arguments of transformers' sampling loop, in the terms of ours."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import cache_utils

from torch_kernels.decode._cache import Cache, Pair, Prompt
from torch_kernels.decode._loop import Request
from torch_kernels.rewrite._finding import Declined

# In the order in which `sample` applies them.
_FILTERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
# They keep no state, so they may be called for a step that is then dropped.
_STATELESS = {
    *_FILTERS,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.StopStringCriteria,
}
_LAYERS = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer


class Outputs:
    """Runs the logits processors, and keeps what the caller asked to get back."""

    def __init__(self, config: Any, processors: list[Any]) -> None:
        is_dict = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if is_dict and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if is_dict and config.output_logits else None
        self.processors: Any = transformers.LogitsProcessorList(processors)

    def process(self, sequences: Tensor, logits: Tensor) -> Tensor:
        logits = logits.to(torch.float32, copy=True)
        scores: Tensor = self.processors(sequences, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        return scores


def request_for(
    sequences: Tensor, outputs: Outputs, criteria: Any, config: Any, streamer: Any
) -> Request:
    """Takes from `outputs` the processors that the loop does itself."""
    length, processors, others = sequences.shape[1], outputs.processors, []
    end_tokens, limit = None, criteria.max_length
    for criterion in criteria:
        if type(criterion) is transformers.EosTokenCriteria and end_tokens is None:
            end_tokens = criterion.eos_token_id.to(sequences.device, torch.int64).flatten()
        elif not _is_plain_limit(criterion, limit):
            others.append(criterion)

    filters: dict[str, Any] | None = {} if config.do_sample else None
    least_tokens, is_recorded = 0, outputs.scores is not None or outputs.logits is not None
    if outputs.scores is None:
        for kind, name in reversed(_FILTERS.items() if filters is not None else ()):
            if processors and _is_plain_filter(processors[-1], kind):
                filters = (filters or {}) | {name: getattr(processors.pop(), name)}
        least = [_least_length(each, end_tokens) for each in processors]
        if None not in least and not is_recorded:
            least_tokens = max([length, *filter(None, least)]) - length
            processors.clear()

    stop = transformers.StoppingCriteriaList(others)
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    return Request(
        sequences=sequences,
        new_tokens=None if limit is None else max(limit - length, 1),
        filters=filters,
        end_tokens=end_tokens,
        pad_token=int(config._pad_token_tensor) if pads else None,
        least_tokens=least_tokens,
        process=outputs.process if processors or is_recorded else None,
        stop=(lambda tokens: stop(tokens, outputs.scores)) if others else None,
        stream=None if streamer is None else streamer.put,
        may_overrun=not is_recorded and {*map(type, (*processors, *others))} <= _STATELESS,
    )


def _is_plain_limit(criterion: Any, limit: int | None) -> bool:
    """One past the model's positions also warns, and there no step may be run in vain."""
    if type(criterion) is not transformers.MaxLengthCriteria or criterion.max_length != limit:
        return False
    return bool(limit <= (criterion.max_position_embeddings or limit))


def _is_plain_filter(processor: Any, kind: type) -> bool:
    keeps_one = getattr(processor, "min_tokens_to_keep", 1) == 1
    drops_all = getattr(processor, "filter_value", -torch.inf) == -torch.inf
    return type(processor) is kind and keeps_one and drops_all


def _least_length(processor: Any, end_tokens: Tensor | None) -> int | None:
    """If all that the processor does is to hold back the end tokens, for how long."""
    if type(processor) is transformers.MinLengthLogitsProcessor:
        length: int = processor.min_length
    elif type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
        length = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return None
    is_same = end_tokens is not None and processor.eos_token_id.tolist() == end_tokens.tolist()
    return length if is_same else None


def prompt_for(sequences: Tensor, given: dict[str, Any], cache: Any, config: Any) -> Prompt:
    """Takes what it understands out of `given`, the model's keyword arguments."""
    encoded = given.pop("encoder_outputs", None)
    source = None if encoded is None else encoded[0]
    prefix = "" if source is None else "decoder_"
    mask, positions = (
        given.pop(prefix + name, None) for name in ("attention_mask", "position_ids")
    )
    source_mask = None if source is None else given.pop("attention_mask", None)

    own = getattr(cache, "self_attention_cache", cache)
    past_length = int(own.get_seq_length())
    past = {i: (x.keys, x.values) for i, x in enumerate(own.layers)} if past_length else {}
    # A caller with a cache gives either the whole text or only what is new.
    is_whole = sequences.shape[1] == (
        getattr(config, "_mask_length", -1) if mask is None else mask.shape[1]
    )
    tokens = sequences[:, past_length:] if is_whole else sequences
    length = past_length + tokens.shape[1]
    if 0 in tokens.shape or (mask is not None and mask.shape[1] != length):
        raise Declined("its tokens, its mask and its cache do not fit together")
    if positions is not None:
        if positions.dim() != 2 or positions.shape[1] < tokens.shape[1]:
            raise Declined("its positions are not one for each token")
        positions = positions[:, -tokens.shape[1] :].expand(tokens.shape).long()
    bounds = _bounds_of(mask)
    if bounds is not None and bool((bounds[1] != length).any()):
        raise Declined("its prompts are padded on the right")
    starts = None if bounds is None else bounds[0]
    return Prompt(tokens, positions, starts, past_length, past, source, _bounds_of(source_mask))


def _bounds_of(mask: Tensor | None) -> Pair | None:
    """Where each row's tokens start and end; None if there is no padding."""
    if mask is None or bool(mask.all()):
        return None
    if mask.dim() != 2:
        raise Declined("its attention mask is not one of padding")
    is_token = mask.bool()
    starts = is_token.int().argmax(1)
    ends = starts + is_token.sum(1)
    slots = torch.arange(mask.shape[1], device=mask.device)
    if not torch.equal(is_token, (starts[:, None] <= slots) & (slots < ends[:, None])):
        raise Declined("its attention mask has gaps")
    return starts, ends


def require_plain_cache(cache: Any, *, is_returned: bool) -> None:
    """One that the caller never sees only has to be for keys and values, at full precision."""
    static = cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer
    halves = [cache]
    if type(cache) is transformers.EncoderDecoderCache:
        halves = [cache.self_attention_cache, cache.cross_attention_cache]
    for half in halves:
        is_known = type(half) in (transformers.DynamicCache, transformers.StaticCache)
        if not is_known or half.offloading:
            raise Declined(f"its cache is a {type(half).__name__}, or is offloaded")
        for layer in half.layers:
            is_plain = type(layer) in _LAYERS or (type(layer) in static and not is_returned)
            if not is_plain or getattr(layer, "record_past", False):
                raise Declined(f"its cache has a {type(layer).__name__}")


def hand_back(ours: Cache, prompt: Prompt, length: int, cache: Any) -> None:
    """Adds copies of the new keys and values to the caller's cache."""
    for index, site in enumerate(ours.sites):
        if not site.is_cross:
            own = getattr(cache, "self_attention_cache", cache)
            own.update(*ours.rows(index, prompt.past_length, length), site.layer)
            if own.layers[site.layer].is_sliding:
                own.layers[site.layer].cumulative_length = length
        elif prompt.source is not None and not cache.is_updated.get(site.layer):
            rows = ours.rows(index, 0, prompt.source.shape[1])
            cache.cross_attention_cache.update(*rows, site.layer)
            cache.is_updated[site.layer] = True
