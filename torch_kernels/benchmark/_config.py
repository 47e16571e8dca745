"""Settings: the package's defaults, overridden key by key by a user's file."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_kernels.benchmark._shapes import unmet_need
from torch_kernels.benchmark._yaml import read_yaml
from torch_kernels_common.files import StrPath

_DEFAULTS_PATH = Path(__file__).with_name("defaults.yaml")
_DTYPES = ("bfloat16", "float16", "float32")
_ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu", "quick_gelu", "squared_relu", "none")


@dataclass(frozen=True)
class BenchmarkConfig:
    """How a race is run. Each variant takes `rounds` turns of `round_ms`."""

    rounds: int
    round_ms: float
    seed: int


def load_benchmark_config(config_path: StrPath | None = None) -> BenchmarkConfig:
    """The `benchmark` section. Like the other loaders, it checks the whole file.

    Raises:
        ValueError: The file is malformed, too large, or has a wrong key or value. The message
            names the file, and the key or the line.
    """
    return load_settings(config_path)[0]


def load_module_defaults(config_path: StrPath | None = None) -> dict[str, dict[str, Any]]:
    """The `modules` section: each op's settings, by its name."""
    return load_settings(config_path)[1]


def get_module_config(module_name: str, config_path: StrPath | None = None) -> dict[str, Any]:
    """One op's settings."""
    modules = load_module_defaults(config_path)
    if module_name not in modules:
        raise ValueError(f"module_name is {module_name!r}, but must be one of {', '.join(modules)}")
    return modules[module_name]


def load_settings(
    config_path: StrPath | None,
) -> tuple[BenchmarkConfig, dict[str, dict[str, Any]]]:
    """Both sections from one reading, since a pipe allows no second."""
    settings: Any = read_yaml(_DEFAULTS_PATH)
    if config_path is not None:
        overrides = read_yaml(config_path)
        try:
            _override(settings, overrides, ())
        except ValueError as error:
            raise ValueError(f"{config_path}: {error}") from None
    return BenchmarkConfig(**settings["benchmark"]), settings["modules"]


def _override(section: dict[str, Any], overrides: object, where: tuple[str, ...]) -> None:
    if overrides is None:  # An empty file, or a section with every line commented out.
        return
    known = ", ".join(section)
    if not isinstance(overrides, dict):
        raise _wrong(".".join(where) or "the top level", overrides, f"a mapping of {known}")
    for key, value in overrides.items():
        path = (*where, str(key))
        if key not in section:
            raise ValueError(f"{'.'.join(path)} is not a setting; the keys there are {known}")
        if isinstance(section[key], dict):
            _override(section[key], value, path)
        else:
            section[key] = _checked(path, value, section[key])


def _checked(path: tuple[str, ...], value: Any, default: Any) -> Any:
    name, key = ".".join(path), path[-1]
    if not isinstance(default, list):
        is_valid, need = _SCALAR_RULES[key]
        if not is_valid(value):
            raise _wrong(name, value, need)
        return value

    if not (isinstance(value, list) and value):
        raise _wrong(name, value, f"a list such as {default}")
    for index, item in enumerate(value):
        if key == "backends" and item not in default:
            raise _wrong(f"{name}[{index}]", item, f"one of {', '.join(default)}")
        if key != "backends" and (shape_need := unmet_need(path[-2], item)):
            raise _wrong(f"{name}[{index}]", item, f"a list of {shape_need}")
    # Copied, or an alias would make two settings share one list.
    return [list(item) if isinstance(item, list) else item for item in value]


def _wrong(name: str, value: object, need: str) -> ValueError:
    found = "empty" if value is None else reprlib.repr(value)
    return ValueError(f"{name} is {found}, but must be {need}")


_Rule = tuple[Callable[[Any], bool], str]


def _one_of(choices: tuple[str, ...]) -> _Rule:
    return lambda value: value in choices, f"one of {', '.join(choices)}"


def _integer(low: int, high: int) -> _Rule:
    return lambda value: type(value) is int and low <= value <= high, (
        f"an integer from {low} to {high}"
    )


_FLAG: _Rule = lambda value: type(value) is bool, "true or false"

_SCALAR_RULES: dict[str, _Rule] = {
    "rounds": _integer(1, 10_000),
    "round_ms": (
        lambda value: type(value) in (int, float) and 0 < value <= 60_000,
        "a number above 0 and up to 60000",
    ),
    "seed": _integer(0, 2**63 - 1),
    "dtype": _one_of(_DTYPES),
    "cpu_dtype": _one_of(_DTYPES),
    "activation": _one_of(_ACTIVATIONS),
    "causal": _FLAG,
    "backward": _FLAG,
}
