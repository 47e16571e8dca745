"""Reports: their files, their tables and their plots."""

import json
import math
import os
import re
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from torch_kernels import benchmark
from torch_kernels.benchmark import (
    BenchmarkEntry,
    BenchmarkReport,
    Roofline,
    TimingResult,
    _plots,
    format_environment_info,
    generate_comparison_table,
    plot_roofline,
    plot_speedups,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
seeded = settings(max_examples=80, derandomize=True, deadline=None, database=None)


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_version_2_is_what_is_written(tmp_path):
    path = FIXTURES / "report_v2.json"
    report = BenchmarkReport.from_json(path)
    assert report.rooflines["float32"].ridge > 0
    report.save_json(tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_text() == path.read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["copy.json"]


amounts = st.floats(min_value=0) | st.just(math.nan)
entries = st.builds(
    BenchmarkEntry, st.text(), st.just("NaN"), st.text(), amounts, st.none() | amounts
)


@seeded
@given(st.lists(entries, max_size=3))
def test_any_report_is_valid_json_and_survives_saving(tmp_path_factory, entries):
    path, report = tmp_path_factory.getbasetemp() / "any.json", BenchmarkReport(entries, {})
    report.save_json(path)
    assert strict_json(path.read_text()) == report.to_dict()
    assert repr(BenchmarkReport.from_json(path)) == repr(report)


def test_an_entry_is_stamped_and_takes_numpy_numbers():
    report = BenchmarkReport()
    report.add_entry(BenchmarkEntry("m", "t", "h", np.float32(1.5), np.int64(2)))
    (saved,) = strict_json(report.to_json(indent=None))["entries"]
    assert (saved["latency_ms"], saved["throughput"], saved["memory_mb"]) == (1.5, 2, None)
    assert (
        abs(datetime.fromisoformat(saved["timestamp"]).timestamp() - datetime.now().timestamp())
        < 60
    )
    assert report.environment == format_environment_info()
    with pytest.raises(TypeError, match="entry is a dict"):
        report.add_entry(saved)


def version_2(**changes):
    entry = {"module_name": "m", "test_name": "t", "hardware": "h", "latency_ms": 1} | changes
    return {"format_version": 2, "environment": {}, "entries": [entry]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not valid JSON"),
        ('{"format_version": 2, "entr', "is not valid JSON"),
        pytest.param("[" * 100_000, "is not valid JSON", id="deep"),
        ([], "the report is [], but must be an object"),
        ({}, "format_version is missing"),
        ({"format_version": 99}, "format_version is 99, but this torch_kernels reads up to 2"),
        ({"format_version": 2}, "entries is missing"),
        ({"format_version": 1}, "is 1, so this is not a benchmark report"),
        (version_2(latency_ms="fast"), "entries[0]: latency_ms is 'fast', but must be a number"),
        (version_2(latency_ms=-1), "latency_ms is -1, but must not be negative"),
        (version_2(hardware=None), "hardware is None, but must be text"),
        (version_2(colour="red"), "'colour'"),
        (version_2() | {"entries": [3]}, "entries[0] is 3"),
        (version_2() | {"rooflines": {"float32": {}}}, "rooflines.float32"),
    ],
)
def test_a_malformed_report_names_the_file_and_the_fault(tmp_path, content, message):
    path = tmp_path / "bad.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(ValueError, match=rf"bad\.json.*{re.escape(message)}"):
        BenchmarkReport.from_json(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_is_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "report.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(OSError, match=r"cannot write .*report\.json: No space left"):
        BenchmarkReport().save_json(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def rendered_cells(table):
    """Each cell's text as GitHub would show it. Fails if any became markup."""
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(table)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert all(part.type == "text" for cell in cells for part in cell)
    return ["".join(part.content for part in cell) for cell in cells]


@seeded
@given(st.text("|\\`*_[]()<>&~$!#:;/ \r\nab1é"))
@example("<img src=x> &amp; `a|b` \\| __c__ [d](e) $f$")
def test_text_stays_text_in_tables(text):
    shown = re.sub("[\r\n]+", " ", text).strip()
    report = BenchmarkReport([BenchmarkEntry(text, text, text, 1)], {})
    assert rendered_cells(report.to_markdown_table())[4:] == [shown, shown, shown, "1"]
    assert rendered_cells(generate_comparison_table({text: 1}, text))[3:] == [shown, "1", "1.00x"]


def test_the_table_has_the_columns_that_are_filled():
    entries = [BenchmarkEntry("a", "b", "c", 0.012345), BenchmarkEntry("d", "e", "f", 2, 12345.6)]
    assert BenchmarkReport(entries, {}).to_markdown_table() == (
        "| Module | Test | Hardware | Latency (ms) | Throughput |\n"
        "| --- | --- | --- | --- | --- |\n"
        "| a | b | c | 0.01235 |  |\n"
        "| d | e | f | 2 | 12346 |\n"
    )


def test_the_comparison_takes_every_kind_of_result():
    results = {
        "pytorch_eager": 4,
        "by_median": TimingResult.from_samples([1, 1, 100]),
        "by_mean": TimingResult(2, 0, 2, 2, 1),
        "entry": BenchmarkEntry("m", "t", "h", 8),
        "instant": 0,
    }
    assert generate_comparison_table(results).splitlines()[2:] == [
        "| pytorch_eager | 4 | 1.00x |",
        "| by_median | 1 | 4.00x |",
        "| by_mean | 2 | 2.00x |",
        "| entry | 8 | 0.50x |",
        "| instant | 0 | n/a |",
    ]
    with pytest.raises(ValueError, match=r"baseline_key is 'other'.*by_mean"):
        generate_comparison_table(results, "other")


def test_the_share_is_of_the_lower_ceiling():
    roofline = Roofline(flops_per_second=1e6, bytes_per_second=1e3)
    compute, memory = (
        BenchmarkEntry("m", "t", "h", 1000, flops=500_000, bytes_moved=size) for size in (100, 800)
    )
    assert (roofline.share(compute), roofline.is_memory_bound(compute)) == (0.5, False)
    assert (roofline.share(memory), roofline.is_memory_bound(memory)) == (0.8, True)


def test_text_stays_text_in_plots(tmp_path):
    text, shown = "_$\\nonsense{$ <b>\n&", "_$\\nonsense{$ <b> &"
    work = [
        BenchmarkEntry(text, "t", text, time, variant=text, dtype="d", flops=flops, bytes_moved=99)
        for time, flops in [(1, 999), (1, 0), (math.nan, 1), (0, 1)]
    ]
    with matplotlib.rc_context({"text.usetex": True}):
        plot_roofline(BenchmarkReport(work, {}, {"d": Roofline(1e7, 1e6)}), tmp_path / "roof.svg")
        plot_speedups({text: [0.5, 8]}, tmp_path / "bars.svg", text)
    roof, bars = (
        list(ElementTree.parse(tmp_path / n).getroot().itertext()) for n in ("roof.svg", "bars.svg")
    )
    assert {shown, f"{shown} t", f"{shown}, d", "TFLOP/s", "GB/s"} <= set(roof)
    assert not any("mathdefault" in label for label in roof)
    assert bars.count(shown) == 2
    assert "2.00x" in bars


def test_many_cases_spill_into_further_panels():
    work = [BenchmarkEntry("m", str(i // 2), "h", 1, dtype="d", bytes_moved=1) for i in range(30)]
    panels = _plots._split_into_panels(BenchmarkReport(work, {}, {"d": Roofline(1, 1)}))
    assert panels == [work[:24], work[24:]]


def test_nothing_to_draw_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="the report has no entry"):
        plot_roofline(BenchmarkReport(), tmp_path / "plot.png")
    with pytest.raises(ValueError, match="needs positive numbers"):
        plot_speedups({"a": [math.nan]}, tmp_path / "plot.png")
    assert not list(tmp_path.iterdir())


def test_the_environment_is_all_text():
    info = format_environment_info()
    assert info["torch"] == torch.__version__
    assert all(type(value) is str and value for value in info.values())


def test_every_exported_name_exists():
    assert all(getattr(benchmark, name).__name__ == name for name in benchmark.__all__)


@pytest.mark.slow
def test_reports_settings_and_references_need_no_torch():
    code = """if True:
        import sys
        sys.modules.update(torch=None, yaml=None, tqdm=None, matplotlib=None)
        from torch_kernels import benchmark, reference
        print(reference.gelu_erf(0), benchmark.BenchmarkReport().environment["torch"])
        del sys.modules["yaml"]
        print(benchmark.load_benchmark_config().rounds)
        print(benchmark.benchmark_function(int).iterations)
        benchmark.race
    """
    result = subprocess.run(
        [sys.executable, "-c", code],
        cwd=FIXTURES.parents[1],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.stdout == "0.0 not installed\n9\n100\n", result.stderr
    assert "benchmark.race needs torch, which is not installed" in result.stderr
