"""The Python blocks of the README and the docs run as they are written."""

import ast
import contextlib
import io
import re
import runpy

import pytest

from docs import op_table
from tests.support.downloads import require_download
from tests.support.manual import PAGES, blocks
from tests.support.manual_scenes import PRELUDE, SCENES
from tests.support.ranks import Ranks
from tests.support.toolchain import ROOT


def _chains():
    """Each run of scenes that continue one another, as its page and its first and last index."""
    for page, scenes in SCENES.items():
        starts = [index for index, scene in enumerate(scenes) if not scene.continues]
        for start, end in zip(starts, [*starts[1:], len(scenes)], strict=True):
            marks = [mark for scene in scenes[start:end] for mark in scene.marks]
            yield pytest.param(page, slice(start, end), marks=marks, id=f"{page}-{start + 1}")


def _keeping_last_value(block):
    lines, final = block.splitlines(keepends=True), ast.parse(block).body[-1]
    if isinstance(final, ast.Expr):
        lines.insert(final.lineno - 1, "last = ")
    return "".join(lines)


def _run(mesh, script):
    # From a file, where `tvm_bridge.kernel` finds the source.
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(script, {"mesh": mesh, "printed": output.getvalue})


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(lambda: tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


def test_every_block_has_a_scene():
    counts = {page: count for page in PAGES if (count := len(blocks(page, "python")))}
    assert counts == {page: len(scenes) for page, scenes in SCENES.items()}


@pytest.mark.parametrize(("page", "chain"), list(_chains()))
def test_a_block_runs(page, chain, ranks, tmp_path, monkeypatch):
    scenes, script = SCENES[page][chain], tmp_path / "manual.py"
    for repository in filter(None, (scene.download for scene in scenes)):
        require_download(repository)
    steps = zip(scenes, map(_keeping_last_value, blocks(page, "python")[chain]), strict=True)
    script.write_text(
        PRELUDE + "".join(f"{x.given}\n{block}assert {x.then}\n" for x, block in steps), "utf-8"
    )
    if scenes[0].on_ranks:
        ranks.run(_run, str(script))
    else:
        monkeypatch.chdir(tmp_path)
        _run(None, str(script))


def test_the_page_of_the_op_table_is_current():
    assert op_table.PAGE.read_text("utf-8") == op_table.page(), "run python -m docs.op_table"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    text = re.sub(
        r"^```.*?^```", "", (ROOT / page).read_text("utf-8"), flags=re.DOTALL | re.MULTILINE
    )
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in anchors, link
