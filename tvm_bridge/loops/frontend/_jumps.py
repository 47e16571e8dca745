"""`break`, `continue` and `return`, as flags and the conditions that test them."""

import contextlib
import dataclasses
from collections.abc import Iterator

from tvm_bridge.loops._expressions import FALSE, TRUE, Expr, Type, constant, local, negation
from tvm_bridge.loops._liveness import locals_assigned, locals_needed
from tvm_bridge.loops._statements import Assign, Block, If, Loop, Statement, guarded, with_blocks


@dataclasses.dataclass
class LoopFlags:
    """
    Attributes:
        stop: No further iteration starts.
        skip: The rest of this iteration does not run.
        ended: The condition of a `while` was false.
    """

    stop: Expr
    skip: Expr
    ended: Expr
    has_break: bool = False

    def loop(self, counter: Expr, extent: Expr, body: Block) -> Block:
        until = self.stop if self.stop in locals_assigned(body) else None
        loop = Loop(counter, extent, body, until=until)
        return Assign(self.stop, FALSE), Assign(self.ended, FALSE), loop


class Jumps:
    """Those of the kernel, or of one call of a function.

    Attributes:
        is_reachable: Whether a run can get to the statement at hand.
    """

    def __init__(self, suffix: str) -> None:
        self._suffix = suffix
        self.returned = self._flag("return", 0)
        self.loops: list[LoopFlags] = []
        self.is_reachable = True

    def _flag(self, role: str, line: int) -> Expr:
        return local(f"{role}_f{line}{self._suffix}", Type.BOOL)

    @contextlib.contextmanager
    def in_loop(self, line: int) -> Iterator[LoopFlags]:
        stop, skip, ended = (self._flag(x, line) for x in ("break", "continue", "else"))
        self.loops.append(LoopFlags(stop, skip, ended))
        yield self.loops[-1]
        self.loops.pop()

    def continue_(self) -> Block:
        return self._jump(self.loops[-1].skip)

    def break_(self) -> Block:
        self.loops[-1].has_break = True
        return self._jump(self.loops[-1].stop, self.loops[-1].skip)

    def return_(self) -> Block:
        return self._jump(
            self.returned, *(x for each in self.loops for x in (each.stop, each.skip))
        )

    def _jump(self, *flags: Expr) -> Block:
        self.is_reachable = False
        return tuple(Assign(flag, TRUE) for flag in flags)


def ending_at(flag: Expr, block: Block) -> Block:
    """The block, in which nothing runs once it has set `flag`."""
    return Assign(flag, FALSE), *_skipping(flag, block)


def _skipping(flag: Expr, block: Block) -> Block:
    first = next((i for i, x in enumerate(block) if flag in locals_assigned([x])), None)
    if first is None:
        return block
    before, statement, rest = block[:first], block[first], block[first + 1 :]
    if isinstance(statement, If):
        condition, body, orelse = statement.condition, statement.body, statement.orelse
        if _surely_sets(flag, body):
            condition, body, orelse = negation(condition), orelse, body
        # The condition itself, unlike a flag, can prove that an index is in bounds.
        if _surely_sets(flag, orelse):
            body, rest = body + rest, ()
        statement = If(condition, _skipping(flag, body), _skipping(flag, orelse))
    return *before, statement, *guarded(negation(flag), _skipping(flag, rest))


def _surely_sets(flag: Expr, block: Block) -> bool:
    assigned: set[Expr] = set()
    locals_needed(block, assigned)
    return flag in assigned


def with_whole_iterations(body: Block) -> Block:
    """No local is then read while unset, even where an error has cut a loop short."""
    body = tuple(_whole_iterations(body, set()))
    return *_zeros(locals_needed(body)), *body


def _zeros(unset: set[Expr]) -> Block:
    return tuple(Assign(x, constant(0, x.type)) for x in sorted(unset, key=repr))


def _whole_iterations(block: Block, earlier: set[Expr]) -> Iterator[Statement]:
    """Puts each loop's body under its flag, and starts it with the locals that are its own.

    Behind flags, such a local would seem to be read before it is set, and so to be carried. One
    that is carried has an assignment before the loop, and so is in `earlier`.
    """
    for original in block:
        before = set(earlier) if isinstance(original, Loop) else earlier
        statement = with_blocks(original, lambda inner: _whole_iterations(inner, earlier))
        if isinstance(statement, Assign):
            earlier.add(statement.local)
        elif isinstance(statement, Loop):
            body = (*_zeros(locals_needed(statement.body) - before), *statement.body)
            goes_on = negation(statement.until) if statement.until else TRUE
            statement = dataclasses.replace(statement, body=guarded(goes_on, body))
        yield statement
