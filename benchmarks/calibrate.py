"""Fits the constants of the GEMM cost model to timings of many configurations.

`measure FILE` needs a Hopper GPU, and appends, so a file may hold several cards' timings.
`fit FILE` needs SciPy, and prints the values for `Costs` in csrc/kernels/gemm/plan/costs.h.
"""

import argparse
import collections
import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

import torch_kernels
from benchmarks import model_shapes
from benchmarks.model_shapes import CALIBRATION_COUNT, CALIBRATION_SEED, Shape
from torch_kernels import _tuning
from torch_kernels.benchmark import Replay, race

Floats = NDArray[np.float64]

_CONFIGS_PER_SHAPE, _CONFIGS_PER_LONG_SHAPE, _CONFIGS_PER_TILE = 22, 6, 4
_LONG_MICROSECONDS = 400
_WORTH_TIMING = 1.3  # times the best prediction
_MOST_CALLS = 48
_LEAST_TRAINED_ROWS = 3000


def _training_set() -> Iterator[tuple[Shape, tuple[bool, bool]]]:
    """Products, and which operands are transposed: layers, and some of their gradients."""
    for index, (m, n, k) in enumerate(model_shapes.draw(CALIBRATION_COUNT, CALIBRATION_SEED)):
        yield (m, n, k), (False, False)
        if m >= _LEAST_TRAINED_ROWS and m % 8 == 0:
            yield ((m, k, n), (False, True)) if index % 2 else ((n, k, m), (True, True))


def _cases(shape: Shape, a: Tensor, b: Tensor) -> list[_tuning.Case]:
    """The best of each tile and cluster, and any second that is predicted as fast."""
    gpu, pitches = torch.cuda.current_device(), (max(a.stride()), max(b.stride()))
    are_k_major = a.stride(1) == b.stride(1) == 1
    ranked = _tuning.candidates(*shape, pitches=pitches, are_k_major=are_k_major, gpu=gpu)
    taken: collections.Counter[object] = collections.Counter()
    best, cases = ranked[0].microseconds, []
    for config, predicted in ranked:
        name, cluster = config.split()[:2]
        tile = name, "transposed" in config
        most = _CONFIGS_PER_TILE if "skinny" in name else 1 + (predicted < 1.04 * best)
        is_new = taken[tile, cluster] < most and taken[tile] < _CONFIGS_PER_TILE
        if is_new and predicted < _WORTH_TIMING * best:
            taken.update([tile, (tile, cluster)])
            cases.append(_tuning.Case(*shape, *pitches, _tuning.memory_speed(gpu), config))
    return cases[: _CONFIGS_PER_SHAPE if best < _LONG_MICROSECONDS else _CONFIGS_PER_LONG_SHAPE]


def measure(path: Path) -> None:
    """Appends one line per product: cuBLAS's time, and each configuration's."""
    for shape, layouts in _training_set():
        sets = [
            [
                x.view(x.shape[::-1]).T if flips else x
                for x, flips in zip(pair, layouts, strict=True)
            ]
            for pair in model_shapes.input_sets(shape)[:_MOST_CALLS]
        ]
        cases, calls = (
            _cases(shape, *sets[0]),
            min(model_shapes.calls_per_graph(shape), _MOST_CALLS),
        )
        variants = {"cuBLAS": (peer := Replay(F.linear, sets, min_calls=calls))}
        expected = peer.outputs[-1].clone()
        peer.outputs.clear()
        for case in cases:
            with _tuning.forced("gemm", case.config):
                variant = Replay(
                    torch_kernels.linear, sets, min_calls=calls, share_memory_with=peer
                )
            model_shapes.check(variant.outputs[-1], expected)
            variant.outputs[-1].fill_(math.nan)  # the next variant gets the same memory
            variant.outputs.clear()
            variants[case.config] = variant
        # Short turns, so that all variants see the same clock.
        times = race(variants, rounds=5, round_ms=1)
        record = {
            "cublas": times["cuBLAS"],
            "times": [[case, times[case.config]] for case in cases],
        }
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)
        del variants, variant, peer
        model_shapes.limit_cached_memory()


def fit(path: Path) -> None:
    from scipy.optimize import least_squares

    records = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    cases = [_tuning.Case(*case) for record in records for case, _ in record["times"]]
    times = np.array([time for record in records for _, time in record["times"]])
    product = np.repeat(np.arange(len(records)), [len(record["times"]) for record in records])
    best = np.array([times[product == index].min() for index in range(len(records))])

    # Only the order among a product's fast configurations matters, not their common level.
    weights = (best[product] / times) ** 4
    weights /= np.bincount(product, weights)[product]
    start = np.log(_tuning.costs())

    def residuals(log_sets: Floats) -> Floats:
        errors = np.log(_tuning.predict(cases, np.exp(log_sets)) / times[:, None])
        levels = np.array([np.bincount(product, weights * column)[product] for column in errors.T])
        misfit = (errors - 0.9 * levels.T) * np.sqrt(weights)[:, None]
        return np.concatenate([misfit, 0.03 * (log_sets - start).T])

    def jacobian(logs: Floats, step: float = 0.02) -> Floats:
        steps = step * np.eye(len(logs))
        ahead, behind = np.split(residuals(np.concatenate([logs + steps, logs - steps])), 2, axis=1)
        return np.asarray((ahead - behind) / (2 * step))

    fitted = least_squares(lambda logs: residuals(logs[None])[:, 0], start, jacobian, max_nfev=30).x
    for name, logs in [("current", start), ("fitted", fitted)]:
        predicted = _tuning.predict(cases, np.exp(logs)[None])[:, 0]
        chosen = np.array(
            [times[product == i][predicted[product == i].argmin()] for i in range(len(records))]
        )
        regret, worst = math.exp(np.log(chosen / best).mean()), (chosen / best).max()
        print(
            f"{name}: the choice takes {regret:.3f} times as long as the best, at most {worst:.2f}"
        )
        print("   ", *(f"{value:.3g}" for value in np.exp(logs)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("step", choices=["measure", "fit"])
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    if arguments.step == "measure" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if arguments.step == "fit" and not arguments.file.is_file():
        parser.error(f"{arguments.file} is not a file; `measure` writes one")
    (measure if arguments.step == "measure" else fit)(arguments.file)
