"""Where the checkpoints of a model of transformers keep each of its weights."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch


class Piece(NamedTuple):
    """Rows of a weight that a checkpoint keeps as one matrix, such as one expert's gate."""

    stem: str
    expert: int
    first: int
    rows: int


def pieces_of(model: Any, shapes: Mapping[str, torch.Size]) -> dict[str, list[Piece]]:
    """By each weight's key. transformers renames and splits a stand-in that numbers the rows."""
    from transformers.core_model_loading import revert_weight_conversion

    numbers, owners, total = {}, [], 0
    for key, shape in shapes.items():
        count = shape[:-1].numel()
        numbers[key] = _numbered_rows(total, count).view(*shape[:-1], -1)
        owners.append((total, key))
        total += count
    found = defaultdict(list)
    for name, rows in revert_weight_conversion(model, numbers).items():
        first = int(rows.flatten()[0])
        start, key = max(owner for owner in owners if owner[0] <= first)
        if torch.equal(rows, _numbered_rows(first, len(rows))):
            place = divmod(first - start, shapes[key][-2])
            found[key].append(Piece(name.removesuffix(".weight"), *place, len(rows)))
    return {
        key: sorted(pieces, key=lambda piece: piece[1:])
        for key, pieces in found.items()
        if sum(piece.rows for piece in pieces) == shapes[key][:-1].numel()
    }


def _numbered_rows(first: int, count: int) -> torch.Tensor:
    # Two columns, because some releases squeeze what they split.
    return torch.arange(first, first + count)[:, None].repeat(1, 2)
