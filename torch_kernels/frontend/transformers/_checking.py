"""An export's results, against the model's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torch_kernels_common.comparison import Comparison, compare
from torch_kernels_common.generation.interface import MASK, TOKENS, Runtime, Settings, is_cache
from torch_kernels_common.generation.loop import Generator, Options, evaluate

_BATCH, _LENGTH, _STEPS = 2, 12, 3


@torch.no_grad()
def compare_decoder(model: Any, decoder: Runtime, encoder: Runtime | None = None) -> Comparison:
    """On seeded tokens: a prompt, and then a few steps."""
    settings, random = Settings.from_json(decoder.settings), np.random.default_rng(0)
    shape = _BATCH, min(_LENGTH, settings.max_length or _LENGTH)
    text = source = random.integers(settings.vocab_size, size=shape)
    given: dict[str, Any] = {
        TOKENS: torch.from_numpy(text),
        MASK: torch.ones(shape, dtype=torch.long),
    }
    options = Options()
    if encoder is not None:
        name, port = next(iter(encoder.inputs.items()))
        if name != TOKENS:
            source = random.standard_normal((_BATCH, *port.shape[1:]))  # type: ignore[assignment]
            given = {name: torch.from_numpy(source).to(model.dtype)}
        given["decoder_input_ids"] = torch.from_numpy(text)
        options = Options(decoder_input_ids=text)
    logits = Generator(decoder).logits(source, encoder, options, _STEPS)
    given = {name: tensor.to(model.device) for name, tensor in given.items()}
    expected = model(**given, use_cache=False).logits[:, -_STEPS - 1 :]
    dtypes = [port.dtype for name, port in decoder.inputs.items() if is_cache(name)]
    return _compare("logits", logits, _as_numpy(expected), [*dtypes, _dtype_of(model)])


@torch.no_grad()
def compare_outputs(model: Any, runtime: Runtime, inputs: Mapping[str, Any]) -> list[Comparison]:
    expected = model(**inputs)
    found = evaluate(runtime, {name: _as_numpy(tensor) for name, tensor in inputs.items()})
    return [
        _compare(name, array, _as_numpy(expected[name]), [_dtype_of(model)])
        for name, array in found.items()
        if name in expected
    ]


def _compare(name: str, found: Any, expected: Any, dtypes: list[str]) -> Comparison:
    """A model that overflows in its dtype is no standard."""
    comparison = compare(name, found, expected, dtypes)
    return comparison._replace(error=np.inf) if np.isnan(expected).any() else comparison


def _as_numpy(tensor: torch.Tensor) -> Any:
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


def _dtype_of(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")
