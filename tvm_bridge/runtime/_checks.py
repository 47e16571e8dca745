"""Raises the errors that a compiled model's kernels have found. Imports no torch.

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

from tvm_bridge.runtime._errors import Site, read_report

# Saved models call it by this name.
RAISE_REPORTED = "tvm_bridge.raise_reported"

_deferred: contextvars.ContextVar[list[Callable[[], None]]] = contextvars.ContextVar("deferred")


def register_checks() -> None:
    tvm_ffi.register_global_func(RAISE_REPORTED, _on_report, override=True)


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


def _on_report(words: Any, *details: Any) -> None:
    report = functools.partial(_raise, tvm_ffi.get_raw_stream(words.device), words, *details)
    if (deferred := _deferred.get(None)) is None:
        report()
    else:
        deferred.append(report)


def _raise(stream: int, words: Any, checks: str, *shapes: Sequence[int]) -> None:
    """`checks` is JSON with each one's number of words, its sites, and the names of its shapes."""
    if stream:  # The copy itself waits for the default one.
        words.device.sync(stream)
    reports = words.numpy()
    if not reports.any():
        return
    remaining = iter(shapes)
    for check in json.loads(checks):
        report, reports = int(reports[: check["words"]].max()), reports[check["words"] :]
        named = {name: list(next(remaining)) for name in check["shapes"]}
        if report:
            site, value = read_report(report)
            raise Site(**check["sites"][site]).exception(value, named)
