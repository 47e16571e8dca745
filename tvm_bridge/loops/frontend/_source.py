"""The Python source of a kernel or of a function that it calls, and what it tells by itself."""

import ast
import builtins
import contextlib
import functools
import inspect
import linecache
import textwrap
import types
from collections.abc import Iterator
from typing import Any

from tvm_bridge.loops.frontend._bytecode import is_compiled_from
from tvm_bridge.runtime._errors import KernelError, Site, describe

UNDEFINED = object()
# In the path of an outer value: what follows is a called function's, or a parameter with a default.
CALLED, DEFAULT = "()", "="

_ALLOWED = (
    *(ast.For, ast.If, ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Pass),
    *(ast.While, ast.Break, ast.Continue, ast.Return),
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.Call),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
)
_DESCRIPTIONS: dict[type, str] = {
    ast.Expr: "an expression whose value is not used",
    ast.List: "a list",
    ast.ListComp: "a comprehension",
    ast.GeneratorExp: "a generator",
    ast.FunctionDef: "a nested function",
    ast.NamedExpr: "an assignment expression",
}
_SHAPE_ATTRIBUTES = ("shape", "ndim")


class Source:
    """Refuses at once the syntax that no arguments could make valid.

    Attributes:
        tensors: The parameters that it uses as tensors.
        instance: Of a method, the name of its first parameter, which is used like a global.
        written: Those that it stores to, in order.
    """

    def __init__(self, function: Any, *, is_kernel: bool = True) -> None:
        is_bound = not is_kernel and isinstance(function, types.MethodType)
        function = function.__func__ if is_bound else function
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"kernel: {function!r} is not a Python function")
        self._function, self._code, self.is_kernel = function, function.__code__, is_kernel
        self.name, self.file = function.__name__, function.__code__.co_filename
        self.definition = self._find_definition()
        declared = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        used = set(map(_tensor_used_by, ast.walk(self.definition))) if is_kernel else set()
        is_method = declared and (
            declared[0].name in {"self", "cls"} - used if is_kernel else is_bound
        )
        self.instance = declared.pop(0).name if is_method else None
        self.signature = inspect.Signature(declared)
        self.parameters = list(self.signature.parameters)
        if self.definition.args.vararg or self.definition.args.kwarg:
            raise self.error(self.definition, "a kernel needs a name for each parameter")
        has_docstring = ast.get_docstring(self.definition) is not None
        self.body = self.definition.body[has_docstring:]

        nodes = [node for statement in self.body for node in self._checked(statement)]
        if not is_compiled_from(function.__code__, self.definition):
            message = f"the source of {self.name} has changed since Python read it; load it again"
            raise self.error(self.definition, message)
        names = [node for node in nodes if isinstance(node, ast.Name)]
        self.locals = {*self.parameters, *(x.id for x in names if isinstance(x.ctx, ast.Store))}
        paths = filter(None, map(dotted_name, nodes))
        self._outer_paths = sorted({path for path in paths if path[0] not in self.locals})
        calls = ((dotted_name(x.func), x) for x in reversed(nodes) if isinstance(x, ast.Call))
        self._calls = {path: x for path, x in calls if path and path[0] not in self.locals}
        self._called: dict[tuple[tuple[str, ...], type], Source] = {}
        self._cells = dict(
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        )
        self._nodes = nodes
        self.tensors = [name for name in self.parameters if name in used]
        stores = (x for x in nodes if isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store))
        stored = {dotted_name(split_subscript(node)[0]) for node in stores}
        self.written = [name for name in self.parameters if (name,) in stored]
        if is_kernel and not self.written:
            raise self.error(self.definition, f"{self.name} stores to none of its arguments")

    @functools.cached_property
    def fingerprint(self) -> tuple[str | None, ...]:
        """Equal for functions that differ at most in their outer values."""
        return self.file, self.instance, ast.dump(self.definition, include_attributes=True)

    def _find_definition(self) -> ast.FunctionDef:
        try:
            lines, first = inspect.getsourcelines(self._function.__code__)
        except OSError as error:
            raise KernelError(
                f"Python has no source for {self.name}. Define it in a file or a notebook."
            ) from error
        self._lines = dict(enumerate(lines, start=first))
        # Unlike dedenting, this allows comments and strings to the left of the function.
        text = "if True:\n" + textwrap.indent("".join(lines), " ", lambda _: True)
        if self.name != "<lambda>":
            module = ast.increment_lineno(ast.parse(text), first - 2)
            definition = next(x for x in ast.walk(module) if hasattr(x, "decorator_list"))
            if isinstance(definition, ast.FunctionDef):
                return definition
        line = linecache.getline(self.file, first).strip()
        raise KernelError(describe(self.file, first, line, "a kernel needs a plain `def`"))

    def _checked(self, node: ast.AST) -> Iterator[ast.AST]:
        if isinstance(node, ast.stmt | ast.expr) and not isinstance(node, _ALLOWED):
            what = _DESCRIPTIONS.get(type(node), f"Python's {type(node).__name__}")
            raise self.error(node, f"{what} is not allowed in a kernel")
        if isinstance(node, ast.keyword) and node.arg is None:
            raise self.error(node, "** is not allowed in a call in a kernel")
        if isinstance(node, ast.Return) and self.is_kernel == _has_value(node):
            needs = "a kernel returns nothing" if self.is_kernel else "return needs a value here"
            raise self.error(node, needs)
        yield node
        for child in ast.iter_child_nodes(node):
            if child is not getattr(node, "annotation", None):
                yield from self._checked(child)

    def error(self, node: Any, message: str) -> KernelError:
        return self.error_at(node.lineno, message)

    def error_at(self, line: int, message: str) -> KernelError:
        return KernelError(describe(self.file, line, self._lines[line].strip(), message))

    @contextlib.contextmanager
    def calling(self, call: ast.Call) -> Iterator[None]:
        """Adds the call's place to an error in its function."""
        try:
            yield
        except KernelError as error:
            place = self.error(call, f"{ast.unparse(call.func)} is called here")
            raise KernelError(f"{error}\n{place}") from None

    def site(self, node: Any, error: type[Exception], message: str) -> Site:
        text = self._lines[node.lineno].strip()
        return Site(self.file, node.lineno, text, error.__name__, message)

    def outer_values(
        self, instance: Any, callers: tuple[Any, ...] = ()
    ) -> dict[tuple[str, ...], Any]:
        """What its globals and closure, and the attributes of those that it names, are now.

        A Python function that it calls is given as its `Source`, followed by its own outer values.
        """
        values: dict[tuple[str, ...], Any] = {}
        for path in self._outer_paths:
            if len(path) > 1:
                values[path] = getattr(values[path[:-1]], path[-1], UNDEFINED)
            else:
                values[path] = instance if path[0] == self.instance else self._look_up(path[0])
        for path, call in self._calls.items():
            function = values[path]
            if isinstance(getattr(function, "__func__", function), types.FunctionType):
                if function in callers:
                    message = f"{function.__name__} calls itself, but a kernel has no recursion"
                    raise self.error(call, message)
                with self.calling(call):
                    values[path] = source = self._source_of(path, function)
                    owner = getattr(function, "__self__", None)
                    inner = source.outer_values(owner, (*callers, function)) | source._defaults()
                values |= {(*path, CALLED, *x): y for x, y in inner.items()}
        return values

    def _source_of(self, path: tuple[str, ...], function: Any) -> "Source":
        key, plain = (path, type(function)), getattr(function, "__func__", function)
        known = self._called.get(key)
        if known is None or known._function is not plain or known._code is not plain.__code__:
            known = self._called[key] = Source(function, is_kernel=False)
        return known

    def _defaults(self) -> dict[tuple[str, ...], Any]:
        names = self._code.co_varnames[: self._code.co_argcount]
        found = dict(zip(names[::-1], (self._function.__defaults__ or ())[::-1], strict=False))
        return {(DEFAULT, x): y for x, y in (found | (self._function.__kwdefaults__ or {})).items()}

    def _look_up(self, name: str) -> Any:
        if name not in self._cells:
            return self._function.__globals__.get(name, getattr(builtins, name, UNDEFINED))
        try:
            return self._cells[name].cell_contents
        except ValueError:
            return UNDEFINED

    def guess_rank(self, tensor: str) -> int:
        """The number of indices that it is given, or else of the sizes that are taken from it."""
        ranks = [1]
        for node in self._nodes:
            if isinstance(node, ast.Subscript):
                base, indices = split_subscript(node)
                if dotted_name(base) == (tensor,):
                    return len(indices)
                if dotted_name(base) == (tensor, "shape") and isinstance(indices[0], ast.Constant):
                    ranks += [x + 1 for x in [indices[0].value] if isinstance(x, int)]
            elif isinstance(node, ast.Assign) and dotted_name(node.value) == (tensor, "shape"):
                ranks += [len(x.elts) for x in node.targets if isinstance(x, ast.Tuple)]
        return max(ranks)

    def annotated_type(self, name: str) -> str | None:
        return _scalar_type(self.signature.parameters[name].annotation)

    def guess_scalar_type(self, name: str) -> str:
        """Its annotation, or its default's type, or "int" if it is in an index or a range."""
        default = self.signature.parameters[name].default
        if stated := self.annotated_type(name) or _scalar_type(type(default)):
            return stated
        places = [x.iter for x in self._nodes if isinstance(x, ast.For)]
        places += [x.slice for x in self._nodes if isinstance(x, ast.Subscript)]
        is_int = any(dotted_name(node) == (name,) for x in places for node in ast.walk(x))
        return "int" if is_int else "float"


def _has_value(node: ast.Return) -> bool:
    return node.value is not None and ast.unparse(node.value) != "None"


def _scalar_type(kind: Any) -> str | None:
    text = str(getattr(kind, "__name__", kind))
    return text if text in ("int", "float", "bool") else None


def dotted_name(node: ast.AST) -> tuple[str, ...] | None:
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (owner := dotted_name(node.value)):
        return (*owner, node.attr)
    return None


def split_subscript(node: ast.expr) -> tuple[ast.expr, list[ast.expr]]:
    """`x` and `[i, j]`, for both `x[i, j]` and `x[i][j]`."""
    if not isinstance(node, ast.Subscript):
        return node, []
    base, indices = split_subscript(node.value)
    return base, indices + (node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice])


def _tensor_used_by(node: ast.AST) -> str | None:
    is_shape = isinstance(node, ast.Attribute) and node.attr in _SHAPE_ATTRIBUTES
    if isinstance(node, ast.Subscript | ast.Attribute):
        used = node.value if is_shape or isinstance(node, ast.Subscript) else None
    elif isinstance(node, ast.Call) and dotted_name(node.func) == ("len",) and node.args:
        used = node.args[0]
    else:
        used = None
    return used.id if isinstance(used, ast.Name) else None
