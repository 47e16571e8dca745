"""Compiles a model with TVM, for this machine."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tvm_bridge
from torch_kernels_common import command
from torch_kernels_common.generation.interface import Runtime

_MODEL = "model.so"


def _export(options: argparse.Namespace) -> str:
    export = tvm_bridge.export  # It says what to install.
    from torch.export import Dim

    from torch_kernels.frontend.transformers._shipping import dynamic_axes, ship
    from tvm_bridge.runtime._decoder import Decoder, ModelRuntime

    def write(model: Any, inputs: Mapping[str, Any], processor: Any, folder: Path) -> None:
        shapes = dynamic_axes(inputs, Dim.DYNAMIC, Dim.DYNAMIC) or None
        export(model, inputs, path=folder / _MODEL, target=options.target, dynamic_shapes=shapes)

    def open_written(folder: Path) -> list[Runtime]:
        model = tvm_bridge.load(folder / _MODEL)
        return [
            *filter(None, model._runtimes if isinstance(model, Decoder) else [ModelRuntime(model)])
        ]

    return ship(options, write, open_written)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tvm_bridge", description=__doc__)
    export = command.add_export(parser.add_subparsers(required=True))
    export.add_argument(
        "--target", choices=("auto", "cuda", "llvm"), default="auto", help="default: a GPU, if any"
    )
    export.set_defaults(action=_export)
    return command.run(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
