"""Races ResNet-50 in ONNX Runtime: our export against the CUDA provider in each of its modes."""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

import ort_bridge
from benchmarks.runtimes import stock_bert
from ort_bridge._session import open_session
from torch_kernels.benchmark import Loop, race

OURS = "our export"
_IMAGES, _CHECKED = (128, 3, 224, 224), 4
_PEERS: dict[str, dict[str, Any]] = {
    "plain export": {},
    "plain export, prefer_nhwc": {"prefer_nhwc": True},
    "plain export, prefer_nhwc and fuse_conv_bias": {"prefer_nhwc": True, "fuse_conv_bias": True},
}


def make_model() -> Any:
    """With norms that keep its activations in float16's range."""
    import transformers

    torch.manual_seed(0)
    model: Any = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(num_labels=1000)
    )
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.5, 1)
            torch.nn.init.normal_(module.bias, 0, 0.1)
    return model.requires_grad_(False).eval().half()


def export(path: Path) -> None:
    model, images = make_model(), (torch.empty(_IMAGES, dtype=torch.half),)
    if path.stem == "ours":
        ort_bridge.export(model, images, path)
    else:
        torch.onnx.export(model, images, path, verbose=False)


def jobs_for(folder: Path) -> list[stock_bert.Job]:
    return [functools.partial(export, folder / f"{name}.onnx") for name in ("ours", "plain")]


def _served(path: Path, images: Tensor, **options: Any) -> Callable[[], Tensor]:
    """One request: a CUDA graph between bound buffers, and a wait for its end."""
    session = open_session(path, "cuda", {"enable_cuda_graph": True, **options})
    out, binding = images.new_empty(len(images), 1000), session.io_binding()
    kind = "cuda", 0, onnx.TensorProto.FLOAT16
    binding.bind_input(session.get_inputs()[0].name, *kind, images.shape, images.data_ptr())
    binding.bind_output(session.get_outputs()[0].name, *kind, out.shape, out.data_ptr())

    def run() -> Tensor:
        session.run_with_iobinding(binding)
        return out

    for _ in range(3):  # The graph is captured in one of these.
        run()
    out.fill_(torch.nan)
    torch.cuda.synchronize()
    return run


def report(folder: Path, *, prints_kernels: bool) -> None:
    images = torch.randn(_IMAGES, device="cuda", dtype=torch.half)
    exact = make_model().double().cuda()(images[-_CHECKED:].double()).logits
    runs = {name: _served(folder / "plain.onnx", images, **each) for name, each in _PEERS.items()}
    runs[OURS] = _served(folder / "ours.onnx", images)
    loops = {name: Loop(run, [()]) for name, run in runs.items()}
    times = race(loops, rounds=9, round_ms=50)
    found = {name: loop.outputs[0][-_CHECKED:] for name, loop in loops.items()}
    errors = {x: float((y - exact).abs().max() / exact.abs().max()) for x, y in found.items()}
    peer = min(_PEERS, key=times.__getitem__)
    print(f"| {torch.cuda.get_device_name()} | ms | Against the fastest peer | Error |")
    print("| --- | --- | --- | --- |")
    for name, time in times.items():
        print(f"| {name} | {time / 1000:.2f} | {times[peer] / time:.2f}x | {errors[name]:.1e} |")
    for name in (OURS, peer) if prints_kernels else ():
        stock_bert.print_kernels(name, runs[name])
    stock_bert.check_errors(errors, [OURS])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_resnet", description=__doc__)
    stock_bert.add_arguments(parser)
    options = parser.parse_args()
    if options.prepare is None and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    with stock_bert.prepared_folder(options, jobs_for) as folder:
        if options.prepare is None:
            report(folder, prints_kernels=options.kernels)
    return 0


if __name__ == "__main__":
    sys.exit(main())
