"""Every configuration of the Hopper GEMM, and operands to check one with."""

import itertools

import pytest
import torch

from tests.support import c_api
from tests.support.accuracy import assert_accurate, to_float64
from torch_kernels import _tuning

_CANDIDATES = [each.config for each in _tuning.candidates(128, 4096, 4096)]
TILES = sorted({each.split()[0] for each in _CANDIDATES if "transposed" not in each})


PERSISTENT_SETTINGS = [
    "",
    "cluster=2x1 swizzle=2 prefetch=3 realign_b=1",
    "cluster=1x2 swizzle=3 splits=3 realign_a=1",
    "cluster=2x2 splits=2 remainders=2",
]


SKINNY_SETTINGS = ["", "splits=3 prefetch=3", "splits=8"]


CONFIGS = [
    f"{tile} {settings}".strip()
    for tile in TILES
    for settings in (SKINNY_SETTINGS if tile.startswith("skinny") else PERSISTENT_SETTINGS)
]


# Only a plain product of K-major operands has these.
FITTED_CONFIGS = [
    f"{tile} {settings} {trim=}" + " transposed=1" * is_transposed
    for tile, is_transposed in sorted({(x.split()[0], "transposed" in x) for x in _CANDIDATES})
    for settings, trim in zip(PERSISTENT_SETTINGS, (16, 48, 0, 32), strict=True)
    if not tile.startswith("skinny") and (trim or is_transposed)
]


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def operand(rows, columns, transposed, dtype=torch.bfloat16):
    matrix = (
        random(columns, rows, dtype=dtype).T if transposed else random(rows, columns, dtype=dtype)
    )
    return matrix / 4


def check(config, name, pytorch, *args):
    """Runs through the C API, whose outputs and scratch memory lie among sentinels."""
    with _tuning.forced("gemm", config):
        outputs = c_api.run(name, *args)
    assert config.split()[0] in c_api.last_kernel()
    assert_accurate(outputs, pytorch(*args), pytorch(*map(to_float64, args)))


def configs(*tiles):
    choices = [f"{tile} {settings}".strip() for tile in tiles for settings in PERSISTENT_SETTINGS]
    return pytest.mark.parametrize("config", choices)


LAYOUTS = list(itertools.product([False, True], repeat=2))
