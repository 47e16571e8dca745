"""Fits the constants of the GEMM cost model to timings of many configurations.

`measure FILE` needs a Hopper GPU. `fit FILE` needs SciPy, and prints the values for `Costs` in
csrc/kernels/gemm/plan/costs.h.
"""

import argparse
import collections
import json
import math
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.ops import workloads
from torch_kernels import _tuning
from torch_kernels.benchmark import Replay, calls_per_graph, make_check, make_input_sets, race

Floats = NDArray[np.float64]

_CONFIGS_PER_SHAPE = 24
_CONFIGS_PER_TILE = 5
_WORTH_TIMING = 1.3  # times the best prediction


def _training_set() -> Iterator[workloads.Workload]:
    shapes = workloads.load_shapes()
    for shape in shapes["model"] + shapes["square"] + shapes["decode"]:
        yield workloads.forward("", shape)
    # Products with few rows are plentiful among the random shapes; these fill in the rest.
    generator = random.Random(1)
    for index in range(30):
        multiple = 8 if index % 2 else 64
        m, n, k = (round(2 ** generator.uniform(8, 13) / multiple) * multiple for _ in range(3))
        yield workloads.forward("", (m, n, k))
        yield from workloads.backward("", (m, n, k))
    for shape in shapes["model"][:4]:
        yield from workloads.backward("", shape)
    for shape in workloads.random_shapes(70, seed=1):
        yield workloads.forward("", shape)


def _cases(workload: workloads.Workload, a: torch.Tensor, b: torch.Tensor) -> list[_tuning.Case]:
    (m, k), pitches = a.shape, (max(a.stride()), max(b.stride()))
    n = workload.flops // (2 * m * k)
    ranked = _tuning.candidates(m, n, k, pitches=pitches, gpu=torch.cuda.current_device())
    per_tile: collections.Counter[str] = collections.Counter()
    cases = []
    for config, predicted in ranked:
        tile = config.split()[0]
        per_tile[tile] += 1
        if (
            per_tile[tile] <= _CONFIGS_PER_TILE
            and predicted < _WORTH_TIMING * ranked[0].microseconds
        ):
            cases.append(_tuning.Case(m, n, k, *pitches, config))
    return cases[:_CONFIGS_PER_SHAPE]


def measure(path: Path) -> None:
    """Appends one line per product: cuBLAS's time, and each configuration's."""
    for workload in _training_set():
        input_sets = make_input_sets(workload, torch.bfloat16)
        cases, calls = _cases(workload, *input_sets[0]), calls_per_graph(workload)
        check = make_check(workload, input_sets[-1])
        variants = {"cuBLAS": Replay(workload.pytorch, input_sets, min_calls=calls)}
        for case in cases:
            with _tuning.forced("gemm", case.config):
                variant = Replay(
                    workload.ours, input_sets, min_calls=calls, share_memory_with=variants["cuBLAS"]
                )
            check(variant.outputs[-1])
            variant.outputs[-1].fill_(math.nan)  # the next variant gets the same memory
            variant.outputs.clear()
            variants[case.config] = variant
        # Short turns, so that all variants see the same clock.
        times = race(variants, rounds=9, round_ms=1)
        record = {
            "cublas": times["cuBLAS"],
            "times": [[case, times[case.config]] for case in cases],
        }
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)
        del variants, variant
        torch.cuda.empty_cache()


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
        regret = math.exp(np.log(chosen / best).mean())
        print(f"{name}: the choice takes {regret:.3f} times as long as the best")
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
