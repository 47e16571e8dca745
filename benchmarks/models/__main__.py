"""Races whole models under `torch_kernels.optimize` against eager PyTorch and Inductor."""

import argparse
import gc
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.models.rows import EAGER, ROWS, VARIANTS

# transformers imports those that are installed, which takes seconds. These models need none.
_UNUSED_PACKAGES = "sklearn", "scipy", "pandas", "torchvision", "torchaudio"


def _import_models() -> None:
    hidden = [name for name in _UNUSED_PACKAGES if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))
    try:
        importlib.import_module("benchmarks.models.workload")
    finally:
        for name in hidden:
            del sys.modules[name]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, help="save here, for `python -m benchmarks.models.report --merge`")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="run only these")
    add("--variants", nargs="+", choices=VARIANTS, help="run these, and eager to check them")
    add("--rounds", type=_positive, default=7, help="how many turns each variant takes")
    add(
        "--deadline",
        type=_positive,
        metavar="SECONDS",
        help="give up on the variants that are not ready this long after the start; race the rest",
    )
    add("--profile", type=Path, metavar="FILE", help="write each variant's top kernels here")
    add(
        "--cache",
        type=Path,
        metavar="FOLDER",
        help="keep the compilers' caches here between runs; by default they are cold",
    )
    add(
        "--compile-threads",
        type=_positive,
        help="for each variant; by default 1, or 3 to fine-tune",
    )
    add("--layers", type=_positive, help="shrink the models to this many layers")
    add("--tiny", action="store_true", help="try the command on tiny models, on the CPU")
    return parser


def _entrants(arguments: argparse.Namespace) -> list[tuple[str, str]]:
    return [
        (row, variant)
        for row in dict.fromkeys(arguments.rows)
        for variant in dict.fromkeys([EAGER, *(arguments.variants or ROWS[row].variants)])
        if ROWS[row].offers(variant)
    ]


def main(argv: Sequence[str] | None = None) -> int:
    start, parser = time.monotonic(), _parser()
    arguments = parser.parse_args(argv)

    # The usual check starts CUDA, which a forked process then cannot use. Imports make that check.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    import torch

    from torch_kernels_common.files import check_writable, write_file

    needs_gpu = not arguments.tiny and not all(ROWS[row].on_cpu for row in arguments.rows)
    if needs_gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. `--rows cpu` and `--tiny` run without one.")
    for path in filter(None, [arguments.output, arguments.profile]):
        try:
            check_writable(path)
        except OSError as error:
            parser.error(str(error))

    _import_models()
    from benchmarks.models import report
    from benchmarks.models.race import Race
    from benchmarks.models.results import Results
    from benchmarks.models.runner import Job
    from benchmarks.models.workers import Worker, log, probe

    # Or each worker's collector would copy the pages of all that is imported.
    gc.freeze()
    log(start, "imported")
    context, environment = probe(needs_gpu, start)
    results = Results(environment, shrunk=bool(arguments.tiny or arguments.layers))
    workers = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            for row, variant in _entrants(arguments):
                cache = (arguments.cache or Path(scratch)).absolute() / f"{row}-{variant}"
                settings = arguments.compile_threads, arguments.layers, arguments.tiny
                job = Job(row, variant, Path(scratch), cache, *settings)
                workers.append(Worker(context, job, start))
            log(start, f"{len(workers)} workers started")
            race = Race(workers, start)
            deadline = arguments.deadline and start + arguments.deadline
            for row, measurements in race.run(arguments.rounds, deadline):
                times = ", ".join(f"{name} {m.time_ms:.3f} ms" for name, m in measurements.items())
                log(start, f"{row}: {times or 'no results'}")
                # After each row, so that a run that is cut short keeps those that it finished.
                results.rows[row] = measurements
                if arguments.output:
                    results.save(arguments.output)
                if arguments.profile:
                    race.profile(row, measurements)
                    write_file(arguments.profile, "\n".join(race.profiles))
        finally:
            Worker.stop(*workers)

    print(f"\n{report.details(results)}")
    for (row, variant), reason in race.failures.items():
        print(f"FAILED: {row} {variant}: {reason.strip().splitlines()[-1]}", file=sys.stderr)
    return 1 if race.failures else 0


if __name__ == "__main__":
    sys.exit(main())
