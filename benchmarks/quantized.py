"""Times quantised weights against bfloat16 ones: single products, `generate`, and a LoRA step."""

import argparse
import copy
import functools
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_kernels
from benchmarks.generation import NEW_TOKENS, Work, make_model, seconds_of
from torch_kernels.benchmark import Loop, Replay, race
from torch_kernels.benchmark._race import input_set_count

FORMATS = "int4", "int8", "fp8"
SHAPES = (6144, 4096), (28672, 4096), (4096, 14336)
ROWS = 1, 16, 64, 4096
OURS, CUBLAS, PYTORCH = "bf16", "cuBLAS", "PyTorch's int4"
_MODEL, _GROUP_SIZE, _LORA_LAYERS, _LORA_BATCH = "Llama 8B", 128, 2, (4, 2048)


def _variants(columns: int, depth: int) -> dict[str, tuple[Callable[..., Tensor], list[Tensor]]]:
    """Each one's function, and the tensors that it takes after x."""
    layer = torch.nn.Linear(depth, columns, bias=False, device="cuda", dtype=torch.bfloat16)
    plain = layer.weight.detach()
    variants: Any = {OURS: (torch_kernels.linear, [plain]), CUBLAS: (F.linear, [plain])}
    for form in FORMATS:
        weight = torch_kernels.quantize_weights(copy.deepcopy(layer), form, progress=False).weight
        variants[form] = torch_kernels.quantized_linear, [weight.values, weight.scale]
        variants[form][1].extend([weight.zero_point] * (form == "int4"))
    values, scale, zero_point = variants["int4"][1]
    tiles = torch._convert_weight_to_int4pack(values << 4 | values >> 4, 8)
    variants[PYTORCH] = (
        lambda x, tiles, scales: torch._weight_int4pack_mm(x, tiles, _GROUP_SIZE, scales),
        [tiles, torch.stack([scale, (8 - zero_point.int()) * scale], -1)],
    )
    return variants


def time_products(columns: int, depth: int) -> dict[int, dict[str, float]]:
    """Microseconds, by rows and variant."""
    variants, times = _variants(columns, depth), {}
    copies = {
        name: [
            [each.clone() for each in tensors] for _ in range(input_set_count(tensors[0].nbytes))
        ]
        for name, (_, tensors) in variants.items()
    }
    for rows in ROWS:
        x = torch.randn(rows, depth, device="cuda", dtype=torch.bfloat16)
        is_many = rows == max(ROWS)
        runners = {
            name: Replay(
                functools.partial(function, x),
                copies[name][: 2 if is_many else None],
                min_calls=1 if is_many else 32,
            )
            for name, (function, _) in variants.items()
            if not (is_many and name == PYTORCH)
        }
        times[rows] = race(runners, rounds=7, round_ms=10)
        for form in FORMATS:
            exact = x[-64:].float() @ torch_kernels.dequantize(*variants[form][1]).float().T
            timed = runners[form].outputs[-1][-64:].float()
            torch.testing.assert_close(timed, exact, rtol=2e-2, atol=2e-2)
    return times


def report_products() -> None:
    times = [time_products(*shape) for shape in SHAPES]
    print("Rows | Format | us for each shape | Over our bf16 | Over the fastest of PyTorch's")
    for rows in ROWS:
        found = [each[rows] for each in times]
        for form in (OURS, *FORMATS):
            peers = (CUBLAS, PYTORCH) if form == "int4" and PYTORCH in found[0] else (CUBLAS,)
            ratios = (
                statistics.geometric_mean(min(map(x.get, names)) / x[form] for x in found)
                for names in ((OURS,), peers)
            )
            cells = " / ".join(f"{each[form]:.1f}" for each in found)
            print(rows, form, cells, *(f"{ratio:.3f}x" for ratio in ratios), sep=" | ")


def report_generation() -> None:
    stock, models, peaks = make_model(_MODEL), {}, {}
    for form in (*FORMATS, OURS):
        model = stock
        if form != OURS:
            model = torch_kernels.quantize_weights(copy.deepcopy(stock), form, progress=False)
        models[form] = torch_kernels.optimize(model)
        others = torch.cuda.memory_allocated() - sum(each.nbytes for each in model.parameters())
        torch.cuda.reset_peak_memory_stats()
        seconds_of(model, Work(_MODEL))
        peaks[form] = torch.cuda.max_memory_allocated() - others
        assert list(torch_kernels.explain(model).generations) == ["our loop"]
    rounds = [{form: seconds_of(x, Work(_MODEL)) for form, x in models.items()} for _ in range(5)]
    times = {form: statistics.median(each[form] for each in rounds) for form in models}
    print(f"{_MODEL} | ms a token | Over bf16 | Peak memory, GiB | Of bf16's")
    for form, seconds in times.items():
        speed = f"{1000 * seconds / NEW_TOKENS:.2f} | {times[OURS] / seconds:.2f}x"
        print(f"{form} | {speed} | {peaks[form] / 2**30:.2f} | {peaks[form] / peaks[OURS]:.2f}x")


def lora_step(form: str) -> Loop:
    import peft

    model = make_model(_MODEL, num_hidden_layers=_LORA_LAYERS, vocab_size=256, use_cache=False)
    if form != OURS:
        torch_kernels.quantize_weights(model, form, progress=False)
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False).train()
    torch_kernels.optimize(model, fused_loss=True)

    def step(tokens: Tensor) -> None:
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        torch.cuda.synchronize()

    return Loop(step, [[torch.randint(256, _LORA_BATCH, device="cuda")]])


def report_lora() -> None:
    times = race({form: lora_step(form) for form in (OURS, "int4")}, rounds=7, round_ms=100)
    ours, int4 = (times[form] / 1000 for form in (OURS, "int4"))
    print(f"LoRA step: {int4:.1f} ms over int4, {ours:.1f} ms over bf16, {ours / int4:.2f}x")


def main(argv: Sequence[str] | None = None) -> int:
    parts = {"products": report_products, "generation": report_generation, "lora": report_lora}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    names = parser.parse_args(argv).parts
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    print(torch.cuda.get_device_name())
    for name in names:
        parts[name]()
    return 0


if __name__ == "__main__":
    sys.exit(main())
