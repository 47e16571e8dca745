"""`run_auto_scheduler`. Most tests search for real, and make up the times."""

import contextlib
import functools
import itertools
import json
import math
import time
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
import tvm

import tvm_bridge
from benchmarks import tvm_tuning
from examples import tvm_tune
from tests.support import toolchain
from tvm_bridge import run_auto_scheduler
from tvm_bridge.importing import lower, resolve_target, schedule_by_default
from tvm_bridge.runtime._targets import EXACT_CUDA_MATH
from tvm_bridge.schedules import create_matmul_module
from tvm_bridge.tuning import _measure, _process, _tuner
from tvm_bridge.tuning._process import TrialError, Worker
from tvm_bridge.tuning._tasks import extract_tasks, fingerprint

HOPPER = {"kind": "cuda", "arch": "sm_90"}
SHAPE = (8, 32)


def dense(*widths):
    torch.manual_seed(0)
    pairs = itertools.pairwise((SHAPE[1], *widths))
    return torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in pairs)).eval()


@functools.cache
def imported(*widths):
    return tvm_bridge.convert_to_relax(dense(*widths), SHAPE, optimize=False)


def relax_product():
    """Without the importer, whose changes would change the function's hash."""
    a, b = (tvm.relax.Var(name, tvm.relax.TensorType((64, 64), "float32")) for name in "ab")
    builder = tvm.relax.BlockBuilder()
    with builder.function("main", [a, b]):
        builder.emit_func_output(builder.emit(tvm.relax.op.matmul(a, b)))
    return builder.get()


def scheduled_functions(mod):
    return [func for func in mod.functions.values() if func.attrs.get("tirx.is_scheduled")]


def assert_same_outputs(compiled, model, x):
    with torch.no_grad():
        torch.testing.assert_close(compiled(x).cpu(), model(x.cpu()), rtol=1e-4, atol=1e-5)


class FakeMeasurer:
    """Takes `default(mod)` seconds for a default schedule, and `trial(n)` for the nth other."""

    backlog = 0

    def __init__(self):
        self.default, self.trial = lambda mod: 1.0, lambda n: 0.9**n
        self.defaults, self.trials = [], []

    def submit(self, modules, untuned):
        return [self._measure(mod) for mod in modules]

    def _measure(self, mod):
        is_default = bool(scheduled_functions(mod))
        (self.defaults if is_default else self.trials).append(mod)
        future = Future()
        try:
            seconds = self.default(mod) if is_default else self.trial(len(self.trials))
        except TrialError as error:
            future.set_exception(error)
        else:
            if seconds is not None:
                future.set_result(seconds)
        return future

    def close(self):
        self.is_closed = True


@pytest.fixture
def fake(monkeypatch):
    measurer = FakeMeasurer()
    monkeypatch.setattr(_tuner, "Measurer", lambda *arguments: measurer)
    return measurer


@pytest.fixture
def log(tmp_path):
    return tmp_path / "new" / "folder" / "log.json"


@pytest.fixture
def tune(log):
    def run(num_trials, widths=(48,), target="llvm", **options):
        return run_auto_scheduler(*imported(*widths), target, num_trials, log, **options)

    return run


def logged_trials(log):
    return [line for line in map(json.loads, log.read_text().splitlines()) if line.get("trace")]


def fail(*arguments):
    raise TrialError("ptxas is out of registers")


def test_the_fastest_trial_is_applied(fake, tune, log, capsys):
    fake.trial = lambda n: 0.25 if n == 3 else 0.5
    tuned = tune(6)
    (func,) = scheduled_functions(tuned)
    tvm.ir.assert_structural_equal(func.body, fake.trials[2]["main"].body, map_free_vars=True)
    assert len(fake.trials) == len(logged_trials(log)) == 6
    assert_same_outputs(tvm_bridge.compile(tuned, target="llvm"), dense(48), torch.randn(SHAPE))
    out, err = capsys.readouterr()
    assert not out
    assert "6/6" in err
    assert "1000 ms -> 250 ms" in err


def test_a_lowered_module_is_not_changed(fake, log):
    lowered = lower(*imported(48), "llvm")
    assert scheduled_functions(run_auto_scheduler(lowered, None, "llvm", 2, log))
    assert not scheduled_functions(lowered)


def test_a_faster_default_schedule_is_kept(fake, tune):
    fake.trial = lambda n: 1.01
    assert not scheduled_functions(tune(4))


def test_trials_go_to_the_function_that_takes_the_time(fake, tune):
    def is_heavy(mod):
        return int(mod["main"].params[-1].ty.shape[-1]) == 64

    fake.default, fake.trial = lambda mod: 100.0 if is_heavy(mod) else 1.0, lambda n: 200.0
    tune(12, widths=(48, 64, 16))
    assert len(fake.defaults) == 3
    assert [is_heavy(mod) for mod in fake.trials] == [True] * 12


def test_equal_layers_are_one_task():
    (task,) = extract_tasks(lower(*imported(32, 32, 32), "llvm"))
    assert task.calls == 3


def test_early_stopping_counts_from_the_last_gain_across_runs(fake, tune, log):
    fake.trial = lambda n: 0.5 if n == 3 else 2.0
    for _ in range(2):
        tune(12, early_stopping=4)
        assert len(logged_trials(log)) == 3 + 4


def test_time_limit_abandons_trials_that_hang(fake, tune, log, capsys):
    imported(48)
    fake.trial = lambda n: 0.5 if n == 1 else None
    start = time.monotonic()
    assert scheduled_functions(tune(4, time_limit=4))
    assert 4 <= time.monotonic() - start < 15
    assert fake.is_closed
    assert "reached time_limit" in capsys.readouterr().err


def test_an_interrupted_run_resumes_without_repeating_a_trial(fake, tune, log):
    def interrupt(n):
        if n > 16:
            raise KeyboardInterrupt
        return 0.5 if n > 1 else fail()

    fake.trial = interrupt
    with pytest.raises(KeyboardInterrupt):
        tune(20)
    assert fake.is_closed
    before = log.read_text()
    done = [trial["program"] for trial in logged_trials(log)]
    fake.trial, fake.trials = lambda n: 0.75, []
    tuned = tune(20)
    assert log.read_text().startswith(before)
    assert 0 < len(fake.trials) == 20 - len(done) < 20
    assert len({*done, *map(fingerprint, fake.trials)}) == 20
    assert len(fake.defaults) == 1
    assert scheduled_functions(tuned)


def test_a_finished_log_gives_the_same_module_without_a_device(fake, tune, monkeypatch):
    tuned = tune(4)
    monkeypatch.setattr(_tuner, "Measurer", fail)
    tvm.ir.assert_structural_equal(tune(4), tuned)


def test_a_line_cut_short_loses_only_itself(fake, tune, log):
    tune(4)
    log.write_bytes(log.read_bytes()[:-40])
    for _ in range(2):
        with pytest.warns(UserWarning, match="skipped damaged line 6"):
            tune(5)
        assert len(fake.trials) == 4 + 2


@pytest.mark.parametrize("content", ["", '{"format": "tvm_br'])
def test_a_log_cut_before_its_first_line_ended_starts_afresh(fake, tune, log, content):
    log.parent.mkdir(parents=True)
    log.write_text(content)
    tune(1)
    assert len(logged_trials(log)) == 1


@pytest.mark.parametrize("other", [{"widths": (16,)}, {"target": {"kind": "llvm"}}], ids=str)
def test_trials_of_another_model_or_target_are_kept_but_not_used(fake, tune, log, capsys, other):
    tune(2, **other)
    before = log.read_text()
    fake.trial = lambda n: 2.0
    assert not scheduled_functions(tune(2))
    assert len(fake.trials) == 4
    assert log.read_text().startswith(before)
    assert "3 lines are for another model, target or TVM" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"my notes\n", "is not a tuning log"),
        (b'{"i": [], "r": []}\n', "is not a tuning log"),
        (b"\xff\xfe\x00", "is not a tuning log"),
        (b'{"format": "tvm_bridge.tuning", "format_version": 2}\n', "has format_version 2"),
    ],
)
def test_other_files_are_refused_and_left_alone(fake, tune, log, content, message):
    log.parent.mkdir(parents=True)
    log.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tune(1)
    assert log.read_bytes() == content


def test_version_1_of_the_log_still_gives_its_schedule(log, monkeypatch):
    stored = Path(__file__).parents[1] / "fixtures" / "tvm_tuning_v1.json"
    log.parent.mkdir(parents=True)
    recorded_by = json.loads(stored.read_text().splitlines()[1])["tvm"]
    log.write_text(stored.read_text().replace(recorded_by, tvm.__version__))
    monkeypatch.setattr(_tuner, "Measurer", fail)
    with pytest.warns(UserWarning, match="did not check its trials' results"):
        assert scheduled_functions(run_auto_scheduler(relax_product(), None, HOPPER, 1, log))


def test_no_valid_trial_is_an_error_that_does_not_spoil_the_log(fake, tune):
    fake.trial = fail
    with pytest.raises(RuntimeError, match=r"(?s)no trial was valid, of 3.*out of registers"):
        tune(3)
    fake.trial = lambda n: 0.5
    assert scheduled_functions(tune(3))


def test_a_run_with_only_failures_gives_up(fake, tune, monkeypatch):
    monkeypatch.setattr(_tuner, "_HOPELESS_TRIALS", 4)
    fake.trial = fail
    with pytest.raises(RuntimeError, match="gave up"):
        tune(1000)
    assert len(fake.trials) <= 16


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_trials": 0}, ValueError, "num_trials is 0"),
        ({"num_trials": 1.5}, TypeError, "num_trials is 1.5"),
        ({"early_stopping": 0}, ValueError, "early_stopping is 0"),
        ({"time_limit": 0}, ValueError, "time_limit is 0"),
        ({"time_limit": float("nan")}, ValueError, "time_limit is nan"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(tune, log, options, error, message):
    with pytest.raises(error, match=message):
        tune(**{"num_trials": 1} | options)
    assert not log.parent.exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_tuning_for_a_missing_gpu_is_an_error(tune):
    with pytest.raises(RuntimeError, match="tuning for cuda needs such a device"):
        tune(1, target=HOPPER)


@pytest.mark.slow
def test_the_search_for_hopper_gives_cuda_that_compiles(fake, log, tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3, padding=1), torch.nn.ReLU()).eval()
    mod, params = tvm_bridge.convert_to_relax(model, (1, 8, 14, 14))
    (func,) = scheduled_functions(run_auto_scheduler(mod, params, HOPPER, 4, log))
    built = tvm.tirx.build(func.with_attr("global_symbol", "main"), resolve_target(HOPPER))
    source = tmp_path / "kernel.cu"
    source.write_text(built.imports[0].inspect_source())
    assert "__shared__" in source.read_text()
    nvcc = toolchain.cuda_toolkit().nvcc
    toolchain.run(nvcc, "-arch=sm_90", "-cubin", source, "-o", tmp_path / "kernel.cubin")


def test_the_search_for_hopper_leaves_out_large_thread_tiles(fake, log):
    run_auto_scheduler(relax_product(), None, HOPPER, 8, log)
    for trial in logged_trials(log):
        _, decisions = trial["trace"]
        tiles = [tile for _, tile in decisions if isinstance(tile, list) and len(tile) == 5]
        assert len(tiles) == 2
        assert math.prod(tile[1] * tile[3] * tile[4] for tile in tiles) <= 64


@pytest.mark.slow
def test_a_worker_has_no_torch_and_outlives_errors_overruns_and_crashes(tmp_path):
    def build(target, timeout=60):
        mod = tvm.ir.save_json(create_matmul_module(4, 4, 4))
        worker.call("build", mod, json.dumps(target), str(tmp_path / "a.so"), timeout=timeout)

    with contextlib.closing(Worker()) as worker:
        with pytest.raises(TrialError, match="no_such_kind"):
            build({"kind": "no_such_kind"})
        assert "libtorch" not in Path(f"/proc/{worker._process.pid}/maps").read_text()
        with pytest.raises(TrialError, match="took more than 0 s"):
            build({"kind": "llvm"}, timeout=0)
        worker._process.kill()
        with pytest.raises(TrialError, match=r"died .* status -9"):
            build({"kind": "llvm"})
        build({"kind": "llvm"})
    assert (tmp_path / "a.so").exists()
    assert worker._process.returncode is not None


@pytest.mark.slow
def test_a_trial_that_differs_from_the_default_schedule_fails(device, monkeypatch):
    def scheduled(function):
        x = tvm.te.placeholder([64], "float32")
        y = tvm.te.compute([64], lambda i: function(x[i], i))
        mod = tvm.IRModule({"main": tvm.te.create_prim_func([x, y])})
        return schedule_by_default(mod, target)

    monkeypatch.setattr(_measure, "core_count", lambda: 1)
    target = resolve_target({"cpu": "llvm", "cuda": "cuda"}[device])
    untuned = scheduled(lambda x, i: x * 3)
    trials = [
        scheduled(lambda x, i: x + x + x),
        scheduled(lambda x, i: tvm.tirx.if_then_else(i == 63, x * 3.1, x * 3)),
    ]
    with contextlib.closing(_measure.Measurer(target, 1)) as measurer:
        right, wrong = measurer.submit(trials, [untuned] * 2)
        assert right.result() > 0
        with pytest.raises(TrialError, match="differs from the default schedule's"):
            wrong.result()


def test_workers_compile_without_fast_math():
    assert _process._environment().items() >= EXACT_CUDA_MATH.items()


@pytest.mark.slow
def test_the_real_builder_reports_its_own_error(tune, log, monkeypatch, tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text("#!/bin/sh\necho 'the linker is broken'\nexit 1\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(_measure, "core_count", lambda: 1)
    with pytest.raises(RuntimeError, match=r"(?s)no trial was valid.*the linker is broken"):
        tune(1)
    assert "the linker is broken" in log.read_text()
    assert "/" not in log.read_text()


@pytest.mark.slow
def test_the_example_tunes_saves_and_checks_a_library(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tvm_bridge, "load_pytorch_model", lambda *_, **__: (dense(48), SHAPE))
    target, library = {"cpu": "llvm", "cuda": "cuda"}[device], tmp_path / "dense.so"
    options = [f"--target={target}", "--all-layers", "--trials=4", f"--output={library}"]
    assert tvm_tune.main(options) == 0
    assert f"Saved {library}" in capsys.readouterr().out
    trials = logged_trials(tmp_path / "dense.log.json")
    assert [trial["error"] for trial in trials] == [None] * 4
    assert all(0 < trial["seconds"] < 0.1 for trial in trials)
    assert_same_outputs(tvm_bridge.load(library), dense(48), torch.randn(SHAPE, device=device))


def test_the_benchmark_refuses_a_wrong_output():
    x = torch.randn(SHAPE)
    with pytest.raises(RuntimeError, match="Tuned differs from PyTorch"):
        tvm_tuning.time_variants({"Untuned": torch.relu, "Tuned": torch.abs}, x, x.relu())
