"""Traces a model of transformers through the places where it asks for its cache and attention."""

import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import masking_utils
from transformers.modeling_outputs import BaseModelOutput

from torch_kernels.decode._program import Program
from torch_kernels.decode._trace import Inputs, Site, attend, stand_in, trace
from torch_kernels.frontend.transformers._weights import require_plain, twin_of
from torch_kernels.ops.fp8.linear import Precision
from torch_kernels.rewrite._finding import Declined

_NAME = "torch_kernels_trace"
# What attention may be given, and need not heed.
_HARMLESS = {"position_ids", "use_cache", "is_causal", "sliding_window", "return_dict"}
_SEES_ALL: Any = masking_utils.bidirectional_mask_function
_UNUSUAL_MASK = "its mask is neither causal nor a sliding window"

# torch.fx patches nn.Module while it traces.
_lock = threading.Lock()


class Signature(NamedTuple):
    """How `generate` calls the model."""

    cache_name: str
    has_positions: bool
    keeps_all_logits: bool = False


def program_for(
    model: Any,
    weights: Sequence[Tensor],
    signature: Signature,
    source: Tensor | None,
    precision: Precision | None,
    skips_padding: bool,
    stand_ins: Sequence[Tensor] | None = None,
) -> Program:
    """`stand_ins` give the weights other dtypes, or another device."""
    device = model.device if stand_ins is None else stand_ins[0].device
    require_plain(model, weights)
    recorder = _Recorder(ignores_softcap=model.config._attn_implementation == "sdpa")

    def decoder(fakes: Sequence[Tensor], inputs: Inputs) -> Tensor:
        twin = twin_of(model, zip(weights, fakes, strict=True))
        return recorder.run(twin, inputs, signature)

    with _lock:
        transformers.AttentionInterface.register(_NAME, _attention)
        transformers.AttentionMaskInterface.register(_NAME, _mask)
        traced = trace(decoder, stand_ins or weights, source, device)
        for mask in recorder.used_masks:
            _require_usual(mask)
        return Program(traced, recorder.sites, device, precision, skips_padding)


class _Mask(NamedTuple):
    function: Callable[..., Any]
    is_padded: bool
    window: int | None


class _Recorder:
    """Hands the model stand-ins for masks and cached keys, and knows them again in attention."""

    def __init__(self, *, ignores_softcap: bool) -> None:
        self.sites: list[Site] = []
        self.used_masks: set[_Mask] = set()
        self._ignores_softcap = ignores_softcap
        self._masks: dict[Tensor, _Mask] = {}
        self._updates: dict[Tensor, tuple[int, bool, Tensor, Tensor, Tensor]] = {}

    def run(self, twin: Any, inputs: Inputs, signature: Signature) -> Tensor:
        for module in twin.modules():
            if isinstance(config := vars(module).get("config"), transformers.PreTrainedConfig):
                config._attn_implementation = _NAME
                config._experts_implementation = "grouped_mm"
                config._recorder = self
        self._inputs = inputs
        batch, prefix = inputs.tokens.shape[0], "decoder_" * twin.config.is_encoder_decoder
        cache: Any = _Cache(self, inputs, is_cross=False)
        given: dict[str, Any] = {
            f"{prefix}input_ids": inputs.tokens,
            f"{prefix}attention_mask": stand_in(inputs, batch, inputs.slots.shape[0]),
        }
        if signature.has_positions:
            given[f"{prefix}position_ids"] = inputs.positions
        if twin.config.is_encoder_decoder:
            cache = _BothCaches(cache, _Cache(self, inputs, is_cross=True))
            given["attention_mask"] = stand_in(inputs, *inputs.source.shape[:2])
            given["encoder_outputs"] = BaseModelOutput(inputs.source)
        if "logits_to_keep" in inspect.signature(twin.forward).parameters:
            given["logits_to_keep"] = 0 if signature.keeps_all_logits else 1
        before = _tensors_in(twin)
        output = twin(**given, **{signature.cache_name: cache}, use_cache=True, return_dict=True)
        if self._updates or not self.sites:
            raise Declined("its attention does not go through transformers' interface")
        if _tensors_in(twin) != before:
            raise Declined("its forward keeps tensors from one call to the next")
        logits: Tensor = output.logits if signature.keeps_all_logits else output.logits[:, -1]
        return logits

    def update(self, layer: int, is_cross: bool, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        length = k.shape[2] if is_cross else self._inputs.slots.shape[0]
        keys, values = (
            stand_in(self._inputs, *x.shape[:2], length, x.shape[3], dtype=x.dtype) for x in (k, v)
        )
        self._updates[keys] = layer, is_cross, k, v, values
        return keys, values

    def mask(self, function: Any, padding: Tensor | None, window: int | None) -> Tensor:
        mask = stand_in(self._inputs, 1, 1, 1, 1)
        self._masks[mask] = _Mask(function, padding is not None, window)
        return mask

    def attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None = None,
        softcap: float | None = None,
        position_bias: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        for name, value in others.items():
            if name not in _HARMLESS and (isinstance(value, Tensor) or value):
                raise Declined(f"its attention takes {name}")
        layer, is_cross, k, v, expected = self._updates.pop(keys, (0, False, q, q, None))
        if values is not expected or v.shape != k.shape or not q.dtype == k.dtype == v.dtype:
            raise Declined("its attention does not take plain keys and values from the cache")
        kind = _Mask(_SEES_ALL, False, None)
        if attention_mask is not None:
            if attention_mask not in self._masks:
                raise Declined("it makes or changes its own mask")
            kind = self._masks[attention_mask]
        if (kind.function is _SEES_ALL) != is_cross:
            raise Declined(_UNUSUAL_MASK)
        self.used_masks.add(kind)
        softcap = 0.0 if self._ignores_softcap else softcap or 0.0
        if (softcap and is_cross) or (position_bias is not None and (softcap or kind.window)):
            raise Declined("its attention has a bias or a soft cap of an unusual kind")
        sizes = k.shape[1], k.shape[3], k.dtype
        self.sites.append(
            Site(layer, is_cross, kind.is_padded, kind.window, scaling, softcap, *sizes)
        )
        out: Tensor = attend(q, k, v, position_bias, len(self.sites) - 1)
        return out.transpose(1, 2)


class _Cache(transformers.Cache):
    """Has no layers, so a model that keeps anything but keys and values fails to trace."""

    is_compileable = True

    def __init__(self, recorder: _Recorder, inputs: Inputs, *, is_cross: bool) -> None:
        super().__init__(layers=[])
        self._recorder, self._inputs, self._is_cross = recorder, inputs, is_cross

    def __bool__(self) -> bool:
        return True

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        return self._recorder.update(layer_idx, self._is_cross, key_states, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._inputs.offset

    get_query_offset = get_seq_length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._inputs.slots.shape[0], 0


class _BothCaches(transformers.EncoderDecoderCache):
    def __bool__(self) -> bool:
        return True


def _attention(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    return module.config._recorder.attention(*args, **kwargs), None


def _mask(*, config: Any, mask_function: Any, attention_mask: Any = None, **others: Any) -> Any:
    return config._recorder.mask(mask_function, attention_mask, others.get("local_size"))


def _tensors_in(model: Any) -> list[int]:
    owners = (x for module in model.modules() for x in (vars(module), module._buffers))
    return [id(value) for owner in owners for value in owner.values() if isinstance(value, Tensor)]


def _require_usual(mask: _Mask) -> None:
    if mask.window is None:
        is_usual = mask.function in (_SEES_ALL, masking_utils.causal_mask_function)
    else:
        # A chunked mask has a size too, so this one is tried out.
        window, slots = mask.window, torch.arange(3 * mask.window)
        queries = slots[[0, window - 1, window, 2 * window + window // 2], None]
        is_seen = mask.function(slots[0], slots[0], queries, slots)
        is_usual = torch.equal(is_seen, (slots <= queries) & (slots > queries - window))
    if not is_usual:
        raise Declined(_UNUSUAL_MASK)
