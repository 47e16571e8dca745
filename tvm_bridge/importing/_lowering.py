"""From an imported module to the TIR functions that are then scheduled or tuned."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax
from tvm.target import Target

from tvm_bridge.importing._convert import MAINS
from tvm_bridge.importing._kernels import Kernels, kernels_of
from tvm_bridge.loops._inline import choose_forms, fold_constants_but_kernels
from tvm_bridge.runtime._targets import TargetLike, resolve_target
from tvm_bridge.schedules._default import is_scheduled
from tvm_bridge.schedules._plain_sizes import prepare_search_for_reshapes

# An attribute of `main`, with the kind of target that it was lowered for.
_LOWERED_FOR = "torch_kernels.lowered_for"

_OPAQUE_PATTERN = 8  # Of TVM's OpPatternKind: never fused.


def lower(
    mod: tvm.IRModule, params: Mapping[str, Any] | None, target: TargetLike = "auto"
) -> tvm.IRModule:
    """The module for `target`, with its weights bound, legalised and fused, but not scheduled.

    `mod` is not changed. A module that is already lowered is returned as it is.
    """
    target = resolve_target(target)
    if "main" not in mod or not isinstance(mod["main"], relax.Function):
        raise ValueError("the module has no Relax function named main")
    if lowered_for := mod["main"].attrs.get(_LOWERED_FOR):
        if lowered_for != target.kind.name:
            raise ValueError(
                f"the module was lowered for {lowered_for}, but the target is {target.kind.name}"
            )
        return mod

    mod = _choose_main(mod, target)
    choose_forms(mod, target)
    mod["main"] = _bind_weights(mod["main"], params or {})
    with target:
        mod = tvm.transform.Sequential(
            [
                relax.transform.CanonicalizeBindings(),
                relax.backend.DispatchSampling(),
                relax.backend.DispatchSortScan(),
                relax.transform.DecomposeOpsForInference(),
                relax.transform.LegalizeOps(),
                relax.transform.AnnotateTIROpPattern(),
            ]
        )(mod)
        mod = fold_constants_but_kernels(mod)
        for name, function in mod.functions_items():
            if is_scheduled(function) or _takes_a_size(function):
                mod[name] = function.with_attr("op_pattern", _OPAQUE_PATTERN)
        mod = relax.transform.FuseTIR()(relax.transform.FuseOps()(mod))
        # Reshapes become views here, so that nobody tunes them.
        prepare_search_for_reshapes(mod)
        mod = relax.transform.DeadCodeElimination()(relax.transform.RewriteDataflowReshape()(mod))
    mod["main"] = mod["main"].with_attr(_LOWERED_FOR, target.kind.name)
    return mod


def _takes_a_size(function: Any) -> bool:
    """As a number. TVM fails to fuse such a function."""
    is_kernel = isinstance(function, tvm.tirx.PrimFunc)
    return is_kernel and any(map(tvm.ir.is_prim_var, function.params))


def _choose_main(mod: tvm.IRModule, target: Target) -> tvm.IRModule:
    mod = mod.clone()
    for kernels, name in MAINS.items():
        if kernels is not Kernels.NONE and name in mod:
            if kernels <= kernels_of(target):
                mod["main"] = mod[name].with_attr("global_symbol", "main")
            del mod[name]
    return relax.transform.DeadCodeElimination()(mod)


def _bind_weights(main: relax.Function, params: Mapping[str, Any]) -> relax.Function:
    if "num_input" not in main.attrs:
        return main.bind_params(dict(params)) if params else main
    weights = list(main.params)[int(main.attrs["num_input"]) :]
    if missing := [str(weight.name) for weight in weights if weight.name not in params]:
        raise ValueError(
            f"params lacks {len(missing)} of the module's weights, such as {missing[0]!r}. Pass "
            "the params that convert_to_relax returned."
        )
    return main.bind_params({weight: params[weight.name] for weight in weights})
