"""What a compiled model reads from its GPU: errors, and counts of tokens. Imports no torch.

A kernel neither stops nor reads outside a tensor: it reports in a word, which the model's last step
brings here. So a bad input leaves the GPU as it was.
"""

import contextlib
import contextvars
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tvm_ffi

from tvm_bridge.runtime._capture import current_capture
from tvm_bridge.runtime._errors import Site, read_report

# Saved models call them by these names.
RAISE_REPORTED, PREFIX_SHAPE = "tvm_bridge.raise_reported", "tvm_bridge.prefix_shape"

_deferred: contextvars.ContextVar[list[Callable[[], None]]] = contextvars.ContextVar("deferred")


def register_checks() -> None:
    tvm_ffi.register_global_func(RAISE_REPORTED, _on_report, override=True)
    tvm_ffi.register_global_func(PREFIX_SHAPE, _prefix_shape, override=True)


@contextlib.contextmanager
def raising_at_the_end() -> Iterator[None]:
    """Reading a report waits for the GPU, so the host does the rest of its work first."""
    reports: list[Callable[[], None]] = []
    token = _deferred.set(reports)
    try:
        yield
    finally:
        _deferred.reset(token)
    for report in reports:
        report()


def _prefix_shape(x: Any, count: Any) -> Any:
    if current_capture.get() is not None:
        return tvm_ffi.Shape(x.shape)
    return tvm_ffi.Shape(_read(tvm_ffi.get_raw_stream(x.device), count).tolist())


def _read(stream: int, tensor: Any) -> Any:
    if stream:  # The copy itself waits for the default one.
        tensor.device.sync(stream)
    return tensor.numpy()


def _on_report(words: Any, *details: Any) -> None:
    if (capture := current_capture.get()) is not None:
        capture.require_zeros(words)
        return
    report = functools.partial(_raise, tvm_ffi.get_raw_stream(words.device), words, *details)
    if (deferred := _deferred.get(None)) is None:
        report()
    else:
        deferred.append(report)


def _raise(stream: int, words: Any, checks: str, *shapes: Sequence[int]) -> None:
    """`checks` is JSON with each one's number of words, its sites, and the names of its shapes."""
    reports = _read(stream, words)
    if not reports.any():
        return
    remaining = iter(shapes)
    for check in json.loads(checks):
        report, reports = int(reports[: check["words"]].max()), reports[check["words"] :]
        named = {name: list(next(remaining)) for name in check["shapes"]}
        if report:
            site, value = read_report(report)
            raise Site(**check["sites"][site]).exception(value, named)
