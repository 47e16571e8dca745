"""Tunes ResNet-18, in float32 at a batch of one, and races it against its default schedules."""

import argparse
import copy
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
import tvm
from torch import Tensor

import tvm_bridge
from torch_kernels.benchmark import Loop, format_environment_info, race

_TOLERANCE = 1e-4  # Of the largest output.
_UNLIMITED_TRIALS = 1_000_000


def seeded_resnet18() -> tuple[torch.nn.Module, tuple[int, ...]]:
    torch.manual_seed(0)
    model, input_shape = tvm_bridge.load_pytorch_model("resnet18", pretrained=False, device="cpu")
    for module in model.modules():
        # timm starts each block's last scale at zero, which would hide a wrong convolution.
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
    return model, input_shape


def time_variants(
    variants: Mapping[str, Callable[[Tensor], Tensor]], images: Tensor, expected: Tensor
) -> dict[str, float]:
    """Each variant's microseconds per call, with the wait for it. Raises if an output is wrong."""

    def request(variant: Callable[[Tensor], Tensor]) -> Tensor:
        out = variant(images)
        if images.is_cuda:
            torch.cuda.synchronize()
        return out

    timers = {name: Loop(request, [(variant,)]) for name, variant in variants.items()}
    times = race(timers, round_ms=100)
    for name, timed in timers.items():
        error = float((timed.outputs[0].cpu() - expected).abs().max() / expected.abs().max())
        if not error <= _TOLERANCE:
            raise RuntimeError(f"{name} differs from PyTorch by {error:.1e} of the largest output")
    return times


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tvm_tuning", description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="of tuning (default: 300)")
    parser.add_argument("--trials", type=int, default=_UNLIMITED_TRIALS, help="default: no limit")
    parser.add_argument("--target", default="cuda", choices=["cuda", "llvm"], help="default: cuda")
    parser.add_argument("--log", type=Path, help="a tuning log to keep, or to resume from")
    options = parser.parse_args(argv)
    if not options.seconds > 0 or options.trials < 1:
        parser.error("--seconds and --trials must be more than 0")
    device = "cuda" if options.target == "cuda" else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --target llvm tunes for the CPU")

    model, input_shape = seeded_resnet18()
    mod, params = tvm_bridge.convert_to_relax(model, input_shape, optimize=False)
    untuned = tvm_bridge.compile(mod, target=options.target, params=params)
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        log = options.log or Path(folder, "resnet18.json")
        tuned_mod = tvm_bridge.run_auto_scheduler(
            mod, params, options.target, options.trials, log, time_limit=options.seconds
        )
    tuning_seconds = time.monotonic() - start
    tuned = tvm_bridge.compile(tuned_mod, target=options.target)

    torch.backends.cudnn.allow_tf32 = False  # TVM's kernels are true float32.
    images = torch.randn(input_shape)
    expected = copy.deepcopy(model).double()(images.double()).detach()
    variants = {"Untuned": untuned, "Tuned": tuned, "PyTorch, without TF32": model.to(device)}
    with torch.no_grad():
        times = time_variants(variants, images.to(device), expected)

    environment = format_environment_info() | {"TVM": tvm.__version__}
    print(", ".join(f"{key}: {value}" for key, value in environment.items()))
    print(f"Tuning took {tuning_seconds:.0f} s.", end="\n\n")
    print("| ResNet-18 | Time | Speed-up |\n| --- | --- | --- |")
    for name, microseconds in times.items():
        print(f"| {name} | {microseconds / 1000:.3f} ms | {times['Untuned'] / microseconds:.2f}x |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
