"""The draws of attention's dropout, which the kernels are held to."""

import pytest
import torch

from torch_kernels.ops.attention._dropout import _philox, is_kept


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ((0, 0, 0), (0x257A3673, 0xCD26BE2A)),
        ((0xFFFFFFFF,) * 3, (0xAB302C4D, 0x3DC9D239)),
        ((0x243F6A88, 0x85A308D3, 0x13198A2E), (0xBEDBBE6B, 0xE4C770B3)),
    ],
)
def test_philox_gives_the_known_answers_of_random123(words, expected):
    assert tuple(map(int, _philox(*torch.tensor(words)))) == expected


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.999])
def test_draws_are_independent_along_every_dimension(probability):
    indices = torch.meshgrid(*map(torch.arange, (4, 4, 128, 128)), indexing="ij")
    kept = torch.stack([is_kept(seed, probability, *indices) for seed in torch.arange(4) << 32])
    centred = (kept.double() - (1 - probability)) / (probability * (1 - probability)) ** 0.5
    shifts = [(dim, 1) for dim in range(5)] + [(dim, step) for dim in (3, 4) for step in (8, 16)]
    moments = [centred, *(centred * centred.roll(step, dim) for dim, step in shifts)]
    assert max(abs(x.mean()) for x in moments) < 4 * kept.numel() ** -0.5


def test_seeds_that_count_up_share_no_mask():
    indices = torch.meshgrid(*map(torch.arange, (4, 1, 16, 16)), indexing="ij")
    masks = torch.cat([is_kept(seed, 0.5, *indices) for seed in torch.arange(4)])
    assert len(masks.unique(dim=0)) == 16


def test_the_rows_that_train_agree_with_autograd():
    q, k, v, grad = torch.randn(4, 1, 2, 19, 8, dtype=torch.float64).unbind()
    inputs = [x.requires_grad_() for x in (q, k, v, torch.randn(19, 19, dtype=torch.float64))]
    options = 0.3, True, None, False, None, -1, -1, False, None, None, 2.0, q[0, :, 0, 0].detach()
    args, ops = (*inputs, *options, torch.tensor(7)), torch.ops.Kernels
    expected = torch.autograd.grad(ops.attention(*args), inputs, grad)
    with torch.no_grad():
        found = ops._attention_backward(grad, *ops._attention_forward(*args), 0b1111, False, *args)
    torch.testing.assert_close(found, expected)
