"""Which weights dropout keeps for a seed, bit for bit as the kernels draw them."""

import torch
from torch import Tensor

_WORD, _DRAW = 2**32, 2**16
# Philox's, less one word: the product then fits an int64.
_MULTIPLIER = 0xD256D193 - _WORD
_NEGATIVES, _MINUS_INFINITY = 0x7F81, 0xFF80
_GOLDEN_RATIO, _ROUNDS = 0x9E3779B9, 7


def new_seed(device: torch.device) -> Tensor:
    """From PyTorch's generator, which checkpointing, compilers and CUDA graphs all know."""
    return torch.randint(2**62, (), device=device)


def is_kept(
    seed: Tensor, probability: float, batch: Tensor, head: Tensor, query: Tensor, key: Tensor
) -> Tensor:
    """The four indices broadcast. A block of draws serves 8 weights of a 16 x 16 tile."""
    start, stream = _philox((seed ^ batch * _GOLDEN_RATIO) % _WORD, head, seed // _WORD % _WORD)
    row, column = query // 16 * 8 + query % 8, key // 16 * 4 + key % 8 // 2
    words = _philox((start + row) % _WORD, column % _WORD, stream)
    halves = [torch.where(key % 2 == 0, word % _DRAW, word // _DRAW) for word in words]
    is_upper = query % 16 < 8
    own, other = halves[0].where(is_upper, halves[1]), halves[1].where(is_upper, halves[0])
    draw = torch.where(key % 16 < 8, own, own % 256 * 256 + own // 256) ^ (other % 256)
    # Its place among the bfloat16 numbers, of which the two zeros are equal. No NaN is rare.
    rank = torch.where(draw < _DRAW // 2, draw + _NEGATIVES, _MINUS_INFINITY - draw)
    rare = int(min(probability, 1 - probability) * _DRAW + 0.5)
    return ((rank >= 0) & (rank < rare + (rare >= _NEGATIVES))) ^ (probability <= 0.5)


def _philox(first: Tensor, second: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Philox2x32, on words that are held in int64."""
    for _ in range(_ROUNDS):
        product = first * _MULTIPLIER
        first, second = ((product // _WORD + first) % _WORD) ^ key ^ second, product % _WORD
        key = (key + _GOLDEN_RATIO) % _WORD
    return first, second
