"""What the iterations of a reduction add to, and how the results of two runs of them combine."""

import dataclasses
import math
from collections.abc import Sequence

from tvm_bridge.loops._expressions import (
    Expr,
    Type,
    all_of,
    apply,
    constant,
    either,
    equal,
    less,
    local,
)
from tvm_bridge.loops._statements import Assign, Block, If

NO_POSITION = constant(-1)

# For integers and bools, and for floats. Adding 0.0 would change -0.0.
_NEUTRAL = {
    "add": (0, -0.0),
    "mul": (1, 1.0),
    "min": (2**63 - 1, math.inf),
    "max": (-(2**63), -math.inf),
    "and": (1,),
    "or": (0,),
    "bit_and": (-1,),
    "bit_or": (0,),
    "bit_xor": (0,),
}
OPERATIONS = tuple(_NEUTRAL)


def is_defined(op: str, type: Type) -> bool:
    is_arithmetic = op in ("add", "mul", "min", "max")
    return type is not Type.BOOL if is_arithmetic else type <= Type.INT


def neutral(op: str, type: Type) -> Expr:
    return constant(_NEUTRAL[op][type > Type.INT], type)


@dataclasses.dataclass(frozen=True)
class Accumulator:
    """
    Attributes:
        op: One of `OPERATIONS`.
        state: The total. Or a choice: an extreme key, its iteration's position, and the locals
            that were assigned with it.
        takes_last: Whether a choice among equal keys is the last.
    """

    op: str
    state: tuple[Expr, ...]
    takes_last: bool = False

    @property
    def is_float_sum(self) -> bool:
        return self.op == "add" and self.state[0].type > Type.INT

    @property
    def is_float_product(self) -> bool:
        """Only a run of neighbours is sure to stay in range if the running product does."""
        return self.op == "mul" and self.state[0].type > Type.INT

    def twin(self, role: str) -> "Accumulator":
        state = tuple(local(f"{each.data}_{role}", each.type) for each in self.state)
        return dataclasses.replace(self, state=state)

    def take(self, values: Sequence[Expr]) -> Block:
        return tuple(map(Assign, self.state, values))

    def restart(self) -> Block:
        zeros = (constant(0, each.type) for each in self.state[2:])
        return self.take([neutral(self.op, self.state[0].type), NO_POSITION, *zeros])

    def absorb(self, other: Sequence[Expr]) -> Block:
        """Takes in the state of other iterations, whether they are earlier or later."""
        (own, *rest), key = self.state, other[0]
        if not rest:
            return (Assign(own, apply(self.op, own.type, own, key)),)
        is_better = less(key, own) if self.op == "min" else less(own, key)
        breaks_tie = less(rest[0], other[1]) if self.takes_last else less(other[1], rest[0])
        return (If(either(is_better, all_of([equal(own, key), breaks_tie])), self.take(other)),)
