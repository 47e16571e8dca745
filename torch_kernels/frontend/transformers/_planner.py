"""Decides whether our step serves a call of `generate`, and keeps what calls share."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.modules import module as torch_module

from torch_kernels.decode._cache import Prompt
from torch_kernels.decode._program import Program
from torch_kernels.decode._session import Session, layout_for
from torch_kernels.frontend.optimize._record import Compilation
from torch_kernels.frontend.transformers import _requests as requests
from torch_kernels.frontend.transformers._decoder import Signature, program_for
from torch_kernels.frontend.transformers._weights import State
from torch_kernels.rewrite._finding import Declined

_PROGRAMS_KEPT = 4
_CACHE_NAMES = "cache", "past_key_values"
_UNDERSTOOD = "logits_to_keep", "streamer", "tokenizer"
# The methods whose work our loop does itself.
_REPLACED = (
    "_sample",
    "_beam_search",
    "_prefill",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
)
_REFUSED_SETTINGS = (
    "output_attentions",
    "output_hidden_states",
    "prefill_chunk_size",
    "compile_config",
    "disable_compile",
    "is_assistant",
)


class Plan(NamedTuple):
    program: Program
    weights: list[Tensor]
    prompt: Prompt
    cache_name: str
    cache: Any
    returns_cache: bool


class Planner:
    """Keeps a model's programs, and a session for each thread that has called it at once."""

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        self._lock = threading.Lock()
        self._programs: list[tuple[Any, Program | str]] = []
        self._idle: list[Session] = []

    def plan(self, model: Any, sequences: Tensor, config: Any, given: dict[str, Any]) -> Plan:
        """Declines, before anything has changed, a call that our loop would not serve."""
        given = {name: value for name, value in given.items() if value is not None}
        self._require_usual_call(model, sequences, config, given)
        cache_name = next((name for name in _CACHE_NAMES if name in given), None)
        if cache_name is None or not given.pop("use_cache", True):
            raise Declined("it uses no cache of keys and values")
        cache = given.pop(cache_name)
        is_returned = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        requests.require_plain_cache(cache, is_returned=bool(is_returned))
        prompt = requests.prompt_for(sequences, given, cache, config)
        flags = (name for name, value in given.items() if value is not False)
        if unknown := [name for name in flags if name not in _UNDERSTOOD]:
            raise Declined(f"it is given {unknown[0]}")

        state = State(model)
        weights, summary = state.weights, state.summary
        signature = Signature(cache_name, prompt.positions is not None)
        source = prompt.source
        key = signature, source is None or (source.dtype, source.shape[-1]), summary
        with self._lock:
            program = next((found for known, found in self._programs if known == key), None)
            if program is None:
                with _without_collections():
                    program = self._trace(model, weights, signature, prompt)
                self._programs = [(key, program), *self._programs[: _PROGRAMS_KEPT - 1]]
        if isinstance(program, str):
            raise Declined(program)
        prompt = _as_seen_by(program, prompt)
        batch, count = prompt.tokens.shape
        sizes = (count, prompt.length), (1, config.max_length or prompt.length)
        source_length = 1 if source is None else source.shape[1]
        if not all(program.holds_at(batch, *each, source_length) for each in sizes):
            raise Declined("its forward takes another path at these sizes")
        return Plan(program, weights, prompt, cache_name, cache, bool(is_returned))

    @contextlib.contextmanager
    def running(self, plan: Plan, new_tokens: int | None) -> Iterator[tuple[Session, Tensor]]:
        """A session after the prompt, and its logits. Afterwards the caller's cache is filled."""
        program, prompt = plan.program, plan.prompt
        keeps_all = plan.returns_cache and not _has_windows(plan.cache, program)
        layout = layout_for(prompt, new_tokens, keeps_all=keeps_all)
        with self._lock:
            session = self._idle.pop() if self._idle else Session()
        with torch.cuda.device(program.device if program.device.type == "cuda" else -1):
            try:
                yield session, session.begin(program, layout, plan.weights, prompt)
                if plan.returns_cache:
                    requests.hand_back(session.cache, prompt, session.length, plan.cache)
            finally:
                session.end()
        self._idle.append(session)

    def _require_usual_call(
        self, model: Any, sequences: Tensor, config: Any, given: dict[str, Any]
    ) -> None:
        device = sequences.device
        if device != model.device or device.type not in ("cpu", "cuda"):
            raise Declined("its tokens and its weights are not on the CPU, or on one CUDA device")
        if torch.is_autocast_enabled(device.type):
            raise Declined("it runs under autocast")
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            raise Declined("there is a global forward hook")
        for name in _REFUSED_SETTINGS:
            if getattr(config, name, None):
                raise Declined(f"it is given {name}")
        for name in _REPLACED:
            stock = getattr(transformers.GenerationMixin, name)
            is_stock = getattr(getattr(model, name), "__func__", None) is stock
            is_preparation = name == "prepare_inputs_for_generation"
            if not is_stock and not (is_preparation and _prepares_as_usual(model, config, given)):
                raise Declined(f"it has its own {name}")

    def _trace(
        self, model: Any, weights: list[Tensor], signature: Signature, prompt: Prompt
    ) -> Program | str:
        try:
            backend = self._compilation.backend
            options = backend.precision, backend.skips_padding is not False
            program = program_for(model, weights, signature, prompt.source, *options)
            findings = program.findings(len(prompt.tokens))
        except Declined as refusal:
            return refusal.reason
        except Exception as error:  # noqa: BLE001
            # The model may well run without us. If it does not, its own error is the better one.
            cause = str(error).strip().partition("\n")[0]
            return f"its step cannot be traced ({type(error).__name__}: {cause})"
        self._compilation.backend.graphs.append(findings)
        cause = "a change to the model" if self._programs else "the first call"
        self._compilation.record(f"{type(model).__name__}.generate", cause, findings)
        return program


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Tracing makes many objects that last. Visiting them again and again took a fifth of it."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


def _as_seen_by(program: Program, prompt: Prompt) -> Prompt:
    """Without the padding that the model's attention does not skip."""
    for is_cross, name in ((False, "starts"), (True, "source_bounds")):
        skips = {site.is_padded for site in program.sites if site.is_cross == is_cross}
        if skips == {False, True}:
            raise Declined("only some of its layers skip the padding")
        if skips != {True}:
            prompt = prompt._replace(**{name: None})  # type: ignore[arg-type]
    return prompt


def _has_windows(cache: Any, program: Program) -> bool:
    """Whether the caller's cache keeps no more than each layer's window."""
    layers = getattr(cache, "self_attention_cache", cache).layers
    windows = {i: getattr(layer, "sliding_window", None) for i, layer in enumerate(layers)}
    return all(site.window in (None, windows.get(site.layer)) for site in program.sites)


def _prepares_as_usual(model: Any, config: Any, given: dict[str, Any]) -> bool:
    """Whether this call is none of those for which the model's class has its own preparation."""
    name = type(model).__name__
    if "prepare_inputs_for_generation" in vars(model):
        return False
    if name == "Phi3ForCausalLM":
        return bool(config.max_length <= model.config.original_max_position_embeddings)
    return name == "WhisperForConditionalGeneration" and "decoder_attention_mask" not in given
