"""Times `generate` with `torch_kernels.optimize`, against transformers' compiled static cache."""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

import torch_kernels
from torch_kernels.benchmark import measure_roofline

NEW_TOKENS, _ROUNDS = 128, 5
OURS, PEER, SM_80 = "ours", "peer", "sm_80"


def _sizes(hidden: int, mlp: int, heads: int, layers: int, words: int, **others: Any) -> Any:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads}
    shared = {"num_key_value_heads": 8, "max_position_embeddings": 32768}
    return sizes | shared | {"num_hidden_layers": layers, "vocab_size": words} | others


MODELS = {
    "Llama 1B": ("llama", _sizes(2048, 8192, 32, 16, 128256, tie_word_embeddings=True)),
    "Qwen3 0.6B": ("qwen3", _sizes(1024, 3072, 16, 28, 151936, tie_word_embeddings=True)),
    "Llama 8B": ("llama", _sizes(4096, 14336, 32, 32, 128256)),
}


class Work(NamedTuple):
    model: str
    batch: int = 1
    prompt: int = 128
    samples: bool = False
    counts_prompt: bool = True


class Row(NamedTuple):
    work: Work
    remark: str = ""
    variant: str = OURS
    peer: Work | None = None


_SMALL, _BATCHED, _QWEN = Work("Llama 1B"), Work("Llama 1B", 32), Work("Qwen3 0.6B")
ROWS = (
    Row(_SMALL, peer=_SMALL),
    Row(_BATCHED, ", left-padded", peer=_BATCHED),
    Row(_QWEN, peer=_QWEN),
    Row(Work("Llama 8B")),
    Row(Work("Llama 8B", prompt=8192, counts_prompt=False), ", the steps after 8,192 tokens"),
    Row(Work("Llama 1B", samples=True), ", top-p and a streamer"),
    Row(_SMALL, ", sm_80's choices", SM_80, peer=_SMALL),
)


class _Streamer:
    def put(self, tokens: torch.Tensor) -> None:
        self.last = tokens.tolist()

    def end(self) -> None:
        del self.last


def make_model(name: str, dtype: torch.dtype = torch.bfloat16, **changes: Any) -> Any:
    import transformers

    family, sizes = MODELS[name]
    settings = {"pad_token_id": 0, "eos_token_id": 1} | sizes | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def seconds_of(model: Any, work: Work, new_tokens: int = NEW_TOKENS, **options: Any) -> float:
    """Row i is padded by 3i tokens."""
    mask = (torch.arange(work.prompt) >= 3 * torch.arange(work.batch)[:, None]).long().cuda()
    tokens = torch.randint_like(mask, 2, model.config.vocab_size) * mask
    options |= {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    if work.samples:
        options |= {"do_sample": True, "top_p": 0.9, "streamer": _Streamer()}
    torch.cuda.synchronize()
    start = time.perf_counter()
    sequences = model.generate(tokens, attention_mask=mask, **options)
    torch.cuda.synchronize()
    assert sequences.shape == (work.batch, work.prompt + new_tokens)
    return time.perf_counter() - start


# A worker's model, and its options for `generate`.
_own: list[Any] = []


def _start(work: Work, variant: str, cache_folder: str) -> float:
    """Returns the seconds of the first call."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache_folder
    model = make_model(work.model)
    if variant == PEER:
        _own[:] = model, {"cache_implementation": "static"}
    else:
        _own[:] = torch_kernels.optimize(model), {}
    return seconds_of(model, work, **_own[1])


def _ms_per_token(work: Work) -> float:
    model, options = _own
    # Also so that the cache and the CUDA graph are this work's.
    seconds_of(model, work, **options)
    seconds = seconds_of(model, work, **options)
    if not options:
        assert list(torch_kernels.explain(model).generations) == ["our loop"]
    if work.counts_prompt:
        return 1000 * seconds / NEW_TOKENS
    return 1000 * (seconds - seconds_of(model, work, 2, **options)) / (NEW_TOKENS - 2)


def _bytes_per_token(work: Work) -> float:
    model = _own[0]
    config, weights = model.config, sum(each.nbytes for each in model.parameters())
    if not config.tie_word_embeddings:
        weights -= model.get_input_embeddings().weight.nbytes
    tokens = sum(work.prompt - 3 * row + NEW_TOKENS / 2 for row in range(work.batch))
    row_bytes = 2 * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
    return float(weights + tokens * config.num_hidden_layers * row_bytes)


def _worker(variant: str) -> ProcessPoolExecutor:
    arch = "sm_80" if variant == SM_80 else os.environ.get("TORCH_KERNELS_ARCH", "")
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, os.putenv, ("TORCH_KERNELS_ARCH", arch))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    names = parser.parse_args(argv).models
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    rows = [row for row in ROWS if row.work.model in names]
    # Each of our models serves all its rows. The peer compiles for each batch size.
    homes = {(row.work, row.variant): (Work(row.work.model), row.variant) for row in rows}
    homes |= {(row.peer, PEER): (row.peer, PEER) for row in rows if row.peer}
    with contextlib.ExitStack() as stack:
        workers = {
            home: stack.enter_context(_worker(home[1])) for home in dict.fromkeys(homes.values())
        }
        folders = {home: stack.enter_context(tempfile.TemporaryDirectory()) for home in workers}
        first_calls = {}
        # Apart, because the peers' compilers take every core.
        for variants in (OURS, SM_80), (PEER,):
            starts = {
                home: worker.submit(_start, *home, folders[home])
                for home, worker in workers.items()
                if home[1] in variants
            }
            first_calls |= {home: start.result() for home, start in starts.items()}
        with contextlib.ExitStack() as again:
            starts = {
                (work, "ours in a second process"): again.enter_context(_worker(OURS)).submit(
                    _start, work, OURS, folders[work, OURS]
                )
                for work, variant in workers
                if variant == OURS
            }
            first_calls |= {home: start.result() for home, start in starts.items()}
        times: dict[tuple[Work, str], list[float]] = {key: [] for key in homes}
        for _ in range(_ROUNDS):
            for key, home in homes.items():
                times[key].append(workers[home].submit(_ms_per_token, key[0]).result())
        sizes = {
            key: workers[homes[key]].submit(_bytes_per_token, key[0]).result() for key in homes
        }

    rate = measure_roofline(torch.bfloat16).bytes_per_second
    print(f"{torch.cuda.get_device_name()}: ms a token. The stream is {rate / 1e12:.2f} TB/s.")
    print("Work | Ours | Peer | Speed-up | Share of the stream")
    for row in rows:
        ours = statistics.median(times[row.work, row.variant])
        peer = statistics.median(times[row.peer, PEER]) if row.peer else None
        print(
            f"{row.work.model}, batch {row.work.batch}{row.remark} | {ours:.3f}",
            f"{peer:.2f} | {peer / ours:.2f}x" if peer else " | ",
            f"{1000 * sizes[row.work, row.variant] / rate / ours:.0%}",
            sep=" | ",
        )
    for (work, variant), seconds in first_calls.items():
        print(f"First call of {work.model}, batch {work.batch}, {variant}: {seconds:.1f} s")
    return 0


if __name__ == "__main__":
    sys.exit(main())
