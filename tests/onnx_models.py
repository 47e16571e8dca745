"""The op table's samples as ONNX files, and sessions that take and give torch tensors."""

import ctypes
import warnings
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime
import torch
from accuracy import assert_accurate, to_float64
from op_table import Case

import ort_bridge

ELEMENT_TYPES = {
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.bfloat16: onnx.TensorProto.BFLOAT16,
    torch.float32: onnx.TensorProto.FLOAT,
    torch.float64: onnx.TensorProto.DOUBLE,
    torch.int64: onnx.TensorProto.INT64,
    torch.bool: onnx.TensorProto.BOOL,
}
_DTYPES = {element_type: dtype for dtype, element_type in ELEMENT_TYPES.items()}


class Function(torch.nn.Module):
    """A function of tensors, as a module to export."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *tensors):
        return self.function(*tensors)


def export_quietly(model, args, path, **options):
    """`ort_bridge.export`, without the notice about float32."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This model is exported in float32")
        return ort_bridge.export(model, args, path, **options)


class Samples(NamedTuple):
    """A file that runs many cases of one op. Its outputs are those of each case in turn."""

    path: Path
    feeds: dict[str, torch.Tensor]
    cases: list[Case]
    arguments: list[tuple]  # Each case's, with the contiguous tensors of `feeds`.

    def run(self, session):
        """Each case's result, as the op returns it, on the device of the feeds."""
        device = next(iter(self.feeds.values())).device
        outputs = [output.to(device) for output in run_session(session, self.feeds)]
        count = len(outputs) // len(self.cases)
        groups = [tuple(outputs[start : start + count]) for start in range(0, len(outputs), count)]
        return outputs if count == 1 else groups

    def assert_accurate(self, session):
        for case, args, ours in zip(self.cases, self.arguments, self.run(session), strict=True):
            expected = case.pytorch(*args)
            if args[0].dtype == torch.float64:
                torch.testing.assert_close(
                    ours, expected, rtol=1e-12, atol=1e-12, msg=f"{case.sample}: {{}}".format
                )
            else:
                assert_accurate(ours, expected, case.pytorch(*map(to_float64, args)), case.sample)


def export_samples(op, dtype, path, *, device="cpu", samples=None):
    """Exports the named samples of `op`, by default all, with every tensor as an input."""
    cases = [Case(op, sample) for sample in samples or op.samples]
    feeds, arguments = {}, []
    for case in cases:
        args = list(case.args(device, dtype))
        for index, arg in enumerate(args):
            if isinstance(arg, torch.Tensor):
                args[index] = arg.clone(memory_format=torch.contiguous_format)
                feeds[f"{case.sample}_{index}"] = args[index]
        arguments.append(tuple(args))

    def run_cases(*tensors):
        remaining = iter(tensors)
        return [
            case.ours(*(next(remaining) if isinstance(arg, torch.Tensor) else arg for arg in args))
            for case, args in zip(cases, arguments, strict=True)
        ]

    export_quietly(Function(run_cases), tuple(feeds.values()), path, input_names=list(feeds))
    return Samples(Path(path), feeds, cases, arguments)


def cpu_session(path, *, with_library=False, disabled_optimizers=()):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if with_library:
        ort_bridge.register_custom_ops(options)
    return onnxruntime.InferenceSession(
        path,
        options,
        providers=["CPUExecutionProvider"],
        disabled_optimizers=set(disabled_optimizers),
    )


def run_session(session, feeds):
    """The outputs as CPU tensors. `feeds` has tensors of any dtype and device, by name or in order.

    NumPy has no bfloat16, so the bytes are copied.
    """
    if not isinstance(feeds, dict):
        feeds = dict(zip((each.name for each in session.get_inputs()), feeds, strict=True))
    values = {name: _to_ort(tensor) for name, tensor in feeds.items()}
    names = [output.name for output in session.get_outputs()]
    return [_to_torch(value) for value in session.run_with_ort_values(names, values)]


def _to_ort(tensor):
    tensor = tensor.detach().cpu().contiguous()
    element_type = ELEMENT_TYPES[tensor.dtype]
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(tensor.shape), element_type)
    if tensor.numel():
        ctypes.memmove(value.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return value


def _to_torch(value):
    assert value.device_name() == "cpu", "a plain run gives its outputs on the host"
    tensor = torch.empty(value.shape(), dtype=_DTYPES[value.element_type()])
    if tensor.numel():
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor
