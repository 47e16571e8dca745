"""Races `linear` against cuBLAS on a seeded draw of real models' layers and numbers of rows.

The cost model is fitted to the draw of `CALIBRATION_SEED`. Any other seed leaves those shapes out.
"""

import argparse
import functools
import math
import random
import statistics
import sys
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_kernels
from torch_kernels import _native
from torch_kernels.benchmark import Replay, input_set_count, race

Shape = tuple[int, int, int]

CALIBRATION_SEED, CALIBRATION_COUNT = 0, 240
# The widths of the stream, of the queries, of the keys and of the MLP, and the vocabulary.
MODELS = {
    "MiniLM": (384, 384, 384, 1536, None),
    "BERT-base": (768, 768, 768, 3072, None),
    "BERT-large": (1024, 1024, 1024, 4096, None),
    "ModernBERT-large": (1024, 1024, 1024, 2624, 50368),
    "GPT-2 XL": (1600, 1600, 1600, 6400, None),
    "Whisper large": (1280, 1280, 1280, 5120, None),
    "SigLIP 400M": (1152, 1152, 1152, 4304, None),
    "T5 XL": (2048, 2048, 2048, 5120, 32128),
    "SmolLM2 135M": (576, 576, 192, 1536, 49152),
    "Qwen2.5 0.5B": (896, 896, 128, 4864, 151936),
    "Qwen2.5 1.5B": (1536, 1536, 256, 8960, 151936),
    "Qwen2.5 7B": (3584, 3584, 512, 18944, 152064),
    "Qwen3 4B": (2560, 4096, 1024, 9728, 151936),
    "Qwen3 14B": (5120, 5120, 1024, 17408, None),
    "Llama 2 7B": (4096, 4096, 4096, 11008, 32000),
    "Llama 2 13B": (5120, 5120, 5120, 13824, 32000),
    "Llama 3.2 1B": (2048, 2048, 512, 8192, 128256),
    "Llama 3.2 3B": (3072, 3072, 1024, 8192, None),
    "Llama 3 8B": (4096, 4096, 1024, 14336, None),
    "Llama 3 70B": (8192, 8192, 1024, 28672, None),
    "Phi-3 mini": (3072, 3072, 3072, 8192, 32064),
    "Gemma 2 2B": (2304, 2048, 1024, 9216, None),
    "Gemma 3 12B": (3840, 4096, 2048, 15360, None),
    "Flux": (3072, 3072, 3072, 12288, None),
}
_MOST_ROWS, _MOST_FLOPS = 16384, 2e12
_POOL_ELEMENTS = 2**30
_MOST_OUTPUT_BYTES, _LEAST_GRAPH_FLOPS, _MOST_CALLS = 2**31, 3e11, 64


def _draws(seed: int) -> Iterator[Shape]:
    """Rows are log-uniform, and half of them a power of two."""
    generator = random.Random(seed)
    while True:
        width, queries, keys, hidden, words = generator.choice(list(MODELS.values()))
        outputs = queries, queries + 2 * keys, keys, hidden, 2 * hidden, words
        layers = [(n, width) for n in outputs if n] + [(width, queries), (width, hidden)]
        power = generator.uniform(0, math.log2(_MOST_ROWS))
        rows = round(2 ** generator.choice([power, round(power)]))
        if 2 * math.prod(shape := (rows, *generator.choice(layers))) <= _MOST_FLOPS:
            yield shape


def draw(count: int, seed: int) -> list[Shape]:
    """Different shapes, as M x N x K."""
    fitted = () if seed == CALIBRATION_SEED else draw(CALIBRATION_COUNT, CALIBRATION_SEED)
    shapes: dict[Shape, None] = {}
    for shape in _draws(seed):
        if len(shapes) == count:
            break
        if shape not in fitted:
            shapes[shape] = None
    return list(shapes)


@functools.cache
def _pool() -> Tensor:
    return torch.randn(_POOL_ELEMENTS, device="cuda", dtype=torch.bfloat16)


def input_sets(shape: Shape) -> list[tuple[Tensor, ...]]:
    """Views of one random tensor, which together overflow L2."""
    m, n, k = shape
    size = (m + n) * k
    count = min(input_set_count(2 * size), max(_MOST_OUTPUT_BYTES // (2 * m * n), 2))
    count = min(count, _POOL_ELEMENTS // size)
    return [each.split([m, n]) for each in _pool()[: count * size].view(count, m + n, k)]


def calls_per_graph(shape: Shape) -> int:
    return min(math.ceil(_LEAST_GRAPH_FLOPS / (2 * math.prod(shape))), _MOST_CALLS)


def limit_cached_memory() -> None:
    """A dead graph's pool serves no other."""
    if torch.cuda.memory_reserved() > 8 * _MOST_OUTPUT_BYTES:
        torch.cuda.empty_cache()


def check(found: Tensor, expected: Tensor) -> None:
    error = (found - expected).norm(dtype=torch.float32) / expected.norm(dtype=torch.float32)
    assert error < torch.finfo(found.dtype).eps, f"our result is off by {error:.2g}"


def speed_up(shape: Shape, round_ms: float) -> tuple[float, float]:
    """Over cuBLAS; and our microseconds."""
    sets, calls = input_sets(shape), calls_per_graph(shape)
    peer, ours = (Replay(f, sets, min_calls=calls) for f in (F.linear, torch_kernels.linear))
    check(ours.outputs[-1], peer.outputs[-1])
    times = race({"peer": peer, "ours": ours}, round_ms=round_ms)
    return times["peer"] / times["ours"], times["ours"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_shapes", description=__doc__)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--round-ms", type=float, default=5)
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    ratios = []
    for shape in draw(options.count, options.seed):
        ratio, microseconds = speed_up(shape, options.round_ms)
        ratios.append(ratio)
        label = " x ".join(map(str, shape))
        print(f"{label} | {microseconds:.1f} us | {ratio:.3f}x | {_native.last_kernel()}")
        limit_cached_memory()
    mean, behind = statistics.geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
    print(f"Geomean {mean:.3f}x, lowest {min(ratios):.3f}x, {behind} under 1x")
    print(torch.cuda.get_device_name())
    return 0


if __name__ == "__main__":
    sys.exit(main())
