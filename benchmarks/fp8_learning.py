"""Trains a Llama of 100M parameters on the bytes of a text: twice in bfloat16, and once in FP8.

`train TEXT FILE` needs a Hopper GPU, and writes the losses. `plot FILE IMAGE` needs matplotlib.
"""

import argparse
import json
import math
import multiprocessing
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import torch_kernels
from torch_kernels_common.files import check_writable, write_file

# A seed gives the weights and the batches.
RUNS = {"bfloat16": (0, None), "bfloat16, another seed": (1, None), "FP8": (0, "fp8")}
_CONFIG = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8}
_CONFIG |= {"num_attention_heads": 16, "vocab_size": 256, "use_cache": False}
_BATCH, _LENGTH, _STEPS, _WARM_UP = 16, 512, 1000, 100
_PEAK_RATE = 6e-4
# Every twentieth window is held out.
_HELD_OUT_EVERY, _SMOOTHING = 20, 20


def _rate(step: int) -> float:
    return min((step + 1) / _WARM_UP, 0.55 + 0.45 * math.cos(math.pi * step / _STEPS))


def train(text: Path, seed: int, precision: Any) -> dict[str, Any]:
    """With float32 weights under autocast. The held-out loss is that of the stock forward."""
    content = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8)
    windows = content[: len(content) // _LENGTH * _LENGTH].view(-1, _LENGTH).cuda().long()
    is_held_out = torch.arange(len(windows)) % _HELD_OUT_EVERY == 0
    held_out, windows = windows[is_held_out], windows[~is_held_out]
    torch.manual_seed(seed)
    with torch.device("cuda"):
        model: Any = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model("llama", **_CONFIG)
        )
        order = torch.cat(
            [torch.randperm(len(windows)) for _ in range(1 + _STEPS * _BATCH // len(windows))]
        )
    torch_kernels.optimize(model, fused_loss=True, precision=precision)
    optimizer = torch.optim.AdamW(model.parameters(), _PEAK_RATE, (0.9, 0.95), fused=True)
    schedule, losses = torch.optim.lr_scheduler.LambdaLR(optimizer, _rate), []
    for rows in order[: _STEPS * _BATCH].view(_STEPS, _BATCH):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=windows[rows], labels=windows[rows]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    findings = torch_kernels.explain(model).findings
    assert any("fp8" in each.detail for each in findings) == (precision is not None)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        final = sum(len(x) * model.eval()(input_ids=x, labels=x).loss for x in held_out.split(64))
    curve = torch.stack(losses).view(-1, _SMOOTHING).mean(1)
    return {"held_out": float(final / len(held_out)), "curve": curve.tolist()}


def train_all(text: Path, path: Path) -> None:
    check_writable(path)
    with ProcessPoolExecutor(len(RUNS), multiprocessing.get_context("spawn")) as workers:
        jobs = {name: workers.submit(train, text, *run) for name, run in RUNS.items()}
        results = {name: job.result() for name, job in jobs.items()}
    write_file(path, json.dumps(results))
    for name, result in results.items():
        change = result["held_out"] / results["bfloat16"]["held_out"] - 1
        last = statistics.mean(result["curve"][-100 // _SMOOTHING :])
        print(f"| {name} | {last:.4f} | {result['held_out']:.4f} | {change:+.2%} |")


def plot(path: Path, image: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.2), layout="constrained")
    whole, end = figure.subplots(1, 2)
    steps = range(_SMOOTHING, _STEPS + 1, _SMOOTHING)
    for name, result in json.loads(path.read_text(encoding="utf-8")).items():
        style = "--" if name == "FP8" else "-"
        whole.plot(steps, result["curve"], style, label=name)
        end.plot(steps[len(steps) // 2 :], result["curve"][len(steps) // 2 :], style)
    whole.set(xlabel="step", ylabel="training loss, nats a byte")
    end.set(xlabel="step", title="the second half")
    whole.legend()
    figure.savefig(image, dpi=110)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8_learning", description=__doc__)
    parser.add_argument("step", choices=["train", "plot"])
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    options = parser.parse_args(argv)
    if not options.source.is_file():
        parser.error(f"{options.source} is not a file")
    if options.step == "train" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    (train_all if options.step == "train" else plot)(options.source, options.target)
    return 0


if __name__ == "__main__":
    sys.exit(main())
