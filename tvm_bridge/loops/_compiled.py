"""A compiled kernel, and its stored form. Imports no torch unless it is given torch tensors."""

import contextlib
import ctypes
import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_bridge.loops._arguments import CPU, Array, Call, describe_call
from tvm_bridge.loops._expressions import Expr
from tvm_bridge.loops._statements import Parameter
from tvm_bridge.loops.analysis._bounds import LIMITS, Contract, Verdict
from tvm_bridge.loops.vendors._code import DeviceCode
from tvm_bridge.loops.vendors._opencl import OpenCLRunner
from tvm_bridge.loops.vendors._rocm import RocmRunner
from tvm_bridge.runtime._errors import Site, read_report
from tvm_bridge.runtime._machine import Machine
from tvm_bridge.runtime._saved import KERNEL_FORMAT_VERSION, write_library
from tvm_bridge.runtime._threads import guard_later_forks

_REMEMBERED_SHAPES = 1024
_NULL = ctypes.c_void_p()


@dataclasses.dataclass(frozen=True)
class Workspace:
    """The memory that a call needs.

    Attributes:
        scratch_words: For each version, those beyond the word for errors, which starts as zero.
        temporaries: For each version, the tensor whose shape each one has.
        needs_zeros: In those too, as a kernel that was saved in a format before 4 does.
    """

    scratch_words: Sequence[int]
    temporaries: Sequence[Sequence[str]]
    needs_zeros: bool = False

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Workspace":
        temporaries = fields.get("temporaries", fields.get("residuals", ((), ())))
        if isinstance(words := fields["scratch_words"], int):  # before format 5
            words = [words] * len(temporaries)
        return cls(words, temporaries, needs_zeros="temporaries" not in fields)

    def to_json(self) -> dict[str, Any]:
        return {"scratch_words": self.scratch_words, "temporaries": self.temporaries}

    def version(self, *, is_fast: bool) -> int:
        """The fast one, the general one, or a third whose scatters repeat bit for bit."""
        return 2 if len(self.temporaries) > 2 and is_deterministic() else int(not is_fast)


def is_deterministic() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.are_deterministic_algorithms_enabled())


@dataclasses.dataclass(frozen=True)
class Interface:
    """What a caller needs besides the code.

    Attributes:
        written: The parameters that are stored to.
        functions: The name of each version.
    """

    name: str
    parameters: tuple[Parameter, ...]
    written: tuple[str, ...]
    sites: tuple[Site, ...]
    contract: Contract
    functions: tuple[str, ...]
    workspace: Workspace

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "written": self.written,
            "functions": self.functions,
            **self.workspace.to_json(),
            "parameters": list(map(dataclasses.asdict, self.parameters)),
            "sites": list(map(dataclasses.asdict, self.sites)),
            "contract": self.contract.to_json(),
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Interface":
        return cls(
            fields["name"],
            tuple(Parameter(**each) for each in fields["parameters"]),
            tuple(fields["written"]),
            tuple(Site(**each) for each in fields["sites"]),
            Contract.from_json(fields["contract"]),
            tuple(fields["functions"]),
            Workspace.from_json(fields),
        )


class Judge:
    """Checks calls against a program's contract, and remembers its verdicts."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        contract: Contract,
        sites: Sequence[Site],
        device: str,
    ) -> None:
        self._parameters, self._contract, self._sites = parameters, contract, sites
        self._limit = LIMITS[device]
        self._inputs = contract.inputs()
        used = {leaf.data for leaf in self._inputs}
        self._matters = [x.rank is not None or x.name in used for x in parameters]
        self._verdict = functools.lru_cache(_REMEMBERED_SHAPES)(self._decide)

    def __call__(self, values: Sequence[Any]) -> Verdict:
        """`values` has each tensor's shape and each scalar. Raises an error that is certain."""
        key = tuple(
            x if matters else None for x, matters in zip(values, self._matters, strict=True)
        )
        verdict = self._verdict(key)
        if verdict.error:
            raise self.exception(*verdict.error, values)
        return verdict

    def exception(self, site: int, value: object, values: Sequence[Any]) -> Exception:
        pairs = zip(self._parameters, values, strict=True)
        shapes = {each.name: list(shape) for each, shape in pairs if each.rank is not None}
        return self._sites[site].exception(value, shapes)

    def _decide(self, values: Sequence[Any]) -> Verdict:
        largest = max(math.prod(x) for x in values if isinstance(x, tuple))
        known = values_of(self._inputs, self._parameters, values)
        return self._contract.judge(known, largest, self._limit)


def values_of(
    leaves: set[Expr], parameters: Sequence[Parameter], values: Sequence[Any]
) -> dict[Expr, int]:
    """Those of sizes and integer arguments, from each parameter's shape or value."""
    named = {each.name: value for each, value in zip(parameters, values, strict=True)}
    return {
        leaf: int(named[leaf.data[0]][leaf.data[1]] if leaf.op == "size" else named[leaf.data])
        for leaf in leaves
    }


def shapes_and_scalars(call: Call) -> list[Any]:
    return [value.shape if type(value) is Array else value for value in call.values]


class CompiledKernel:
    """With `code`, which is for OpenCL or ROCm, `module` and `machine` are only the host's."""

    def __init__(
        self, module: Any, interface: Interface, machine: Machine, code: DeviceCode | None = None
    ) -> None:
        self.module, self.interface, self.machine, self.code = module, interface, machine, code
        device = "cpu" if machine.gpu is None and code is None else "cuda"
        self.judge = Judge(interface.parameters, interface.contract, interface.sites, device)
        self._versions = [module[name] for name in interface.functions]
        first_names = {x.name: x.same_as or x.name for x in interface.parameters}
        self._written = {first_names[name] for name in interface.written}

    @functools.cached_property
    def _runner(self) -> OpenCLRunner | RocmRunner:
        """Made at the first call, as saving needs no device."""
        assert self.code is not None
        runner = RocmRunner if self.code.architecture else OpenCLRunner
        return runner(self.interface.name, self.code)

    def run(self, call: Call) -> None:
        sizes = shapes_and_scalars(call)
        verdict = self.judge(sizes)
        if call.device == CPU:
            guard_later_forks()
        if verdict.may_fail and is_captured(call):
            raise RuntimeError(
                f"{self.interface.name} cannot be captured in a CUDA graph: it checks an index or "
                "a divisor as it runs, and the host has to wait for the outcome"
            )

        workspace, scratch = self.interface.workspace, None
        version = workspace.version(is_fast=verdict.is_fast)
        if verdict.may_fail or workspace.scratch_words[version]:
            scratch = _words(call, [1 + workspace.scratch_words[version]], "zeros")
        arguments = [call.device[1], ctypes.c_void_p(scratch.address) if scratch else _NULL]
        copies, outputs = [], []
        read: list[Array] = []
        written = [scratch] if scratch else []
        for parameter, value in zip(self.interface.parameters, call.values, strict=True):
            if parameter.rank is None:
                arguments.append(float(value) if parameter.dtype == "float" else int(value))
            elif parameter.same_as is None:
                array, is_written = value, parameter.name in self._written
                if not value.is_plain or (is_written and verdict.needs_copies):
                    array = value.copy()
                    copies.append((value if is_written else None, array))
                outputs += [value.value] if is_written and value.is_torch else []
                arguments += [ctypes.c_void_p(array.address), *array.shape]
                (written if is_written else read).append(array)
        maker = "zeros" if workspace.needs_zeros else "empty"
        for name in workspace.temporaries[version]:
            # The host never reads it back.
            read.append(_words(call, call.arrays()[name].shape, maker))
            arguments.append(ctypes.c_void_p(read[-1].address))

        if outputs:
            sys.modules["torch"].autograd.graph.increment_version(outputs)
        with self._runner.running(call, read, written) if self.code else on_stream(call):
            self._versions[version](*arguments)
        if scratch and verdict.may_fail and (report := int(scratch.value[0])):
            raise self.judge.exception(*read_report(report), sizes)
        for original, copy in copies:
            if original:
                original.take_values(copy)

    def save(self, path: Path, call_form: Mapping[str, Any]) -> None:
        sites = tuple(site.without_folders() for site in self.interface.sites)
        metadata = {
            "signature": dataclasses.replace(self.interface, sites=sites).to_json(),
            "kernel_format_version": KERNEL_FORMAT_VERSION,
            **call_form,
            **(self.code.to_json() if self.code else {}),
        }
        write_library(self.module, self.machine, metadata, path)


def _words(call: Call, shape: Sequence[int], maker: str) -> Array:
    """`maker` is "zeros" or "empty"."""
    if call.device == CPU:
        return Array(getattr(np, maker)(shape, "int64"))
    torch = sys.modules["torch"]
    return Array(getattr(torch, maker)(shape, dtype=torch.int64, device=torch.device(*call.device)))


def is_captured(call: Call) -> bool:
    return call.device != CPU and sys.modules["torch"].cuda.is_current_stream_capturing()


def on_stream(call: Call) -> contextlib.AbstractContextManager[None]:
    if call.device == CPU:
        return contextlib.nullcontext()
    from tvm_bridge.runtime._tensors import on_current_stream

    return on_current_stream(sys.modules["torch"].device(*call.device))


def bind(
    kernel: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    if not kwargs and len(args) == len(signature.parameters):
        return dict(zip(signature.parameters, args, strict=True))
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{kernel}: {error}") from None
    bound.apply_defaults()
    return dict(bound.arguments)


class SavedKernel:
    """What `Kernel.save` wrote. It takes tensors of any size, with the dtypes it was saved for."""

    def __init__(self, module: Any, machine: Machine, metadata: Mapping[str, Any]) -> None:
        interface, code = Interface.from_json(metadata["signature"]), DeviceCode.among(metadata)
        self._compiled = CompiledKernel(module, interface, machine, code)
        self._precision = metadata["input_dtype"], None
        kind, empty = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
        self._names = [each.name for each in self._compiled.interface.parameters]
        self._signature = inspect.Signature(
            [
                inspect.Parameter(x, kind, default=metadata["defaults"].get(x, empty))
                for x in self._names
            ]
        )
        self._checked_gpus: set[int] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        interface = self._compiled.interface
        named = dict(zip(self._names, args, strict=False))
        if len(args) > len(self._names) or named.keys() & kwargs.keys():
            raise TypeError(f"{interface.name} takes each of ({', '.join(self._names)}) once")
        arguments = bind(interface.name, self._signature, (), named | kwargs)
        call = describe_call(interface.name, arguments, interface.written, self._precision)
        for given, saved in zip(call.parameters, interface.parameters, strict=True):
            if given != saved and (given.dtype, saved.dtype) != ("int", "float"):
                raise TypeError(
                    f"{interface.name}: {given.name} is {_in_words(given)}, but the kernel was "
                    f"saved for {_in_words(saved)}"
                )
        if self._compiled.code is None:  # Its runner checks the device.
            self._check_device(call)
        self._compiled.run(call)

    def _check_device(self, call: Call) -> None:
        interface, machine = self._compiled.interface, self._compiled.machine
        if (call.device == CPU) != (machine.gpu is None):
            raise ValueError(
                f"{interface.name} was saved for {machine.gpu or 'the CPU'}, but the tensors are "
                f"on {call.device[0]}"
            )
        if call.device != CPU and call.device[1] not in self._checked_gpus:
            machine.check_gpu(call.device[1])
            self._checked_gpus.add(call.device[1])


def _in_words(parameter: Parameter) -> str:
    if parameter.rank is None:
        return f"a Python {parameter.dtype}"
    sharing = f"the same tensor as {parameter.same_as}" if parameter.same_as else "a tensor"
    return f"{sharing} of {parameter.dtype} with {parameter.rank} dimensions"
