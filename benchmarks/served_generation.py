"""Times a decoder's tokens in ONNX Runtime and TVM, against ORT's own operators and PyTorch."""

import argparse
import contextlib
import functools
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import ort_bridge
import torch_kernels
import tvm_bridge
from benchmarks.generation import MODELS, NEW_TOKENS, make_model
from benchmarks.runtimes.onnx_decoder_peer import export_on_contrib_operators
from ort_bridge._session import open_session
from torch_kernels.benchmark import WrongResultError

ORT, PEER, TVM, PYTORCH = "ours in ORT", "ORT's own", "ours in TVM", "ours in PyTorch"
_PROMPT, _ROUNDS = 128, 7
# Of the logits' spread: how far below the best a chosen token may lie, through rounding.
_MOST_REGRET = 0.1

Variant = tuple[str, str]  # The weights and the runtime.

_own: list[Any] = []  # A worker's model, and its function that generates.


def _served(model: Any, runtime: str) -> Callable[[Any], Any]:
    if runtime == PYTORCH:
        fast = torch_kernels.optimize(model)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return lambda tokens: fast.generate(torch.from_numpy(tokens).cuda(), **lengths).cpu()
    options = {"max_new_tokens": NEW_TOKENS, "eos_token_id": ()}
    if runtime == TVM:
        return functools.partial(tvm_bridge.generate, tvm_bridge.compile(model), **options)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        if runtime == PEER:
            export_on_contrib_operators(model, path)
        else:
            ort_bridge.export(model, path=path)
        session = open_session(path, "cuda", {"enable_cuda_graph": True, "log_severity_level": 3})
    return functools.partial(ort_bridge.generate, session, **options)


def _start(name: str, variant: Variant) -> None:
    weights, runtime = variant
    torch.set_num_threads(2)
    model = make_model(name, torch.float16, eos_token_id=None)
    if weights != "float16":
        torch_kernels.quantize_weights(model, weights, progress=False)
    _own[:] = model, _served(model, runtime)
    for _ in range(2):
        _ms_per_token()


def _ms_per_token() -> float:
    """Each token that it times has to be one that the model would choose."""
    model, generate = _own
    prompt = np.random.default_rng().integers(2, model.config.vocab_size, size=(1, _PROMPT))
    start = time.perf_counter()
    text = generate(prompt)
    seconds = time.perf_counter() - start
    text = torch.as_tensor(text, device="cuda")
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        logits = model(text[:, :-1], use_cache=False).logits[0, _PROMPT - 1 :].float()
    regret = logits.amax(1) - logits.gather(1, text[0, _PROMPT:, None])[:, 0]
    if len(regret) != NEW_TOKENS or not regret.max() <= _MOST_REGRET * logits.std():
        raise WrongResultError(f"a token's logit is {regret.max():.3g} below the largest")
    return 1000 * seconds / NEW_TOKENS


@contextlib.contextmanager
def started(name: str) -> Iterator[dict[Variant, ProcessPoolExecutor]]:
    """Each variant in a process of its own."""
    variants = [(x, y) for x in ("float16", "int4") for y in (ORT, PEER, TVM, PYTORCH)]
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        workers = {each: stack.enter_context(ProcessPoolExecutor(1, context)) for each in variants}
        for job in [worker.submit(_start, name, each) for each, worker in workers.items()]:
            job.result()
        yield workers


def report(workers: Mapping[Variant, ProcessPoolExecutor]) -> None:
    times: dict[Variant, list[float]] = {each: [] for each in workers}
    for _ in range(_ROUNDS):
        for each in random.sample(list(workers), len(workers)):
            times[each].append(workers[each].submit(_ms_per_token).result())
    medians = {each: statistics.median(values) for each, values in times.items()}
    print(f"| Weights | {torch.cuda.get_device_name()} | ms a token | Against {PEER} |", end="")
    print(f" Against {PYTORCH} |")
    print("| --- | --- | --- | --- | --- |")
    for (weights, runtime), ms in medians.items():
        ratios = (f"{medians.get((weights, x), np.nan) / ms:.2f}x" for x in (PEER, PYTORCH))
        print("|", " | ".join((weights, runtime, f"{ms:.3f}", *ratios)), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.served_generation", description=__doc__
    )
    llamas = [name for name, (family, _) in MODELS.items() if family == "llama"]
    parser.add_argument("--model", choices=llamas, default=llamas[0])
    name = parser.parse_args().model
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    with started(name) as workers:
        report(workers)
    return 0


if __name__ == "__main__":
    sys.exit(main())
