"""`python -m benchmarks.models`: its harness on tiny models, and the pages that it makes."""

import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.models import report
from benchmarks.models.check import worst_error
from benchmarks.models.results import Measurement, Results
from benchmarks.models.rows import EAGER, INDUCTOR, OURS, OURS_SM80, ROWS, TUNED

ENVIRONMENT = dict.fromkeys(report._SHOWN_ENVIRONMENT, "1")

# The workers are forked, so they inherit these. Inductor would take minutes.
FAULTY_RUN = """
import functools, os, sys, torch, torch_kernels
from benchmarks.models.__main__ import main

def optimize(model, fused_loss=False):
    if os.environ["TORCH_KERNELS_ARCH"] == "sm_80":
        raise KeyError("a made-up failure")
    if not fused_loss:
        os._exit(3)
    model.transformer.ln_f.bias.register_hook(lambda gradient: 1.1 * gradient)
    return model

torch_kernels.optimize = optimize
torch.compile = functools.partial(torch.compile, backend="eager")
sys.exit(main())
"""


@pytest.mark.slow
def test_a_run_reports_each_failure_and_keeps_the_other_results(tmp_path):
    output, profile = tmp_path / "run.json", tmp_path / "profile.txt"
    options = "--tiny --rounds 2 --rows gpt2 bert_fine_tuning --variants tuned ours ours_sm80"
    files = "--output", output, "--profile", profile
    command = sys.executable, "-c", FAULTY_RUN, *options.split(), *files
    run = subprocess.run(command, cwd=report.ROOT, capture_output=True, text=True, check=False)

    assert run.returncode == 1, run.stderr
    assert "FAILED: gpt2 ours_sm80: KeyError: 'a made-up failure'" in run.stderr
    assert "Traceback" in run.stdout
    assert "FAILED: bert_fine_tuning ours: its process ended with status 3" in run.stderr
    assert "but the gradient of transformer.ln_f.bias has" in run.stderr
    results = Results.load(output)
    assert results.shrunk
    assert {row: set(variants) for row, variants in results.rows.items()} == {
        "gpt2": {EAGER, TUNED},
        "bert_fine_tuning": {EAGER},
    }
    tuned = results.rows["gpt2"][TUNED]
    assert (tuned.compilations, tuned.graphs, len(tuned.turns_ms)) == (1, 1, 2)
    assert tuned.first_result_s > 0
    assert "aten::addmm" in profile.read_text().partition("gpt2 tuned: ")[2]


@pytest.mark.parametrize(
    ("values", "is_right"),
    [([1.0, 2.19], True), ([1.0, 2.21], False), ([1.0, np.nan], False), (None, False)],
)
def test_twice_eagers_error_is_allowed(values, is_right):
    sample = {} if values is None else {"x": np.array(values)}
    share, name = worst_error(sample, {"x": np.array([1.1, 2])}, {"x": np.array([1.0, 2])}, 1e-7)
    assert (share <= 1, name) == (is_right, "x")


def made_up(*rows):
    """A run in which we are 2, 3 and 4 times as fast as tuned Inductor, Inductor and eager."""
    times = {OURS: 1, TUNED: 2, INDUCTOR: 3, EAGER: 4, OURS_SM80: 6}
    measurements = {name: Measurement(t, t, t, 1, 1, 1, [t, t], 0.5) for name, t in times.items()}
    return Results(
        ENVIRONMENT, rows={row: {v: measurements[v] for v in ROWS[row].variants} for row in rows}
    )


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """The files that the generator rewrites, with a row recorded."""
    for name in ("README.md", "docs/performance.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"before\n{report._START}{report._END}\nafter\n")
    (tmp_path / report.RECORDED).parent.mkdir(parents=True)
    made_up("cpu").save(tmp_path / report.RECORDED)
    monkeypatch.setattr(report, "ROOT", tmp_path)
    return tmp_path


def test_the_docs_show_the_recorded_results():
    results = Results.load(report.ROOT / report.RECORDED)
    assert results.rows.keys() == ROWS.keys()
    for path, text in report.pages(results).items():
        assert path.read_text(encoding="utf-8") == text


def test_a_merge_adds_rows_to_the_pages(tree):
    other = {"work": "a|b", "peer": "ORT", "ours_ms": 2, "peer_ms": 5}
    (tree / report.OTHER_RUNTIMES).write_text(json.dumps([other]))
    made_up("gpt2", "llama").save(tree / "run.json")
    report.main(["--merge", str(tree / "run.json"), "--rows", "gpt2"])

    assert Results.load(tree / report.RECORDED) == made_up("gpt2", "cpu")
    gpt2, cpu = ROWS["gpt2"].title, ROWS["cpu"].title
    assert (tree / "README.md").read_text().splitlines()[4:] == [
        f"| {gpt2} | 1.00 | tuned Inductor | 2.00x | 4.00x | 0.50x |",
        r"| a\|b | 2.00 | ORT | 2.50x |  |  |",
        report._END,
        "after",
    ]
    page = (tree / "docs/performance.md").read_text()
    assert f"| {gpt2}, sm_80's choices | 6.00 | tuned Inductor | 0.33x | 0.67x |" in page
    assert f"| {cpu} | 1.00 | Inductor | 3.00x | 4.00x | 0.33x | 0.33x |" in page


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shrunk": True}, "its models were shrunk"),
        ({"rows": {}}, "it has no results"),
        ({"rows": {"llama": {}}}, "its row llama lacks eager, inductor, tuned, ours"),
        ({"rows": {"mamba": {}}}, "no row or variant 'mamba'"),
        ({"environment": ENVIRONMENT | {"GPU": "2"}}, "its GPU is 2, but the other rows' is 1"),
    ],
)
def test_a_merge_refuses_what_is_not_comparable(tree, capsys, change, message):
    dataclasses.replace(made_up("gpt2"), **change).save(tree / "run.json")
    with pytest.raises(SystemExit):
        report.main(["--merge", str(tree / "run.json")])
    assert message in capsys.readouterr().err
    assert Results.load(tree / report.RECORDED) == made_up("cpu")
