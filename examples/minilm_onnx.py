"""Fine-tunes a sentence encoder on torch_kernels' modules, exports it, and serves it without torch.

The file takes any batch size and length. A second process, minilm_serve.py, runs it in ONNX Runtime
and compares its embeddings with PyTorch's. Needs `pip install ".[ort]" transformers`.

    python examples/minilm_onnx.py                    # float16 on a GPU, float32 on the CPU
    python examples/minilm_onnx.py --output FOLDER    # keeps the files
    python examples/minilm_onnx.py --python SERVER    # serves with another interpreter
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import minilm
import torch
from transformers import AutoTokenizer

import ort_bridge


def fine_tune_and_export(name: str, device: str, steps: int, folder: Path) -> None:
    """Writes the model, its tokenizer and PyTorch's embeddings of the sample sentences."""
    on_gpu = torch.device(device).type == "cuda"
    model, batch = minilm.load_pretrained(name)
    minilm.swap_modules(model.to(device))
    batch = {key: tensor.to(device) for key, tensor in batch.items()}
    losses = minilm.embed_and_fine_tune(model, batch, steps, autocast=on_gpu).losses
    print(f"Fine-tuned on {device}: the loss went from {losses[0]:.5f} to {losses[-1]:.5f}.")

    encoder = minilm.SentenceEncoder(model)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    axes = {0: "batch", 1: "length"}
    ort_bridge.export(
        encoder,
        (ids[:2], mask[:2]),
        folder / "model.onnx",
        dtype=torch.float16 if on_gpu else torch.float32,
        dynamic_shapes=(axes, axes),
        output_names=["embeddings"],
    )

    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    with torch.no_grad():
        expected = dict(zip(minilm.SENTENCES, encoder(ids, mask).tolist(), strict=True))
    (folder / "expected.json").write_text(json.dumps(expected))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default=minilm.DEFAULT_MODEL, help="a model's name or folder")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--steps", type=int, default=5, help="fine-tuning steps (default: 5)")
    parser.add_argument("--output", type=Path, help="a folder for the files (default: temporary)")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that serves")
    options = parser.parse_args(argv)
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        fine_tune_and_export(options.model, options.device, options.steps, folder)
        sys.stdout.flush()
        server = Path(__file__).with_name("minilm_serve.py")
        command = [options.python, server, folder, "--device", options.device]
        return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
