"""The command line: `python -m torch_kernels COMMAND`."""

import argparse
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

from torch_kernels.benchmark._shapes import DIMENSIONS

# Each command is the `main(**options) -> int` of a module, imported only when it runs.
_COMMANDS = {
    "bench": ("benchmark._command", "race every available backend against PyTorch"),
    "demo": ("_demo", "train a small model on our ops and compare it with PyTorch"),
    "info": ("_info", "print versions, the GPU and which kernels are available"),
    "optimize": ("frontend.explain._command", "show what optimize() does to a Hugging Face model"),
}


def _add_bench_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "op", nargs="?", choices=DIMENSIONS, help="by default all of them; with --shape, gemm"
    )
    parser.add_argument(
        "--shape",
        nargs="+",
        action="append",
        default=[],
        metavar="SIZE",
        help="as `64 32 16` or `64x32x16`, and as often as you like: M N K for gemm and linear, "
        "batch, heads, sequence and head size for flash_attention, any sizes for gelu",
    )
    for flag, meaning in [
        ("--config", "YAML settings that override the defaults"),
        ("--json", "save the report"),
        ("--plot", "draw the roofline, as .png, .svg or .pdf"),
    ]:
        parser.add_argument(flag, type=Path, metavar="FILE", help=meaning)


def _add_optimize_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_id", metavar="MODEL_ID", help="a model on the Hub, or a folder")
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        default="bfloat16",
        help="by default %(default)s",
    )
    parser.add_argument("--precision", choices=("fp8",), help="round the linear layers to it")
    for flag, meaning in [
        ("--batch", "by default 8 on a GPU, and 1 on the CPU"),
        ("--length", "tokens per sequence; by default 128, or as many as the model takes"),
    ]:
        parser.add_argument(flag, type=_count, metavar="N", help=meaning)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"it is {text!r}, but must be a positive whole number")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_kernels")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    _add_bench_options(commands.choices["bench"])
    _add_optimize_options(commands.choices["optimize"])
    options = vars(parser.parse_args(argv))
    command = options.pop("command")
    if command != "info" and importlib.util.find_spec("torch") is None:
        parser.error(f"{command} needs PyTorch. Install it with `pip install torch`.")
    status: int = importlib.import_module(f"torch_kernels.{_COMMANDS[command][0]}").main(**options)
    return status


if __name__ == "__main__":
    sys.exit(main())
