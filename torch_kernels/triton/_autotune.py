"""Times the GEMM's configurations once per size bucket, and remembers the fastest on disk."""

import functools
import hashlib
import json
import os
import threading
import warnings
from pathlib import Path

import torch
import triton

from torch_kernels._gpu import Gpu
from torch_kernels.benchmark import Replay, race
from torch_kernels.ops._core._operands import is_column_major, tma_can_address
from torch_kernels.ops.gemm._product import Product
from torch_kernels.triton._gemm import launch_gemm
from torch_kernels.triton._gemm_kernels import persistent_gemm, plain_gemm
from torch_kernels.triton._gemm_tiles import GemmConfig, choose_config, list_configs
from torch_kernels_common.files import write_file

_FORMAT_VERSION = 1
_SMALLEST_BUCKET, _LARGEST_BUCKET = 16, 16384
_MAX_ENTRY_BYTES = 4096
_FLOPS_PER_GRAPH, _MAX_CALLS_PER_GRAPH = 1e11, 16

_chosen: dict[str, GemmConfig] = {}
_tuning = threading.Lock()


def tuned_config(product: Product, gpu: Gpu) -> GemmConfig:
    key = _bucket_of(product, gpu)
    if key in _chosen:
        return _chosen[key]
    with _tuning:
        if key not in _chosen:
            configs = list_configs(product.a.dtype, gpu)
            config = _recall(key, configs)
            if config is None:
                if not _can_time(product.out.device):
                    return choose_config(product, gpu)
                config = _fastest(product, configs)
                _remember(key, config)
            _chosen[key] = config
    return _chosen[key]


def cache_dir() -> Path:
    if folder := os.environ.get("TORCH_KERNELS_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_kernels")


def _bucket_of(product: Product, gpu: Gpu) -> str:
    batches, *sizes = product.extents
    buckets = [_round_up(batches, 1), *(_round_up(size, _SMALLEST_BUCKET) for size in sizes)]
    layouts = []
    for operand in (product.a, product.b):
        transposed = is_column_major(operand)
        aligned = tma_can_address(operand.mT if transposed else operand)
        layouts.append(("columns" if transposed else "rows") + ("" if aligned else " unaligned"))
    return f"{gpu} {product.a.dtype} to {product.out.dtype} {buckets} {layouts}"


def _round_up(size: int, smallest: int) -> int:
    return min(max(1 << (size - 1).bit_length(), smallest), _LARGEST_BUCKET)


def _can_time(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


def _fastest(product: Product, configs: tuple[GemmConfig, ...]) -> GemmConfig:
    batches, m, n, k = product.extents
    calls = min(_MAX_CALLS_PER_GRAPH, 1 + int(_FLOPS_PER_GRAPH / (2 * batches * m * n * k)))
    with torch.cuda.device(product.out.device):
        replays: dict[str, Replay] = {}
        for config in configs:
            first = next(iter(replays.values()), None)
            replays[str(config)] = Replay(
                launch_gemm, [(product, config)], min_calls=calls, share_memory_with=first
            )
        times = race(replays, rounds=3, round_ms=5)
    return min(configs, key=lambda config: times[str(config)])


@functools.cache
def _code_version() -> str:
    """Changes with Triton and with any edit to the kernels, which then tune again."""
    sources = "".join(getattr(kernel, "cache_key", "") for kernel in (persistent_gemm, plain_gemm))
    return f"{_FORMAT_VERSION} {triton.__version__} {sources}"


def _entry_path(key: str) -> Path:
    # One file per bucket, so that processes cannot overwrite each other's choices.
    digest = hashlib.sha256(f"{_code_version()} {key}".encode()).hexdigest()
    return cache_dir() / "gemm_triton" / f"{digest[:32]}.json"


def _recall(key: str, configs: tuple[GemmConfig, ...]) -> GemmConfig | None:
    path = _entry_path(key)
    try:
        with path.open("rb") as file:
            name = json.loads(file.read(_MAX_ENTRY_BYTES))["config"]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        _warn(f"tunes again, because it cannot read {path}: {error!r}")
        return None
    return next((config for config in configs if str(config) == name), None)


def _remember(key: str, config: GemmConfig) -> None:
    path = _entry_path(key)
    entry = {"format_version": _FORMAT_VERSION, "bucket": key, "config": str(config)}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, json.dumps(entry) + "\n")
    except OSError as error:
        _warn(f"cannot keep its choice: {error}. Set TORCH_KERNELS_CACHE_DIR to a writable folder.")


def _warn(message: str) -> None:
    warnings.warn(f"matmul_autotuned {message}", RuntimeWarning, stacklevel=1)
