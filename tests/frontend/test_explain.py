"""`explain`, and `python -m torch_kernels optimize`."""

import contextlib
import copy
import functools
import json
import math
import random
import re
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import torch_kernels
from torch_kernels import explain
from torch_kernels.__main__ import main
from torch_kernels.frontend.explain._gpu import measure
from torch_kernels.frontend.explain._report import Change, Difference, Report
from torch_kernels.frontend.explain._values import largest_difference, numbers_in
from torch_kernels.frontend.optimize._optimize import optimize_with
from torch_kernels.rewrite._backend import Backend
from torch_kernels.rewrite._finding import Finding
from torch_kernels.rewrite._target import Target

WIDTH = 64
LAYER = {"hidden_size": WIDTH, "intermediate_size": 128, "num_attention_heads": 2}
TEXT = LAYER | {"num_hidden_layers": 1, "vocab_size": 96, "max_position_embeddings": 32}
VISION = LAYER | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}


def mlp(*extra, dtype=torch.bfloat16):
    layers = nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH), *extra
    return nn.Sequential(*layers).to(dtype)


def rows(dtype=torch.bfloat16):
    return torch.randn(8, WIDTH, dtype=dtype)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)).bfloat16().eval()


class Float32Head(nn.Linear):
    def forward(self, x):
        return super().forward(x.float())


def test_on_the_cpu_it_shows_what_a_hopper_gpu_would_get():
    report = explain(mlp().append(Float32Head(WIDTH, 2)), rows())
    assert (report.replaced, report.left, report.graphs) == ({"mlp": 1}, {"linear": 1}, 1)
    assert report.difference.value == 0
    assert (report.gpu, report.time_ms, report.peak_memory_bytes) == (None, None, None)
    assert re.search(r"\nmlp +1  gelu\n", str(report))
    assert re.search(r"\nlinear +1  .+ \(in 3\)\n", str(report))
    assert "a Hopper GPU would get. No speed-up is expected here." in repr(report)


def test_it_follows_autocast():
    model, x = mlp(dtype=torch.float32), rows(torch.float32)
    assert re.search(r"\nlinear +2  it runs in float32.+ \(first in 0\)", str(explain(model, x)))
    with torch.autocast("cpu", torch.bfloat16):
        assert explain(model, x).replaced == {"mlp": 1}


def test_the_difference_is_that_of_the_optimised_call(monkeypatch):
    def wrong_backend(self, module, inputs):
        self.graphs.append([])
        return lambda *args: [out + 0.5 for out in module(*args)]

    monkeypatch.setattr(Backend, "__call__", wrong_backend)
    difference = explain(mlp(dtype=torch.float64), rows(torch.float64)).difference
    assert (difference.value, difference.output) == (pytest.approx(0.5), "output")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(nn.Dropout(), nn.BatchNorm1d(WIDTH))
        self.embedding = nn.Embedding(4, WIDTH, max_norm=0.1, dtype=torch.bfloat16)
        self.total, self.calls, self.history = torch.zeros(()), 0, []

    def forward(self, x, cache):
        out = self.layers(x.mul_(2)) + self.embedding(torch.tensor([1]))
        self.total += 1
        self.layers[0].bias.data.add_(1)
        self.calls += 1
        self.history.append(self.calls)
        cache.seen.append(out)
        return {"out": out * self.total, "cache": cache}


def test_a_training_model_its_inputs_and_the_generators_stay_as_they_were():
    model, x, cache = Stateful(), rows().requires_grad_() * 1, SimpleNamespace(seen=[])
    model.register_forward_pre_hook(lambda *_: random.random() * np.random.rand() and None)
    model.layers(x).sum().backward()
    pending = model.layers(x.detach()).square().sum()

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.layers.parameters())]
        values = model.calls, model.history, cache.seen, [list(vars(m)) for m in model.modules()]
        generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        tensors += model.total, x.detach(), torch.get_rng_state()
        return copy.deepcopy((tensors, (values, generators)))

    tensors, values = state()
    report = explain(model, x, cache=cache)
    assert (report.replaced, report.difference.value) == ({"linear": 1, "gelu": 1}, 0)
    assert_close(state()[0], tensors, rtol=0, atol=0)
    assert state()[1] == values
    pending.backward()


def test_a_call_that_fails_leaves_the_model_as_it_was():
    model = Stateful()
    with pytest.raises(AttributeError, match="seen"):
        explain(model, rows(), None)
    assert (model.calls, model.total.item(), "forward" in vars(model)) == (0, 0, False)


def test_an_optimised_model_is_compared_with_the_stock_one_and_stays_optimised():
    model, backend = llama().train(), Backend(Target.HOPPER, "eager")
    forward = optimize_with(model, backend, fused_loss=True).forward
    tokens = torch.randint(96, (2, 5))
    report = explain(model, tokens, labels=tokens, use_cache=False)
    assert report.replaced["linear_cross_entropy"] == report.replaced["gated_mlp"] == 1
    assert math.isfinite(report.difference.value)
    assert (model.forward, backend.graphs) == (forward, [])


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(), mlp(nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def encode(self, x):
        return self.encoder(x).float().numpy(force=True)


@pytest.mark.parametrize("is_optimised", [False, True])
def test_a_bound_method(is_optimised):
    model = torch_kernels.optimize(Coder()) if is_optimised else Coder()
    before = [dict(vars(module)) for module in model.modules()]
    report = explain(model.encode, rows())
    assert (report.model, report.replaced) == ("Coder.encode", {"mlp": 1})
    assert report.difference[:2] == (0, "output")
    report = explain(model.forward, rows())
    assert (report.replaced["mlp"], report.graphs) == (2, 1)
    assert [vars(module) for module in model.modules()] == before


def test_without_inputs_it_reports_the_calls_so_far():
    model = Coder()
    with pytest.raises(TypeError, match="Coder is not optimised, so it needs inputs"):
        explain(model)
    optimize_with(model, Backend(Target.HOPPER, "eager"))
    assert str(explain(model)) == "Coder has had no call since it was optimised."
    model(rows()), model(rows()), model(rows()[:3]), model.encode(rows())
    with torch.compiler.set_stance("force_eager"):
        model(rows())
    with model.encoder.register_forward_hook(lambda *_: None):
        model(rows())
    history = explain(model)
    assert history.calls == {"Coder": (4, 1), "Sequential": (1, 0)}
    assert (history.compiled_calls, history.eager_calls, history.graphs) == (5, 1, 4)
    assert history.replaced["mlp"] == 7
    assert str(history).split("\n")[:11] == [
        "Coder so far, in 4 graphs",
        "",
        "Called      Count  How",
        "Coder           5  4 compiled, 1 eager",
        "Sequential      1  1 compiled, 0 eager",
        "",
        "Compiled    Count  Cause",
        "Coder           1  the first call",
        "Coder           1  tensor 'args[0]' size mismatch at index 0. expected 8, actual 3",
        "Sequential      1  the first call",
        "Coder           1  a new hook",
    ]


def test_the_record_is_bounded(monkeypatch):
    monkeypatch.setattr("torch_kernels.frontend.optimize._record._GRAPHS_KEPT", 2)
    backend = Backend(Target.HOPPER, "eager")
    model = optimize_with(mlp(), backend, dynamic=False)
    for length in range(2, 6):
        model(rows()[:length])
    history = explain(model)
    assert (history.graphs, len(history.compilations), len(backend.graphs)) == (4, 2, 2)


@torch.no_grad()
def test_a_cache_is_compared_and_not_extended():
    model, tokens = llama(), torch.randint(96, (2, 5))
    output = model(tokens)
    assert any(name.endswith("'].layers[0].keys") for name in numbers_in(output))
    report = explain(model, tokens[:, :1], past_key_values=output.past_key_values)
    assert report.replaced["attention"] == 1
    assert math.isfinite(report.difference.value)
    assert output.past_key_values.get_seq_length() == 5


@pytest.mark.parametrize(
    ("stock", "ours", "expected"),
    [
        ([1, math.nan, math.inf], [1.5, math.nan, math.inf], 0.5),
        ([1, 2], [1, math.nan], math.inf),
        ([math.nan, 2], [1, 2], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([1, 2], [1], math.inf),
        ([True], [False], 1),
        ([1j], [3j], 2),
    ],
)
def test_the_largest_difference(stock, ours, expected):
    def nested(values):
        holder = SimpleNamespace(values=(torch.tensor(values), None, "text"))
        holder.itself = holder
        return numbers_in({"empty": torch.ones(0), "count": 3, "holder": holder})

    difference = largest_difference(nested(stock), nested(ours))
    assert (difference.value, difference.output) == (expected, "output['holder'].values[0]")


def test_outputs_that_are_missing():
    assert largest_difference(numbers_in([1.0]), numbers_in([None])).value == math.inf
    report = Report("Model", (), 0, largest_difference(numbers_in(None), numbers_in(None)))
    assert "no graph was captured" in str(report)
    assert "no numbers to compare" in str(report)


def test_the_table_keeps_odd_names_as_text():
    findings = (
        *[Finding("linear", "a", "bias", None)] * 12,
        Finding("attention", "", "", "it has dropout"),
        Finding("attention", "x\n\x1b[2J|{0}%s\u202eü", "", "it has dropout"),
    )
    measured = Difference(0.25, "output", 8.0), "H100", Change(3.0, 2.0), Change(2**21, 2**20)
    assert str(Report("Net", findings, 2, *measured)).split("\n") == [
        "Net on H100, in 2 graphs",
        "",
        "Replaced  Count  With",
        "linear       12  bias",
        "",
        "Left       Count  Why",
        r"attention      2  it has dropout (first in x\n\x1b[2J|{0}%s\u202eü)",
        "",
        "Largest difference: 0.25, in output, which reaches 8",
        "Forward time: 3.00 ms -> 2.00 ms (1.50x)",
        "Peak memory beside the weights and inputs: 2.0 MiB -> 1.0 MiB",
    ]


def test_every_timed_call_gets_inputs_of_its_own():
    lengths = []

    def call(cache):
        cache.append(None)
        lengths.append(len(cache))

    variant = functools.partial(contextlib.nullcontext, call)
    time_ms, _ = measure(variant, variant, [], gpus=[])
    assert set(lengths) == {1}
    assert min(time_ms) > 0


@pytest.mark.parametrize(
    ("model", "x", "error", "message"),
    [
        (F.gelu, None, TypeError, "must be an nn.Module"),
        (nn.LazyLinear(4), None, ValueError, "lazy parameters"),
        (nn.GELU(), torch.ones(1, device="meta"), ValueError, "meta device"),
        (nn.GELU(), threading.Lock(), TypeError, "inputs must be copied"),
    ],
)
def test_bad_arguments(model, x, error, message):
    with pytest.raises(error, match=f"explain: .*{message}"):
        explain(model, x)


@pytest.mark.slow
def test_attentions_dropout_does_not_count_as_a_difference(device):
    model = nn.TransformerEncoderLayer(128, 2, 256, dropout=0.5).to(device, torch.bfloat16)
    report = torch_kernels.explain(model, torch.randn(8, 4, 128, device=device).bfloat16())
    assert report.difference.value < report.difference.magnitude / 16


@pytest.mark.hopper
@pytest.mark.slow
def test_on_a_gpu_it_adds_time_and_memory():
    layers = nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256), nn.Dropout()
    model = nn.Sequential(*layers).to("cuda", torch.bfloat16)
    x = torch.randn(4096, 256, device="cuda", dtype=torch.bfloat16)
    state = torch.cuda.get_rng_state()
    report = torch_kernels.explain(model, x)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert (report.replaced, report.gpu) == ({"mlp": 1}, torch.cuda.get_device_name())
    # With other units dropped, it would be as large as the outputs.
    assert report.difference.value < report.difference.magnitude / 16
    assert min(report.time_ms) > 0
    assert min(report.peak_memory_bytes) >= 4096 * 1024 * 2  # The hidden layer.
    assert "No speed-up" not in str(report)


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    """Runs it on the CPU, for the model in `tmp_path`."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*options):
        capsys.readouterr()
        return main(["optimize", str(tmp_path), *options]), *capsys.readouterr()

    return run


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes", "options", "inputs"),
    [
        ("BertForMaskedLM", TEXT, "", "bfloat16, with input_ids [1, 32], attention_mask [1, 32]\n"),
        ("ViTModel", VISION, "--dtype float16 --batch 2", " float16, with pixel_values [2, 3, 16"),
        (
            "T5ForConditionalGeneration",
            {"d_model": WIDTH, "d_ff": 128, "num_layers": 1, "num_heads": 1, "vocab_size": 96},
            "--length 7",
            "attention_mask [1, 7], decoder_input_ids [1, 7]\n",
        ),
    ],
    ids=["text", "vision", "encoder-decoder"],
)
def test_the_command(command, tmp_path, name, sizes, options, inputs):
    architecture = getattr(transformers, name)
    architecture(architecture.config_class(**sizes)).save_pretrained(tmp_path)
    # Left in force, this would send transformers for a kernel's code.
    edit_config(tmp_path, attn_implementation="no such kernel")
    status, out, _ = command(*options.split())
    assert status == 0
    assert inputs in out
    assert f"{name} on the CPU" in out
    assert re.search(r"\nmlp +\d", out)
    assert "No speed-up is expected here" in out


def test_the_command_with_fp8(command, tmp_path):
    llama().save_pretrained(tmp_path)
    status, out, _ = command("--precision", "fp8")
    assert status == 0
    assert "inference in bfloat16 and fp8" in out
    assert re.search(r"\nscaled_gemm +\d", out)


def test_the_command_never_runs_a_models_own_code(command, tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, _, error = command()
    assert (status, marker.exists()) == (2, False)
    assert "needs code of its own" in error


def test_the_command_names_the_cause(command, tmp_path, monkeypatch):
    def assert_refused(cause, *options):
        status, out, error = command(*options)
        assert (status, out) == (2, "")
        assert cause in error

    assert_refused("not a folder with a config.json")
    model = llama()
    model.config.save_pretrained(tmp_path)
    assert_refused("model.safetensors")
    model.save_pretrained(tmp_path)
    assert_refused("--length is 33, but the model takes at most 32 tokens", "--length", "33")
    monkeypatch.setattr(type(model), "main_input_name", "input_values")
    assert_refused("takes input_values")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused("pip install transformers")
    with pytest.raises(SystemExit, match="2"):
        command("--batch", "0")
