"""Ragged batches, and a count of the rows that a call's products take."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode

BATCH, LENGTH = 4, 40


def _mask(*rows):
    mask = torch.zeros(len(rows), LENGTH, dtype=torch.long)
    for row, spans in zip(mask, rows, strict=True):
        for start, end in spans:
            row[start:end] = 1
    return mask


MASKS = {
    "right": _mask([(0, 40)], [(0, 7)], [(0, 1)], [(0, 13)]),
    "left": _mask([(33, 40)], [(0, 40)], [(39, 40)], [(20, 40)]),
    "holes": _mask([(0, 3), (9, 14)], [(2, 4), (5, 6), (20, 22)], [(0, 40)], [(0, 2)]),
    "an empty sequence": _mask([(0, 9)], [], [(0, 40)], [(0, 2)]),
    "none": _mask(*[[(0, 40)]] * BATCH),
}


class ProductRows(TorchDispatchMode):
    """The rows of each product of a graph that runs without Inductor."""

    _NAMES = ("linear", "mlp", "gated_mlp", "multi_linear_2", "multi_linear_3", "mm", "addmm")

    def __init__(self):
        super().__init__()
        self.rows = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.__name__.partition(".")[0].strip("_").removesuffix("_forward") in self._NAMES:
            first = result if isinstance(result, torch.Tensor) else result[0]
            self.rows.append(math.prod(first.shape[:-1]))
        return result


def reasons(backend):
    """Why each graph computes its padding; None if it does not."""
    return [x.reason for graph in backend.graphs for x in graph if x.pattern == "padding"]
