"""The private names of torch exist, and only one module knows where."""

import re

import pytest

from tests.support.toolchain import ROOT
from torch_kernels import _torch_compat

PRIVATE = re.compile(r"(?<![\w.\"`])torch(\.\w+)*(\._[a-zA-Z]| import .*\b_[a-zA-Z])")


@pytest.mark.parametrize("name", _torch_compat._PLACES)
def test_this_torch_has_the_name(name):
    assert getattr(_torch_compat, name) is not None


@pytest.mark.parametrize("package", ["torch_kernels", "ort_bridge", "tvm_bridge"])
def test_no_other_module_uses_one(package):
    sources = (x for x in (ROOT / package).rglob("*.py") if x.name != "_torch_compat.py")
    lines = (line for source in sources for line in source.read_text().splitlines())
    assert [line for line in lines if PRIVATE.search(line) and "torch.ops." not in line] == []
