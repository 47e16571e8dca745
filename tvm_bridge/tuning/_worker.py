"""The program of a worker process, which builds, checks and times kernels until its pipe closes.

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
_TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 1e-4, "float64": 1e-6}
# As a kernel of Python loops stores it.
_BFLOAT16_BITS = "uint16"

Signature = tuple[tuple[str, tuple[int, ...]], ...]


def build(module_json: str, target_json: str, library: str) -> None:
    import tvm

    target = tvm.target.Target(json.loads(target_json))
    # Linked here, in parallel, rather than by the one process that times.
    with target:
        tvm.tirx.build(tvm.ir.load_json(module_json), target).export_library(library)


def _random(dtype: str, shape: tuple[int, ...], rng: Any) -> Any:
    import numpy as np

    if "float" in dtype:
        return rng.uniform(-1, 1, shape).astype(dtype)
    if dtype == _BFLOAT16_BITS:
        return _random("bfloat16", shape, rng).view(dtype)
    # Integers may be indices, and only zero is sure to be in range.
    return rng.random(shape) < 0.5 if dtype == "bool" else np.zeros(shape, dtype)


@functools.lru_cache(maxsize=2)
def _expectation(
    untuned: str, signature: Signature, device_type: int
) -> tuple[list[Any], list[tuple[Any, Any, Any]]]:
    """The arguments, and each one that `untuned` writes, with its values before and after."""
    import numpy as np
    import tvm

    rng = np.random.default_rng(0)
    arrays = [_random(dtype, shape, rng) for dtype, shape in signature]
    tensors = [tvm.runtime.tensor(array, tvm.device(device_type)) for array in arrays]
    module = tvm.runtime.load_module(untuned)
    module["main"](*tensors)
    states = ((tensor, old, tensor.numpy()) for tensor, old in zip(tensors, arrays, strict=True))
    return tensors, [x for x in states if x[0] is tensors[-1] or x[1].tobytes() != x[2].tobytes()]


def _assert_agrees(found: Any, expected: Any) -> None:
    """Sums may be reordered, so floats may differ by a share of the largest."""
    import numpy as np

    if expected.dtype == _BFLOAT16_BITS:
        found, expected = found.view("bfloat16"), expected.view("bfloat16")
    message = "the result differs from the default schedule's"
    if (share := _TOLERANCES.get(expected.dtype.name)) is None:
        np.testing.assert_array_equal(found, expected, message)
        return
    found, expected = found.astype("float64"), expected.astype("float64")
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * largest, err_msg=message)


def time(library: str, untuned: str, signature: Signature, device_type: int) -> float:
    """Raises unless `library` gives the results of `untuned`."""
    import tvm

    arguments, outputs = _expectation(untuned, signature, device_type)
    module = tvm.runtime.load_module(library)
    for tensor, before, _ in outputs:
        tensor.copyfrom(before)
    module["main"](*arguments)
    for tensor, _, expected in outputs:
        _assert_agrees(tensor.numpy(), expected)
    timer = module.time_evaluator(
        "main", tvm.device(device_type), number=1, repeat=_REPEATS, min_repeat_ms=_MIN_REPEAT_MS
    )
    return float(statistics.median(timer(*arguments).results))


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
