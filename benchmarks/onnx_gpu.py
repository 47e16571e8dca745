"""Races a stack of MLP blocks in ONNX Runtime on the GPU: our export against the plain one."""

import argparse
import functools
import itertools
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor

import ort_bridge
from benchmarks.runtimes.mlp_stack import BLOCKS, HIDDEN, INPUT_SHAPE, WIDTH, Stack
from torch_kernels.benchmark import Loop, WrongResultError, format_environment_info, race

OURS, IN_PYTORCH = "our export", "our ops in PyTorch"

# ONNX Runtime fuses each combination differently.
_PLAIN_OPSETS = (18, 20)
_BATCHES = {"fixed": None, "dynamic": ({0: "batch"},)}
_ELEMENT_TYPES = {torch.float16: onnx.TensorProto.FLOAT16, torch.float32: onnx.TensorProto.FLOAT}


def _served(path: Path, x: Tensor) -> Callable[[], Tensor]:
    """One request: a CUDA graph between bound buffers, and a wait for its end."""
    session = ort_bridge.create_session(path, "cuda", enable_cuda_graph=True)
    out, binding = torch.empty_like(x), session.io_binding()
    layout = "cuda", x.get_device(), _ELEMENT_TYPES[x.dtype], x.shape
    binding.bind_input(session.get_inputs()[0].name, *layout, x.data_ptr())
    binding.bind_output(session.get_outputs()[0].name, *layout, out.data_ptr())

    def run() -> Tensor:
        session.run_with_iobinding(binding)
        return out

    return run


def _in_pytorch(model: Stack, x: Tensor) -> Tensor:
    out: Tensor = model(x)
    torch.cuda.synchronize()
    return out


def _check(outputs: dict[str, Tensor], exact: Tensor) -> None:
    errors = {name: (out[-1] - exact).abs().max().item() for name, out in outputs.items()}
    plain = max(error for name, error in errors.items() if name.startswith("plain"))
    # The second bound keeps a broken peer from excusing us.
    if not (errors[OURS] <= 2 * plain and plain <= 0.01 * exact.abs().max()):
        raise WrongResultError(f"the errors against float64 are {errors}")
    if IN_PYTORCH in outputs and not torch.equal(outputs[OURS], outputs[IN_PYTORCH]):
        raise WrongResultError("our kernels gave other bits in ONNX Runtime than in PyTorch")


@torch.no_grad()
def time_stack(dtype: torch.dtype, folder: Path) -> dict[str, float]:
    """Each variant's microseconds per request."""
    torch.manual_seed(0)
    model = Stack(BLOCKS, WIDTH, HIDDEN).to("cuda", dtype)
    x = torch.randn(INPUT_SHAPE, device="cuda", dtype=dtype)
    exact = model.double()(x[-1].double())
    model.to(dtype)

    variants = {}
    for opset, batch in itertools.product(_PLAIN_OPSETS, _BATCHES):
        path = folder / f"plain_{opset}_{batch}.onnx"
        torch.onnx.export(
            model,
            (x,),
            path,
            opset_version=opset,
            dynamic_shapes=_BATCHES[batch],
            external_data=False,
            verbose=False,
        )
        variants[f"plain export, opset {opset}, {batch} batch"] = _served(path, x)
    model.uses_our_ops = True
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This model is exported in float32")
        ort_bridge.export(model, (x,), folder / "ours.onnx", dynamic_shapes=_BATCHES["dynamic"])
    variants[OURS] = _served(folder / "ours.onnx", x)
    if dtype != torch.float32:
        variants[IN_PYTORCH] = functools.partial(_in_pytorch, model, x)

    torch.cuda.synchronize()
    loops = {name: Loop(run, [()]) for name, run in variants.items()}
    for loop in loops.values():
        loop.outputs[0].fill_(torch.nan)
    torch.cuda.synchronize()
    times = race(loops, rounds=15, round_ms=50)
    _check({name: loop.outputs[0] for name, loop in loops.items()}, exact)
    return times


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_gpu", description=__doc__)
    parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    environment = format_environment_info() | {"ONNX Runtime": onnxruntime.__version__}
    print(", ".join(f"{key}: {value}" for key, value in environment.items()), end="\n\n")
    print("| dtype | Variant | ms | Our export's speed-up |\n| --- | --- | --- | --- |")
    for dtype in _ELEMENT_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            times = time_stack(dtype, Path(folder))
        for name, time in times.items():
            ratio = "" if name == OURS else f"{time / times[OURS]:.2f}x"
            cells = str(dtype).removeprefix("torch."), name, f"{time / 1000:.2f}", ratio
            print(f"| {' | '.join(cells)} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
