"""Stock language models, exported with their cache."""

import functools
import json
import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

import ort_bridge
import torch_kernels
from ort_bridge.__main__ import main
from tests.support.decoders import VOCABULARY, make_decoder, prompts
from tests.support.downloads import require_download
from tests.support.served_decoders import (
    as_arrays,
    assert_greedy,
    assert_serves_any_call,
    assert_steps_from_an_empty_cache,
    decoder_for,
    graph_launches,
)
from tests.support.toolchain import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:This model is exported in")]

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HALF, BRAIN = torch.float16, torch.bfloat16


def served(path, device="cpu", **options):
    session, *encoder = (
        ort_bridge.create_session(each, device, **options)
        for each in (path, path.with_stem(f"{path.stem}_encoder"))
        if each.exists()
    )
    return functools.partial(ort_bridge.generate, session, encoder=next(iter(encoder), None))


def node_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, path = make_decoder("llama"), tmp_path_factory.mktemp("llama") / "model.onnx"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This model is exported in float32")
        ort_bridge.export(model, path=path)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return model, session, functools.partial(ort_bridge.generate, session)


def test_stock_onnx_runtime_serves_a_prompt_and_its_steps(llama):
    model, session, generate = llama
    names = [each.name for each in session.get_outputs()]
    assert_steps_from_an_empty_cache(
        lambda x: dict(zip(names, session.run(None, x), strict=True)), model
    )
    assert_serves_any_call(generate, model)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("gemma2", HALF), ("gpt2", HALF), ("qwen3_moe", BRAIN), ("t5", HALF), ("whisper", HALF)],
)
def test_a_family_generates_its_tokens_and_exports_in_silence(family, dtype, tmp_path, capfd):
    model, path = decoder_for(family, dtype), tmp_path / "model.onnx"
    capfd.readouterr()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ort_bridge.export(model, path=path)
        generate = served(path)
    assert capfd.readouterr() == ("", "")
    onnx.checker.check_model(path, full_check=True)
    assert node_types(path).count("CachedAttention") == 2
    assert "GatherND" not in node_types(path)
    assert_greedy(generate, model)


def test_a_verified_export_of_the_last_logits_alone(tmp_path):
    model, path = make_decoder("llama", num_hidden_layers=1), tmp_path / "model.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ort_bridge.export(model, {"logits_to_keep": 1}, path, dtype=HALF, verify=True)
    assert ort_bridge.create_session(path, "cpu").get_outputs()[0].shape[1:] == [1, VOCABULARY]
    assert_greedy(served(path), model.half())


def test_quantised_weights_stay_small(tmp_path):
    model = make_decoder("llama", dtype=HALF, hidden_size=256, intermediate_size=512)
    size, path = sum(each.nbytes for each in model.parameters()), tmp_path / "model.onnx"
    ort_bridge.export(torch_kernels.quantize_weights(model, "int4", progress=False), path=path)
    assert sum(len(each.raw_data) for each in onnx.load(path).graph.initializer) < size / 3
    assert node_types(path).count("DecodeLinear") == 2 * 4 + 1
    assert_greedy(served(path), model)


@pytest.mark.parametrize("dtype", [torch.float32, BRAIN])
def test_experts_export_without_a_cache_and_by_name(dtype, tmp_path):
    model, path = decoder_for("qwen3_moe", dtype), tmp_path / "model.onnx"
    given, axes = prompts(model, (6, 3)), {0: "batch", 1: "length"}
    shapes = dict.fromkeys(given, axes)
    ort_bridge.export(model, given | {"use_cache": False}, path, dynamic_shapes=shapes)
    session = ort_bridge.create_session(path, "cpu")
    assert [(x.name, x.shape) for x in session.get_inputs()] == [
        (x, [*axes.values()]) for x in given
    ]
    assert model.config.use_cache
    given = prompts(model, (9, 9, 9))
    feeds = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.numpy()) for name, x in given.items()}
    (logits,) = session.run_with_ort_values(["logits"], feeds)
    expected = model(**given).logits
    assert (torch.from_dlpack(logits) - expected).norm() < 16 * torch.finfo(
        dtype
    ).eps * expected.norm()


def test_calls_that_take_turns_keep_their_memory(llama, monkeypatch):
    def call_both():
        return [llama[2]([[3]] * size, max_new_tokens=70).tolist() for size in (1, 3)]

    first = call_both()
    monkeypatch.setattr("torch_kernels_common.generation.loop.Batch", None)
    assert call_both() == first


def test_rows_end_apart_and_are_streamed(llama):
    model, _, generate = llama

    class Streamer(list):
        put = list.append

        def end(self):
            self.append(None)

    inputs = prompts(model, (6, 3))
    end, streamer = int(generate(*as_arrays(inputs), max_new_tokens=3)[0, -1]), Streamer()
    options = {"max_new_tokens": 9, "eos_token_id": end, "pad_token_id": 1}
    text = generate(*as_arrays(inputs), streamer=streamer, **options)
    assert text.tolist() == model.generate(**inputs, do_sample=False, **options).tolist()
    assert streamer.pop() is None
    assert np.array_equal(np.column_stack(streamer), text)


def test_draws_follow_the_filtered_distribution(llama):
    model, _, generate = llama
    options = {"max_new_tokens": 1, "do_sample": True, "temperature": 0.7, "top_k": 5}
    draws = generate([[3, 7]] * 4000, seed=1, **options)[:, -1]
    scores, tokens = (model(torch.tensor([[3, 7]])).logits[0, -1] / 0.7).detach().topk(5)
    expected = torch.zeros(VOCABULARY).scatter(0, tokens, scores.softmax(0))
    np.testing.assert_allclose(np.bincount(draws, minlength=VOCABULARY) / 4000, expected, atol=0.03)
    assert np.array_equal(generate([[3, 7]] * 4000, seed=1, **options)[:, -1], draws)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([[1, VOCABULARY]],), {}, "the vocabulary has 96"),
        (([1, 2],), {}, "a row of integers for each"),
        (([[1], [2]], [[1], [0]]), {}, "row 1 of input_ids has no token"),
        (([[1] * 3000],), {}, "takes at most 2048"),
        (([[1]],), {"max_new_tokens": 0}, "max_new_tokens is 0"),
        (([[1]],), {"top_p": 2}, "top_p"),
    ],
)
def test_a_bad_request_is_refused(llama, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        llama[2](*arguments, **options)


_CHAT = """
import json, sys
import onnxruntime_genai as genai
import ort_bridge

folder = sys.argv[1]
tokenizer = genai.Tokenizer(model := genai.Model(folder))
assert f"{folder}/lib/libtorch_kernels_ort.so" in open("/proc/self/maps").read()
chat = json.dumps([{"role": "user", "content": "What is the capital of France?"}])
prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True))
generator = genai.Generator(model, genai.GeneratorParams(model))
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
ours = ort_bridge.generate(ort_bridge.create_session(f"{folder}/model.onnx", "cpu"), [prompt])
assert "torch" not in sys.modules
texts = generator.get_sequence(0), ours[0]
print(json.dumps([tokenizer.decode(text[len(prompt) :]) for text in texts]))
"""


def test_onnxruntime_genai_chats_with_an_exported_folder(tmp_path, capsys):
    pytest.importorskip("onnxruntime_genai")
    require_download(CHAT_MODEL)
    assert main(["export", CHAT_MODEL, str(tmp_path)]) == 0
    assert "logits: a relative error of" in capsys.readouterr().out
    command = [sys.executable, "-c", _CHAT, str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, check=False, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == ["The capital of France is Paris."] * 2
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template


def test_the_command_leaves_no_folder_when_it_fails(tmp_path, capsys):
    assert main(["export", str(tmp_path / "absent"), str(tmp_path / "out")]) == 1
    assert "it is not a folder with a config.json" in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]


_LARGE = """
import resource, sys, torch, ort_bridge
from tests.support.decoders import make_decoder

ort_bridge.export(make_decoder("llama", dtype=torch.half, num_hidden_layers=1), path=sys.argv[1])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with torch.device("meta"):
    sizes = {"hidden_size": 2048, "intermediate_size": 90112, "num_attention_heads": 16}
    model = make_decoder("llama", "meta", torch.half, **sizes).to_empty(device="cpu")
size = sum(each.data.fill_(0.01).nbytes for each in model.parameters())
ort_bridge.export(model, path=sys.argv[1])
print(size, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before))
"""


def test_a_model_of_over_2_gb_exports_in_little_more_than_its_size(tmp_path):
    command, data = (
        [sys.executable, "-c", _LARGE, str(tmp_path / "a.onnx")],
        tmp_path / "a.onnx.data",
    )
    size, memory = map(int, subprocess.check_output(command, cwd=ROOT).split())
    stored = data.stat().st_size
    data.unlink()
    assert 2**31 < size <= 1.01 * stored
    assert memory < 1.5 * size


@pytest.mark.ort_cuda
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, HALF) for family in ("llama", "gemma2", "gpt2", "mixtral", "t5", "whisper")),
        ("qwen3", BRAIN),
    ],
)
def test_steps_replay_in_a_cuda_graph(family, dtype, tmp_path):
    model, path = decoder_for(family, dtype), tmp_path / "model.onnx"
    ort_bridge.export(model, path=path)
    generate = served(path, "cuda", enable_cuda_graph=True)
    assert_serves_any_call(generate, model)
    inputs = as_arrays(prompts(model))
    replays, kernels = graph_launches(lambda: generate(*inputs, max_new_tokens=9, do_sample=True))
    assert replays >= 6
    assert "gemv" in kernels
    assert_greedy(served(path, "cuda"), model)
