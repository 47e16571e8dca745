"""Token after token. The host stays a step ahead of the GPU, which therefore never waits for it."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_kernels.decode._session import Session, capture_lock, side_stream
from torch_kernels.ops.sampling import NO_TOKEN, sample

_STEPS_PER_DRAW = 128


@dataclass
class Request:
    """
    Attributes:
        sequences: The tokens so far.
        new_tokens: At most this many are added.
        filters: The options of `sample`; None for the most likely token.
        end_tokens: A row is finished by one of these.
        pad_token: What a finished row gets; with None it goes on.
        least_tokens: Before this many new ones, no token is one of `end_tokens`.
        process: Maps the sequences and the logits to the scores to choose by.
        stop: Says which of the sequences are finished.
        stream: Is given each step's tokens, on the CPU.
        may_overrun: Whether one step too many does no harm, to the cache or to those functions.
    """

    sequences: Tensor
    new_tokens: int | None
    filters: Mapping[str, Any] | None
    end_tokens: Tensor | None
    pad_token: int | None
    least_tokens: int
    process: Callable[[Tensor, Tensor], Tensor] | None
    stop: Callable[[Tensor], Tensor] | None
    stream: Callable[[Tensor], None] | None
    may_overrun: bool


def decode(session: Session, logits: Tensor, request: Request) -> Tensor:
    """The sequences with their new tokens, given the logits of the first."""
    columns = []
    for tokens, host_tokens, is_last in _read(_queue_steps(session, logits, request), request):
        if (
            request.filters is not None
            and request.pad_token != NO_TOKEN
            and NO_TOKEN in host_tokens.tolist()
        ):
            raise RuntimeError(
                "generate: the logits to sample from have a NaN, or no finite maximum"
            )
        columns.append(tokens)
        if request.stream is not None:
            request.stream(host_tokens)
        if is_last:
            break
    return torch.cat([request.sequences, torch.stack(columns, 1)], 1)


def _queue_steps(
    session: Session, logits: Tensor, request: Request
) -> Iterator[tuple[Tensor, Tensor]]:
    sequences, pad_token = request.sequences, request.pad_token
    finished = torch.zeros(len(sequences), dtype=torch.bool, device=logits.device)
    held_back = request.end_tokens if request.least_tokens else None
    if held_back is not None:
        held_back = held_back[(held_back >= 0) & (held_back < logits.shape[1])]
    draws = itertools.repeat(None) if request.filters is None else _uniforms(finished)
    for count, uniform in enumerate(draws, 1):
        if request.process is not None:
            logits = request.process(sequences, logits)
        if count <= request.least_tokens and held_back is not None:
            logits.index_fill_(1, held_back, -torch.inf)
        if pad_token is None:
            tokens, _ = sample(logits, uniform, **(request.filters or {}))
        else:
            ending = finished, request.end_tokens, pad_token
            tokens, finished = sample(logits, uniform, *ending, **(request.filters or {}))
        if request.process is not None or request.stop is not None:
            sequences = torch.cat([sequences, tokens[:, None]], 1)
        if request.stop is not None:
            finished = finished | request.stop(sequences)
        yield tokens, finished
        if count == request.new_tokens:
            return
        logits = session.step(tokens)


def _uniforms(rows: Tensor) -> Iterator[Tensor]:
    while True:
        with capture_lock:
            block = torch.rand(_STEPS_PER_DRAW, len(rows), dtype=torch.float32, device=rows.device)
        yield from block


def _read(
    steps: Iterator[tuple[Tensor, Tensor]], request: Request
) -> Iterator[tuple[Tensor, Tensor, bool]]:
    """Each step's tokens, also on the CPU, and whether all rows are finished."""
    device = request.sequences.device
    if device.type != "cuda" or not request.may_overrun:
        yield from ((tokens, tokens.cpu(), all(ended.tolist())) for tokens, ended in steps)
        return

    def read(tokens: Tensor, ended: Tensor, event: torch.cuda.Event) -> tuple[Tensor, Tensor, bool]:
        event.synchronize()
        # On their own stream the copies neither wait for the next step nor hold it up.
        with torch.cuda.stream(side_stream(device, "read")):
            return tokens, tokens.cpu(), all(ended.tolist())

    queued: deque[tuple[Tensor, Tensor, torch.cuda.Event]] = deque()
    for tokens, ended in steps:
        queued.append((tokens, ended, torch.cuda.current_stream(device).record_event()))
        if len(queued) > 1:
            yield read(*queued.popleft())
    yield read(*queued.pop())
