"""Times a 32-layer Llama's first training step with empty caches, against Inductor's."""

import argparse
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_kernels
from benchmarks.harness.turns import Maker, Outcome, prepared

OURS, INDUCTOR = "ours", "Inductor"
_SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
_SIZES |= {"num_key_value_heads": 8, "num_hidden_layers": 32, "use_cache": False}
_BATCH = 2, 2048


def make_step(variant: str, folder: str) -> Callable[[], list[Tensor]]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = f"{folder}/{variant}"
    config = transformers.AutoConfig.for_model("llama", **_SIZES)
    with torch.device("cuda"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, _BATCH)
    is_ours = variant == OURS
    forward = torch_kernels.optimize(model, fused_loss=True) if is_ours else torch.compile(model)

    def step() -> list[Tensor]:
        (loss := forward(input_ids=tokens, labels=tokens).loss).backward()
        results = [loss.detach(), model.model.norm.weight.grad]
        model.zero_grad()
        return results

    return step


def makers_in(folder: str) -> dict[str, Maker]:
    return {each: functools.partial(make_step, each, folder) for each in (OURS, INDUCTOR)}


def report(outcomes: dict[str, Outcome]) -> None:
    ours, peer = outcomes[OURS], outcomes[INDUCTOR]
    for name, outcome in outcomes.items():
        print(f"| {name} | {outcome.first_call_seconds:.1f} s | {outcome.milliseconds:.1f} ms |")
    print(f"The first step takes {ours.first_call_seconds / peer.first_call_seconds:.2f}x as long")
    assert ours.error_against(peer) < 0.1, "our result is not Inductor's"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_call", description=__doc__)
    parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    with tempfile.TemporaryDirectory() as folder, prepared(makers_in(folder)) as race:
        report(race())
    print(torch.cuda.get_device_name())
    return 0


if __name__ == "__main__":
    sys.exit(main())
