"""Tells the user of the loops that leave most of a GPU idle."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from tvm_bridge.loops._statements import (
    ENDLESS,
    Block,
    Loop,
    Nest,
    Program,
    axes_of,
    blocks_of,
    contains,
    loads_in,
    stores_in,
    walk,
)
from tvm_bridge.loops.analysis._nests import NestFinder
from tvm_bridge.loops.analysis._versions import fast_version
from tvm_bridge.loops.codegen._gpu_plan import Planner, suits_host
from tvm_bridge.loops.codegen._parts import Scratch
from tvm_bridge.loops.codegen._registers import Registers
from tvm_bridge.loops.frontend._hints import Hints
from tvm_bridge.loops.frontend._parse import loop_line
from tvm_bridge.loops.frontend._source import Source

_PACKAGE = Path(__file__).parents[2]
_WARNED: set[str] = set()


def serial_loops(program: Program, hints: Hints, source: Source) -> dict[str, str]:
    """A message for each outermost such loop, by its place. Our own kernels have none."""
    if Path(source.file).is_relative_to(_PACKAGE):
        return {}
    finder = NestFinder(hints)
    body = finder.find(fast_version(program.body), may_compare_extents=True)
    program = dataclasses.replace(program, body=body)
    planner = Planner(program, hints, Registers(program), Scratch(), is_fast=True, is_ordered=False)
    body = planner.parallel_form()
    messages = {}
    # A scatter may also have a form in order, for when it is short.
    parallel = {x for each in walk(body) if isinstance(each, Nest) for x, _ in each.axes}
    for loop in _off_the_grid(body, is_on_host=True):
        if loop.counter in finder.obstacles.keys() - parallel and _grows_with_tensors(loop):
            line = source.definition.lineno + loop_line(loop.counter)
            worker = "block" if contains(loop.body, Nest) else "thread"
            reason = finder.obstacles[loop.counter]
            message = f"this loop of {program.name} runs on one {worker} of a GPU, as it {reason}"
            place = f"{program.name} at {source.file}:{line}"
            messages[place] = str(source.error_at(line, message))
    return messages


def warn_once(messages: Mapping[str, str]) -> None:
    for place, message in messages.items():
        if str(place) not in _WARNED:
            _WARNED.add(str(place))
            warnings.warn(str(message), stacklevel=2)


def _off_the_grid(block: Block, *, is_on_host: bool) -> Iterator[Loop]:
    for statement in block:
        stays_on_host = is_on_host and suits_host(statement)
        if isinstance(statement, Loop) and not stays_on_host:
            yield statement
        elif not isinstance(statement, Nest):
            for inner in blocks_of(statement):
                yield from _off_the_grid(inner, is_on_host=stays_on_host)


def _grows_with_tensors(loop: Loop) -> bool:
    """A `while` loop is taken to, if it uses any."""
    extents = [extent for statement in walk([loop]) for _, extent in axes_of(statement)]
    if ENDLESS in extents and (loads_in([loop]) or stores_in([loop])):
        return True
    return any(leaf.op in ("size", "local") for extent in extents for leaf in extent.leaves)
