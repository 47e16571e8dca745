"""Runs device code on an OpenCL device, through pyopencl. Arrays are copied there and back."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from tvm_bridge.loops._arguments import CPU, Array, Call
from tvm_bridge.loops.vendors._code import DeviceCode

# Without the second, a division may be 2.5 units in the last place off.
_OPTIONS = "-w", "-cl-fp32-correctly-rounded-divide-sqrt"
_CHOICE = "PYOPENCL_CTX"
# The process that started the driver.
_first_process = functools.cache(os.getpid)


def _pyopencl() -> Any:
    if not importlib.util.find_spec("pyopencl"):
        raise RuntimeError("OpenCL needs pyopencl, which torch_kernels' extra [opencl] installs")
    # PoCL's usual method copies the code after a conditional barrier, which can take many minutes.
    os.environ.setdefault("POCL_WORK_GROUP_METHOD", "cbs")
    return importlib.import_module("pyopencl")


def find_device() -> Any:
    """The one that the user chose, or else the first GPU, or else the first, or else None."""
    cl = _pyopencl()
    _first_process()
    if os.environ.get(_CHOICE):
        return cl.choose_devices(interactive=False)[0]
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.LogicError as error:
        if error.code != cl.status_code.PLATFORM_NOT_FOUND_KHR:
            raise
        return None
    return max(devices, key=_is_gpu, default=None)


@functools.cache
def has_gpu() -> bool:
    """Whether `find_device` gives a GPU that can run any kernel."""
    device = importlib.util.find_spec("pyopencl") and find_device()
    return bool(device) and _is_gpu(device) and not _lacks(device, "double atomicAdd")


def _is_gpu(device: Any) -> bool:
    # Some drivers for CPUs claim every type.
    types = _pyopencl().device_type
    return bool(device.type & types.GPU and not device.type & types.CPU)


def _lacks(device: Any, source: str) -> list[str]:
    extensions = device.extensions.split()
    flags, single = _pyopencl().device_fp_config, device.single_fp_config
    has = {
        "float64 (for float64 tensors, Python floats and the totals of sums)": (
            "cl_khr_fp64" in extensions or not re.search(r"(\b|_)double\d*\b", source)
        ),
        "atomics of 64 bits (for scatters)": (
            "cl_khr_int64_base_atomics" in extensions or "atomicAdd" not in source
        ),
        "subnormal float32 numbers": single & flags.DENORM,
        "correctly rounded float32 division": single & flags.CORRECTLY_ROUNDED_DIVIDE_SQRT,
    }
    return [feature for feature, is_present in has.items() if not is_present]


@functools.cache
def _context(device: Any) -> Any:
    return _pyopencl().Context([device])


class OpenCLRunner:
    def __init__(self, name: str, code: DeviceCode) -> None:
        self._name, self._code, self._cl = name, code, _pyopencl()
        self._check_process()
        self._device = find_device()
        if self._device is None:
            raise RuntimeError(f"{name} is compiled for OpenCL, but no driver offers a device")
        if missing := _lacks(self._device, code.source):
            raise RuntimeError(
                f"{name} needs {' and '.join(missing)}, which the OpenCL device "
                f"{self._device.name} lacks"
            )
        self._context = _context(self._device)
        self._queue = self._cl.CommandQueue(self._context)
        program = self._cl.Program(self._context, code.source).build(list(_OPTIONS))
        self._kernels = {each: self._cl.Kernel(program, each) for each in code.signatures}
        self._lock = threading.Lock()  # A kernel object holds its arguments.

    @contextlib.contextmanager
    def running(
        self, call: Call, read: Sequence[Array], written: Sequence[Array]
    ) -> Iterator[None]:
        if call.device != CPU:
            raise ValueError(
                f"{self._name} is compiled for OpenCL, which takes arrays on the CPU, but the "
                "tensors are on a GPU"
            )
        self._check_process()
        flags = self._cl.mem_flags.READ_WRITE | self._cl.mem_flags.COPY_HOST_PTR
        # Inputs may start at one address, and the longest then serves them all.
        arrays = sorted((*read, *written), key=lambda array: array.value.nbytes)
        memories = {each.address: _memory(each) for each in arrays if each.value.nbytes}
        buffers = {x: self._cl.Buffer(self._context, flags, hostbuf=y) for x, y in memories.items()}
        with self._lock, self._code.launched_by(functools.partial(self._launch, buffers)):
            yield
        for address in (each.address for each in written if each.value.nbytes):
            self._cl.enqueue_copy(self._queue, memories[address], buffers[address])

    def _launch(
        self, buffers: dict[int, Any], name: str, blocks: int, threads: int, values: Sequence[Any]
    ) -> None:
        kernel = self._kernels[name]
        query = self._cl.kernel_work_group_info.WORK_GROUP_SIZE
        if threads > (limit := kernel.get_work_group_info(query, self._device)):
            raise RuntimeError(
                f"{self._name} needs work-groups of {threads} threads, but the OpenCL device "
                f"{self._device.name} allows it {limit}"
            )
        kernel.set_args(*(buffers.get(x) if type(x) is int else x for x in values))
        self._cl.enqueue_nd_range_kernel(self._queue, kernel, (blocks * threads,), (threads,))

    def _check_process(self) -> None:
        """A forked process would wait for the driver's threads, which it does not have."""
        if os.getpid() != _first_process():
            raise RuntimeError(
                f"{self._name}: OpenCL cannot run in a fork of a process that has used it. Start "
                'processes with "spawn".'
            )


def _memory(array: Array) -> Any:
    return (ctypes.c_char * array.value.nbytes).from_address(array.address)
