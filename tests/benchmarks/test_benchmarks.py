"""`python -m benchmarks`: the recorded results, and the pages made from them."""

import shutil
import statistics
from dataclasses import replace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import calibrate, model_shapes, report
from benchmarks.harness import race, recorded
from benchmarks.ops import attention, family, layers, suites, workloads
from torch_kernels.benchmark import (
    BenchmarkEntry,
    BenchmarkReport,
    WrongResultError,
    measure,
)

KERNELS = {
    "gelu": "activation",
    "norm": "norm forward",
    "norm_training": "norm backward",
    "rope": "rope vectorised",
    "loss": "scale_and_round",
    "batch_norm": "batch_norm backward channels_last vectorised",
    "batch_norm_contiguous": "batch_norm backward",
    "triton_gemm": "gemm_triton",
    "cutile_gemm": "gemm_cutile",
    "attention": "flash_attention",
    "attention_training": "flash_attention",
    **{group: "attention_sm90" for group in suites.SUITES if group.startswith("sdpa")},
}


@pytest.fixture
def results():
    return BenchmarkReport.from_json(recorded.PATH)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A copy of the files that the generator rewrites."""
    shutil.copytree(report.ROOT / "docs", tmp_path / "docs")
    shutil.copy(recorded.PATH, tmp_path)
    monkeypatch.setattr(report, "ROOT", tmp_path)
    monkeypatch.setattr(recorded, "PATH", tmp_path / recorded.PATH.name)
    return tmp_path


def run_of(group, environment):
    """A made-up run in which we are 4 times as fast as the peer."""
    entries = [
        BenchmarkEntry(group, case.label, "", 1, dtype=dtype, baseline_ms=4)
        for case in suites.SUITES[group].cases(group)
        for dtype in suites.DTYPES
    ]
    return BenchmarkReport(entries, environment)


def test_the_docs_show_the_recorded_results(results):
    assert "| Decode shapes |" in report.page(results)
    assert (report.ROOT / report.PAGE).read_text(encoding="utf-8") == report.page(results)
    chart = (report.ROOT / report.CHART).read_text(encoding="utf-8")
    for row, ratios in report.headlines(results).items():
        assert f">{row}</text>" in chart
        assert f">{statistics.geometric_mean(ratios):.2f}x</text>" in chart
    assert len(chart) < 150_000


def test_the_recorded_groups_are_whole_and_ran_on_our_kernels(results):
    recorded.check_whole(results)
    assert set(recorded.groups_of(results)) == set(suites.SUITES)
    for entry in recorded.ours(results.entries):
        assert entry.kernel.startswith(KERNELS.get(entry.module_name, "gemm_sm90"))


@pytest.mark.parametrize("group", ["decode", "attention_training"])
def test_a_partial_run_is_merged_and_published(group, results, tree):
    run = run_of(group, {"GPU": results.environment["GPU"], "torch": "9.9"})
    run.save_json(tree / "run.json")
    for _ in range(2):
        report.main(["--merge", str(tree / "run.json")])

    merged, suite = BenchmarkReport.from_json(recorded.PATH), suites.SUITES[group]
    for name in suites.SUITES:
        assert recorded.select(merged, name) == recorded.select(
            run if name == group else results, name
        )
    assert merged.environment["torch"] == f"{results.environment['torch']} and 9.9"
    row = f"| {suite.peer} | {len(suite.labels(group))} | 4.00x |"
    assert row in (tree / report.PAGE).read_text("utf-8")
    assert ">4.00x</text>" in (tree / report.CHART).read_text("utf-8")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda run: run.environment.update(GPU="A100"), "the run's GPU is A100"),
        (lambda run: run.entries.pop(), "the cases of odd are not its suite's"),
        (lambda run: run.entries.clear(), "the run has no results"),
        (lambda run: run.add_entry(BenchmarkEntry("gemm", "", "", 1)), "'gemm' is not a group"),
    ],
)
def test_a_run_that_does_not_belong_is_refused(spoil, message, results, tree, capsys):
    run = run_of("odd", dict(results.environment))
    spoil(run)
    run.save_json(tree / "run.json")
    with pytest.raises(SystemExit):
        report.main(["--merge", str(tree / "run.json")])
    assert f"run.json: {message}" in capsys.readouterr().err
    assert BenchmarkReport.from_json(recorded.PATH) == results


def test_a_run_saves_its_right_groups_and_fails_for_a_wrong_one(tmp_path, monkeypatch, capsys):
    def small(group):
        return [workloads.odd(group, (9, 13, 21))]

    def wrong(group):
        return [replace(*small(group), ours=lambda x, weight: x @ -weight.T)]

    monkeypatch.setitem(suites.SUITES, "odd", replace(suites.SUITES["odd"], cases=small))
    monkeypatch.setitem(suites.SUITES, "decode", replace(suites.SUITES["decode"], cases=wrong))
    # So that the command runs on the CPU where there is no GPU.
    monkeypatch.setattr(command, "_why_cannot_run", lambda group: None)
    assert command.main(["--groups", "decode", "odd", "--output", str(tmp_path / "run.json")]) == 1
    saved = BenchmarkReport.from_json(tmp_path / "run.json").entries
    assert [(e.module_name, e.dtype) for e in saved] == [("odd", "bfloat16"), ("odd", "float16")]
    assert "FAILED, so decode is left out" in capsys.readouterr().err


TOYS = {
    "gelu_mlp": layers.gelu_mlp((24, 16, 64)),
    "swiglu_mlp": layers.swiglu_mlp((24, 16, 64)),
    "qkv": layers.qkv((24, 16, 16, 8, 8), backward=True),
    "norm": layers.norm("layer_norm", (24, 16), backward=False),
    "norm_training": layers.norm("add_rms_norm", (24, 16), backward=True),
    "rope": layers.rope((2, 5, 4, 2, 16)),
    "loss": layers.loss((24, 16, 51)),
    "sdpa": attention.dense((2, 2, 24, 16), backward=False)[0],
    "sdpa_training": attention.dense((2, 2, 24, 16), backward=True)[1],
    "sdpa_padded": attention.padded((3, 2, 32, 16), backward=False)[0],
    "sdpa_padded_training": attention.padded((3, 2, 32, 16), backward=True)[1],
    "sdpa_decode": attention.decode((2, 40, 4, 2, 16)),
    "grouped": family.grouped((3, 160, 24, 16), backward=False),
    "grouped_training": family.grouped((3, 160, 24, 16), backward=True),
    "fp8": family.fp8((48, 32, 64)),
    "conv": family.conv((3, 8, 9, 16, 3, 2)),
    "batch_norm": family.batch_norm((4, 8, 5, 5), torch.channels_last),
    "batch_norm_contiguous": family.batch_norm((4, 8, 5, 5), torch.contiguous_format),
}


def toy_case(group, **changes):
    case = replace(TOYS[group], round_ms=1, compiler="aot_eager", **changes)
    if group in ("conv", "fp8") and not torch.cuda.is_available():
        # PyTorch has these peers only for GPUs.
        stand_in = case.pytorch if group == "conv" else TOYS[group].ours
        case = replace(case, pytorch=stand_in, peers=dict.fromkeys(case.peers, stand_in))
    return case


def use_cases(group, monkeypatch, *cases):
    monkeypatch.setitem(suites.SUITES, group, replace(suites.SUITES[group], races=cases))


@pytest.mark.parametrize("group", TOYS)
def test_a_case_is_raced_against_every_peer_and_published(group, results, monkeypatch):
    use_cases(group, monkeypatch, case := toy_case(group))
    ours, *others = entries = race.measure_case(group, case)
    times = {entry.variant: entry.latency_ms for entry in others}
    assert (times.pop("stream", None) is not None) == group.startswith(("norm", "rope", "sdpa_de"))
    assert (times.pop("deterministic", None) is not None) == (group == "sdpa_training")
    # Only a backend of SDPA may refuse.
    assert times.keys() == {*case.peers, *case.compiled} or group.startswith("sdpa")
    assert ours.baseline_ms == min(times.values())
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory

    merged = recorded.merge(results, BenchmarkReport(entries, results.environment))
    assert f"| `{group}` | {suites.SUITES[group].peer} | 1 | {ours.speedup:.2f}x |" in report.page(
        merged
    )
    assert " | ".join(report.case_row(entries).values()) in report.details(merged, group)


def test_every_recorded_case_can_be_shown(capsys):
    report.main(["--show", "decode"])
    assert capsys.readouterr().out.count("| gemm_sm90 ") == 2 * 6


def test_saved_memory_leaves_out_the_weights():
    _, eager, _ = race.measure_case("swiglu_mlp", toy_case("swiglu_mlp"))
    # It keeps x and four hidden tensors.
    assert eager.memory_mb == 2 * 24 * (16 + 4 * 64) / 1e6


def test_attentions_memory_is_measured_in_each_mode(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the race takes the GPU where there is one")
    entries = race.measure_case("sdpa_memory", attention.memory([(1, 2, 256, 64)])[-1])
    assert [entry.variant for entry in entries] == ["torch_kernels", "deterministic"]
    assert all(0 < e.memory_mb < 1 if device == "cuda" else e.memory_mb is None for e in entries)


def _wrong_weight_gradient(x, w_gate, w_up, w_down):
    return TOYS["swiglu_mlp"].ours(x, w_gate, 2 * w_up - w_up.detach(), w_down)


def _wrong_bias_gradient(x, mean, variance, weight, bias):
    return TOYS["batch_norm"].ours(x, mean, variance, weight, 2 * bias - bias.detach())


def _wrong_if_deterministic(q, k, v):
    return TOYS["sdpa_training"].ours(
        -q if torch.are_deterministic_algorithms_enabled() else q, k, v
    )


@pytest.mark.parametrize(
    ("group", "wrong", "where"),
    [
        ("swiglu_mlp", _wrong_weight_gradient, "output 3"),
        ("batch_norm", _wrong_bias_gradient, "output 3"),
        ("sdpa_padded", lambda q, k, v, mask: TOYS["sdpa_padded"].ours(q, k, v), "the output"),
        ("sdpa_training", _wrong_if_deterministic, "output 0"),
    ],
)
def test_a_wrong_result_is_refused(group, wrong, where):
    with pytest.raises(WrongResultError, match=where):
        race.measure_case(group, toy_case(group, ours=wrong))


def test_a_peer_that_breaks_is_not_taken_for_one_that_refuses():
    def broken(*inputs):
        raise RuntimeError("out of memory")

    with pytest.raises(RuntimeError, match="out of memory"):
        race.measure_case("sdpa", toy_case("sdpa", peers={"cudnn": broken}))


def test_the_experts_are_uneven_and_aligned_for_the_peer():
    for groups, tokens, *_ in workloads.load_shapes()["grouped"]:
        ends = family.grouped((groups, tokens, 1, 1), backward=False).make_inputs("cpu")[2]
        sizes = ends.diff(prepend=ends.new_zeros(1))
        assert (len(sizes), sizes.sum()) == (groups, tokens)
        assert 0 < 2 * sizes.min() < sizes.max()
        assert not (sizes % 16).any()


@pytest.mark.slow
def test_a_case_that_fails_does_not_lose_the_others(results, tree, monkeypatch, capsys):
    use_cases("fp8", monkeypatch, toy_case("fp8", label="broken", ours=torch.neg), toy_case("fp8"))
    groups = ["rope", "sdpa_padded", "grouped_training"]
    for group in groups:
        use_cases(group, monkeypatch, toy_case(group))
    monkeypatch.setattr(command, "_why_cannot_run", lambda group: None)
    path = tree / "run.json"
    assert command.main(["--groups", "fp8", *groups, "--output", str(path)]) == 1
    assert "FAILED, so fp8 lacks broken" in capsys.readouterr().err
    run = BenchmarkReport.from_json(path)
    assert [entry.module_name for entry in recorded.ours(run.entries)] == [*groups, "fp8"]

    run.environment = results.environment
    run.save_json(path)
    with pytest.raises(SystemExit):
        report.main(["--merge", str(path)])
    report.main(["--merge", str(path), "--without", "fp8"])
    merged = BenchmarkReport.from_json(recorded.PATH)
    assert recorded.select(merged, "rope") == recorded.select(run, "rope")
    assert recorded.select(merged, "fp8") == recorded.select(results, "fp8")


@pytest.mark.parametrize("backward", [False, True])
def test_attention_races_flash_attention_2(backward, device):
    _, causal = workloads.attention("attention", (2, 2, 256, 64), backward=backward)
    ours, _ = measure(causal, torch.float16, device, backends=["triton"] * (device == "cuda"))
    assert ours.test_name == "2 x 2 x 256 x 64, causal"
    assert ours.kernel.startswith("flash_attention") == (device == "cuda")


def test_the_calibration_finds_its_workloads():
    shapes = {shape for shape, layouts in calibrate._training_set() if not any(layouts)}
    assert len(shapes) == model_shapes.CALIBRATION_COUNT
    assert not shapes & set(model_shapes.draw(200, 2))
