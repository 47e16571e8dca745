"""Between a padded batch and its real tokens."""

import torch
import torch.nn.functional as F

from tests.op_table.base import Op


def pytorch_unpad_indices(mask):
    indices = (~mask).flatten().byte().argsort(stable=True)
    rows = indices.argsort().view(mask.shape).where(mask, -1)
    return indices, rows, F.pad(mask.sum(1).cumsum(0), (1, 0))


def pytorch_gather_rows(x, index):
    rows = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
    return rows[index.long().where((index >= 0) & (index < len(x)), -1)]


def _mask(t, *shape, above=0.0):
    return t(*shape, dtype=torch.float32) > above


def _index(t, values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=t.device)


UNPAD_SAMPLES = {
    "holes": lambda t: (_mask(t, 5, 9),),
    "transposed": lambda t: (_mask(t, 33, 70).T[:, 1:],),
    "many_rounds": lambda t: (_mask(t, 37, 4001),),
    "many_sequences": lambda t: (_mask(t, 1500, 1),),
    "all_real": lambda t: (_mask(t, 1, 4, above=-9).expand(3, 4),),
    "all_padding": lambda t: (_mask(t, 2, 4, above=9),),
    "no_tokens": lambda t: (_mask(t, 3, 0),),
    "empty": lambda t: (_mask(t, 0, 4),),
}

GATHER_SAMPLES = {
    "several_pieces": lambda t: (t(3, 9000), _index(t, [2, 0, 5, 1, 2, 2, 0, 1, 1, 0])),
    "batch": lambda t: (t(5, 2, 136), _index(t, [[0, 1, -1], [4, 2, 3]])),
    "outside": lambda t: (t(4, 8), _index(t, [3, 4, -2, 2**40, -(2**63), 2**63 - 1, 3, 0, 1])),
    "odd": lambda t: (t(7, 4).T, _index(t, [[0, 3], [2, 9], [1, -1]], torch.int32).T),
    "scalars": lambda t: (t(6)[1:], _index(t, 2)),
    "no_rows": lambda t: (t(0, 8), _index(t, [0, -1])),
    "empty": lambda t: (t(3, 8), _index(t, [])),
}

OPS = (
    Op(
        "unpad_indices",
        pytorch_unpad_indices,
        "unpad_indices",
        UNPAD_SAMPLES,
        ("holes",),
        mapped_in_one_call=(),
        differentiable=False,
    ),
    Op(
        "gather_rows",
        pytorch_gather_rows,
        "gather_rows",
        GATHER_SAMPLES,
        ("batch",),
        mapped_in_one_call=(),
    ),
)
