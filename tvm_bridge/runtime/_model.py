"""A compiled model as a callable. Imports torch only when it is given torch tensors."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from torch_kernels_common import driver
from tvm_bridge.runtime._capture import Capture, capturable_machine, capturing
from tvm_bridge.runtime._checks import raising_at_the_end, register_checks
from tvm_bridge.runtime._machine import Machine
from tvm_bridge.runtime._signature import Signature, nest
from tvm_bridge.runtime._threads import guard_later_forks

# A virtual machine is not re-entrant, and all those on a device share one pool of memory.
_lock = threading.RLock()

# The torch stream that last used each GPU's pool.
_last_streams: dict[int, Any] = {}


class Weight(NamedTuple):
    """`load` gives it as a TVM tensor on the CPU."""

    shape: Sequence[Any]
    dtype: str
    load: Callable[[], Any]

    def loaded(self) -> "Weight":
        tensor = self.load()
        return self._replace(load=lambda: tensor)


class Model:
    """Takes torch tensors, NumPy arrays or TVM tensors, and returns new ones of the same kind.

    Inputs are given by position or by name. `signature` describes them. An input that the model
    changes in PyTorch is changed here too.
    """

    def __init__(
        self,
        module: Any,
        signature: Signature,
        machine: Machine,
        rebuild: Callable[[Any], Any] | None = None,
        weights: Sequence[Weight] = (),
    ) -> None:
        """`rebuild` turns the outputs' plain containers into the model's own classes.

        `weights` are those that `module` takes after its inputs.
        """
        self.signature = signature
        self._module = module
        self._machine = machine
        self._rebuild = rebuild
        self._weights = weights
        self._device_type = "cpu" if machine.gpu is None else "cuda"
        self._functions: dict[int, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.signature.bind(args, kwargs)
        run = self._runner_for(inputs)
        self.signature.check(inputs)
        with _lock, raising_at_the_end():
            self._check_machine()
            outputs = nest(self.signature.outputs, iter(run(inputs)))
            return outputs if self._rebuild is None else self._rebuild(outputs)

    def _queue(self, tensors: Sequence[Any], capture: Capture | None = None) -> list[Any]:
        """The results as they lie in TVM's pool, or in the memory of `capture`."""
        self.signature.check(tensors)
        with _lock, raising_at_the_end():
            if capture is None:
                _wait_for_torch(tensors[0].device)
            return list(self._run(tensors, tensors[0].device, capture))

    def _check_machine(self) -> None:
        if not self._functions:
            self._machine.check()

    def _runner_for(self, inputs: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
        runners = {np.ndarray: self._run_on_numpy, tvm.runtime.Tensor: self._run_on_tvm}
        if torch := sys.modules.get("torch"):
            runners[torch.Tensor] = self._run_on_torch
        for kind, run in runners.items():
            if all(isinstance(each, kind) for each in inputs):
                return run
        kinds = ", ".join(f"{type(each).__module__}.{type(each).__name__}" for each in inputs)
        raise TypeError(
            "the inputs must be all torch tensors, all NumPy arrays or all TVM tensors, but are "
            + kinds
        )

    def _run_on_numpy(self, arrays: Sequence[Any]) -> list[Any]:
        device = tvm.device(self._device_type, 0)
        tensors = [tvm.runtime.tensor(np.asarray(each, order="C"), device) for each in arrays]
        _wait_for_torch(device)
        outputs = self._run(tensors, device)
        for position in self.signature.written:
            np.copyto(arrays[position], next(outputs).numpy())
        return [output.numpy() for output in outputs]

    def _run_on_tvm(self, tensors: Sequence[Any]) -> list[Any]:
        device = self._common_device([(each.device.type, each.device.index) for each in tensors])
        _wait_for_torch(device)
        results = self._run(tensors, device)
        updates = [(tensors[position], next(results)) for position in self.signature.written]
        outputs = [output.copyto(device) for output in results]
        for old, new in [(old, new.copyto(device)) for old, new in updates if not new.same_as(old)]:
            new.copyto(old)
        device.sync()
        return outputs

    def _run_on_torch(self, tensors: Sequence[Any]) -> list[Any]:
        import torch

        from tvm_bridge.runtime._tensors import (
            capture_on,
            on_current_stream,
            to_torch,
            to_tvm,
            write_back,
        )

        device = self._common_device([(t.device.type, t.device.index or 0) for t in tensors])
        with on_current_stream(tensors[0].device):
            capture = None
            if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
                capture = capture_on(tensors[0].device)
            elif tensors[0].is_cuda:
                _follow_last_stream(device.index)
            # TVM checks the strides even of an empty tensor, and PyTorch's are not its own.
            inputs = [
                to_tvm(tensor)
                if tensor.numel()
                else tvm.runtime.empty(tensor.shape, each.dtype, device)
                for each, tensor in zip(self.signature.inputs, tensors, strict=True)
            ]
            results = map(to_torch, self._run(inputs, device, capture))
            updates = [(tensors[position], next(results)) for position in self.signature.written]
            # An output may be an input or a weight, and TVM's pool knows nothing of streams.
            outputs = [output.clone() for output in results]
            write_back(updates)
            return outputs

    def _common_device(self, devices: Sequence[tuple[str, int]]) -> Any:
        wanted = self._device_type, devices[0][1]
        for each, device in zip(self.signature.inputs, devices, strict=True):
            if device != wanted:
                found, needed = (
                    kind if kind == "cpu" else f"{kind}:{index}" for kind, index in (device, wanted)
                )
                raise ValueError(f"{each.name} is on {found}, but needs to be on {needed}")
        return tvm.device(*wanted)

    def _run(
        self, tensors: Sequence[Any], device: Any, capture: Capture | None = None
    ) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            if capture is not None:
                stack.enter_context(driver.outside_any_capture())
            if device.index not in self._functions:
                self._functions[device.index] = self._start(device)
            function, weights = self._functions[device.index]
            if capture is not None:
                stack.enter_context(capturing(capture))
            return _flatten(function(*tensors, *weights))

    def _start(self, device: Any) -> tuple[Any, Sequence[Any]]:
        register_checks()
        if self._machine.gpu is None:
            guard_later_forks()
            return VirtualMachine(self._module, device)["main"], [x.load() for x in self._weights]
        self._machine.check_gpu(device.index)
        # The caller's stream may be in a capture, and a later call may come on another.
        with tvm_ffi.use_raw_stream(device, 0):
            function = capturable_machine(self._module, device)["main"]
            weights = [each.load().copyto(device) for each in self._weights]
            device.sync()
        return function, weights


def _flatten(result: Any) -> Iterator[Any]:
    if isinstance(result, Sequence):
        for each in result:
            yield from _flatten(each)
    else:
        yield result


def _follow_last_stream(index: int) -> None:
    """Orders this call after the last, whose memory is back in the pool before its kernels end."""
    import torch

    stream = torch.cuda.current_stream(index)
    last = _last_streams.get(index, stream)
    if last != stream:
        stream.wait_stream(last)
    _last_streams[index] = stream


def _wait_for_torch(device: Any) -> None:
    if device.type == "cuda" and device.index in _last_streams:
        _last_streams.pop(device.index).synchronize()
