"""Ragged batches, and a count of the rows that a call's products take."""

import math

import pytest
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

    def __init__(self, names=_NAMES):
        super().__init__()
        self.names, self.rows = names, []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.__name__.partition(".")[0].strip("_").removesuffix("_forward") in self.names:
            first = result if isinstance(result, torch.Tensor) else result[0]
            self.rows.append(math.prod(first.shape[:-1]))
        return result


def small_bert(class_name="BertModel"):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=100, intermediate_size=256, **sizes)
    return getattr(transformers, class_name)(config).eval()


def ragged_batches():
    """Token ids and a mask: of each kind, of padding alone, and of one token."""
    masks = [*MASKS.values(), torch.zeros(2, 5).long(), torch.ones(1, 1).long()]
    return [(torch.randint(100, mask.shape), mask) for mask in masks]


def assert_berts_states(found, stock, ids, mask):
    """Zeros at the padding, and a pooled output that is the stock one even there."""
    with torch.no_grad():
        states, pooled = stock(ids, mask).to_tuple()
    found = [x.float().cpu() for x in found]
    torch.testing.assert_close(found, [states * mask[..., None], pooled], rtol=0.01, atol=0.01)
    assert not found[0][mask == 0].any()


def reasons(backend):
    """Why each graph computes its padding; None if it does not."""
    return [x.reason for graph in backend.graphs for x in graph if x.pattern == "padding"]
