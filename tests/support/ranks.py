"""Two real processes in one gloo group, which run the functions that tests send them."""

import datetime
import multiprocessing
import os
import sys
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

WORLD_SIZE = 2
_TIMEOUT = datetime.timedelta(minutes=5)
_EXIT_SECONDS = 30


def _serve(rank, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=store.as_uri(), rank=rank, world_size=WORLD_SIZE, timeout=_TIMEOUT
    )
    mesh = dist.device_mesh.init_device_mesh("cpu", (WORLD_SIZE,))
    for function, args in iter(connection.recv, None):
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            function(mesh, *args)
        except (Exception, pytest.fail.Exception):  # noqa: BLE001 (the test fails with it)
            connection.send(f"on rank {rank}:\n{traceback.format_exc()}")
        else:
            connection.send(None)
    dist.destroy_process_group()


class Ranks:
    """Starts the processes at the first call, and again after one that failed."""

    def __init__(self, make_folder):
        self._make_folder = make_folder
        self._processes, self._connections = [], []

    def run(self, function, *args):
        """Runs the module-level `function(mesh, *args)` on every rank."""
        if not self._processes:
            self._start()
        for connection in self._connections:
            connection.send((function, args))
        failure = self._first_failure()
        if failure:
            self._kill()  # The other rank may be waiting in a collective.
            pytest.fail(failure, pytrace=False)

    def stop(self):
        for connection in self._connections:
            connection.send(None)
        for process in self._processes:
            process.join(_EXIT_SECONDS)
        self._kill()

    def _kill(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._connections = [], []

    def _start(self):
        context, store = multiprocessing.get_context("spawn"), self._make_folder() / "store"
        for rank in range(WORLD_SIZE):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._connections.append(ours)

    def _first_failure(self):
        pending, deadline = set(self._connections), time.monotonic() + _TIMEOUT.total_seconds()
        while pending:
            ready = wait(pending, max(deadline - time.monotonic(), 0))
            if not ready:
                return f"a rank did not finish within {_TIMEOUT}"
            pending.remove(ready[0])
            try:
                if failure := ready[0].recv():
                    return failure
            except (EOFError, ConnectionResetError):
                return "a rank has died"
        return None
