"""From a parsed program to its scheduled versions, with hints checked on the way."""

import dataclasses

from tvm_bridge.loops._expressions import Expr
from tvm_bridge.loops._statements import Loop, Nest, Program, walk
from tvm_bridge.loops.analysis._endless import stopping_at_errors
from tvm_bridge.loops.analysis._nests import NestFinder
from tvm_bridge.loops.analysis._versions import fast_version, general_version
from tvm_bridge.loops.codegen._cpu import schedule_for_cpu
from tvm_bridge.loops.codegen._gpu import schedule_for_gpu
from tvm_bridge.loops.codegen._gpu_tiling import TilingError
from tvm_bridge.loops.frontend._hints import Hints
from tvm_bridge.loops.frontend._parse import loop_line, loop_name
from tvm_bridge.loops.frontend._source import Source
from tvm_bridge.runtime._errors import KernelError


def with_nests(program: Program, hints: Hints, source: Source, *, is_fast: bool) -> Program:
    """One version, with its nests fused and marked."""
    finder = NestFinder(hints)
    body = fast_version(program.body) if is_fast else general_version(program.body)
    result = dataclasses.replace(program, body=finder.find(body, may_compare_extents=is_fast))
    if is_fast:
        _check_hints(program, result, hints, finder, source)
    return result


def schedule(
    program: Program, hints: Hints, source: Source, device: str, *, is_fast: bool, is_ordered: bool
) -> Program:
    program = with_nests(program, hints, source, is_fast=is_fast)
    program = dataclasses.replace(program, body=stopping_at_errors(program.body))
    if device == "cpu":
        return schedule_for_cpu(program, hints, is_fast=is_fast)
    try:
        return schedule_for_gpu(program, hints, is_fast=is_fast, is_ordered=is_ordered)
    except TilingError as error:
        raise source.error(source.definition, str(error)) from None


def _check_hints(
    original: Program, program: Program, hints: Hints, finder: NestFinder, source: Source
) -> None:
    def refuse(hint: str, loop: Expr | None, reason: str) -> KernelError:
        line = source.definition.lineno + (loop_line(loop) if loop else 0)
        return source.error_at(
            line, f"the hint {hint}={getattr(hints, hint)!r} is refused: {reason}"
        )

    def refuse_order(hint: str, candidates: list[Expr], otherwise: str) -> KernelError:
        loop = next((each for each in candidates if each in finder.obstacles), None)
        if loop is None:
            return refuse(hint, next(iter(candidates), None), otherwise)
        reason = f"it could change the result, as the loop over {loop_name(loop)} "
        return refuse(hint, loop, reason + finder.obstacles[loop])

    loops = [x.counter for x in walk(original.body) if isinstance(x, Loop)]
    in_order = [x.counter for x in walk(program.body) if isinstance(x, Loop)]
    depth = max((len(x.axes) for x in walk(program.body) if isinstance(x, Nest)), default=0)
    for hint in "parallel", "vectorize", "tile", "per_thread":
        value = getattr(hints, hint)
        items = value if isinstance(value, tuple) else (value,) if value else ()
        names = [item for item in items if isinstance(item, str)]
        for name in names:
            if name not in map(loop_name, loops):
                raise refuse(hint, None, f"no loop is over {name}")
            if stuck := [each for each in in_order if loop_name(each) == name]:
                reason = f"the loop over {name} cannot be moved outside the code around it"
                raise refuse_order(hint, stuck, reason)
        if not names and len(items) > depth:
            raise refuse_order(hint, in_order, f"no nest has {len(items)} independent loops")
    if hints.fuse and finder.unfused:
        reason = "fusing this loop with the one before could change the result"
        raise refuse("fuse", finder.unfused, reason)
