"""The op table's samples as ONNX files, and sessions that take and give torch tensors."""

import collections
import ctypes
import itertools
import warnings
from pathlib import Path
from typing import NamedTuple

import onnx
import onnxruntime
import torch

import ort_bridge
from ort_bridge._format import DOMAIN
from tests.op_table import Case
from tests.support.accuracy import assert_accurate, to_float64
from tests.support.bridge_table import (
    contiguous,
)

ELEMENT_TYPES = {
    torch.float8_e4m3fn: onnx.TensorProto.FLOAT8E4M3FN,
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.bfloat16: onnx.TensorProto.BFLOAT16,
    torch.float32: onnx.TensorProto.FLOAT,
    torch.float64: onnx.TensorProto.DOUBLE,
    torch.int8: onnx.TensorProto.INT8,
    torch.uint8: onnx.TensorProto.UINT8,
    torch.int32: onnx.TensorProto.INT32,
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
    """A file that runs many cases. Its outputs are those of each case in turn."""

    path: Path
    feeds: dict[str, torch.Tensor]
    cases: list[Case]
    arguments: list[tuple]  # Each case's, with the contiguous tensors of `feeds`.

    def run(self, session):
        """Each case's result, as the op returns it, on the device of the feeds."""
        device = next(iter(self.feeds.values())).device
        outputs = (output.to(device) for output in run_session(session, self.feeds))
        counts = [len(case.ours._schema.returns) for case in self.cases]
        groups = [tuple(itertools.islice(outputs, count)) for count in counts]
        return [group[0] if len(group) == 1 else group for group in groups]

    def assert_accurate(self, session):
        for case, args, ours in zip(self.cases, self.arguments, self.run(session), strict=True):
            expected, what = case.pytorch(*args), f"{case.op.name} of {case.sample}"
            if args[0].dtype == torch.float64:
                torch.testing.assert_close(
                    ours, expected, rtol=1e-12, atol=1e-12, msg=f"{what}: {{}}".format
                )
            else:
                assert_accurate(ours, expected, case.pytorch(*map(to_float64, args)), what)


def export_samples(op, dtype, path, *, device="cpu", samples=None):
    """Exports the named samples of `op`, by default all, with every tensor as an input."""
    return export_cases([Case(op, sample) for sample in samples or op.samples], dtype, path, device)


def export_cases(cases, dtype, path, device="cpu"):
    arguments = [contiguous(case.args(device, dtype)) for case in cases]
    feeds = {
        f"{case.op.name}_{case.sample}_{index}": arg
        for case, args in zip(cases, arguments, strict=True)
        for index, arg in enumerate(args)
        if isinstance(arg, torch.Tensor)
    }

    def run_cases(*tensors):
        remaining = iter(tensors)
        return [
            case.ours(*(next(remaining) if isinstance(arg, torch.Tensor) else arg for arg in args))
            for case, args in zip(cases, arguments, strict=True)
        ]

    export_quietly(Function(run_cases), tuple(feeds.values()), path, input_names=list(feeds))
    return Samples(Path(path), feeds, cases, arguments)


def export_block(block, path, *, is_dynamic=True):
    """One of `transformer_blocks`, in grad mode and with weights that need gradients."""
    shapes = block.dynamic_shapes() if is_dynamic else None
    return export_quietly(block, block.inputs(*block.example_sizes), path, dynamic_shapes=shapes)


def node_type_of(row):
    return "".join(map(str.capitalize, row.split("_")))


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


def optimised_operators(path):
    """How many nodes of each type the CPU provider runs, without our library."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".optimised.onnx"))
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    graph = onnx.load(options.optimized_model_filepath).graph
    return collections.Counter(node.op_type for node in graph.node)


def stock_cuda_session(path):
    onnxruntime.preload_dlls()
    providers = [("CUDAExecutionProvider", {"use_tf32": "0"}), "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(path, providers=providers, enable_fallback=0)
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    return session


def kept_by_cuda_session(path):
    """A session, and the types of our nodes that it has kernels for. It inlines any others."""
    optimized = path.with_suffix(".optimized.onnx")
    options = {"use_tf32": False, "optimized_model_filepath": str(optimized)}
    session = ort_bridge.create_session(path, "cuda", **options)
    nodes = onnx.load(optimized).graph.node
    return session, [node.op_type for node in nodes if node.domain == DOMAIN]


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


def bind_tensors(session, inputs, outputs):
    binding = session.io_binding()

    def layout(tensor):
        return "cuda", 0, ELEMENT_TYPES[tensor.dtype], tensor.shape, tensor.data_ptr()

    for each, tensor in zip(session.get_inputs(), inputs, strict=True):
        binding.bind_input(each.name, *layout(tensor))
    for each, tensor in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_output(each.name, *layout(tensor))
    torch.cuda.synchronize()
    return binding


def our_node_types(path):
    onnx.checker.check_model(path, full_check=True)
    return [node.op_type for node in onnx.load(path).graph.node if node.domain == DOMAIN]
