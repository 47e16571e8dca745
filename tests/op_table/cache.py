"""The write to a cache."""

import torch

from tests.op_table.base import Op


def pytorch_write_cache(cache, values, starts):
    length, count = cache.shape[2], values.shape[2]
    if count == 0:
        return cache + values.sum()
    # Which of the new rows would land on each position.
    rows = (torch.arange(length, device=cache.device) - starts.long().view(-1, 1)) % length
    rows = rows[:, None, :, None].expand(cache.shape)
    return torch.where(rows < count, values.gather(2, rows.clamp(max=count - 1)), cache)


def _starts(t, values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=t.device)


CACHE_SAMPLES = {
    "step": lambda t: (t(3, 2, 9, 16), t(3, 1, 2, 16).transpose(1, 2), _starts(t, [0, 8, 4])),
    "ring": lambda t: (t(3, 2, 7, 8), t(3, 2, 5, 8), _starts(t, [5, -1, 2**40])),
    "one_start": lambda t: (t(2, 3, 5, 8), t(2, 3, 5, 8), _starts(t, 3, torch.int32)),
    "sequence_major": lambda t: (t(2, 9, 3, 8).transpose(1, 2), t(2, 3, 2, 8), _starts(t, [7])),
    "odd": lambda t: (
        t(2, 3, 6, 6)[..., 1:],
        t(2, 3, 5, 4).mT,
        _starts(t, [1, 0, 4, 0], torch.int32)[::2],
    ),
    "many_blocks": lambda t: (t(2, 3, 70, 40), t(2, 3, 33, 40), _starts(t, [60, 1])),
    "no_values": lambda t: (t(2, 3, 5, 8), t(2, 3, 0, 8), _starts(t, [1, 2])),
    "empty": lambda t: (t(0, 3, 5, 8), t(0, 3, 2, 8), _starts(t, [])),
}

OPS = (Op("write_cache", pytorch_write_cache, "write_cache", CACHE_SAMPLES, ("step",)),)
