"""Times a step of TRL's SFT and DPO trainers, with and without `torch_kernels.optimize`."""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from threading import BrokenBarrierError
from typing import Any

import torch

import torch_kernels

_WORDS, _LENGTH, _BATCH = 128256, 1024, 4
_WARM_UP_STEPS, _TIMED_STEPS = 4, 12
_RAGGED, _RAGGED_BATCH, _SIGMA = "SFT, ragged", 16, 0.7
_CASES = "SFT", "SFT with LoRA", "DPO", _RAGGED


def _llama() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=_WORDS,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _trainer(case: str, model: Any, folder: str) -> Any:
    """With TRL's defaults, which include gradient checkpointing and its chunked loss."""
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    vocabulary = {"pad": 0, "end": 1} | {str(i): i for i in range(2, _WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", eos_token="end"
    )

    batch = _RAGGED_BATCH if case == _RAGGED else _BATCH

    def texts(length: int) -> list[str]:
        rows = torch.randint(2, _WORDS, (batch * (_WARM_UP_STEPS + _TIMED_STEPS), length)).tolist()
        if case == _RAGGED:
            ends = torch.empty(len(rows)).log_normal_(0, _SIGMA) * length / 2
            rows = [row[: int(end)] for row, end in zip(rows, ends, strict=True)]
        return ["".join(f" {word}" for word in row) for row in rows]

    method, extras = case[:3], {}
    if method == "SFT":
        columns = {"text": texts(_LENGTH)}
    else:
        columns = {name: texts(_LENGTH // 2) for name in ("prompt", "chosen", "rejected")}
        extras["ref_model"] = _llama()
    if "LoRA" in case:
        extras["peft_config"] = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    datasets.disable_progress_bars()
    config = getattr(trl, f"{method}Config")(
        folder, per_device_train_batch_size=batch, num_train_epochs=1, save_strategy="no"
    )
    data = datasets.Dataset.from_dict(columns)
    trainer = getattr(trl, f"{method}Trainer")(
        model, args=config, train_dataset=data, processing_class=tokenizer, **extras
    )
    trainer.remove_callback(transformers.ProgressCallback)
    return trainer


def _measure(case: str, is_optimised: bool, all_warm: Any, turn: Any) -> tuple[float, float]:
    """The median milliseconds of a step, and the peak GiB."""
    from transformers import TrainerCallback

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            torch.cuda.synchronize()
            if state.global_step == _WARM_UP_STEPS:
                all_warm.wait()
                turn.acquire()
                torch.cuda.reset_peak_memory_stats()
            ends.append(time.perf_counter())
            if state.global_step == state.max_steps:
                turn.release()

    torch.manual_seed(0)
    try:
        model = torch_kernels.optimize(_llama()) if is_optimised else _llama()
        with tempfile.TemporaryDirectory() as folder:
            trainer = _trainer(case, model, folder)
            trainer.add_callback(Clock())
            trainer.train()
    except BaseException:
        all_warm.abort()
        raise
    if is_optimised and not torch_kernels.explain(model).replaced:
        raise RuntimeError(f"{case} ran none of our ops")
    steps = [end - start for start, end in itertools.pairwise(ends[_WARM_UP_STEPS - 1 :])]
    return 1000 * statistics.median(steps), torch.cuda.max_memory_allocated() / 2**30


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trl_trainers", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES)
    cases = parser.parse_args(argv).cases
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    runs = list(itertools.product(cases, (False, True)))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(runs), context) as pool:
        shared = manager.Barrier(len(runs)), manager.Lock()
        futures = {run: pool.submit(_measure, *run, *shared) for run in runs}
        # A failure breaks the barrier for the others, whose errors would hide it.
        for future in futures.values():
            if not isinstance(future.exception(), BrokenBarrierError):
                future.result()
        results = {run: future.result() for run, future in futures.items()}
    print(torch.cuda.get_device_name(), "stock / optimised", sep=": ")
    print("Trainer", "Step, ms", "Peak memory, GiB", sep=" | ")
    for case in cases:
        pairs = zip(results[case, False], results[case, True], strict=True)
        print(case, *(f"{stock:.2f} / {ours:.2f}" for stock, ours in pairs), sep=" | ")
    return 0


if __name__ == "__main__":
    sys.exit(main())
