"""Races stock BERT-base in float16 on our kernels: in TVM, and in PyTorch."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import tvm
from torch import Tensor

import torch_kernels
import tvm_bridge
from benchmarks.runtimes import stock_bert
from benchmarks.runtimes.stock_bert import OUTPUT_NAMES, Config, Job, Shape
from torch_kernels.benchmark import Loop, format_environment_info, race

IN_TVM, IN_PYTORCH, EAGER = "our kernels in TVM", "our kernels in PyTorch", "eager PyTorch"
SHAPE = 32, 512

_LIBRARY = "bert.so"

Model = Callable[..., Any]


def compile_for_tvm(config: Config, shape: Shape, target: str, folder: Path) -> None:
    model, inputs = stock_bert.make_model(config, torch.float16), stock_bert.make_inputs(shape)
    tvm_bridge.compile(model, inputs, target).save(folder / _LIBRARY)


def _optimised() -> Model:
    model: Model = torch_kernels.optimize(stock_bert.make_model({}, torch.float16).cuda())
    return model


def _fill_inductors_cache() -> None:
    _request(_optimised(), *(tensor.cuda() for tensor in stock_bert.make_inputs(SHAPE)))


def _jobs_for(folder: Path) -> list[Job]:
    return [
        functools.partial(compile_for_tvm, {}, SHAPE, "cuda", folder),
        functools.partial(stock_bert.save_exact, {}, SHAPE, folder),
        _fill_inductors_cache,
    ]


@torch.no_grad()
def _request(model: Model, ids: Tensor, mask: Tensor) -> Tensor:
    """One call, and a wait for its end."""
    states: Tensor = model(ids, mask)[OUTPUT_NAMES[0]]
    if states.is_cuda:
        torch.cuda.synchronize()
    return states


def measure(
    models: dict[str, Model], shape: Shape, device: str, folder: Path
) -> tuple[dict[str, float], dict[str, float]]:
    """Each model's microseconds per request, and its larger error: timed, or with padding."""
    full, padded = (
        [tensor.to(device) for tensor in stock_bert.make_inputs(shape, is_padded=is_padded)]
        for is_padded in (False, True)
    )
    loops = {name: Loop(_request, [(model, *full)]) for name, model in models.items()}
    times, errors = race(loops, rounds=15, round_ms=50), {}
    for name, model in models.items():
        errors[name] = max(
            stock_bert.relative_error(loops[name].outputs[0], shape, folder, is_padded=False),
            stock_bert.relative_error(_request(model, *padded), shape, folder, is_padded=True),
        )
    return times, errors


def _report(folder: Path, *, with_kernels: bool) -> None:
    models = {
        IN_TVM: tvm_bridge.load(folder / _LIBRARY),
        IN_PYTORCH: _optimised(),
        EAGER: stock_bert.make_model({}, torch.float16).cuda(),
    }
    times, errors = measure(models, SHAPE, "cuda", folder)
    environment = format_environment_info() | {"TVM": tvm.__version__}
    print(", ".join(f"{key}: {value}" for key, value in environment.items()), end="\n\n")
    print(f"| Variant | ms | Speed-up of {IN_TVM} | Error |\n| --- | --- | --- | --- |")
    for name, time in times.items():
        ratio = "" if name == IN_TVM else f"{time / times[IN_TVM]:.2f}x"
        print(f"| {name} | {time / 1000:.2f} | {ratio} | {errors[name]:.1e} |", flush=True)
    stock_bert.check_errors(errors, [IN_TVM, IN_PYTORCH])
    inputs = [tensor.cuda() for tensor in stock_bert.make_inputs(SHAPE)]
    for name in (IN_TVM, IN_PYTORCH) if with_kernels else ():
        stock_bert.print_kernels(name, functools.partial(_request, models[name], *inputs))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tvm_bert", description=__doc__)
    stock_bert.add_arguments(parser)
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    with stock_bert.prepared_folder(options, _jobs_for) as folder:
        if options.prepare is None:
            _report(folder, with_kernels=options.kernels)
    return 0


if __name__ == "__main__":
    sys.exit(main())
