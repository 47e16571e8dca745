"""Loads the binding, and gives each raw op the signature of its row."""

import ctypes
import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from torch_kernels_common import c_api, tensorflow_build

_path = tensorflow_build.library_path()
if not _path.is_file():
    raise ImportError(
        f"torch_kernels is not compiled for TensorFlow {tf.__version__}: {_path} is missing. "
        f"Run `{tensorflow_build.COMMAND}`."
    )
_raw_ops = tf.load_op_library(str(_path))
_binding = ctypes.CDLL(str(_path))
_binding.tk_tensorflow_output_types.restype = None

# The values of TkKind.
_TENSOR, _OPTIONAL_TENSOR, _FLOAT, _INT, _BOOL, _OPTIONAL_DTYPE, _OPTIONAL_FLOAT = range(7)
_OPTIONAL = _OPTIONAL_TENSOR, _OPTIONAL_DTYPE, _OPTIONAL_FLOAT
_SCALARS: dict[int, tuple[type, Callable[[Any], Any], str]] = {
    _FLOAT: (numbers.Real, float, "a number"),
    _OPTIONAL_FLOAT: (numbers.Real, float, "a number or None"),
    _INT: (numbers.Integral, int, "an integer"),
    _BOOL: (bool, bool, "a bool"),
}


def type_name(name: str) -> str:
    """What a graph calls the op."""
    words = ["Private"] * name.startswith("_") + [word.capitalize() for word in name.split("_")]
    return "TorchKernels" + "".join(words)


@functools.cache
def function(name: str) -> Callable[..., Any]:
    row, raw_op = c_api.rows()[name], getattr(_raw_ops, type_name(name))
    parameters = row.parameters[: row.parameter_count]
    kinds = {each.name.decode(): each.kind for each in parameters}
    signature = inspect.Signature([_describe(each) for each in parameters])

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        bound.apply_defaults()
        given = {
            key: _convert(f"{name}: {key}", kinds[key], value)
            for key, value in bound.arguments.items()
            if value is not None or kinds[key] not in _OPTIONAL
        }
        lists: dict[str, list[Any]] = {
            key: [given[key]] if key in given else [] for key in kinds if kinds[key] in _OPTIONAL
        }
        types = _output_types(name, tuple((key, _static(value)) for key, value in given.items()))
        outputs = raw_op(**given | lists, Tout=types)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"The op `{name}` of the op table."
    vars(call)["__signature__"] = signature
    # It has no control flow on tensors to convert.
    converted: Callable[..., Any] = tf.autograph.experimental.do_not_convert(call)
    return converted


def _describe(parameter: Any) -> inspect.Parameter:
    value = parameter.default
    scalars = {_FLOAT: value.real, _INT: value.integer, _BOOL: bool(value.integer)}
    default = scalars.get(parameter.kind) if parameter.has_default else inspect.Parameter.empty
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(parameter.name.decode(), kind, default=default)


def _convert(subject: str, kind: int, value: Any) -> Any:
    if kind in _SCALARS:
        accepted, plain, needed = _SCALARS[kind]
        if not isinstance(value, accepted):
            raise TypeError(f"{subject} is {value!r}, but needs to be {needed}")
        return plain(value)
    is_dtype = kind == _OPTIONAL_DTYPE
    try:
        converted = tf.as_dtype(value) if is_dtype else tf.convert_to_tensor(value)
    except (TypeError, ValueError) as error:
        needed = "a dtype" if is_dtype else "a tensor"
        raise TypeError(f"{subject} needs to be {needed}: {error}") from error
    if (dtype := (converted if is_dtype else converted.dtype).name) not in c_api.DTYPES:
        raise TypeError(f"{subject} has dtype {dtype}, but needs one of {', '.join(c_api.DTYPES)}")
    return converted


def _static(value: Any) -> Any:
    """What is known of an argument while tracing. A tensor of unknown rank passes for a matrix."""
    if isinstance(value, tf.Tensor):
        shape = (None, None) if value.shape.rank is None else value.shape
        return c_api.View(value.dtype.name, tuple(-1 if size is None else size for size in shape))
    return value.name if isinstance(value, tf.DType) else value


@functools.lru_cache(maxsize=4096)
def _output_types(name: str, arguments: tuple[tuple[str, Any], ...]) -> list[Any]:
    """Those of the first input where the core cannot tell. The op then reports what is wrong."""
    row, first = c_api.rows()[name], tf.as_dtype(arguments[0][1].dtype).as_datatype_enum
    types = (ctypes.c_int32 * row.output_count)(*[first] * row.output_count)
    _binding.tk_tensorflow_output_types(ctypes.byref(row), c_api.pack(name, dict(arguments)), types)
    return [tf.as_dtype(each) for each in types]
