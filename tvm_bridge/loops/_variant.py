"""A kernel for one set of argument types, and the steps that compile it."""

import ast
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.target import Target

from tvm_bridge.loops import _cache
from tvm_bridge.loops._build import (
    FUNCTIONS,
    build,
    device_of,
    index_type,
    to_function,
    to_module,
    workspace_of,
)
from tvm_bridge.loops._compiled import CompiledKernel, Interface, Judge, Workspace
from tvm_bridge.loops._expressions import Type
from tvm_bridge.loops._statements import Parameter, Program, atomics_in
from tvm_bridge.loops.analysis._bounds import Contract, contract_of
from tvm_bridge.loops.codegen._schedule import schedule, with_nests
from tvm_bridge.loops.codegen._serial import serial_loops, warn_once
from tvm_bridge.loops.frontend._hints import Settings
from tvm_bridge.loops.frontend._parse import parse
from tvm_bridge.loops.frontend._source import Source
from tvm_bridge.loops.vendors._build import build_apart
from tvm_bridge.loops.vendors._code import DeviceCode
from tvm_bridge.loops.vendors._targets import is_other_vendors
from tvm_bridge.runtime._targets import machine_for

Pass = Callable[[tvm.IRModule], tvm.IRModule]

_CONSTANTS = int, float, tuple, np.generic, Source


class Variant:
    """
    Attributes:
        has_constants: Whether it was made for the values of some globals.
        compiled: By kind of target and device, once it has been called there.
        tuned: What runs instead, by device and by the call's shapes and scalars.
    """

    def __init__(
        self,
        source: Source,
        settings: Settings,
        passes: Sequence[Pass],
        parameters: Sequence[Parameter],
        outer_values: Mapping[tuple[str, ...], Any],
    ) -> None:
        self.source, self._hints, self._passes = source, settings.hints, passes
        accumulator = settings.precision.accumulator(each.dtype for each in parameters)
        self.program = parse(source, parameters, outer_values, accumulator)
        self.has_constants = any(isinstance(x, _CONSTANTS) for x in outer_values.values())
        self.compiled: dict[tuple[str, tuple[str, int]], CompiledKernel] = {}
        self.tuned: dict[Any, Callable[[Any], None]] = {}

    @functools.cached_property
    def contract(self) -> Contract:
        return contract_of(self.program)

    def judge(self, device: str) -> Judge:
        return Judge(self.program.parameters, self.contract, self.program.sites, device)

    def with_nests(self) -> Program:
        return with_nests(self.program, self._hints, self.source, is_fast=True)

    def scheduled(
        self,
        device: str,
        *,
        is_fast: bool,
        is_ordered: bool = False,
        program: Program | None = None,
    ) -> Program:
        given = program or self.program, self._hints, self.source, device
        return schedule(*given, is_fast=is_fast, is_ordered=is_ordered)

    def versions(self, device: str) -> list[Program]:
        """As `Workspace.version` numbers them."""
        versions = [self.scheduled(device, is_fast=flag) for flag in (True, False)]
        stores = atomics_in(statement for each in versions for statement in each.body)
        if any(x.atomic == "add" and x.value.type > Type.INT for x in stores):
            versions.append(self.scheduled(device, is_fast=False, is_ordered=True))
        return versions

    def serial_loops(self) -> dict[str, str]:
        return serial_loops(self.program, self._hints, self.source)

    def after_passes(self, mod: tvm.IRModule, target: Target | str) -> tvm.IRModule:
        names = [each.name_hint for each in mod.get_global_vars()]
        for step in self._passes:
            with Target(target):
                mod = step(mod)
            if not isinstance(mod, tvm.IRModule) or not all(name in mod for name in names):
                raise TypeError(
                    f"{self.source.name}: the pass {step} needs to return an IRModule that still "
                    f"has the functions {names}"
                )
        return mod

    def lowered(self, target: Target) -> tuple[tvm.IRModule, Workspace]:
        """The module after the user's passes, and the memory that it needs."""
        device = device_of(target)
        fast, *others = self.versions(device)
        if device != "cpu":
            warn_once(self.serial_loops())
        indices = index_type(device, is_fast=True)
        mod = to_module(
            to_function(fast, device, indices), *(to_function(x, device, None) for x in others)
        )
        mod = self.after_passes(mod, target)
        return mod, workspace_of(fast, *others)

    def build(self, target: Target) -> CompiledKernel:
        mod, workspace = self.lowered(target)
        return self._package(*_compile(mod, target), workspace, target)

    def load_or_build(self, target: Target) -> CompiledKernel:
        # Nothing but its result tells what a pass does.
        lowered = self.lowered(target) if self._passes else None
        content = tvm_ffi.structural_hash(lowered[0]) if lowered else self._hints
        code = [dataclasses.replace(self.program, sites=()), content, target]
        kernel = [ast.dump(self.source.definition), self.program.parameters, target]
        key = _cache.key_for(kernel, code)
        if found := _cache.read(key):
            module, facts = found
            return self._package(
                module, DeviceCode.among(facts), Workspace.from_json(facts), target
            )
        mod, workspace = lowered or self.lowered(target)
        module, device_code = _compile(mod, target)
        facts = workspace.to_json() | (device_code.to_json() if device_code else {})
        _cache.write(key, module, machine_for(target), facts)
        return self._package(module, device_code, workspace, target)

    def interface(self, workspace: Workspace) -> Interface:
        name, parameters, sites = self.program.name, self.program.parameters, self.program.sites
        written = tuple(self.source.written)
        functions = FUNCTIONS[: len(workspace.temporaries)]
        return Interface(name, parameters, written, sites, self.contract, functions, workspace)

    def _package(
        self, module: Any, code: DeviceCode | None, workspace: Workspace, target: Target
    ) -> CompiledKernel:
        return CompiledKernel(module, self.interface(workspace), machine_for(target), code)


def _compile(mod: tvm.IRModule, target: Target) -> tuple[Any, DeviceCode | None]:
    return build_apart(mod, target) if is_other_vendors(target) else (build(mod, target), None)
