"""`kernel`, and what it returns.

A first call goes through `_parse`, `_versions`, `_nests`, `_cpu` or `_gpu`, `_emit` and `_build`.
Every call goes through `_arguments`, `_bounds` and `_compiled`.
"""

import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from tvm_bridge.loops._arguments import Call, describe_call
from tvm_bridge.loops._build import build, device_of
from tvm_bridge.loops._compiled import bind, is_captured, shapes_and_scalars
from tvm_bridge.loops._statements import Parameter
from tvm_bridge.loops._variant import Pass, Variant
from tvm_bridge.loops.frontend._hints import Annotated, Settings
from tvm_bridge.loops.frontend._source import UNDEFINED, Source
from tvm_bridge.loops.frontend._variables import Variables
from tvm_bridge.loops.vendors._build import device_source
from tvm_bridge.loops.vendors._targets import (
    check_choice,
    is_other_vendors,
    kind_for,
    resolve_kernel_target,
    target_of,
)
from tvm_bridge.runtime._errors import KernelError
from tvm_bridge.runtime._targets import TargetLike

if TYPE_CHECKING:
    from torch_kernels.benchmark import Roofline
    from tvm_bridge.loops._profile import Profile
    from tvm_bridge.loops._tune import Tuning

# How many values of its globals a kernel keeps code for.
_MAX_VERSIONS = 16
# A graph may be replayed at any time, so its code is never unloaded.
_IN_CUDA_GRAPHS: set[Variant] = set()


@overload
def kernel(
    function: Callable[..., Any], *, passes: Sequence[Pass] = (), target: str | None = None
) -> "Kernel": ...
@overload
def kernel(
    *, passes: Sequence[Pass] = (), target: str | None = None
) -> Callable[[Callable[..., Any]], "Kernel"]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    *,
    passes: Sequence[Pass] = (),
    target: str | None = None,
) -> Any:
    """Compiles a function of `range` loops over tensors, which stores its results in them.

    Args:
        function: It may already have `optimize_hint` and `precision`.
        passes: TVM passes, or functions from an `IRModule` to one. They get the scheduled TIR.
        target: Where calls run: "llvm", "cuda", "opencl", "rocm" or "auto". By default, where the
            tensors are.

    Raises:
        KernelError: The function is outside the language. The message has its file and line.
    """
    if not isinstance(passes, Sequence) or not all(map(callable, passes)):
        raise TypeError(f"kernel: passes is {passes!r}, but needs to be a list of TVM passes")
    check_choice("kernel", target)
    if function is None:
        return functools.partial(kernel, passes=passes, target=target)
    if isinstance(function, Kernel):
        passes, target = [*function._passes, *passes], target or function._target
        return Kernel(function.function, function.settings, passes, target)
    if isinstance(function, Annotated):
        return Kernel(function.function, function.settings, passes, target)
    return Kernel(function, Settings(), passes, target)


class Kernel:
    """Call it as the function, with torch tensors or NumPy arrays, and Python numbers.

    It is compiled once for each device and each set of dtypes, whatever the sizes. A call
    takes `target` as `kernel` does, unless the function has a parameter of that name.

    Attributes:
        function: The plain Python function.
    """

    def __init__(
        self, function: Any, settings: Settings, passes: Sequence[Pass], target: str | None = None
    ) -> None:
        self._source = Source(function)
        Variables(self._source)  # Refuses a name that may be unset now, rather than at a call.
        functools.update_wrapper(self, function, updated=())
        self.function, self.settings, self._passes = function, settings, tuple(passes)
        self._target = target
        self._lock = threading.RLock()
        self._instance: Any = UNDEFINED
        # By a key for the globals, with the least recently used first, and then by the types.
        self._variants: dict[str, dict[tuple[Parameter, ...], Variant]] = {}
        # The globals as they last were, and their variants.
        self._latest: tuple[list[Any], dict[tuple[Parameter, ...], Variant]] = [], {}

    def __repr__(self) -> str:
        return f"<kernel {self._source.name} of {self._source.file}>"

    def __get__(self, instance: Any, owner: type | None = None) -> "Kernel":
        """A bound method, which shares what is compiled."""
        if instance is None or not self._source.instance or self._instance is not UNDEFINED:
            return self
        bound = object.__new__(Kernel)
        vars(bound).update(vars(self), _instance=instance)
        return bound

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Like a function, it is pickled by name, and is its own copy."""
        if self._instance is not UNDEFINED:
            return getattr, (self._instance, self._source.name)
        return str(self.function.__qualname__)

    def with_settings(self, settings: Settings) -> "Kernel":
        return Kernel(self.function, settings, self._passes, self._target).__get__(self._instance)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        torch = sys.modules.get("torch")
        if torch and torch.compiler.is_dynamo_compiling():
            torch.compiler.disable(self._call)(args, kwargs)
        else:
            self._call(args, kwargs)

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self._source.instance and self._instance is UNDEFINED and args:
            self.__get__(args[0])._call(args[1:], kwargs)
            return
        target = None
        if "target" in kwargs and "target" not in self._source.parameters:
            kwargs = dict(kwargs)
            target = kwargs.pop("target")
        call = self._describe(args, kwargs)
        self._run(self._variant(call.parameters), call, target)

    def _describe(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        source, precision = self._source, self.settings.precision
        arguments = bind(source.name, source.signature, args, kwargs)
        dtypes = precision.input, precision.output
        return describe_call(source.name, arguments, source.written, dtypes)

    def _constants(self) -> str:
        """It changes with the numbers that the kernel takes from outside."""
        return repr(_identity(tuple(self._source.outer_values(self._instance).values())))

    def _variant(self, parameters: tuple[Parameter, ...]) -> Variant:
        outer_values = self._source.outer_values(self._instance)
        values, (earlier, variants) = list(outer_values.values()), self._latest
        if len(values) != len(earlier) or not all(map(operator.is_, values, earlier)):
            key = repr(list(map(_identity, values)))
            with self._lock:
                variants = self._variants[key] = self._variants.pop(key, {})
                if len(self._variants) > _MAX_VERSIONS:
                    del self._variants[next(iter(self._variants))]
            self._latest = values, variants
        if (variant := variants.get(parameters)) is None:
            if self._source.instance and self._instance is UNDEFINED:
                raise TypeError(f"{self._source.name} is a method; take it from an instance")
            variant = Variant(self._source, self.settings, self._passes, parameters, outer_values)
            variant = variants.setdefault(parameters, variant)
        return variant

    def _kind(self, call: Call, target: str | None = None) -> str:
        return kind_for(self._source.name, call, self._target if target is None else target)

    def _native_kind(self, call: Call, method: str) -> str:
        if (kind := self._kind(call)) not in ("llvm", "cuda"):
            raise NotImplementedError(
                f"{self._source.name}: {method} is for llvm and cuda, not {kind}"
            )
        return kind

    def _run(self, variant: Variant, call: Call, target: str | None = None) -> None:
        kind = self._kind(call, target)
        if variant.has_constants and is_captured(call):
            _IN_CUDA_GRAPHS.add(variant)
        if variant.tuned and kind != "opencl" and (tuned := variant.tuned.get(tuning_key(call))):
            tuned(call)
            return
        if (key := (kind, call.device)) not in variant.compiled:
            with self._lock:
                if key not in variant.compiled:
                    variant.compiled[key] = variant.load_or_build(target_of(kind, call))
        variant.compiled[key].run(call)

    def source(self, *args: Any, target: TargetLike | None = None, tir: bool = False) -> str:
        """The code for arguments like these: CUDA C++, LLVM IR, or OpenCL C for OpenCL and ROCm.

        Args:
            args: As for a call, by position. Nothing runs.
            target: As for `save`; by default, where a call would run.
            tir: Gives the scheduled TIR instead, after the kernel's `passes`.
        """
        call = self._describe(args, {})
        resolved = (
            target_of(self._kind(call), call) if target is None else resolve_kernel_target(target)
        )
        mod, _ = self._variant(call.parameters).lowered(resolved)
        if tir:
            return str(mod.script())
        if is_other_vendors(resolved):
            return device_source(mod, resolved)
        module = build(mod, resolved)
        if device_of(resolved) == "cuda":
            return "\n".join(str(each.inspect_source()) for each in module.imports)
        return str(module.inspect_source("ll"))

    def save(
        self, path: str | os.PathLike[str], target: TargetLike | None = None, *args: Any
    ) -> None:
        """Compiles ahead of time, into one library for `tvm_bridge.load`.

        Args:
            path: It keeps its old content if this fails.
            target: As for `tvm_bridge.compile`, or "opencl", "rocm" or one such as
                `{"kind": "rocm", "mcpu": "gfx942"}`. By default the kernel's own, or else "auto".
            args: Arguments with the dtypes to compile for, of any size and on any device. Without
                them, tensors are float32, or as `precision` says.
        """
        variant = self._variant(self._describe(args, {}).parameters) if args else self._guess()
        defaults = {
            name: each.default
            for name, each in self._source.signature.parameters.items()
            if isinstance(each.default, int | float)
        }
        compiled = variant.build(
            resolve_kernel_target(self._target or "auto" if target is None else target)
        )
        call_form = {"defaults": defaults, "input_dtype": self.settings.precision.input}
        compiled.save(Path(path), call_form)

    def _guess(self) -> Variant:
        source, precision, parameters = self._source, self.settings.precision, []
        for name in source.parameters:
            if name in source.tensors:
                dtype = precision.output if name in source.written else precision.input
                parameters.append(Parameter(name, dtype or "float32", source.guess_rank(name)))
            else:
                parameters.append(Parameter(name, source.guess_scalar_type(name), None))
        try:
            return self._variant(tuple(parameters))
        except KernelError as error:
            guesses = ", ".join(f"{each.name}: {each.dtype}" for each in parameters)
            raise KernelError(
                f"{error}\nsave took the types to be {guesses}. For others, give it example "
                "arguments."
            ) from None

    def as_op(self, name: str, outputs: Any, backward: Callable[..., Any] | None = None) -> Any:
        """Registers the kernel under `torch.ops`, and returns that op.

        The op takes the parameters that the kernel only reads, and returns new tensors for those
        that it stores to. These start as zeros.

        Args:
            name: `"namespace::op"`, or `"op"` for `torch.ops.tvm_bridge.op`.
            outputs: Maps the op's arguments to a tensor with the output's shape and dtype; for
                several outputs, a list with one such function each.
            backward: Maps the outputs' gradients and then the op's arguments to one gradient, or
                None, per tensor argument. By default it is derived from the loops; where it cannot
                be, asking for a gradient is a `KernelError`.
        """
        from tvm_bridge.loops._op import register

        return register(self, name, outputs, backward)

    def profile(self, *args: Any, roofline: "Roofline | None" = None) -> "Profile":
        """Counts a call's operations and bytes, times it on copies, and finds it on the roofline.

        Args:
            args: As for a call, by position. They are not changed.
            roofline: The device's ceilings. By default they are measured, once a process.
        """
        from tvm_bridge.loops._profile import profile

        call = self._describe(args, {})
        self._native_kind(call, "profile")
        variant = self._variant(call.parameters)
        return profile(variant, call, functools.partial(self._run, variant), roofline)

    def tune(
        self,
        *args: Any,
        num_trials: int = 64,
        time_limit: float | None = None,
        log_file: str | os.PathLike[str] | None = None,
    ) -> "Tuning":
        """Searches with MetaSchedule for a faster kernel at these shapes and scalars.

        If it finds one, later calls with the same shapes and scalars run it.

        Args:
            args: As for a call, by position. They are not changed.
            num_trials: How many schedules to measure in all, counting those in the log.
            time_limit: Start nothing new after this many seconds.
            log_file: Where measurements are kept, and whence a later call resumes. By default it
                is in the cache's folder.
        """
        from tvm_bridge.loops._tune import tune

        call = self._describe(args, {})
        variant = self._variant(call.parameters)
        target = target_of(self._native_kind(call, "tune"), call)
        variant.tuned.pop(tuning_key(call), None)
        default = functools.partial(self._run, variant)
        result, tuned = tune(variant, call, target, default, num_trials, time_limit, log_file)
        if result.is_used:
            variant.tuned[tuning_key(call)] = tuned
        return result


def _identity(value: Any) -> Any:
    """Equal for values that give the same code. Of an object, only its attributes can be used."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    if isinstance(value, int | float | np.generic):
        return value
    if isinstance(value, Source):
        return value.fingerprint
    return id(value) if callable(value) else type(value)


def tuning_key(call: Call) -> tuple[Any, ...]:
    return call.device, repr(shapes_and_scalars(call))
