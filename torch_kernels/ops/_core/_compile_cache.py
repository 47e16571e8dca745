"""Adds to the key of torch.compile's caches what decides a graph without showing in it.

An entry holds our backward formulas, fake kernels and routes, but is found by the forward graph,
which only names our ops.
"""

import functools
import hashlib
import os
import time
from pathlib import Path
from typing import Any

import torch

from torch_kernels import _native
from torch_kernels._torch_compat import current_sdpa_backends, inductor_config
from torch_kernels.ops._core._row import DEVICE_TYPES
from torch_kernels.ops.backends import TRITON_IS_INTERPRETED

_PACKAGE = Path(__file__).parents[2]
_IMPORTED_AT = time.time()


class _Key:
    """Becomes a string whenever it is copied or pickled, which a lookup does to the settings."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (repr((_build(), _routing(), _ambient_state())),)


def extend_cache_key() -> None:
    """Inductor hashes the values of this table. The user's other entries and tag stay."""
    table: dict[str, Any] = inductor_config.unsafe_marked_cacheable_functions
    table["torch_kernels"] = _Key()


@functools.cache
def _build() -> str:
    """By content, so that machines with one wheel can share a cache. It includes the version."""
    libraries = map(Path, (_native.core_library_path(), _native.library_path()))
    digest = hashlib.sha256()
    for path in (*sorted(_PACKAGE.rglob("*.py")), *libraries):
        digest.update(path.read_bytes())
        if path.stat().st_ctime > _IMPORTED_AT:  # This process runs what was there before.
            digest.update(repr(_IMPORTED_AT).encode())
    return digest.hexdigest()


def _routing() -> tuple[Any, ...]:
    settings = os.environ.get("TORCH_KERNELS_ARCH", ""), TRITON_IS_INTERPRETED
    if not torch.cuda.is_initialized():
        return settings
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    cards = [(gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count) for gpu in gpus]
    return *settings, cards, _native.cuda_unavailable_reason()


def _ambient_state() -> tuple[Any, ...]:
    """What tracing reads and PyTorch's key lacks. Of autocast, that has only whether it is on."""
    return (
        [
            torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each)
            for each in DEVICE_TYPES
        ],
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        current_sdpa_backends(with_priority=True),
        torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
        torch.backends.cudnn.enabled,
    )
