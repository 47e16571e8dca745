"""An export's results, against the model's. A check does not keep the model alive."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from torch_kernels.frontend.transformers._export import encoder_inputs, settings_of
from torch_kernels_common.comparison import Comparison, compare
from torch_kernels_common.generation.interface import MASK, TOKENS, Runtime, is_cache
from torch_kernels_common.generation.loop import Generator, Options, evaluate

# It takes the export's runtime, and then any encoder's.
Check = Callable[..., list[Comparison]]

_BATCH, _LENGTH, _STEPS = 2, 12, 3


@torch.no_grad()
def decoder_check(model: Any) -> Check:
    """On seeded tokens: a prompt, and then a few steps."""
    settings, random = settings_of(model, 0, keeps_all_logits=True), np.random.default_rng(0)
    shape = _BATCH, min(_LENGTH, settings.max_length or _LENGTH)
    text = source = random.integers(settings.vocab_size, size=shape)
    given: dict[str, Any] = {
        TOKENS: torch.from_numpy(text),
        MASK: torch.ones(shape, dtype=torch.long),
    }
    options = Options()
    if model.config.is_encoder_decoder:
        name, port = next(iter(encoder_inputs(model, model.dtype).items()))
        if name != TOKENS:
            source = random.standard_normal((_BATCH, *port.shape[1:]))  # type: ignore[assignment, arg-type]
            given = {name: torch.from_numpy(source).to(model.dtype)}
        given["decoder_input_ids"] = torch.from_numpy(text)
        options = Options(decoder_input_ids=text)
    given = {name: tensor.to(model.device) for name, tensor in given.items()}
    expected = _as_numpy(model(**given, use_cache=False).logits[:, -_STEPS - 1 :])
    dtype = _dtype_of(model)

    def check(decoder: Runtime, encoder: Runtime | None = None) -> list[Comparison]:
        logits = Generator(decoder).logits(source, encoder, options, _STEPS)
        dtypes = [port.dtype for name, port in decoder.inputs.items() if is_cache(name)]
        return [_compare("logits", logits, expected, [*dtypes, dtype])]

    return check


@torch.no_grad()
def outputs_check(model: Any, inputs: Mapping[str, Any]) -> Check:
    expected, dtype = model(**inputs), _dtype_of(model)

    def check(runtime: Runtime) -> list[Comparison]:
        found = evaluate(runtime, {name: _as_numpy(tensor) for name, tensor in inputs.items()})
        return [
            _compare(name, array, _as_numpy(expected[name]), [dtype])
            for name, array in found.items()
            if name in expected
        ]

    return check


def _compare(name: str, found: Any, expected: Any, dtypes: list[str]) -> Comparison:
    """A model that overflows in its dtype is no standard."""
    comparison = compare(name, found, expected, dtypes)
    return comparison._replace(error=np.inf) if np.isnan(expected).any() else comparison


def _as_numpy(tensor: torch.Tensor) -> Any:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def _dtype_of(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")
