"""Races MiniLM, exported with our ops, against its plain export on ONNX Runtime's CPU provider."""

import argparse
import copy
import functools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray

import ort_bridge
from examples import minilm
from torch_kernels.benchmark import Loop, format_environment_info, race

SHAPES = ((1, 16), (1, 128), (8, 128))  # Sentences and tokens.
_TOLERANCE = 1e-5

Sessions = dict[str, onnxruntime.InferenceSession]


def export_both(folder: Path) -> tuple[Path, Path]:
    """PyTorch's export of the stock model, and ours of the model on our modules."""
    model, batch = minilm.load_pretrained(minilm.DEFAULT_MODEL)
    swapped = copy.deepcopy(model)
    minilm.swap_modules(swapped)
    args = batch["input_ids"], batch["attention_mask"]
    shapes = ({0: "batch", 1: "length"},) * 2
    plain, ours = folder / "plain.onnx", folder / "ours.onnx"
    encoder = minilm.SentenceEncoder(model)
    torch.onnx.export(
        encoder, args, plain, dynamic_shapes=shapes, external_data=False, verbose=False
    )
    # Without the rewrite, so that the two files differ only in the bodies of the swapped modules.
    program = torch.onnx.export(
        minilm.SentenceEncoder(swapped),
        args,
        dynamic_shapes=shapes,
        custom_translation_table=ort_bridge.translation_table(),
        verbose=False,
    )
    assert program is not None
    ort_bridge.add_function_bodies(program).save(ours, external_data=False)
    return plain, ours


def _session(path: Path, threads: int, *, with_library: bool) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # An idle session's threads would otherwise spin through the next one's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if with_library:
        ort_bridge.register_custom_ops(options)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def open_sessions(plain: Path, ours: Path, threads: int) -> Sessions:
    return {
        "plain": _session(plain, threads, with_library=False),
        "without the library": _session(ours, threads, with_library=False),
        "with the library": _session(ours, threads, with_library=True),
    }


def _feeds(sentences: int, tokens: int) -> dict[str, NDArray[np.int64]]:
    ids = np.random.default_rng(0).integers(1000, 30000, (sentences, tokens))
    lengths = np.linspace(tokens, tokens // 2, sentences)
    mask = np.arange(tokens) < lengths[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def time_shape(sessions: Sessions, shape: tuple[int, int], rounds: int) -> dict[str, float]:
    """Each session's microseconds per run. Raises if their embeddings differ."""
    inputs = [(_feeds(*shape),)]
    loops = {
        name: Loop(functools.partial(session.run, None), inputs)
        for name, session in sessions.items()
    }
    times = race(loops, rounds=rounds, round_ms=100)
    for name, loop in loops.items():
        expected = loops["plain"].outputs
        np.testing.assert_allclose(loop.outputs, expected, rtol=0, atol=_TOLERANCE, err_msg=name)
    return times


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_cpu", description=__doc__)
    parser.add_argument("--threads", type=int, default=1, help="of ONNX Runtime (default: 1)")
    parser.add_argument("--rounds", type=int, default=41, help="turns per variant (default: 41)")
    options = parser.parse_args(argv)
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        sessions = open_sessions(*export_both(Path(folder)), options.threads)
    environment = format_environment_info() | {"ONNX Runtime": onnxruntime.__version__}
    print(", ".join(f"{key}: {value}" for key, value in environment.items()), end="\n\n")
    print("| Sentences x tokens | Plain export | Ours, without the library | Ours, with it |")
    print("| --- | --- | --- | --- |")
    for shape in SHAPES:
        plain, *ours = time_shape(sessions, shape, options.rounds).values()
        cells = " | ".join(f"{time / 1000:.2f} ms, {plain / time:.2f}x" for time in ours)
        print(f"| {shape[0]} x {shape[1]} | {plain / 1000:.2f} ms | {cells} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
