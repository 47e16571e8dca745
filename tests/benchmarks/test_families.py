"""The survey of model families: its results, its shares, and the table that publishes them."""

from pathlib import Path

import pytest
import torch

for _library in ("transformers", "timm", "diffusers"):
    pytest.importorskip(_library)

from benchmarks.families.speed import result_of  # noqa: E402
from benchmarks.families.survey import survey  # noqa: E402
from benchmarks.families.table import FAMILIES  # noqa: E402

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"


def published(name):
    """The share and the ops of a family's row."""
    section = PAGE.read_text().partition("### The survey")[2]
    (row,) = (line for line in section.splitlines() if line.startswith(f"| {name} |"))
    *_, share, ops = row.strip("| ").split(" | ")
    return float(share.removesuffix("%")) / 100, set(ops.replace("`", "").split(", "))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gets_the_published_share_and_ops(name):
    found, (share, ops) = survey(FAMILIES[name]), published(name)
    assert found.share >= share - 0.005
    assert set(found.ops) >= ops
    ours, stock = (result_of(each).float() for each in (found.ours, found.stock))
    assert ours.isfinite().all()
    if not found.is_random:
        assert (ours - stock).norm() <= 4 * torch.finfo(torch.bfloat16).eps * stock.norm()
