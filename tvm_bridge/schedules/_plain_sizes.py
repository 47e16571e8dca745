"""Hides the formulas of dynamic sizes from TVM's analysis of indices.

That analysis ends in an internal error on loops of 8 by `n + 2` by 16 steps, but not on those of 8
by `m` by 16.
"""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

# Small enough for TVM to multiply it by a window's stride.
_BEYOND_ANY_SIZE = 2**48


def with_plain_sizes(function: Any) -> Any:
    """The same function, which reads a parameter's size from it, and sees any other as one term."""
    given = _formulas([x for each in function.params for x in getattr(each.ty, "shape", ())])
    variables = [tirx.Var(f"size{i}", each.ty) for i, each in enumerate(given)]
    function = _replace(function, given, variables, "pre")
    inner = _formulas(_invariant_extents(function))
    terms = [tirx.Min(each, tirx.IntImm(each.ty, _BEYOND_ANY_SIZE)) for each in inner]
    return _replace(function, inner, terms, "post")


def prepare_search_for_reshapes(mod: tvm.IRModule) -> None:
    """Changes only the functions that it fails on, because formulas are what shows a reshape."""
    for name, function in mod.functions_items():
        if isinstance(function, tirx.PrimFunc):
            try:
                relax.analysis.has_reshape_pattern(function)
            except tvm.error.InternalError:
                mod[name] = with_plain_sizes(function)


def _formulas(sizes: Sequence[Any]) -> list[Any]:
    return [each for each in sizes if isinstance(each, tirx.Add | tirx.Sub)]


def _invariant_extents(function: Any) -> list[Any]:
    loops: list[Any] = []
    tvm_ffi.structural_walk(function.body, (tirx.For, loops.append))
    sizes = set(tirx.analysis.undefined_vars(function.body))
    return [x.extent for x in loops if sizes.issuperset(tirx.analysis.undefined_vars(x.extent))]


def _replace(function: Any, olds: Sequence[Any], news: Sequence[Any], order: str) -> Any:
    def replace(node: Any) -> Any:
        pairs = zip(olds, news, strict=True)
        return next((new for old, new in pairs if tvm_ffi.structural_equal(node, old)), node)

    if not olds:
        return function
    return tvm_ffi.structural_map(function, (tuple(set(map(type, olds))), replace), order=order)
