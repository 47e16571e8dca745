"""`python -m benchmarks`: the recorded results, and the pages made from them."""

import shutil
import statistics
from dataclasses import replace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import calibrate, report
from benchmarks.harness import attention_race, family_race, recorded
from benchmarks.harness.layer_race import measure_layer
from benchmarks.ops import attention, family, layers, suites, workloads
from torch_kernels.benchmark import (
    BenchmarkEntry,
    BenchmarkReport,
    WrongResultError,
    load_benchmark_config,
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
    shutil.copy(report.ROOT / "README.md", tmp_path)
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
    for path, text in report.pages(results).items():
        assert "Decode shapes" in text
        assert path.read_text(encoding="utf-8") == text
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
    assert f"{suite.title} vs {suite.peer}: 4.00x" in (tree / "README.md").read_text("utf-8")
    assert f"| {suite.peer} | 4.00x |" in (tree / "docs/performance.md").read_text("utf-8")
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


TOY_LAYERS = {
    "gelu_mlp": [layers.gelu_mlp((24, 16, 64))],
    "swiglu_mlp": [layers.swiglu_mlp((24, 16, 64))],
    "qkv": [layers.qkv((24, 16, 16, 8, 8), backward=backward) for backward in (False, True)],
    "norm": [layers.norm("layer_norm", (24, 16), backward=False)],
    "norm_training": [layers.norm("add_rms_norm", (24, 16), backward=True)],
    "rope": [layers.rope((2, 5, 4, 2, 16))],
    "loss": [layers.loss((24, 16, 51))],
}


def use_toy_layer(group, monkeypatch, **changes):
    cases = [replace(case, compiler="aot_eager", **changes) for case in TOY_LAYERS[group]]
    monkeypatch.setitem(suites.SUITES, group, replace(suites.SUITES[group], layer_cases=cases))
    return cases


@pytest.mark.parametrize("group", TOY_LAYERS)
def test_a_layer_is_raced_against_every_peer_and_published(group, results, tree, monkeypatch):
    run = BenchmarkReport([], dict(results.environment))
    for case in use_toy_layer(group, monkeypatch):
        ours, *rivals = entries = measure_layer(group, case)
        times = {entry.variant: entry.latency_ms for entry in rivals}
        assert (times.pop("stream", None) is not None) == group.startswith(("norm", "rope"))
        assert len(times) == (3 if group == "loss" else 2)
        assert ours.baseline_ms == min(times.values())
        run.entries += entries
    if group == "swiglu_mlp":
        # Eager PyTorch keeps x and four hidden tensors.
        assert rivals[0].memory_mb == 2 * 24 * (16 + 4 * 64) / 1e6

    run.save_json(tree / "run.json")
    report.main(["--merge", str(tree / "run.json")])
    row = " | ".join(report.case_row(entries).values())
    assert f"| {row} |" in (tree / "docs/performance.md").read_text("utf-8")


def test_a_layer_with_a_wrong_gradient_is_refused(monkeypatch):
    def wrong(x, w_gate, w_up, w_down):
        return TOY_LAYERS["swiglu_mlp"][0].ours(x, w_gate, 2 * w_up - w_up.detach(), w_down)

    with pytest.raises(WrongResultError, match="output 3"):
        measure_layer("swiglu_mlp", *use_toy_layer("swiglu_mlp", monkeypatch, ours=wrong))


@pytest.mark.slow
def test_a_layer_that_fails_does_not_lose_the_others(tmp_path, monkeypatch, capsys):
    use_toy_layer("norm", monkeypatch, ours=torch.neg)
    use_toy_layer("rope", monkeypatch)
    monkeypatch.setattr(command, "_why_cannot_run", lambda group: None)
    assert command.main(["--groups", "norm", "rope", "--output", str(tmp_path / "run.json")]) == 1
    assert recorded.groups_of(BenchmarkReport.from_json(tmp_path / "run.json")) == ["rope"]
    printed = capsys.readouterr()
    assert "FAILED, so norm is left out" in printed.err
    assert all(word in printed.out for word in ("Ours", "Eager", "Inductor", "Of the stream"))


TOY_FAMILY = {
    "grouped": family.grouped((3, 160, 24, 16), backward=False),
    "grouped_training": family.grouped((3, 160, 24, 16), backward=True),
    "fp8": family.fp8((48, 32, 64)),
    "conv": family.conv((3, 8, 9, 16, 3, 2)),
    "batch_norm": family.batch_norm((4, 8, 5, 5), torch.channels_last),
    "batch_norm_contiguous": family.batch_norm((4, 8, 5, 5), torch.contiguous_format),
}


def toy_case(group, **changes):
    case = replace(TOY_FAMILY[group], round_ms=1, **changes)
    if group in ("conv", "fp8") and not torch.cuda.is_available():
        # PyTorch has these peers only for GPUs.
        stand_in = case.pytorch if group == "conv" else TOY_FAMILY[group].ours
        case = replace(case, pytorch=stand_in, peers=dict.fromkeys(case.peers, stand_in))
    return replace(case, compiler=case.compiler and "aot_eager")


def use_family_cases(group, monkeypatch, *cases):
    monkeypatch.setitem(suites.SUITES, group, replace(suites.SUITES[group], family_cases=cases))


@pytest.mark.parametrize("group", TOY_FAMILY)
def test_the_matrix_family_is_raced_against_every_peer(group, results, monkeypatch):
    use_family_cases(group, monkeypatch, case := toy_case(group))
    family_race.load_kernels(case)
    ours, *peers = entries = family_race.measure_case(group, case)
    assert len(peers) == (2 if case.compiler else 1)
    assert ours.baseline_ms == min(peer.latency_ms for peer in peers)

    merged = recorded.merge(results, BenchmarkReport(entries, results.environment))
    row = " | ".join(report.case_row(entries).values())
    assert f"| {row} |" in report.pages(merged)[report.ROOT / "docs/performance.md"]


def test_a_batch_norm_with_a_wrong_gradient_is_refused():
    def wrong(x, mean, variance, weight, bias):
        return TOY_FAMILY["batch_norm"].ours(x, mean, variance, weight, 2 * bias - bias.detach())

    with pytest.raises(WrongResultError, match="output 3"):
        family_race.measure_case("batch_norm", toy_case("batch_norm", ours=wrong))


def test_the_experts_are_uneven_and_aligned_for_the_peer():
    for groups, tokens, *_ in workloads.load_shapes()["grouped"]:
        ends = family.grouped((groups, tokens, 1, 1), backward=False).make_inputs("cpu")[2]
        sizes = ends.diff(prepend=ends.new_zeros(1))
        assert (len(sizes), sizes.sum()) == (groups, tokens)
        assert 0 < 2 * sizes.min() < sizes.max()
        assert not (sizes % 16).any()


@pytest.mark.slow
def test_a_case_that_fails_does_not_lose_the_others(results, tree, monkeypatch, capsys):
    broken = toy_case("fp8", label="broken", ours=torch.neg)
    use_family_cases("fp8", monkeypatch, broken, toy_case("fp8"))
    use_family_cases("grouped", monkeypatch, toy_case("grouped"))
    monkeypatch.setattr(command, "_why_cannot_run", lambda group: None)
    path = tree / "run.json"
    assert command.main(["--groups", "fp8", "grouped", "--output", str(path)]) == 1
    assert "FAILED, so fp8 lacks broken" in capsys.readouterr().err
    run = BenchmarkReport.from_json(path)
    assert [entry.module_name for entry in recorded.ours(run.entries)] == ["grouped", "fp8"]

    run.environment = results.environment
    run.save_json(path)
    with pytest.raises(SystemExit):
        report.main(["--merge", str(path)])
    report.main(["--merge", str(path), "--without", "fp8"])
    merged = BenchmarkReport.from_json(recorded.PATH)
    assert recorded.select(merged, "grouped") == recorded.select(run, "grouped")
    assert recorded.select(merged, "fp8") == recorded.select(results, "fp8")


TOY_ATTENTION = {
    "sdpa": attention.dense((2, 2, 24, 16), backward=False)[:1],
    "sdpa_training": attention.dense((2, 2, 24, 16), backward=True)[1:],
    "sdpa_padded": attention.padded((3, 2, 32, 16), backward=False)[:1],
    "sdpa_padded_training": attention.padded((3, 2, 32, 16), backward=True)[1:],
    "sdpa_decode": [attention.decode((2, 40, 4, 2, 16))],
    "sdpa_memory": attention.memory([(1, 2, 16, 16)]),
}


@pytest.fixture
def _toy_attention(monkeypatch):
    for group, cases in TOY_ATTENTION.items():
        suite = replace(suites.SUITES[group], attention_cases=cases)
        monkeypatch.setitem(suites.SUITES, group, suite)
    monkeypatch.setattr(command, "_why_cannot_run", lambda group: None)
    monkeypatch.setattr(command.gc, "collect", lambda: 0)
    brief = replace(load_benchmark_config(), rounds=3, round_ms=1)
    monkeypatch.setattr(attention_race, "load_benchmark_config", lambda: brief)
    if not torch.cuda.is_available():
        counters = {"requested_bytes.all.current": 5000, "requested_bytes.all.peak": 15000}
        monkeypatch.setattr(torch.cuda, "memory_stats", lambda: counters)
        monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)


@pytest.mark.usefixtures("_toy_attention")
def test_attention_is_raced_against_each_backend_and_published(results, tree):
    assert command.main(["--groups", *TOY_ATTENTION, "--output", str(tree / "run.json")]) == 0
    run = BenchmarkReport.from_json(tree / "run.json")
    run.environment["GPU"] = results.environment["GPU"]
    pages = report.pages(recorded.merge(results, run))
    page = pages[tree / "docs/performance.md"]
    assert "Padded attention, fwd vs the fastest SDPA backend" in pages[tree / "README.md"]
    assert "| Attention, fwd+bwd, deterministic |" in page

    for group in list(TOY_ATTENTION)[:-1]:
        entries = recorded.select(run, group)
        times = {entry.variant: entry.latency_ms for entry in entries}
        assert (times.pop("deterministic", None) is not None) == (group == "sdpa_training")
        assert (times.pop("stream", None) is not None) == (group == "sdpa_decode")
        del times["torch_kernels"]
        row = report.case_row(entries)
        assert entries[0].baseline_ms == min(times.values()) == times[row["Peer"].lower()]
        assert list(row.values()).count("refuses") == 3 - len(times)
        assert f"| {' | '.join(row.values())} |" in page
    if not torch.cuda.is_available():
        # The counters' 10000 bytes, less an output and three gradients of 1024 each.
        assert "| 1 x 2 x 16 x 16, causal, fwd+bwd | 0.006 | 0.006 |" in page
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory


@pytest.mark.usefixtures("_toy_attention")
def test_attention_that_ignores_the_mask_loses_only_its_group(tmp_path, monkeypatch, capsys):
    def unmasked(q, k, v, attn_mask=None, **options):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)

    monkeypatch.setattr(attention.torch_kernels, "attention", unmasked)
    path = tmp_path / "run.json"
    assert command.main(["--groups", "sdpa_padded", "sdpa", "--output", str(path)]) == 1
    assert recorded.groups_of(BenchmarkReport.from_json(path)) == ["sdpa"]
    assert "from float64, past the" in capsys.readouterr().err


@pytest.mark.usefixtures("_toy_attention")
def test_the_deterministic_result_is_checked_too(monkeypatch):
    def wrong_if_deterministic(q, *rest, **options):
        q = -q if torch.are_deterministic_algorithms_enabled() else q
        return torch.nn.functional.scaled_dot_product_attention(q, *rest, **options)

    monkeypatch.setattr(attention.torch_kernels, "attention", wrong_if_deterministic)
    with pytest.raises(WrongResultError):
        attention_race.measure_attention("sdpa_training", *TOY_ATTENTION["sdpa_training"])


@pytest.mark.usefixtures("_toy_attention")
def test_a_backend_that_breaks_is_not_taken_for_one_that_refuses(monkeypatch):
    def broken(*inputs, **options):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(attention, "_sdpa_on", broken)
    with pytest.raises(RuntimeError, match="out of memory"):
        attention_race.measure_attention("sdpa", *TOY_ATTENTION["sdpa"])


@pytest.mark.parametrize("backward", [False, True])
def test_attention_races_flash_attention_2(backward, device):
    _, causal = workloads.attention("attention", (2, 2, 256, 64), backward=backward)
    ours, _ = measure(causal, torch.float16, device, backends=["triton"] * (device == "cuda"))
    assert ours.test_name == "2 x 2 x 256 x 64, causal"
    assert ours.kernel.startswith("flash_attention") == (device == "cuda")


def test_the_calibration_finds_its_workloads():
    workload = next(calibrate._training_set())
    assert workload.flops == 2 * 16384 * 768 * 768
    assert calibrate.calls_per_graph(workload) == 21
