"""Every operator that TVM imports, held to PyTorch on its OpInfo samples.

A run takes a seeded subset of them. `TORCH_KERNELS_ALL_SAMPLES=1` takes all, in more dtypes.
"""

import os

import pytest
import torch

from tests.support.opinfo_samples import OPINFOS, Together, choose, sampled_cases, special_cases
from tests.support.opinfo_table import DECOMPOSED, PRIMITIVE
from tests.support.tvm_models import TARGETS
from torch_kernels.ops.loss.ctc import log_sums
from torch_kernels.rewrite.padding._own_counts import prefix
from tvm_bridge.importing._convert import trace
from tvm_bridge.importing.decompositions import decompose
from tvm_bridge.importing.primitives import PRIMITIVES

pytestmark = pytest.mark.slow

aten = torch.ops.aten

ALL_SAMPLES = os.environ.get("TORCH_KERNELS_ALL_SAMPLES") == "1"
OPS_IN_A_TEST, CASES_IN_A_MODEL = 8, 40
# OpInfo has none of these. Their tests are in test_tvm_import_faults.py and test_tvm_padding.py.
WITHOUT_OPINFO = {aten._assert_async, aten._assert_scalar.default, aten.silu_backward, prefix}
WITHOUT_OPINFO |= {log_sums}  # The samples of `ctc_loss` reach it.


def parts(table, *dtypes):
    for dtype in dtypes:
        for group, listed in table.items():
            names = [name for name in listed if dtype in OPINFOS[name].supported_dtypes("cpu")]
            for first in range(0, len(names), OPS_IN_A_TEST):
                label = f"{group}-{names[first]}-{str(dtype).removeprefix('torch.')}"
                yield pytest.param(names[first : first + OPS_IN_A_TEST], dtype, id=label)


def cases_of(name, dtype, samples, specials):
    cases = sampled_cases(name, dtype)
    special = special_cases(name, dtype, cases)
    return cases + special if ALL_SAMPLES else choose(cases, samples) + special[:specials]


def assert_right(cases, device):
    for first in range(0, len(cases), CASES_IN_A_MODEL):
        model = Together(cases[first : first + CASES_IN_A_MODEL])
        model.assert_right(model.compile(TARGETS[device]), device)


@pytest.mark.parametrize(("names", "dtype"), list(parts(PRIMITIVE, torch.float32)))
def test_primitives(names, dtype, device):
    samples = 2 if device == "cpu" else 4
    assert_right([case for name in names for case in cases_of(name, dtype, samples, 3)], device)


@pytest.mark.parametrize(("names", "dtype"), list(parts(DECOMPOSED, torch.float32)))
def test_decomposed_operators(names, dtype, device):
    samples = 1 if device == "cpu" else 2
    assert_right([case for name in names for case in cases_of(name, dtype, samples, 1)], device)


OTHER_DTYPES = [torch.int64, torch.bfloat16]
OTHER_DTYPES += [torch.bool, torch.uint8, torch.float16, torch.float64] * ALL_SAMPLES


@pytest.mark.parametrize(("names", "dtype"), list(parts(PRIMITIVE, *OTHER_DTYPES)))
def test_primitives_in_other_dtypes(names, dtype, device):
    cases = [cases_of(name, dtype, 1, 1) for name in names]
    assert_right([case for each in cases for case in (each if ALL_SAMPLES else each[-1:])], device)


def test_the_samples_reach_every_primitive():
    reached = set()
    for names in PRIMITIVE.values():
        cases = []
        for name in names:
            is_float = torch.float32 in OPINFOS[name].supported_dtypes("cpu")
            cases += choose(sampled_cases(name, torch.float32 if is_float else torch.int64), 2)
        model = Together(cases)
        for node in decompose(trace(model, model.inputs, None, optimize=False)).graph.nodes:
            reached |= {node.target, getattr(node.target, "overloadpacket", None)}
    assert PRIMITIVES.keys() - reached == WITHOUT_OPINFO
