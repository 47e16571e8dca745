"""The program of a worker process, which builds or times kernels until its pipe closes.

It is run by its path, and imports nothing of this package.
"""

import functools
import json
import statistics
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

_REPEATS = 3
_MIN_REPEAT_MS = 5


def build(module_json: str, target_json: str, library: str) -> None:
    import tvm

    target = tvm.target.Target(json.loads(target_json))
    # Linked here, in parallel, rather than by the one process that times.
    tvm.tirx.build(tvm.ir.load_json(module_json), target).export_library(library)


@functools.lru_cache(maxsize=2)
def _arguments(signature: tuple[tuple[str, tuple[int, ...]], ...], device_type: int) -> list[Any]:
    import numpy as np
    import tvm

    rng = np.random.default_rng(0)
    # Integers may be indices, and only zero is sure to be in range.
    arrays = (
        rng.random(shape, np.float32).astype(dtype) if "float" in dtype else np.zeros(shape, dtype)
        for dtype, shape in signature
    )
    return [tvm.runtime.tensor(array, tvm.device(device_type)) for array in arrays]


def time(
    library: str, signature: tuple[tuple[str, tuple[int, ...]], ...], device_type: int
) -> float:
    import tvm

    timer = tvm.runtime.load_module(library).time_evaluator(
        "main", tvm.device(device_type), number=1, repeat=_REPEATS, min_repeat_ms=_MIN_REPEAT_MS
    )
    return float(statistics.median(timer(*_arguments(signature, device_type)).results))


def serve(connection: Connection) -> None:
    """Answers each `(job, arguments)` with `(result, None)` or `(None, error)`."""
    # TVM imports torch if it can, which would more than double the time to start.
    sys.modules["torch"] = None  # type: ignore[assignment]
    import tvm

    jobs: dict[str, Any] = {"greet": lambda: tvm.__version__, "build": build, "time": time}
    while True:
        try:
            job, arguments = connection.recv()
        except EOFError:
            return
        try:
            result = jobs[job](*arguments)
        except Exception:  # noqa: BLE001 - the parent raises it
            connection.send((None, traceback.format_exc()))
        else:
            connection.send((result, None))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
