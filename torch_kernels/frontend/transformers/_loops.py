"""What runs in the place of transformers' `_sample` and `_beam_search`."""

from typing import Any, NamedTuple

import transformers
from torch import Tensor
from transformers.generation import utils as generation
from transformers.modeling_outputs import CausalLMOutput

from torch_kernels.decode._loop import decode
from torch_kernels.decode._session import Session
from torch_kernels.frontend.transformers._planner import Plan, Planner
from torch_kernels.frontend.transformers._requests import Outputs, request_for


class Call(NamedTuple):
    """The arguments that both take."""

    model: Any
    input_ids: Any
    logits_processor: Any
    stopping_criteria: Any
    generation_config: Any


def sample(planner: Planner, plan: Plan, call: Call, given: dict[str, Any]) -> Any:
    config, streamer = call.generation_config, given.get("streamer")
    outputs = Outputs(config, call.logits_processor)
    request = request_for(call.input_ids, outputs, call.stopping_criteria, config, streamer)
    request.may_overrun &= not plan.returns_cache
    with planner.running(plan, request.new_tokens) as (session, logits):
        sequences = decode(session, logits, request)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    kind: Any = generation.GenerateDecoderOnlyOutput
    if plan.prompt.source is not None:
        kind = generation.GenerateEncoderDecoderOutput
    return kind(sequences, outputs.scores, outputs.logits, **{plan.cache_name: plan.cache})


def beam_search(planner: Planner, plan: Plan, call: Call, given: dict[str, Any]) -> Any:
    new_tokens = call.generation_config.max_length - call.input_ids.shape[1]
    with planner.running(plan, new_tokens) as (session, logits):
        steps: Any = _Steps(call.model, session, logits)
        return transformers.GenerationMixin._beam_search(steps, *call[1:], **given)


class _Steps:
    """Stands for the model in transformers' beam search, and answers with our step."""

    def __init__(self, model: Any, session: Session, first_logits: Tensor) -> None:
        self._model, self._session, self._first_logits = model, session, first_logits

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _prefill(self, *args: Any, **kwargs: Any) -> Any:
        return _as_output(self._first_logits)

    def prepare_inputs_for_generation(self, sequences: Tensor, **kwargs: Any) -> dict[str, Tensor]:
        return {"tokens": sequences[:, -1]}

    def __call__(self, tokens: Tensor, **kwargs: Any) -> Any:
        return _as_output(self._session.step(tokens))

    def _update_model_kwargs_for_generation(self, outputs: Any, given: Any, **kwargs: Any) -> Any:
        return given

    def _reorder_cache(self, cache: Any, sources: Tensor) -> Any:
        self._session.cache.reorder(sources, self._session.length)
        return cache


def _as_output(logits: Any) -> Any:
    return CausalLMOutput(logits=logits[:, None])
