"""What the commands share."""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any


class Refused(Exception):
    """The command cannot do what it was asked, for the reason in the message."""


def add_export(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "export", help="take a model of transformers to a folder that serves"
    )
    parser.add_argument("model_id", metavar="MODEL_ID", help="a name on the Hub, or a folder")
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="its other files stay")
    parser.add_argument("--weights", choices=("int4", "int8"), help="quantise the weights")
    parser.add_argument(
        "--dtype",
        choices=("float16", "bfloat16", "float32"),
        help="default: bfloat16 for a checkpoint in it, and otherwise float16",
    )
    return parser


def run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    """Calls the `action` of the command that `argv` chooses. The status is 1 if that fails."""
    options = parser.parse_args(argv)
    try:
        print(_as_lines(options.action(options)))
    except (Refused, ImportError, NotImplementedError, OSError, ValueError) as error:
        print_error(parser.prog, error)
        return 1
    return 0


@contextlib.contextmanager
def step(title: str) -> Iterator[None]:
    print(f"{as_text(title)} ...", file=sys.stderr, flush=True)
    start = time.perf_counter()
    yield
    print(f"  took {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)


def print_error(program: str, error: object) -> None:
    print(f"{program}: error: {_as_lines(error)}", file=sys.stderr)


def as_text(text: str) -> str:
    """`text` on one line, with nothing that a terminal would obey."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _as_lines(text: object) -> str:
    return "\n".join(map(as_text, str(text).split("\n")))
