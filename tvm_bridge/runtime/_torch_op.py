"""Turns a compiled TVM function into a PyTorch op."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import tvm
import tvm_ffi
from torch import Tensor
from torch.autograd import forward_ad

from tvm_bridge.runtime._tensors import on_current_stream, to_tvm
from tvm_bridge.runtime._threads import guard_later_forks

Output = Callable[..., Tensor]

_DEFAULT_NAMESPACE = "tvm_bridge"
_SCALAR_TYPES = ("int", "float", "bool")


def as_torch_op(
    name: str,
    module: Any,
    outputs: Output | Sequence[Output],
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Registers a TVM function under `torch.ops`, and returns that op.

    Args:
        name: `"namespace::op"`, or `"op"` for `torch.ops.tvm_bridge.op`.
        module: What `tvm.compile` or `tvm.runtime.load_module` returns, of which the function
            named as the op is taken, or else `main`; or a function itself. It takes the inputs and
            then the outputs to write.
        outputs: Maps the inputs to a tensor with the output's shape and dtype, such as
            `lambda a, b: a.new_empty(len(a), b.shape[1])`; for several outputs, one of these each.
            Its parameters are the op's: tensors, unless annotated as `int`, `float` or `bool`.
        backward: Maps the outputs' gradients and then the inputs to one gradient, or None, per
            tensor input. It is written in PyTorch ops, which may be others of this kind.
    """
    name = qualified_name("as_torch_op", name)
    function = _find_function(module, name.partition("::")[2])
    descriptions = output_functions("as_torch_op", outputs)

    def write(inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
        arguments = [to_tvm(arg) if isinstance(arg, Tensor) else arg for arg in inputs]
        if results[0].is_cpu:
            guard_later_forks()
        with on_current_stream(results[0].device):
            function(*arguments, *(to_tvm(result, copy=False) for result in results))

    return register_op(name, _parameters_of(descriptions[0]), descriptions, write, backward)


def qualified_name(caller: str, name: str) -> str:
    parts = re.fullmatch(r"(?:([A-Za-z_]\w*)::)?([A-Za-z_]\w*)", name, re.ASCII)
    if parts is None:
        raise ValueError(f"{caller}: name is {name!r}, but needs to be 'op' or 'namespace::op'")
    return f"{parts[1] or _DEFAULT_NAMESPACE}::{parts[2]}"


def output_functions(caller: str, outputs: Output | Sequence[Output]) -> list[Output]:
    descriptions = list(outputs) if isinstance(outputs, Sequence) else [outputs]
    if not descriptions or not all(map(callable, descriptions)):
        raise TypeError(f"{caller}: outputs is {outputs!r}, but needs a function per output")
    return descriptions


def register_op(
    name: str,
    parameters: Mapping[str, str],
    descriptions: Sequence[Output],
    write: Callable[[Sequence[Any], Sequence[Tensor]], None],
    backward: Callable[..., Any] | None,
    defaults: Sequence[float] = (),
) -> Any:
    """`parameters` has each one's type in a schema, and `defaults` are those of the last ones.

    `write` fills new outputs from the inputs.
    """
    is_tensor = [kind == "Tensor" for kind in parameters.values()]
    required = len(parameters) - len(defaults)

    def completed(args: Sequence[Any]) -> list[Any]:
        """The dispatcher leaves out last arguments that have their defaults."""
        return [*args, *defaults[len(args) - required :]]

    def allocate(*args: Any) -> Any:
        device = _device_of(name, args)
        models = [describe(*completed(args)) for describe in descriptions]
        if not all(isinstance(model, Tensor) for model in models):
            raise TypeError(f"{name}: each function in `outputs` needs to return one tensor")
        results = tuple(torch.empty(x.shape, dtype=x.dtype, device=device) for x in models)
        return results if len(results) > 1 else results[0]

    def run(*args: Any) -> Any:
        if forward_ad._current_level >= 0:
            # PyTorch would drop the tangents silently.
            raise NotImplementedError(f"{name} has no forward-mode derivative")
        results = allocate(*args)
        write(completed(args), _as_tuple(results))
        return results

    endings = [""] * required + [f"={value!r}" for value in defaults]
    declared = zip(parameters.items(), endings, strict=True)
    arguments = ", ".join(f"{kind} {parameter}{ending}" for (parameter, kind), ending in declared)
    returns = ", ".join(["Tensor"] * len(descriptions))
    schema = f"({arguments}) -> {f'({returns})' if len(descriptions) > 1 else returns}"
    definition = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    definition.register_fake(allocate)
    if backward is not None:
        _register_backward(name, definition, backward, is_tensor)
    namespace, _, op_name = name.partition("::")
    return getattr(getattr(torch.ops, namespace), op_name)


def _find_function(module: Any, name: str) -> Any:
    if isinstance(module, tvm.runtime.Executable):
        module = module.jit()
    if isinstance(module, tvm_ffi.Function):
        return module
    if not isinstance(module, tvm_ffi.Module):
        raise TypeError(
            f"as_torch_op: module is a {type(module).__name__}, but needs to be a compiled TVM "
            "module or function; call tvm.compile first"
        )
    for candidate in (name, "main"):
        if module.implements_function(candidate, query_imports=True):
            return module.get_function(candidate, query_imports=True)
    raise ValueError(f"as_torch_op: the module has no function {name!r}, and no 'main'")


def _parameters_of(describe: Output) -> dict[str, str]:
    """Each parameter's type in a schema, by its name."""
    kinds = {}
    for name, parameter in inspect.signature(describe).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            raise TypeError(f"as_torch_op: outputs takes {parameter}, but needs to name each input")
        annotation = str(getattr(parameter.annotation, "__name__", parameter.annotation))
        kinds[name] = annotation if annotation in _SCALAR_TYPES else "Tensor"
    if "Tensor" not in kinds.values():
        raise TypeError("as_torch_op: outputs needs to take at least one tensor")
    return kinds


def _device_of(name: str, args: Sequence[Any]) -> torch.device:
    first, *others = (arg.device for arg in args if isinstance(arg, Tensor))
    if any(device != first for device in others):
        raise RuntimeError(f"{name}: the inputs are on {[first, *others]}, but need one device")
    return first


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,)


def _register_backward(
    name: str, definition: Any, backward: Callable[..., Any], is_tensor: Sequence[bool]
) -> None:
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*(arg for arg in inputs if isinstance(arg, Tensor)))
        ctx.scalars = [arg for arg in inputs if not isinstance(arg, Tensor)]

    def differentiate(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors, scalars = iter(ctx.saved_tensors), iter(ctx.scalars)
        inputs = [next(tensors if flag else scalars) for flag in is_tensor]
        gradients = _as_tuple(backward(*grads, *inputs))
        if len(gradients) != sum(is_tensor):
            raise RuntimeError(
                f"{name}: backward returned {len(gradients)} gradients, but needs to return "
                f"{sum(is_tensor)}, one per tensor input"
            )
        remaining = iter(gradients)
        return tuple(next(remaining) if flag else None for flag in is_tensor)

    definition.register_autograd(differentiate, setup_context=save)
