"""Times layers of Llama 8B and of Mixtral under `precision="fp8"`. It needs torchao, as a peer."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

import torch_kernels
from benchmarks.harness.turns import Maker, Outcome, prepared
from benchmarks.models.variants import use_unmasked_attention

BF16, FP8 = "ours in bfloat16", "ours in FP8"
RECIPES = {"torchao, tensor scales": "tensorwise", "torchao, row scales": "rowwise"}
WORKS = {
    "training": (BF16, FP8, *RECIPES),
    "inference": (BF16, FP8),
    "experts": (BF16, FP8),
}
_SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
_SIZES |= {"num_key_value_heads": 8, "vocab_size": 32000, "use_cache": False}
_BATCH = 4, 2048
# Random weights amplify the rounding, and a router's choices change with it.
_LARGEST_ERROR = 0.35


def make_step(work: str, variant: str) -> Callable[[], list[Tensor]]:
    family, layers = ("mixtral", 1) if work == "experts" else ("llama", 4)
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=layers, **_SIZES)
    with torch.device("cuda"):
        model: Any = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, _BATCH)
        grad = torch.randn(*_BATCH, config.hidden_size, dtype=torch.bfloat16)
    trains, watched = work != "inference", model.layers[0].self_attn.v_proj.weight
    if variant in RECIPES:
        from torchao import float8

        recipe = float8.Float8LinearConfig.from_recipe_name(RECIPES[variant])
        use_unmasked_attention(float8.convert_to_float8_training(model, config=recipe))
        forward = torch.compile(model, fullgraph=True)
    else:
        forward = torch_kernels.optimize(model, precision="fp8" if variant == FP8 else None)

    def step() -> list[Tensor]:
        with torch.set_grad_enabled(trains):
            out = forward(input_ids=tokens).last_hidden_state
        if not trains:
            return [out]
        out.backward(grad)
        results = [out.detach(), watched.grad]
        model.zero_grad()
        return results

    return step


def makers_for(works: Sequence[str]) -> dict[tuple[str, str], Maker]:
    return {(x, y): functools.partial(make_step, x, y) for x in works for y in WORKS[x]}


def report(outcomes: dict[tuple[str, str], Outcome]) -> None:
    print(
        "| Work | Variant | ms | Of ours in FP8 | Memory, GiB | Error |",
        "|" + " --- |" * 6,
        sep="\n",
    )
    for (work, variant), outcome in outcomes.items():
        ratio = outcome.milliseconds / outcomes[work, FP8].milliseconds
        error = outcome.error_against(outcomes[work, BF16])
        numbers = f"{outcome.milliseconds:.1f} | {ratio:.2f}x | {outcome.peak_bytes / 2**30:.2f}"
        print(f"| {work} | {variant} | {numbers} | {error:.1%} |")
    for work in {work for work, _ in outcomes}:
        error = outcomes[work, FP8].error_against(outcomes[work, BF16])
        assert 0 < error < _LARGEST_ERROR, f"{work}: FP8 did not run, or its result is wrong"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8", description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    works = parser.parse_args(argv).works
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    with prepared(makers_for(works)) as race:
        report(race())
    print(torch.cuda.get_device_name())
    return 0


if __name__ == "__main__":
    sys.exit(main())
