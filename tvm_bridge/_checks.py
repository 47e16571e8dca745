"""Raises the errors that a compiled model's kernels have found. Imports no torch.

A kernel neither stops nor reads outside a tensor: it reports in a word, which the model's last step
brings here. So a bad input leaves the GPU as it was.
"""

import json
from collections.abc import Sequence
from typing import Any

import tvm_ffi

from tvm_bridge.loops._errors import Site, read_report

# Saved models call it by this name.
RAISE_REPORTED = "tvm_bridge.raise_reported"


def register_checks() -> None:
    tvm_ffi.register_global_func(RAISE_REPORTED, _raise_reported, override=True)


def _raise_reported(words: Any, checks: str, *shapes: Sequence[int]) -> None:
    """`checks` is JSON with each one's number of words, its sites, and the names of its shapes."""
    words.device.sync(tvm_ffi.get_raw_stream(words.device))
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
