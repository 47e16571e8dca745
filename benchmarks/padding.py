"""Times ragged batches against stock PyTorch, and against as many tokens with no padding."""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torch_kernels
from torch_kernels.benchmark import Replay, race

EAGER, INDUCTOR, OURS, DENSE, UNSKIPPED = "eager", "Inductor", "ours", "dense", "not skipping"
_IGNORED, _SIGMA, _ROUNDS, _ROUND_SECONDS = -100, 0.7, 7, 0.15
_QWEN3 = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
    "use_cache": False,
}
_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}


class Work(NamedTuple):
    """A BERT's embeddings, or a step of Qwen3 with the first third of its labels ignored."""

    settings: dict[str, Any]
    batch: int
    length: int
    real: float
    device: str = "cuda"
    is_packed: bool = False

    @property
    def trains(self) -> bool:
        return self.settings is _QWEN3


WORKS = {
    "qwen3": Work(_QWEN3, 8, 1024, 0.68),
    "qwen3_packed": Work(_QWEN3, 12, 1024, 2 / 3, is_packed=True),
    "bert": Work({}, 64, 512, 0.23),
    "minilm": Work(_MINILM, 16, 128, 0.4, "cpu"),
}

# In a worker: its step, given whether the batch is full.
_steps: dict[bool, Callable[[], Tensor]] = {}


def lengths_of(work: Work) -> Tensor:
    """Log-normal, with the first full, and scaled to the work's share of real tokens."""
    draws = torch.randn(work.batch, generator=torch.Generator().manual_seed(0)).mul(_SIGMA).exp()
    scales = torch.arange(1, 4 * work.length, 0.125).unsqueeze(1)
    choices = (scales * draws).round().clamp(1, work.length).long()
    choices[:, 0] = work.length
    return choices[(choices.sum(1) - work.real * work.batch * work.length).abs().argmin()]


def _batch(work: Work, lengths: Tensor, *, is_dense: bool = False) -> dict[str, Tensor]:
    positions = torch.arange(int(lengths.max())).expand(len(lengths), -1)
    is_real = positions < lengths.unsqueeze(1)
    tokens = torch.randint(1, 30000, is_real.shape, generator=torch.Generator().manual_seed(1))
    batch = {"input_ids": tokens * is_real}
    if work.trains:
        batch["labels"] = tokens.where(is_real & (3 * positions >= lengths.unsqueeze(1)), _IGNORED)
    if work.is_packed and not is_dense:
        batch = {
            name: x[is_real][None] for name, x in (batch | {"position_ids": positions}).items()
        }
    elif not is_dense:
        batch["attention_mask"] = is_real.long()
    return {name: x.to(work.device) for name, x in batch.items()}


def _prepare(name: str, variant: str) -> None:
    import transformers

    work = WORKS[name]
    model_class: Any = transformers.Qwen3ForCausalLM if work.trains else transformers.BertModel
    torch.manual_seed(0)
    with torch.device(work.device):
        dtype = torch.float32 if work.device == "cpu" else torch.bfloat16
        model = model_class._from_config(model_class.config_class(**work.settings), dtype=dtype)
    model.train(work.trains)
    forward = torch.compile(model) if variant == INDUCTOR else model
    if variant not in (EAGER, INDUCTOR):
        skips = False if variant == UNSKIPPED else None if work.trains else True
        torch_kernels.optimize(model, fused_loss=work.trains, skip_padding=skips)

    def step(batch: dict[str, Tensor]) -> Tensor:
        if not work.trains:
            with torch.no_grad():
                return forward(**batch).last_hidden_state[:, 0]
        loss = forward(**batch).loss
        loss.backward()
        model.zero_grad()
        return loss.detach()

    lengths = lengths_of(work)
    if variant == DENSE:
        lengths = lengths.float().mean().round().long().expand(work.batch)
    _steps[False] = functools.partial(step, _batch(work, lengths, is_dense=variant == DENSE))
    _steps[True] = functools.partial(step, _batch(work, torch.full_like(lengths, work.length)))
    _steps[False]()


def _sample() -> tuple[list[float], int]:
    """A result, and the bytes that a step takes beside the weights."""
    if not torch.cuda.is_initialized():
        return _steps[False]().flatten().tolist(), 0
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), _steps[False]()
    return result.flatten().tolist(), torch.cuda.max_memory_allocated() - before


def _milliseconds(is_full: bool) -> float:
    _steps[is_full]().cpu()
    start, count = time.perf_counter(), 0
    while count < 2 or time.perf_counter() - start < _ROUND_SECONDS:
        result, count = _steps[is_full](), count + 1
    result.cpu()
    return 1000 * (time.perf_counter() - start) / count


def _report(name: str, workers: dict[str, ProcessPoolExecutor]) -> None:
    samples = {variant: worker.submit(_sample).result() for variant, worker in workers.items()}
    ours, stock = (torch.tensor(samples[variant][0]) for variant in (OURS, EAGER))
    assert (ours - stock).norm() < 0.03 * stock.norm(), f"{name}: our result is not eager's"
    runs = [(variant, False) for variant in workers]
    runs += [(variant, True) for variant in (OURS, UNSKIPPED) if not WORKS[name].is_packed]
    rounds = [
        {run: workers[run[0]].submit(_milliseconds, run[1]).result() for run in runs[:: (-1) ** i]}
        for i in range(_ROUNDS)
    ]
    times = {run: statistics.median(each[run] for each in rounds) for run in runs}
    own, peer = times[OURS, False], min(times[EAGER, False], times[INDUCTOR, False])
    print(name, *(f"{variant} {times[variant, False]:.2f} ms" for variant in workers), sep=" | ")
    print(f"  {peer / own:.2f}x the faster peer; {own / times[DENSE, False]:.3f}x dense's time")
    if samples[DENSE][1]:
        print(f"  {samples[OURS][1] / samples[DENSE][1]:.2f}x dense's memory")
    if (OURS, True) in times:
        print(f"  with no padding, {times[UNSKIPPED, True] / times[OURS, True]:.3f}x {UNSKIPPED}")


def report_loss() -> None:
    rows, features, classes = 8192, _QWEN3["hidden_size"], _QWEN3["vocab_size"]
    x, weight = (
        torch.randn(count, features, device="cuda", dtype=torch.bfloat16).mul(0.1).requires_grad_()
        for count in (rows, classes)
    )

    def step(x: Tensor, weight: Tensor, target: Tensor) -> Any:
        return torch.autograd.grad(
            torch_kernels.linear_cross_entropy(x, weight, target), (x, weight)
        )

    target, order = torch.randint(classes, (rows,), device="cuda"), torch.randperm(rows).cuda()
    runners = {
        share: Replay(
            step, [[x, weight, target.where(order >= share * rows, _IGNORED)]], min_calls=1
        )
        for share in (0, 0.33, 0.49, 0.5, 0.9)
    }
    times = race(runners)
    for share, microseconds in times.items():
        ratio = times[0] / microseconds
        print(f"Head and loss, {share:.0%} ignored: {microseconds:.0f} us, {ratio:.2f}x")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.padding", description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    names = parser.parse_args(argv).works
    uses_gpu = any(WORKS[name].device == "cuda" for name in names)
    if uses_gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; without one, give --works minilm")
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {
            name: {
                variant: stack.enter_context(ProcessPoolExecutor(1, context))
                for variant in (EAGER, INDUCTOR, UNSKIPPED, DENSE, OURS)
            }
            for name in names
        }
        jobs = [
            x.submit(_prepare, name, variant)
            for name in names
            for variant, x in workers[name].items()
        ]
        for job in jobs:
            job.result()
        for name in names:
            _report(name, workers[name])
    if uses_gpu:
        report_loss()
        print(torch.cuda.get_device_name())
    return 0


if __name__ == "__main__":
    sys.exit(main())
