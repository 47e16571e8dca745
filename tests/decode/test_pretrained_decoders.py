"""Pretrained models, through the callers that people use. GPT-2 and T5 are in tests/frontend."""

import copy
import io
import runpy
import sys

import pytest
import torch
import transformers

import torch_kernels
from tests.support.decoders import paths
from tests.support.downloads import require_download
from tests.support.toolchain import ROOT

pytestmark = pytest.mark.slow

CHAT, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"


def pipelines(task, name):
    require_download(name)
    stock = transformers.pipeline(task, name, dtype=torch.float32, device="cpu")
    return stock, torch_kernels.optimize(copy.deepcopy(stock))


def test_a_chat_pipeline_with_stop_strings():
    stock, ours = pipelines("text-generation", CHAT)
    questions = "What is the capital of France?", "Count from one to ten, in words."
    chats = [[{"role": "user", "content": question}] for question in questions]
    options = {"do_sample": False, "max_new_tokens": 24, "stop_strings": ["three", "Three"]}
    answers, expected = (
        each(chats, batch_size=2, tokenizer=stock.tokenizer, **options) for each in (ours, stock)
    )
    assert answers == expected
    assert "Paris" in answers[0][0]["generated_text"][-1]["content"]
    assert paths(ours) == {"our loop": 1}


@pytest.mark.parametrize("beams", [1, 2])
def test_whisper(beams):
    stock, ours = pipelines("automatic-speech-recognition", WHISPER)
    seconds = torch.arange(32000) / 16000
    chirp = (torch.sin(2000 * seconds**2) * torch.sin(20 * seconds)).numpy()
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "num_beams": beams, "language": "en"}
    text, expected = (each(chirp, generate_kwargs=dict(options)) for each in (ours, stock))
    assert text == expected
    assert text["text"]
    assert all(path.startswith("our ") for path in paths(ours))
    assert torch_kernels.explain(ours).replaced["decode_attention"] == 8


def test_the_chat_example(monkeypatch, capsys):
    require_download(CHAT)
    monkeypatch.setattr(sys, "argv", ["chat.py", "--max-new-tokens", "12"])
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("What is the capital of France?\nAnd of Italy?\n")
    )
    runpy.run_path(str(ROOT / "examples/chat.py"), run_name="__main__")
    printed = capsys.readouterr()
    assert "Paris" in printed.out
    assert "Rome" in printed.out
    assert "2  our loop" in printed.err
