"""Serves the sentence encoder that minilm_onnx.py exported, in a process without torch.

It embeds the sample sentences in batches of several sizes, so with and without padding, and
compares them with PyTorch's embeddings. Needs onnxruntime and tokenizers.

    python examples/minilm_serve.py FOLDER
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import ort_bridge

BATCH_SIZES = (1, 3, 7)


class Encoder:
    def __init__(self, folder: Path, device: str) -> None:
        self.session = ort_bridge.create_session(folder / "model.onnx", device=device)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.enable_padding()  # To the longest sentence of each batch.

    def __call__(self, sentences: Sequence[str]) -> NDArray[np.float32]:
        tokens = self.tokenizer.encode_batch(sentences)
        feeds = {
            "input_ids": np.array([each.ids for each in tokens], np.int64),
            "attention_mask": np.array([each.attention_mask for each in tokens], np.int64),
        }
        embeddings: NDArray[np.float32] = self.session.run(["embeddings"], feeds)[0]
        return embeddings


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="the --output of minilm_onnx.py")
    parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    options = parser.parse_args(argv)

    encode = Encoder(options.folder, options.device)
    provider = encode.session.get_providers()[0]
    expected = json.loads((options.folder / "expected.json").read_text())
    sentences, pytorch = list(expected), np.array(list(expected.values()))
    print(f"Serving on {provider}.")

    errors = []
    for size in BATCH_SIZES:
        batches = [sentences[start : start + size] for start in range(0, len(sentences), size)]
        embeddings = np.concatenate([encode(batch) for batch in batches])
        errors.append(np.linalg.norm(embeddings - pytorch, axis=1).max())
        print(f"In batches of {size}, embeddings differ from PyTorch's by {errors[-1]:.1e}.")

    # A GPU computes in float16 or TF32.
    limit = 1e-4 if provider == "CPUExecutionProvider" else 2e-2
    if not all(error <= limit for error in errors):
        print(f"FAILED: the limit is {limit:.0e}.")
        return 1
    if "torch" in sys.modules:
        print("FAILED: torch was imported.")
        return 1
    print(f"OK: within {limit:.0e}, and torch was never imported.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
