"""The recorded results, the page made from them, and the harness."""

import json

import pytest
import torch

from benchmarks import measure, report, workloads


def test_the_docs_show_the_recorded_results():
    for path, text in report.pages(report.load(report.RESULTS_PATH)).items():
        assert "| Decode shapes | cuBLAS |" in text
        assert path.read_text(encoding="utf-8") == text


def test_every_workload_is_recorded_on_our_kernels():
    rows = [row for row in report.load(report.RESULTS_PATH)["rows"] if row["group"] != "host"]
    assert [(row["group"], row["label"], row["dtype"]) for row in rows] == [
        (workload.group, workload.label, dtype)
        for workload in workloads.all_workloads()
        for dtype in ("bfloat16", "float16")
    ]
    assert all(row["kernel"].startswith(("gemm_sm90", "activation")) for row in rows)


def test_results_survive_saving(tmp_path):
    results = report.load(report.RESULTS_PATH)
    report.save(results, tmp_path / "copy.json")
    assert report.load(tmp_path / "copy.json") == results
    assert [path.name for path in tmp_path.iterdir()] == ["copy.json"]


def test_an_unknown_format_is_refused(tmp_path):
    path = tmp_path / "newer.json"
    path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match=r"newer\.json has format version 99"):
        report.load(path)


def test_the_readme_example_runs():
    readme = (report.RESULTS_PATH.parents[2] / "README.md").read_text(encoding="utf-8")
    names = {}
    exec(readme.split("```python\n")[1].split("```")[0], names)
    assert names["scores"].shape == (512, 512)
    assert names["up"].weight.grad.isfinite().all()


@pytest.mark.gpu
def test_a_wrong_result_is_not_reported():
    def wrong_in_one_place(x, weight):
        out = torch.ops.Kernels.linear(x, weight)
        out[1, 1] += 100
        return out

    right = workloads.forward("forward", (1000, 256, 256))
    wrong = workloads.Workload(**vars(right) | {"ours": wrong_in_one_place})
    assert measure.measure(right, torch.bfloat16)["ours_us"] > 0
    with pytest.raises(AssertionError, match="1000 x 256 x 256: the errors"):
        measure.measure(wrong, torch.bfloat16)
