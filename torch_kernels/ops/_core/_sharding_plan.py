"""What a sharding rule says, and which of its ways a call takes on each dimension of the mesh."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

# Names a dimension, as a letter of an einsum does. One whose label is None is never split.
Label = Hashable
Labels = tuple[Label, ...]


class Rule(NamedTuple):
    """How one call of an op may be split among ranks. Labels are those of the last dimensions.

    Attributes:
        inputs: The labels of each argument, up to the last that has any.
        outputs: The labels of each output, or None for one that is absent.
        ways: The choices for one dimension of the mesh, the preferred first. A tuple stands for
            those of its labels that arrive split.
        summed: Splitting one of these makes a partial sum of each output that lacks it.
        addends: The positions of the arguments that such a sum must count once.
        grouped: Labels that are split together and evenly, or not at all.
        layouts: Per output, a tensor whose order in memory it has. By default it is contiguous.
        unfused: The call as several ops, for when it would otherwise gather.
        random: For a random op, a label to split where ranks would else draw unequal replicas.
    """

    inputs: Sequence[Labels] = ()
    outputs: Sequence[Labels | None] = ()
    ways: Sequence[Label] = ()
    summed: Collection[Label] = ()
    addends: Collection[int] = ()
    grouped: Collection[Label] = ()
    layouts: Sequence[Tensor | None] = ()
    unfused: Callable[[], Any] | None = None
    random: Label = None


def locate(labels: Labels, rank: int) -> dict[Label, int]:
    """The dimension that each label names in a tensor of rank `rank`."""
    pairs = zip(reversed(labels), reversed(range(rank)), strict=False)
    return {label: dim for label, dim in pairs if label is not None}


class Planner:
    """Chooses from global shapes and placements alone, so that all ranks choose alike."""

    def __init__(self, rule: Rule, tensors: dict[int, Tensor]) -> None:
        self._rule = rule
        # Per argument, where its labels are.
        self.dims = {
            position: locate(rule.inputs[position], tensor.dim())
            for position, tensor in tensors.items()
            if position < len(rule.inputs)
        }
        self.sizes: dict[Label, int] = {}
        # Shards of unequal sizes may agree. Such arguments stay whole, for the op to refuse.
        self._mismatched: set[Label] = set()
        for position, dims in self.dims.items():
            shape = tensors[position].shape
            for label, dim in dims.items():
                if self.sizes.setdefault(label, shape[dim]) != shape[dim]:
                    self._mismatched.add(label)
        self._ways = [set(way) if isinstance(way, tuple) else {way} for way in rule.ways]
        self._groups = 1
        # Whether a gather so far is one that the unfused ops might do without.
        self.gathers_for_fusion = False

    def split(self, ranks: int, sharded: dict[int, int | None]) -> set[Label]:
        """The labels to split along the next dimension of the mesh: those that gather least.

        `sharded` has, per argument that arrives in shards, the dimension that they divide, or None
        if they are of a kind that we cannot keep.
        """
        arriving = {position: self._label_at(position, dim) for position, dim in sharded.items()}
        choices = (self._narrow(way & {*arriving.values()}, ranks) for way in self._ways)
        chosen = min(
            (choice for choice in choices if choice),
            key=lambda choice: sum(label not in choice for label in arriving.values()),
            default=set(),
        )
        if not chosen.isdisjoint(self._rule.grouped):
            self._groups *= ranks
        for position, label in arriving.items():
            # An input that only disagrees with the weights is gathered, fused or not.
            is_outvoted = position == 0 and any(label in way for way in self._ways)
            self.gathers_for_fusion |= label not in chosen and not is_outvoted
        return chosen

    def can_split(self, label: Label) -> bool:
        return label in self.sizes and label not in self._mismatched

    def _label_at(self, position: int, dim: int | None) -> Label:
        return next((label for label, at in self.dims.get(position, {}).items() if at == dim), None)

    def _narrow(self, labels: set[Label], ranks: int) -> set[Label]:
        """`labels` with those that must go along, or nothing if they cannot be split."""
        is_grouped = not labels.isdisjoint(self._rule.grouped)
        if is_grouped:
            labels = set(self._rule.grouped)
        if not all(map(self.can_split, labels)):
            return set()
        if is_grouped and any(self.sizes[label] % (self._groups * ranks) != 0 for label in labels):
            return set()
        return labels
