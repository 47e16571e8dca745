"""The few calls of CUDA's driver that serving needs."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator

_NON_BLOCKING, _RELAXED = 1, 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *args: object) -> None:
    if status := getattr(_driver(), function)(*args):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"{function} failed: {(text.value or b'').decode()} (error {status})")


def _created(function: str, *args: object) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call(function, ctypes.byref(handle), *args)
    return handle


@functools.cache
def _context_of(gpu: int) -> ctypes.c_void_p:
    _call("cuInit", 0)
    return _created("cuDevicePrimaryCtxRetain", gpu)


@contextlib.contextmanager
def using(gpu: int) -> Iterator[None]:
    """The other functions need this."""
    _call("cuCtxPushCurrent_v2", _context_of(gpu))
    try:
        yield
    finally:
        _created("cuCtxPopCurrent_v2")


def copy(target: int, source: int, size: int) -> None:
    """On the default stream, between any kinds of memory. One to the host waits for its end."""
    _call("cuMemcpy", ctypes.c_void_p(target), ctypes.c_void_p(source), ctypes.c_size_t(size))


def wait() -> None:
    """For the default stream."""
    _call("cuStreamSynchronize", None)


@contextlib.contextmanager
def outside_any_capture() -> Iterator[None]:
    """Lets this thread allocate and load while a graph is being captured."""
    mode = ctypes.c_int(_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


class Graph:
    """What `work(stream)` queues on that stream."""

    def __init__(self, work: Callable[[int], object]) -> None:
        with contextlib.ExitStack() as cleanup:
            stream, graph = _created("cuStreamCreate", _NON_BLOCKING), ctypes.c_void_p()
            cleanup.callback(_call, "cuStreamDestroy_v2", stream)
            _call("cuStreamBeginCapture_v2", stream, _RELAXED)
            try:
                work(stream.value or 0)
            finally:
                _call("cuStreamEndCapture", stream, ctypes.byref(graph))
                cleanup.callback(_call, "cuGraphDestroy", graph)
            self._handle = _created("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        weakref.finalize(self, _driver().cuGraphExecDestroy, self._handle).atexit = False

    def replay(self) -> None:
        """On the default stream."""
        _call("cuGraphLaunch", self._handle, None)
