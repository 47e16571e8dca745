"""Token ids as callers have them, checked and padded."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_kernels_common.generation.interface import Settings


class Prompts(NamedTuple):
    """`given` is what the result starts with. The others have the real tokens last."""

    given: NDArray[np.int64]
    tokens: NDArray[np.int64]
    mask: NDArray[np.bool_]

    @classmethod
    def of(cls, input_ids: Any, attention_mask: Any, pad: int, settings: Settings) -> "Prompts":
        given, mask = padded(input_ids, attention_mask, pad, settings.vocab_size, on_left=True)
        longest = mask.sum(1).max()
        if settings.max_length is not None and longest > settings.max_length:
            raise ValueError(
                f"a prompt has {longest} tokens, but the model takes at most {settings.max_length}"
            )
        order = mask.argsort(kind="stable")[:, -longest:]
        return cls(given, np.take_along_axis(given, order, 1), np.take_along_axis(mask, order, 1))


def padded(
    input_ids: Any, attention_mask: Any, pad: int, vocab_size: int, *, on_left: bool
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Takes a row for each sequence. They may differ in length."""
    if isinstance(input_ids, str):
        raise TypeError("input_ids is text, but needs token ids: use the model's tokenizer")
    rows = [np.asarray(row) for row in input_ids]
    if not rows or any(row.ndim != 1 or row.dtype.kind not in "iu" for row in rows):
        raise ValueError("input_ids needs a row of integers for each sequence, as in [[1, 5, 9]]")
    masks = [np.ones_like(x) for x in rows] if attention_mask is None else list(attention_mask)
    if [np.shape(each) for each in masks] != [row.shape for row in rows]:
        raise ValueError("attention_mask needs the shape of input_ids")
    tokens = np.full((len(rows), max(map(len, rows))), pad, np.int64)
    mask = np.zeros(tokens.shape, bool)
    for index, (row, is_real) in enumerate(zip(rows, masks, strict=True)):
        columns = slice(tokens.shape[1] - len(row), None) if on_left else slice(len(row))
        tokens[index, columns], mask[index, columns] = row, is_real
    if not mask.any(1).all():
        raise ValueError(f"row {mask.any(1).argmin()} of input_ids has no token")
    if len(unknown := tokens[mask & ((tokens < 0) | (tokens >= vocab_size))]):
        raise ValueError(f"input_ids has {unknown[0]}, but the vocabulary has {vocab_size} tokens")
    return tokens, mask
