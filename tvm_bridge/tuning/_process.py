"""Worker processes, which keep a candidate that crashes or hangs from taking the search along."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from tvm_bridge.runtime._targets import EXACT_CUDA_MATH

_PROGRAM = Path(__file__).with_name("_worker.py")
_START_SECONDS = 120


def _environment() -> dict[str, str]:
    """TVM needs the CUDA runtime, which this process may have found only through torch."""
    maps = Path("/proc/self/maps")
    loaded = re.findall(r"(/.*)/libcudart\.so", maps.read_text()) if maps.exists() else []
    folders = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *dict.fromkeys(loaded)])
    ours = {"LD_LIBRARY_PATH": os.pathsep.join(folders), "OPENBLAS_NUM_THREADS": "1"}
    return EXACT_CUDA_MATH | dict(os.environ) | ours


class TrialError(RuntimeError):
    """A schedule could not be built or run, or gave a wrong result."""


class Worker:
    """A process that does one job at a time, and is replaced when it dies or overruns."""

    def __init__(self) -> None:
        self._lifecycle = threading.Lock()
        self._is_closed = False
        self._start()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # Not a multiprocessing.Process, which would import the user's script, and torch.
            # In a session of its own, so that Ctrl-C is not logged as a trial's failure.
            self._process = subprocess.Popen(
                [sys.executable, _PROGRAM, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=_environment(),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._is_ready = False

    def _kill(self) -> int:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # With its compilers.
        return self._process.wait()

    def restart(self) -> int:
        """Returns the exit status of the old process."""
        with self._lifecycle:
            status = self._kill()
            self._connection.close()
            if not self._is_closed:
                self._start()
        return status

    def call(self, job: str, *arguments: object, timeout: float) -> Any:
        if not self._is_ready:
            self._exchange("greet", (), _START_SECONDS)  # Starting is not part of the job's time.
            self._is_ready = True
        return self._exchange(job, arguments, timeout)

    def _exchange(self, job: str, arguments: tuple[object, ...], timeout: float) -> Any:
        try:
            self._connection.send((job, arguments))
            reply = self._connection.recv() if self._connection.poll(timeout) else None
        except (EOFError, OSError) as cause:
            status = self.restart()
            raise TrialError(f"the worker died in its {job} job, with status {status}") from cause
        if reply is None:
            self.restart()
            raise TrialError(f"the worker's {job} job took more than {timeout} s")
        result, error = reply
        if error is not None:
            raise TrialError(error)
        return result

    def close(self) -> None:
        """Ends the process. A call in another thread then fails at once."""
        with self._lifecycle:
            self._is_closed = True
            self._kill()
