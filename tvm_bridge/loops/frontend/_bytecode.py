"""Tells whether a function was compiled from a definition, whose file may since have changed."""

import ast
import dis
import types

_NAMING = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
# These depend on whether a name is imported, global or in a closure.
_IGNORED = {"COPY_FREE_VARS", "EXTENDED_ARG", "NOP", "PUSH_NULL"}


def is_compiled_from(code: types.CodeType, definition: ast.FunctionDef) -> bool:
    module = compile(ast.Module([definition], []), code.co_filename, "exec", dont_inherit=True)
    functions = (each for each in module.co_consts if isinstance(each, types.CodeType))
    return _steps(code) in map(_steps, functions)


def _steps(code: types.CodeType) -> list[object]:
    steps: list[object] = [*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for each in dis.get_instructions(code):
        if each.opcode in _NAMING:
            steps.append(repr(each.argval))
        elif each.opname not in _IGNORED:
            steps.append(each.opname if each.opcode in _JUMPS else (each.opname, each.arg))
    return steps
