"""The calls of a model's kernels, compiled as `torch_kernels_common.user_kernels` describes.

Each variant has the two versions that a call from Python would run. Each call has its own plan.
"""

import struct
from collections.abc import Sequence

from torch_kernels_common.user_kernels import Functions, NativeCall, NativeCode, Operand, TracedCall
from tvm_bridge.loops._build import FUNCTIONS, function_name, to_function
from tvm_bridge.loops._compiled import Workspace
from tvm_bridge.loops._statements import Parameter
from tvm_bridge.loops._variant import Variant
from tvm_bridge.loops.native._objects import TARGETS, Entry, compile_entries
from tvm_bridge.loops.native._plan import Planner
from tvm_bridge.loops.native._sizes import fixed_size

_SCRATCH_WORD = 1
_MOST_TEMPORARIES = 10


def compile_calls(calls: Sequence[TracedCall], *, with_cuda: bool) -> NativeCode:
    devices = ["cpu", "cuda"] if with_cuda else ["cpu"]
    entries: dict[str, dict[str, Entry]] = {device: {} for device in devices}
    lowered: dict[tuple[Variant, str], tuple[list[str], Workspace]] = {}
    described = []
    for number, call in enumerate(calls):
        planner, functions = Planner(call), {}
        for device in devices:
            prefix = function_name(f"{number}_{device}")
            if (key := (planner.variant, device)) not in lowered:
                mod, workspace = planner.variant.lowered(TARGETS[device])
                lowered[key] = [f"{prefix}_fast", f"{prefix}_general"], workspace
                for name, is_fast in zip(lowered[key][0], (True, False), strict=True):
                    version = workspace.version(is_fast=is_fast)
                    places = _places(planner, workspace.temporaries[version])
                    entries[device][name] = Entry(mod[FUNCTIONS[version]], places)
            names, workspace = lowered[key]
            plan = to_function(planner.program(device, workspace), "cpu", None)
            entries["cpu"][f"{prefix}_plan"] = Entry(plan, _places(planner, ()))
            functions[device] = Functions(f"{prefix}_plan", *names)
        described.append(_describe(planner, functions))
    files = (compile_entries(entries[device], device) for device in devices)
    return NativeCode(described, {name: data for each in files for name, data in each.items()})


def _in_order_of_words(planner: Planner) -> list[Parameter]:
    """The scalars, the inputs and the outputs."""
    named = {each.name: each for each in planner.variant.program.parameters}
    in_order = (named[name] for name in (*planner.op.inputs, *planner.op.outputs))
    return sorted(in_order, key=lambda each: each.rank is not None)


def _places(planner: Planner, temporaries: Sequence[str]) -> list[int]:
    """The words of the parameters that `to_function` gives a function."""
    own, spare, start = {}, {}, _SCRATCH_WORD + 1
    for each in _in_order_of_words(planner):
        sizes = start + 1 + (0 if each.rank is None else _MOST_TEMPORARIES)
        end = sizes + (each.rank or 0)
        own[each.name], spare[each.name] = (
            [start, *range(sizes, end)],
            list(range(start + 1, sizes)),
        )
        start = end
    places = (x for each in planner.variant.program.parameters for x in own[each.name])
    return [_SCRATCH_WORD, *places, *(spare[name].pop(0) for name in temporaries)]


def _describe(planner: Planner, functions: dict[str, Functions]) -> NativeCall:
    program, scalars, tensors = planner.variant.program, [], []
    for each in _in_order_of_words(planner):
        value = planner.values[each.name]
        if each.rank is not None:
            tensors.append(Operand(each.name, each.dtype, tuple(map(fixed_size, value.shape))))
        else:
            scalars.append(_bits_of(value) if each.dtype == "float" else int(value))
    fields = {each.name: f"{{{each.name}.shape}}" for each in tensors}
    errors = [str(site.without_folders().exception("{value}", fields)) for site in program.sites]
    count = len(tensors) - len(planner.op.outputs)
    return NativeCall(program.name, scalars, tensors[:count], tensors[count:], errors, functions)


def _bits_of(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])
