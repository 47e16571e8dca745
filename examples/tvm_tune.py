"""From a model, through tuning, to a saved library.

    python examples/tvm_tune.py --model resnet18 --seconds 120 --output resnet18.so

Run it again to tune further: it resumes from the log beside the library.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import tvm_bridge

_TOLERANCE = 1e-3  # Of the largest output.


def tune_and_save(
    model: torch.nn.Module,
    input_shape: tuple[int, ...],
    library: Path,
    *,
    target: str,
    trials: int,
    seconds: float,
    optimize: bool = True,
) -> None:
    mod, params = tvm_bridge.convert_to_relax(model, input_shape, optimize=optimize)
    tuned = tvm_bridge.run_auto_scheduler(
        mod, params, target, trials, library.with_suffix(".log.json"), time_limit=seconds
    )
    tvm_bridge.compile(tuned, target=target).save(library)


def relative_error(model: torch.nn.Module, input_shape: tuple[int, ...], library: Path) -> float:
    images = torch.randn(input_shape)
    # This is all that serving takes: NumPy arrays in and out, with no torch and no tuning.
    logits = tvm_bridge.load(library)(images.numpy())
    with torch.inference_mode():
        expected = model(images)
    return float((torch.from_numpy(logits) - expected).abs().max() / expected.abs().max())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Tunes an image model, and saves it as a library.")
    parser.add_argument("--model", default="resnet18", help="default: resnet18")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--target", default="auto", choices=["auto", "cuda", "llvm"])
    parser.add_argument("--all-layers", action="store_true", help="also those of our GPU kernels")
    parser.add_argument("--trials", type=int, default=1000, help="in all (default: 1000)")
    parser.add_argument("--seconds", type=float, default=300, help="of this run (default: 300)")
    parser.add_argument("--output", type=Path, default=Path("model.so"), help="default: model.so")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    model, input_shape = tvm_bridge.load_pytorch_model(
        options.model, pretrained=not options.random_weights, device="cpu"
    )
    tune_and_save(
        model,
        input_shape,
        options.output,
        target=options.target,
        trials=options.trials,
        seconds=options.seconds,
        optimize=not options.all_layers,
    )
    error = relative_error(model, input_shape, options.output)
    print(f"Saved {options.output}. It differs from PyTorch by {error:.1e} of the largest output.")
    return 0 if error <= _TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
