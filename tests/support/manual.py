"""The code blocks of the README and the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.toolchain import ROOT, cublaslt_environment

PAGES = [
    str(path.relative_to(ROOT)) for x in ("*.md", "docs/*.md") for path in sorted(ROOT.glob(x))
]


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [block for tag, block in fenced if tag == language]


def shell_block(page, *, mentioning):
    (block,) = (block for block in blocks(page, "sh") if mentioning in block)
    return block


def run_shell(script, folder, **variables):
    """In `folder`, as if it were the checkout, with this Python and the package under test."""
    (folder / "examples").symlink_to(ROOT / "examples")
    environment = cublaslt_environment()
    for name, first in ("PATH", Path(sys.executable).parent), ("PYTHONPATH", ROOT):
        environment[name] = os.pathsep.join(filter(None, [str(first), environment.get(name)]))
    return subprocess.run(
        ["bash", "-e", "-c", script],
        cwd=folder,
        env=environment | variables,
        capture_output=True,
        text=True,
        check=False,
    )
