"""Races ragged batches in ONNX Runtime: BERT-base on a GPU, and MiniLM's sizes on the CPU."""

import argparse
import functools
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

import ort_bridge
from benchmarks.onnx_bert import Server
from benchmarks.padding import WORKS, Work, lengths_of
from benchmarks.runtimes import stock_bert
from benchmarks.runtimes.onnx_bert_peer import export_optimised, export_plainly
from benchmarks.runtimes.stock_bert import INPUT_NAMES, OUTPUT_NAMES, Job
from torch_kernels.benchmark import Loop, race

OURS, PLAIN, OPTIMISED, PACKED = "ours", "plain export", "transformer optimiser", "packing mode"
_WORKS = {"cuda": WORKS["bert"], "cpu": WORKS["minilm"]}
_VARIANTS = {"cuda": (OURS, OPTIMISED, PACKED), "cpu": (OURS, PLAIN)}
_DTYPES = {"cuda": torch.float16, "cpu": torch.float32}


def export(variant: str, work: Work, folder: Path) -> None:
    path = folder / f"{variant}.onnx"
    if variant in (OPTIMISED, PACKED):
        export_optimised(work.settings, path, takes_lengths=True, packs=variant == PACKED)
        return
    ours = functools.partial(ort_bridge.export, skip_padding=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This model is exported in float32|# The axis name")
        (ours if variant == OURS else export_plainly)(
            stock_bert.make_model(work.settings, _DTYPES[work.device]),
            stock_bert.make_inputs((2, 8)),
            path,
            input_names=INPUT_NAMES,
            output_names=OUTPUT_NAMES,
            dynamic_shapes=({0: "batch", 1: "length"},) * 2,
        )


def _jobs(work: Work, folder: Path) -> list[Job]:
    return [functools.partial(export, each, work, folder) for each in _VARIANTS[work.device]]


def _report(work: Work, folder: Path, *, prints_kernels: bool) -> None:
    shape, device, cores = (work.batch, work.length), work.device, len(os.sched_getaffinity(0))
    is_real = torch.arange(work.length) < lengths_of(work).unsqueeze(1)
    ids = stock_bert.make_inputs(shape)[0]
    servers = {
        # Those that count their tokens cannot be replayed. The CPU runs without our library.
        name: Server(
            folder / f"{name}.onnx", shape, device, cores, name == OPTIMISED, device == "cpu"
        )
        for name in _VARIANTS[device]
    }
    for server in servers.values():
        server.give(ids, is_real)
        for _ in range(3):
            server.run()
    times = race({name: Loop(each.run, [()]) for name, each in servers.items()}, round_ms=100)
    with torch.no_grad():
        model = stock_bert.make_model(work.settings, torch.float32).to(device)
        exact = model(ids.to(device), is_real.to(device))[0][is_real]
    errors = {
        name: float((each.states[is_real] - exact).abs().max() / exact.abs().max())
        for name, each in servers.items()
    }
    peer = min(times[name] for name in times if name != OURS)
    for name, time in times.items():
        print(f"{name}: {time / 1000:.2f} ms, {peer / time:.2f}x, error {errors[name]:.1e}")
    stock_bert.check_errors(errors, [OURS])
    for name in servers if prints_kernels else ():
        stock_bert.print_kernels(name, servers[name].run)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_padding", description=__doc__)
    stock_bert.add_arguments(parser)
    parser.add_argument("--device", choices=_WORKS, default="cuda")
    options = parser.parse_args(argv)
    if options.kernels and options.device != "cuda":
        parser.error("--kernels needs --device cuda")
    if options.device == "cuda" and options.prepare is None and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    work = _WORKS[options.device]
    with stock_bert.prepared_folder(options, functools.partial(_jobs, work)) as folder:
        if options.prepare is None:
            _report(work, folder, prints_kernels=options.kernels)
    return 0


if __name__ == "__main__":
    sys.exit(main())
