"""The program that gives the gradient of one of a kernel's inputs."""

from collections.abc import Collection, Iterator

from tvm_bridge.loops._expressions import (
    TRUE,
    ZERO,
    Expr,
    all_of,
    at_most,
    conjuncts,
    less,
    negation,
    size,
)
from tvm_bridge.loops._statements import (
    Assign,
    Block,
    Check,
    If,
    Loop,
    Parameter,
    Program,
    Statement,
    Store,
    blocks_of,
    guarded,
    operands,
    substitute_in,
    with_blocks,
)
from tvm_bridge.loops.frontend._locals import with_carried_locals
from tvm_bridge.loops.frontend._parse import loop_line
from tvm_bridge.loops.frontend._source import Source
from tvm_bridge.loops.gradients._choices import without_choices
from tvm_bridge.loops.gradients._flow import Names
from tvm_bridge.loops.gradients._gathers import with_gathers
from tvm_bridge.loops.gradients._outputs import as_sums, refusal
from tvm_bridge.loops.gradients._reverse import reverse
from tvm_bridge.loops.gradients._sharing import with_shared_calls


def derive(
    program: Program, source: Source, tensor: str, used: Collection[str], result: Parameter
) -> Program:
    """It takes the same parameters, with gradients in place of the outputs, and then `result`.

    Args:
        program: As parsed. Its outputs start as zeros, and it has run without an error.
        source: Of the program.
        tensor: The input whose gradient is added to `result`.
        used: The outputs that have a gradient. Of the others, only the shapes are read.
        result: It has the input's shape.

    Raises:
        KernelError: The gradient could be wrong. The message has the line that prevents it.
    """
    _refuse_unknown(program.body, source, source.definition.lineno)
    names = Names()
    body = without_choices(as_sums(program, source, used, names), names)
    body = reverse(body, tensor, result.name, source, names)
    # Both steps copy loops. A gather nests such copies, and the host's proofs go by the counter.
    body = with_gathers(_with_own_counters(body, names), used, names)
    body = _with_own_counters(body, names)
    body = with_carried_locals(tuple(_checked(with_shared_calls(body, names))))
    parameters = (*program.parameters, result)
    return Program(f"{program.name}_backward", parameters, body, (), program.keeps_sums_wide)


def _refuse_unknown(block: Block, source: Source, line: int) -> None:
    for each in block:
        is_known, here = type(each) in (Assign, Store, Check, If), line
        if isinstance(each, Loop):
            is_known = each == Loop(each.counter, each.extent, each.body, each.carried)
            here = source.definition.lineno + loop_line(each.counter)
        if not is_known:
            raise refusal(source, here, "it has control flow other than `if` and whole `for` loops")
        for inner in blocks_of(each):
            _refuse_unknown(inner, source, here)


def _with_own_counters(block: Block, names: Names) -> Block:
    result = []
    for original in block:
        statement = with_blocks(original, lambda inner: _with_own_counters(inner, names))
        if isinstance(statement, Loop):
            own = names.counter(statement.counter)
            body = substitute_in(statement.body, {statement.counter: own})
            statement = Loop(own, statement.extent, body)
        result.append(statement)
    return tuple(result)


def _checked(block: Block) -> Iterator[Statement]:
    for statement in block:
        stored = [statement.element] if isinstance(statement, Store) else []
        for value in dict.fromkeys([*stored, *operands(statement)]):
            yield from _checks(value)
        yield with_blocks(statement, _checked)


def _checks(value: Expr) -> Iterator[Statement]:
    """They cannot fail, as the kernel's own have passed. They only choose the version that runs."""
    if not value.has_load:
        return
    for position, arg in enumerate(value.args):
        reached = TRUE
        if position and value.op in ("select", "and", "or"):
            is_else = value.op == "or" or position == 2
            reached = negation(value.args[0]) if is_else else value.args[0]
        yield from guarded(all_of(x for x in conjuncts(reached) if x.is_static), _checks(arg))
        if value.op == "load" and arg.is_static:
            index = arg.args[0] if arg.op == "wrap" else arg
            usual = all_of([at_most(ZERO, index), less(index, size(value.tensor, position))])
            yield Check(0, TRUE, usual, ZERO)
