"""What an exported decoder takes and gives, and what a runtime has to offer to run one."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

TOKENS, MASK, SOURCE_MASK, LOGITS = (
    "input_ids",
    "attention_mask",
    "encoder_attention_mask",
    "logits",
)
PAST, PRESENT = "past_key_values", "present"
# The key of `Settings` in a file's metadata.
SETTINGS = "torch_kernels.generation"


def present_for(past: str) -> str:
    return PRESENT + past.removeprefix(PAST)


def is_cache(name: str) -> bool:
    """Whether the input gets a row for each token."""
    return name.startswith(PAST) and not is_source(name)


def is_source(name: str) -> bool:
    """Whether the input is an output of the encoder."""
    return name.startswith(PAST) and ".encoder." in name


@dataclasses.dataclass(frozen=True)
class Settings:
    """`max_length` is None for a model that takes any number of positions."""

    vocab_size: int
    logits_size: int
    keeps_all_logits: bool
    max_length: int | None
    eos_token_id: Sequence[int]
    pad_token_id: int
    decoder_start_token_id: int | None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | None) -> "Settings":
        if text is None:
            raise ValueError(
                "generate needs a decoder that was exported with its cache, but this model has no "
                f"{SETTINGS} metadata. Export a stock language model, without use_cache=False."
            )
        fields = json.loads(text)
        return cls(**{each.name: fields[each.name] for each in dataclasses.fields(cls)})


class Array(NamedTuple):
    """A contiguous tensor of a runtime, which `owner` keeps alive."""

    dtype: str
    shape: tuple[int, ...]
    address: int
    owner: Any


class Port(NamedTuple):
    """An input. A dynamic size is not an integer."""

    dtype: str
    shape: Sequence[Any]


class Runtime(Protocol):
    """A session or a compiled model. `gpu` is None on the CPU."""

    gpu: int | None
    inputs: Mapping[str, Port]
    settings: str | None

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    def run(self, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        """The outputs of an encoder."""

    def bind(
        self, inputs: Mapping[str, Array], logits: tuple[int, ...], *, is_repeated: bool
    ) -> Callable[[], Array]:
        """A function that runs a decoder, with its cache in place, and gives logits of that shape.

        When it returns, work on the GPU's default stream sees the results.
        """
