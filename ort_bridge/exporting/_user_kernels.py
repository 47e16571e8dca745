"""Turns each call of a user's kernel into a node, and compiles the library that serves those.

Until the library is built, such a node is in a draft domain and has a key, by which it finds its
call in the traced graph.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnx.defs import OpSchema
from onnx_ir.passes.common import NameFixPass
from onnx_ir.tensor_adapters import from_torch_dtype

from ort_bridge._format import DOMAIN
from ort_bridge.exporting._bodies import all_nodes
from ort_bridge.exporting._linking import link, op_type, with_cuda
from ort_bridge.exporting._node_types import ONNX_DTYPES
from ort_bridge.rewriting.narrow_floats import cast_to
from torch_kernels_common.files import check_writable, drafting
from torch_kernels_common.user_kernels import OPS, NativeCall, TracedCall

_DRAFT = f"{DOMAIN}.draft"
_KEY = "call"


def user_kernel_translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    return {op: _translator(op) for op in OPS.values()}


@contextlib.contextmanager
def kernel_library(
    programs: Sequence[torch.onnx.ONNXProgram | None], path: Path, cuda_kernels: bool | None
) -> Iterator[list[Path]]:
    """Completes such nodes. Any library moves beside `path`, unless the block raises."""
    present = [each for each in programs if each is not None]
    nodes = [node for each in present for node in all_nodes(each.model) if node.domain == _DRAFT]
    if not nodes:
        for program in present:
            _replace_draft(program.model, None)
        yield []
        return
    library = path.with_suffix(".kernels.so")
    check_writable(library)
    traced = {_key(*call[:2]): call for each in present for call in _calls_in(each)}
    keys = [node.attributes.pop(_KEY).as_string() for node in nodes]
    distinct = list(dict.fromkeys(keys))
    calls = [traced[key] for key in distinct]
    code = calls[0].op.python_kernel.compile_calls(calls, with_cuda=with_cuda(cuda_kernels))
    with drafting(path.parent) as folder:
        domain = link(code, folder / library.name)
        for node, number in zip(nodes, map(distinct.index, keys), strict=True):
            node.domain, node.op_type = domain, op_type(code, number)
            _cast_inputs(node, code.calls[number])
        for program in present:
            _replace_draft(program.model, domain)
            NameFixPass()(program.model)
        yield [folder / library.name]


def _translator(op: Any) -> Callable[..., Any]:
    def translate(*args: Any, **kwargs: Any) -> Any:
        arguments = _with_defaults(op, args, kwargs)
        pairs = list(zip(op._schema.arguments, arguments, strict=True))
        tensors = [value for each, value in pairs if isinstance(each.type, torch.TensorType)]
        schema = _schema(len(tensors), len(op._schema.returns))
        emit = onnxscript.values.Op(onnxscript.values.Opset(_DRAFT, 1), schema.name, schema)
        return emit(*tensors, **{_KEY: _key(op, arguments)})

    return translate


def _schema(inputs: int, outputs: int) -> OpSchema:
    formals = [OpSchema.FormalParameter(f"x{i}", f"T{i}") for i in range(inputs + outputs)]
    dtypes = [f"tensor({dtype.name.lower()})" for dtype in ONNX_DTYPES.values()]
    return OpSchema(
        "Kernel",
        _DRAFT,
        1,
        inputs=formals[:inputs],
        outputs=formals[inputs:],
        type_constraints=[(each.type_str, dtypes, "") for each in formals],
        attributes=[OpSchema.Attribute(_KEY, OpSchema.AttrType.STRING)],
    )


def _with_defaults(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    rest = op._schema.arguments[len(args) :]
    return [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]


def _key(op: Any, arguments: Sequence[Any]) -> str:
    """The same for a node's values as for the traced tensors."""

    def describe(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return from_torch_dtype(value.dtype), list(map(str, value.shape))
        if isinstance(value, ir.Value):
            return value.dtype, list(map(str, value.shape or ()))
        if not isinstance(value, int | float):
            raise NotImplementedError(
                f"export: {op.name()} is given {value}, but a kernel's scalars must be constants; "
                "read a size from .shape"
            )
        return value

    return f"{op.name()}{list(map(describe, arguments))}"


def _calls_in(program: torch.onnx.ONNXProgram) -> Iterator[TracedCall]:
    assert program.exported_program is not None
    modules = program.exported_program.graph_module.modules()
    keys = [x.attributes[_KEY].as_string() for x in all_nodes(program.model) if x.domain == _DRAFT]
    # Without those that the user has translated.
    names = {key.partition("[")[0] for key in keys}
    for graph in (each.graph for each in modules if isinstance(each, torch.fx.GraphModule)):
        for node in graph.nodes:
            op: Any = node.target
            if hasattr(op, "python_kernel") and op.name() in names:
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
                result = node.meta["val"]
                outputs = [result] if isinstance(result, torch.Tensor) else result
                yield TracedCall(op, _with_defaults(op, args, kwargs), outputs)


def _cast_inputs(node: ir.Node, call: NativeCall) -> None:
    """To the dtype that the kernel's `precision` asks for."""
    for index, (value, operand) in enumerate(zip(node.inputs, call.inputs, strict=True)):
        dtype = from_torch_dtype(getattr(torch, operand.dtype))
        if value is not None and value.dtype != dtype:
            node.prepend(converted := cast_to(value, dtype))
            node.replace_input_with(index, converted.outputs[0])


def _replace_draft(model: ir.Model, domain: str | None) -> None:
    for imports in (model.opset_imports, *(x.opset_imports for x in model.functions.values())):
        if imports.pop(_DRAFT, None) and domain:
            imports[domain] = 1
