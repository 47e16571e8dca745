"""The command line: `python -m torch_kernels COMMAND`."""

import argparse
import importlib
import importlib.util
import sys
from collections.abc import Sequence

# Each command is the `main() -> int` of a module, imported only when it runs.
_COMMANDS = {
    "demo": ("_demo", "train a small model on our ops and compare it with PyTorch"),
    "info": ("_info", "print versions, the GPU and which kernels are available"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_kernels")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary)
    command = parser.parse_args(argv).command
    if command != "info" and importlib.util.find_spec("torch") is None:
        parser.error(f"{command} needs PyTorch. Install it with `pip install torch`.")
    status: int = importlib.import_module(f"torch_kernels.{_COMMANDS[command][0]}").main()
    return status


if __name__ == "__main__":
    sys.exit(main())
