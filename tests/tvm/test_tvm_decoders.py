"""Language models with their cache, and calls in a CUDA graph."""

import functools
import json
import re
import subprocess
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
import tvm
import tvm_ffi
from torch.export import Dim

import torch_kernels
import tvm_bridge
from tests.support.decoders import make_decoder, prompts
from tests.support.downloads import require_download
from tests.support.exported_models import MODELS
from tests.support.served_decoders import (
    as_arrays,
    assert_greedy,
    assert_serves_any_call,
    assert_steps_from_an_empty_cache,
    decoder_for,
    graph_launches,
)
from tests.support.toolchain import ROOT
from tests.support.tvm_models import HOPPER, Function, assert_cuda_compiles
from torch_kernels_common.driver import Graph
from tvm_bridge.__main__ import main
from tvm_bridge.runtime._capture import Capture, capturable_machine, capturing

pytestmark = pytest.mark.slow

HALF = torch.float16
_GENERATE = """
import sys
sys.modules["torch"] = None
import tvm_bridge
print(tvm_bridge.generate(tvm_bridge.load(sys.argv[1]), [[3, 7, 5]], max_new_tokens=6).tolist())
"""


def saved(model, target, path):
    tvm_bridge.export(model, path=path, target=target)
    return tvm_bridge.load(path)


def test_one_saved_library_serves_a_prompt_and_its_steps(tmp_path):
    model, path = make_decoder("llama"), tmp_path / "model.so"
    served = saved(model, "llvm", path)
    assert_steps_from_an_empty_cache(lambda inputs: served(**inputs), model)
    assert_serves_any_call(functools.partial(tvm_bridge.generate, served), model)
    text = json.loads(subprocess.check_output([sys.executable, "-c", _GENERATE, path], cwd=ROOT))
    assert text == model.generate(torch.tensor([[3, 7, 5]]), max_new_tokens=6).tolist()


def test_a_compiled_decoder_has_a_copy_of_the_weights(tmp_path):
    model = make_decoder("llama", num_hidden_layers=1)
    compiled = tvm_bridge.compile(model, target="llvm")
    expected = model.generate(torch.tensor([[3, 7, 5]]), max_new_tokens=6).tolist()
    for weight in model.parameters():
        weight.data.zero_()
    compiled.save(tmp_path / "model.so")
    for each in compiled, tvm_bridge.load(tmp_path / "model.so"):
        assert tvm_bridge.generate(each, [[3, 7, 5]], max_new_tokens=6).tolist() == expected


def test_an_export_holds_few_weights_at_a_time(tmp_path, monkeypatch):
    def loaded(load, copies):
        array = np.array(load().numpy(), order="C")
        alive[id(array)] = array
        counts.append(len(alive))
        return tvm_ffi.from_dlpack(array)

    alive, counts = weakref.WeakValueDictionary(), []
    monkeypatch.setattr("tvm_bridge.importing._compile._loaded", loaded)
    tvm_bridge.export(make_decoder("llama"), path=tmp_path / "model.so", target="llvm")
    assert len(counts) > 14
    assert max(counts) <= 2


@pytest.mark.parametrize("family", ["qwen3_moe", "t5"])
def test_a_family_generates_its_tokens(family, tmp_path):
    model = decoder_for(family, HALF)
    served = saved(model, "llvm", tmp_path / "model.so")
    assert_greedy(functools.partial(tvm_bridge.generate, served), model)


def test_a_layer_is_five_calls_over_its_weights_as_they_are_stored():
    model = torch_kernels.quantize_weights(
        make_decoder("llama", dtype=HALF, intermediate_size=64),
        "int4",
        group_size=32,
        progress=False,
    )
    step = tvm_bridge.compile(model, target=HOPPER)._step
    calls = re.findall(
        r"call +(?!vm\.|compute_symbolic)(?:torch_kernels\.)?(\w+)",
        text := step._module["as_text"](),
    )
    layer = ["decode_linear", "cached_attention", *["decode_linear"] * 3]
    assert calls[(first := calls.index(layer[0])) : first + 10] == layer * 2
    attention = re.search(r"cached_attention +in: %\d+, (%2, %3),.*, \1, %\d+ +dst", text)
    assert attention, "the caches are not its outputs"
    assert sum(str(each.dtype) == "uint8" for each in step._weights) == 2 * 7 * 2
    assert_cuda_compiles(step)


def test_a_model_with_a_cache_of_its_own_starts_from_an_empty_one():
    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = make_decoder("llama", num_hidden_layers=1)

        def forward(self, tokens, mask, keys, values):
            cache = transformers.DynamicCache()
            cache.update(keys, values, 0)
            logits = self.model(tokens, mask, None, cache, use_cache=True).logits
            return logits, cache.layers[0].keys, torch.arange(tokens.shape[1]) + keys.shape[2]

    def inputs(batch, past, new):
        mask = torch.ones(batch, past + new, dtype=torch.int64)
        return torch.randint(90, (batch, new)), mask, *torch.randn(2, batch, 2, past, 8)

    step, shapes = Step().eval(), [dict.fromkeys((0, axis), Dim.DYNAMIC) for axis in (1, 1, 2, 2)]
    compiled = tvm_bridge.compile(step, inputs(2, 5, 3), "llvm", shapes)
    for sizes in (1, 0, 4), (3, 7, 1):
        torch.testing.assert_close(compiled(*(given := inputs(*sizes))), step(*given))


def test_experts_compile_without_a_cache_and_by_name():
    model, axes = decoder_for("qwen3_moe"), {0: Dim("batch"), 1: Dim("length", max=99)}
    given = prompts(model, (6, 3))
    compiled = tvm_bridge.compile(
        model, given | {"use_cache": False}, "llvm", dict.fromkeys(given, axes)
    )
    given = prompts(model, (9, 9, 9))
    torch.testing.assert_close(compiled(**given).logits, model(**given).logits)


def test_the_command_writes_a_folder_that_serves(tmp_path, capsys):
    require_download(name := "sentence-transformers/all-MiniLM-L6-v2")
    assert main(["export", name, str(tmp_path), "--target", "llvm", "--dtype", "float32"]) == 0
    assert "last_hidden_state: a relative error of" in capsys.readouterr().out
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer(["a cat"], return_tensors="np", return_token_type_ids=False)
    assert tvm_bridge.load(tmp_path / "model.so")(**inputs)["last_hidden_state"].shape == (
        1,
        4,
        384,
    )


def test_a_capture_lends_all_the_memory_and_takes_the_reports():
    """On the CPU, where nothing is replayed."""
    table, index, lent, reports = torch.randn(5, 4), torch.tensor([1, 9]), [], []
    compiled = tvm_bridge.compile(Function(lambda x, i: x[i].softmax(1)), (table, index), "llvm")
    tvm_bridge.load_library()
    function = capturable_machine(compiled._module, tvm.cpu())["main"]

    def allocate(size):
        lent.append(tvm.runtime.empty([size], "uint8"))
        return lent[-1]

    with capturing(Capture(allocate, reports.append)):
        out = function(*map(tvm_bridge.to_tvm, (table, index)))
    assert out.data_ptr() in [each.data_ptr() for each in lent]
    assert reports[0].numpy().any()
    np.testing.assert_allclose(out.numpy()[0], table[1].softmax(0), atol=1e-6)
    with pytest.raises(IndexError, match="index 9"):
        function(*map(tvm_bridge.to_tvm, (table, index)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", HALF), ("gpt2", torch.float32), ("mixtral", HALF), ("t5", HALF)]
)
def test_steps_replay_in_a_cuda_graph(family, dtype, tmp_path):
    model = decoder_for(family, dtype)
    generate = functools.partial(tvm_bridge.generate, saved(model, "cuda", tmp_path / "model.so"))
    assert_serves_any_call(generate, model)
    inputs = as_arrays(prompts(model))
    with mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay) as replay:
        _, kernels = graph_launches(lambda: generate(*inputs, max_new_tokens=9, do_sample=True))
    assert replay.call_count == 8
    assert "activation_kernel" not in kernels or family != "llama"  # It would copy the cache.
    assert ("gemv" in kernels) == (dtype == HALF)


@pytest.mark.gpu
def test_a_first_call_is_captured_and_keeps_its_memory():
    model = MODELS["bert"].make("cuda")
    shapes = model.dynamic_shapes(Dim("batch"), Dim("length", max=511))
    compiled = tvm_bridge.compile(model, model.inputs(2, 9), "cuda", shapes, skip_padding=True)
    inputs, graph = model.inputs(3, 40), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = compiled(*inputs)
    for each in inputs:
        each.copy_(each.flip(0))
    expected = compiled(*inputs)
    compiled(*model.inputs(3, 39))
    graph.replay()
    torch.testing.assert_close(captured, expected, rtol=0, atol=2e-2)
