"""The C API's op table through ctypes, with every write checked against sentinels."""

import ctypes
import enum
import math
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import torch

import torch_kernels
from tests.support.accuracy import assert_accurate, to_float64

MAX_RANK = 16
MAX_OUTPUTS = 4
ABSENT_FLOAT = -1

# A NaN in every floating dtype, so that an element that a kernel skips fails the value check.
SENTINEL = 0xFF
GUARD_BYTES = 1 << 16


class Route(enum.IntEnum):
    NONE = 0
    VENDOR = 1
    KERNEL = 2


class Kind(enum.IntEnum):
    TENSOR = 0
    OPTIONAL_TENSOR = 1
    FLOAT = 2
    INT = 3
    BOOL = 4
    OPTIONAL_DTYPE = 5
    OPTIONAL_FLOAT = 6


class DLDataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", DLDataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class TkValue(ctypes.Union):
    _fields_ = (
        ("tensor", POINTER(DLTensor)),
        ("real", c_double),
        ("integer", c_int64),
        ("dtype", DLDataType),
    )


class TkParameter(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("kind", c_int32),
        ("has_default", c_int32),
        ("default_value", TkValue),
    )


class TkOp(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("parameters", POINTER(TkParameter)),
        ("parameter_count", c_int32),
        ("output_count", c_int32),
    )


class TkOutput(ctypes.Structure):
    _fields_ = (
        ("dtype", DLDataType),
        ("ndim", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
    )


class TkPlan(ctypes.Structure):
    _fields_ = (("outputs", TkOutput * MAX_OUTPUTS), ("route", c_int32), ("reason", c_char_p))


Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)


class TkContext(ctypes.Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("allocate", Allocate),
        ("allocator_state", c_void_p),
        ("allow_tf32", c_int32),
    )


core = ctypes.CDLL(torch_kernels.core_library_path())
core.tk_find_op.restype = core.tk_op_at.restype = core.tk_op_with_parameters.restype = POINTER(TkOp)
core.tk_last_error.restype = core.tk_last_kernel.restype = c_char_p

_DTYPES = {
    torch.float16: (2, 16, 1),
    torch.bfloat16: (4, 16, 1),
    torch.float32: (2, 32, 1),
    torch.float64: (2, 64, 1),
    torch.int32: (0, 32, 1),
    torch.int64: (0, 64, 1),
    torch.int8: (0, 8, 1),
    torch.uint8: (1, 8, 1),
    torch.bool: (6, 8, 1),
    torch.float8_e4m3fn: (10, 8, 1),
}
_TORCH_DTYPES = {fields: dtype for dtype, fields in _DTYPES.items()}
_DEVICE_TYPES = {"cpu": 1, "cuda": 2}


class Output(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Plan(NamedTuple):
    outputs: list[Output]
    route: Route


def op_names():
    return [core.tk_op_at(index).contents.name.decode() for index in range(core.tk_op_count())]


def last_kernel():
    return (core.tk_last_kernel() or b"").decode()


def kernel_launched_by(function):
    """The last of our kernels that `function` launches, forward or backward; "" if none."""

    def call():
        with torch.autograd.set_multithreading_enabled(False):
            function()
        return last_kernel()

    # The record is per thread, so a new thread cannot report an earlier test's kernel.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def _check(status):
    if status != 0:
        raise RuntimeError(f"status {status}: {core.tk_last_error().decode()}")


def _describe(tensor):
    extents = c_int64 * tensor.dim()
    return DLTensor(
        data=tensor.data_ptr(),
        device_type=_DEVICE_TYPES[tensor.device.type],
        device_id=tensor.device.index or 0,
        ndim=tensor.dim(),
        dtype=DLDataType(*_DTYPES[tensor.dtype]),
        shape=extents(*tensor.shape),
        strides=extents(*tensor.stride()),
    )


def _convert(name, args):
    op = core.tk_find_op(name.encode())
    assert op, f"the core has no op named {name}"
    if len(args) > op.contents.parameter_count:
        op = core.tk_op_with_parameters(op, len(args))
    parameters = op.contents.parameters[: op.contents.parameter_count]
    values = (TkValue * len(parameters))()
    for index, parameter in enumerate(parameters):
        if index >= len(args):
            assert parameter.has_default, f"{name} needs {parameter.name.decode()}"
            values[index] = parameter.default_value
        elif args[index] is None:
            values[index].integer = ABSENT_FLOAT if parameter.kind == Kind.OPTIONAL_FLOAT else 0
        elif parameter.kind in (Kind.TENSOR, Kind.OPTIONAL_TENSOR):
            values[index].tensor = ctypes.pointer(_describe(args[index]))
        elif parameter.kind in (Kind.FLOAT, Kind.OPTIONAL_FLOAT):
            values[index].real = args[index]
        elif parameter.kind == Kind.OPTIONAL_DTYPE:
            values[index].dtype = DLDataType(*_DTYPES[args[index]])
        else:
            values[index].integer = args[index]
    return op, values


def plan(name, *args):
    """tk_plan on torch tensors."""
    op, values = _convert(name, args)
    result = TkPlan()
    _check(core.tk_plan(op, values, byref(result)))
    outputs = [
        Output(
            tuple(output.shape[: output.ndim]),
            tuple(output.strides[: output.ndim]),
            _TORCH_DTYPES[output.dtype.code, output.dtype.bits, output.dtype.lanes],
        )
        for output in result.outputs[: op.contents.output_count]
    ]
    return Plan(outputs, Route(result.route))


def layout(shape, strides, dtype):
    """A comparable form of an output, without the strides that address nothing."""
    used = [stride for size, stride in zip(shape, strides, strict=True) if size > 1]
    return tuple(shape), [] if 0 in shape else used, dtype


def layout_of(tensor):
    return layout(tensor.shape, tensor.stride(), tensor.dtype)


class Guarded:
    """`size` bytes of sentinels, `offset` bytes past a 256-byte boundary, between two guards."""

    def __init__(self, size, device, offset=0):
        self._start, self._end = GUARD_BYTES + offset, GUARD_BYTES + offset + size
        self._buffer = torch.full(
            (self._end + GUARD_BYTES,), SENTINEL, dtype=torch.uint8, device=device
        )
        self.bytes = self._buffer[self._start : self._end]

    def assert_intact(self, what):
        assert (self._buffer[: self._start] == SENTINEL).all(), f"wrote before {what}"
        assert (self._buffer[self._end :] == SENTINEL).all(), f"wrote past {what}"


class Scratch:
    """An allocator of guarded memory, for a TkContext."""

    def __init__(self, device):
        self._device = device
        self.regions, self.failure = [], None

    def allocate(self, _state, size):
        try:
            self.regions.append(Guarded(size, self._device))
        except RuntimeError as error:
            # ctypes would drop the exception, and hand the kernel an arbitrary address.
            self.failure = error
            return None
        return self.regions[-1].bytes.data_ptr()


def _run_with_scratch(name, args, outputs, device, with_allocator=True):
    scratch = Scratch(device)
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    context = TkContext(stream=stream)
    if with_allocator:
        context.allocate = Allocate(scratch.allocate)
    op, values = _convert(name, args)
    descriptors = [_describe(output) for output in outputs]
    status = core.tk_run(op, values, (DLTensor * len(outputs))(*descriptors), byref(context))
    if scratch.failure is not None:
        raise scratch.failure
    _check(status)

    assert len(scratch.regions) <= 1, "the allocator may be called once per run"
    for region in scratch.regions:
        region.assert_intact("the scratch memory")


def run(name, *args, output_offset=0, with_allocator=True):
    """tk_run on CUDA tensors, on the current stream. Returns an output, or a tuple of several.

    Outputs start `output_offset` elements past an aligned address. They and the scratch memory
    are filled and surrounded with sentinels, and a write outside them fails the test.
    """
    device = args[0].device
    outputs, regions = [], []
    for shape, strides, dtype in plan(name, *args).outputs:
        size = math.prod(shape) * dtype.itemsize
        regions.append(Guarded(size, device, output_offset * dtype.itemsize))
        outputs.append(regions[-1].bytes.view(dtype).as_strided(shape, strides))

    _run_with_scratch(name, args, outputs, device, with_allocator)
    for index, region in enumerate(regions):
        region.assert_intact(f"output {index}")
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def run_into(out, name, *args):
    """tk_run into `out`, which may be one of the arguments."""
    _run_with_scratch(name, args, [out], out.device)


def assert_right(name, pytorch, args):
    assert_accurate(run(name, *args), pytorch(*args), pytorch(*map(to_float64, args)))
