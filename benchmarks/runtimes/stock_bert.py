"""The stock BERT that the bridges are measured on, and what their two commands share."""

import argparse
import collections
import concurrent.futures
import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_kernels.benchmark import WrongResultError

Shape = tuple[int, int]  # Sentences and tokens.
Config = Mapping[str, int]  # Where it differs from BERT-base's.
Job = Callable[[], object]

INPUT_NAMES = ["input_ids", "attention_mask"]
OUTPUT_NAMES = ["last_hidden_state", "pooler_output"]

# Of the largest value. It keeps a broken peer from excusing us.
_LARGEST_ERROR = 0.01
_PROFILED_CALLS = 5


def make_model(config: Config, dtype: torch.dtype) -> torch.nn.Module:
    """With the same weights in every process and dtype."""
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    model: Any = BertModel(BertConfig(**config))  # type: ignore[no-untyped-call, arg-type, unused-ignore]
    for parameter in model.parameters():
        if parameter.dim() == 1:  # An exporter would drop zeros, and merge equal weights.
            parameter.data += 0.02 * torch.randn_like(parameter)
    stock: torch.nn.Module = model.eval().requires_grad_(False).half().to(dtype)
    return stock


def make_inputs(shape: Shape, *, is_padded: bool = False) -> tuple[Tensor, Tensor]:
    """Padding is for checks alone: our attention skips it, which would flatter us."""
    ids = torch.randint(1000, shape, generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    if is_padded:
        mask[-1, shape[1] * 2 // 3 :] = 0
    return ids, mask


def save_exact(config: Config, shape: Shape, folder: Path) -> None:
    """Stores the last sentence's states in float64, without padding and with it."""
    model, exact = make_model(config, torch.float64), {}
    for is_padded in False, True:
        ids, mask = (tensor[-1:] for tensor in make_inputs(shape, is_padded=is_padded))
        exact[is_padded] = model(ids, mask)[0][mask.bool()]
    torch.save(exact, _exact_path(shape, folder))


def _exact_path(shape: Shape, folder: Path) -> Path:
    return folder / f"exact_{shape[0]}x{shape[1]}.pt"


def relative_error(states: Tensor, shape: Shape, folder: Path, *, is_padded: bool) -> float:
    exact = torch.load(_exact_path(shape, folder))[is_padded]
    error = (states[-1, : len(exact)].cpu() - exact).abs().max() / exact.abs().max()
    return float(error.nan_to_num(torch.inf))


def check_errors(errors: Mapping[str, float], ours: Sequence[str]) -> None:
    peers = max(error for name, error in errors.items() if name not in ours)
    if peers > _LARGEST_ERROR or any(errors[name] > 2 * peers for name in ours):
        raise WrongResultError(f"the errors against float64 are {dict(errors)}")


def print_kernels(name: str, run: Job) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_PROFILED_CALLS):
            run()
        torch.cuda.synchronize()
    times: dict[str, list[float]] = collections.defaultdict(list)
    for event in profile.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name].append(event.device_time)
    print(f"\nKernels of {name}, as microseconds and launches per request:")
    for kernel, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"{sum(each) / _PROFILED_CALLS:9.1f} {len(each) // _PROFILED_CALLS:4} {kernel[:100]}")
    print(flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    step = parser.add_mutually_exclusive_group()
    step.add_argument("--prepare", type=Path, metavar="DIR", help="only write the models to DIR")
    step.add_argument("--prepared", type=Path, metavar="DIR", help="time the models in DIR")
    parser.add_argument("--kernels", action="store_true", help="print each kernel's time too")


@contextlib.contextmanager
def prepared_folder(
    options: argparse.Namespace, jobs_for: Callable[[Path], Sequence[Job]]
) -> Iterator[Path]:
    """The folder that the options name, or a temporary one, after any jobs that have to fill it."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.prepared or options.prepare or Path(temporary)
        if options.prepared is None:
            folder.mkdir(parents=True, exist_ok=True)
            _run_in_parallel(jobs_for(folder))
        yield folder


def _run_in_parallel(jobs: Sequence[Job]) -> None:
    cores = len(os.sched_getaffinity(0))
    workers = min(len(jobs), cores)
    threads = (cores // workers,)
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(workers, context, _use_threads, threads) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


def _use_threads(count: int) -> None:
    torch.set_num_threads(count)
