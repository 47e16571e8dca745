"""Exports a model to ONNX, or moves an ONNX file onto our kernels."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ort_bridge
from ort_bridge._generate import SessionRuntime, encoder_path
from ort_bridge._optional import require
from torch_kernels_common import command
from torch_kernels_common.generation.interface import Runtime

_MODEL = "model.onnx"


def _export(options: argparse.Namespace) -> str:
    require("torch", "export")
    from torch_kernels.frontend.transformers._shipping import dynamic_axes, ship

    def write(model: Any, inputs: Mapping[str, Any], processor: Any, folder: Path) -> None:
        if inputs:
            shapes = dynamic_axes(inputs, "batch_size", "sequence_length")
            ort_bridge.export(model, inputs, folder / _MODEL, dynamic_shapes=shapes)
        else:
            tokenizer = None if model.config.is_encoder_decoder else processor
            tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
            ort_bridge.export(model, path=folder / _MODEL, tokenizer=tokenizer)

    def open_written(folder: Path) -> list[Runtime]:
        paths = filter(Path.exists, (folder / _MODEL, encoder_path(folder / _MODEL)))
        return [SessionRuntime(ort_bridge.create_session(path)) for path in paths]

    return ship(options, write, open_written)


def _optimize(options: argparse.Namespace) -> str:
    dtype = None if options.dtype == "unchanged" else options.dtype
    with command.step(f"Rewriting {options.source}, and checking the result against it"):
        report = ort_bridge.optimize(options.source, options.target, dtype)
    return f"{report}\nWrote {options.target}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ort_bridge", description=__doc__)
    commands = parser.add_subparsers(required=True)
    command.add_export(commands).set_defaults(action=_export)
    optimize = commands.add_parser("optimize", help="move an ONNX file onto our nodes")
    optimize.add_argument("source", metavar="IN", type=Path)
    optimize.add_argument("target", metavar="OUT", type=Path)
    optimize.add_argument(
        "--dtype",
        choices=("float16", "bfloat16", "unchanged"),
        default="float16",
        help="of what is in float32, but for inputs and outputs (default: float16)",
    )
    optimize.set_defaults(action=_optimize)
    return command.run(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
