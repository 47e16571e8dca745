"""Races stock BERT-base in ONNX Runtime: our export, the plain one, and that of its optimiser."""

import argparse
import functools
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from torch import Tensor

import ort_bridge
from benchmarks.runtimes import stock_bert
from benchmarks.runtimes.onnx_bert_peer import export_as_on_a_hub, export_optimised, export_plainly
from benchmarks.runtimes.stock_bert import INPUT_NAMES, OUTPUT_NAMES, Config, Job, Shape
from ort_bridge._session import open_session
from torch_kernels.benchmark import Loop, format_environment_info, race

OURS, PLAIN, OPTIMISED = "our export", "plain export", "transformer optimiser"
EXISTING = "our rewrite of a plain file"

SHAPES = {"cuda": ((32, 512), (1, 128)), "cpu": ((2, 512), (1, 128))}
_DTYPES = {"cuda": torch.float16, "cpu": torch.float32}
_TENSOR_TYPES = {
    "tensor(int32)": (torch.int32, onnx.TensorProto.INT32),
    "tensor(int64)": (torch.int64, onnx.TensorProto.INT64),
    "tensor(float16)": (torch.float16, onnx.TensorProto.FLOAT16),
    "tensor(float)": (torch.float32, onnx.TensorProto.FLOAT),
}


class Variant(NamedTuple):
    exporter: str
    shape: Shape | None = None  # None for dynamic axes.
    takes_lengths: bool = False

    @property
    def name(self) -> str:
        if self.exporter == OPTIMISED:
            return f"{OPTIMISED}, {'lengths' if self.takes_lengths else 'mask'}"
        return f"{self.exporter}, {'fixed' if self.shape else 'dynamic'} axes"

    def path(self, folder: Path, device: str) -> Path:
        words = device, *self.name.replace(",", "").split(), *map(str, self.shape or ())
        return folder / f"{'_'.join(words)}.onnx"


def variants_for(shape: Shape, device: str) -> Iterator[Variant]:
    for exporter in OURS, PLAIN:
        yield from (Variant(exporter, shape), Variant(exporter))
    if device == "cuda":
        yield from (Variant(EXISTING), Variant(OPTIMISED), Variant(OPTIMISED, takes_lengths=True))


def export(variant: Variant, config: Config, device: str, folder: Path) -> None:
    path = variant.path(folder, device)
    if variant.exporter == OPTIMISED:
        export_optimised(config, path, takes_lengths=variant.takes_lengths)
        return
    if variant.exporter == EXISTING:
        export_as_on_a_hub(config, plain := path.with_suffix(".plain"))
        ort_bridge.optimize(plain, path, "float16")
        return
    exporter: Any = ort_bridge.export if variant.exporter == OURS else export_plainly
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This model is exported in float32|# The axis name")
        exporter(
            stock_bert.make_model(config, _DTYPES[device]),
            stock_bert.make_inputs(variant.shape or (2, 8)),
            path,
            input_names=INPUT_NAMES,
            output_names=OUTPUT_NAMES,
            dynamic_shapes=None if variant.shape else ({0: "batch", 1: "length"},) * 2,
        )


def jobs_for(config: Config, shapes: Sequence[Shape], device: str, folder: Path) -> list[Job]:
    variants = dict.fromkeys(each for shape in shapes for each in variants_for(shape, device))
    return [
        *(functools.partial(export, variant, config, device, folder) for variant in variants),
        *(functools.partial(stock_bert.save_exact, config, shape, folder) for shape in shapes),
    ]


class Server:
    """A session between bound buffers: on the GPU, a CUDA graph and a wait for its end."""

    def __init__(
        self,
        path: Path,
        shape: Shape,
        device: str,
        threads: int,
        has_graph: bool = True,
        is_stock: bool = False,
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # An idle session's threads would otherwise spin through the next one's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        graph = {"enable_cuda_graph": True} if device == "cuda" and has_graph else {}
        if is_stock:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        else:
            self._session = open_session(path, device, {"sess_options": options, **graph})
        self._binding, self._shape, self._device = self._session.io_binding(), shape, device

        states, pooled = self._session.get_outputs()
        self._inputs = [
            self._bind(self._binding.bind_input, each, shape) for each in self._session.get_inputs()
        ]
        width = states.shape[-1]
        self.states = self._bind(self._binding.bind_output, states, (*shape, width))
        self._pooled = self._bind(self._binding.bind_output, pooled, (shape[0], width))
        self.feed(is_padded=False)

    def _bind(self, bind: Any, described: Any, shape: Sequence[int]) -> Tensor:
        dtype, element_type = _TENSOR_TYPES[described.type]
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        bind(described.name, self._device, 0, element_type, list(shape), tensor.data_ptr())
        return tensor

    def feed(self, *, is_padded: bool) -> None:
        """Also spoils the output, so that only a later run can pass a check."""
        self.give(*stock_bert.make_inputs(self._shape, is_padded=is_padded))

    def give(self, *values: Tensor) -> None:
        for tensor, value in zip(self._inputs, values, strict=True):
            tensor.copy_(value)
        self.states.fill_(torch.nan)
        if self._device == "cuda":
            torch.cuda.synchronize()

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)


def measure(
    servers: dict[str, Server], shape: Shape, folder: Path, rounds: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Each server's microseconds per request, and its larger error: timed, or with padding."""
    loops = {name: Loop(server.run, [()]) for name, server in servers.items()}
    for server in servers.values():
        for _ in range(3):  # The graph is captured in one of these.
            server.run()
        server.feed(is_padded=False)
    times, errors = race(loops, rounds=rounds, round_ms=50), {}
    for name, server in servers.items():
        timed = stock_bert.relative_error(server.states, shape, folder, is_padded=False)
        server.feed(is_padded=True)
        server.run()
        padded = stock_bert.relative_error(server.states, shape, folder, is_padded=True)
        errors[name] = max(timed, padded)
        server.feed(is_padded=False)
    return times, errors


def _open(variant: Variant, shape: Shape, folder: Path, options: Any) -> tuple[str, Server]:
    arguments = variant.path(folder, options.device), shape, options.device, options.threads
    try:
        return variant.name, Server(*arguments)
    except Fail as error:
        if "graph capture" not in str(error):
            raise
    return f"{variant.name}, refused a CUDA graph", Server(*arguments, has_graph=False)


def _report(shape: Shape, folder: Path, options: argparse.Namespace) -> None:
    servers = dict(
        _open(variant, shape, folder, options)
        for variant in variants_for(shape, options.device)
        if variant.exporter != OPTIMISED or not options.plain_only
    )
    times, errors = measure(servers, shape, folder, options.rounds)
    ours = [name for name in servers if name.startswith((OURS, EXISTING))]
    peer = min(times.keys() - ours, key=times.__getitem__)
    for name, time in times.items():
        cells = f"{time / 1000:.3f} | {times[peer] / time:.2f}x | {errors[name]:.1e}"
        print(f"| {shape[0]} x {shape[1]} | {name} | {cells} |", flush=True)
    stock_bert.check_errors(errors, ours)
    for name in (*ours, peer) if options.kernels else ():
        stock_bert.print_kernels(name, servers[name].run)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_bert", description=__doc__)
    stock_bert.add_arguments(parser)
    parser.add_argument("--device", choices=SHAPES, default="cuda", help="the CPU runs float32")
    parser.add_argument("--plain-only", action="store_true", help="time no transformer optimiser")
    parser.add_argument("--rounds", type=int, default=15, help="turns per variant (default: 15)")
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--threads", type=int, default=cores, help="on the CPU (default: all)")
    options = parser.parse_args(argv)
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if options.kernels and options.device != "cuda":
        parser.error("--kernels needs --device cuda")
    if options.device == "cuda" and options.prepare is None and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    shapes = SHAPES[options.device]
    jobs = functools.partial(jobs_for, {}, shapes, options.device)
    with stock_bert.prepared_folder(options, jobs) as folder:
        if options.prepare is None:
            environment = format_environment_info() | {"ONNX Runtime": onnxruntime.__version__}
            print(", ".join(f"{key}: {value}" for key, value in environment.items()), end="\n\n")
            print("| Sentences x tokens | Variant | ms | Against the fastest peer | Error |")
            print("| --- | --- | --- | --- | --- |")
            for shape in shapes:
                _report(shape, folder, options)
    return 0


if __name__ == "__main__":
    sys.exit(main())
