"""The references of our ops, as they go into an exported graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_kernels._torch_compat import maybe_get_fake_mode
from torch_kernels.rewrite.padding._own_counts import prefix


def run_reference(reference: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """An op's reference. That of attention would compare all packed rows, so it gets a batch."""
    if "key_offsets" not in arguments or arguments["offsets"] is None:
        return reference(*arguments.values())
    # Views guard on their strides, and export cannot state a guard on a size that no input has.
    with maybe_get_fake_mode(arguments["q"]).shape_env.suppress_guards():
        return _attend_in_batch(reference, arguments)


def _attend_in_batch(reference: Callable[..., Any], arguments: dict[str, Any]) -> Tensor:
    q, k, v, mask = (arguments[name] for name in ("q", "k", "v", "attn_mask"))
    offsets, of_keys = arguments["offsets"], arguments["key_offsets"]
    queries = _Sequences(offsets, q.shape[-2], aligns_ends=arguments["lower_right"])
    keys = _Sequences(offsets if of_keys is None else of_keys, k.shape[-2], aligns_ends=False)
    batch = {"q": queries.padded(q), "k": keys.padded(k), "v": keys.padded(v)}
    if mask is not None:
        batch["attn_mask"] = keys.padded(mask.reshape(1, 1, -1, 1).expand(1, 1, k.shape[-2], 1)).mT
    lengths = {"key_lengths": keys.ends - keys.starts, "offsets": None, "key_offsets": None}
    return queries.packed(reference(*(arguments | batch | lengths).values()))


class _Sequences:
    """Between packed rows, which are the last dimension but one, and a batch of the longest."""

    def __init__(self, offsets: Tensor, rows: int, *, aligns_ends: bool) -> None:
        self._order = order = torch.arange(offsets.shape[0], device=offsets.device)
        self._rows = torch.arange(rows, device=offsets.device)
        # Sizes are tensors here: TVM fails to fuse some operators that take one as a number.
        self._count = (self._rows >= 0).sum(0, keepdim=True)
        rising = torch.where(order <= order.unsqueeze(1), offsets.long(), 0).amax(1)
        # An empty sequence follows the last, so that there is always one.
        self.starts = rising.clamp(min=0).minimum(self._count)
        self.ends = self.starts.index_select(0, (order + 1).minimum(order[-1:]))
        longest = (self.ends - self.starts).amax(0, keepdim=True).clamp(min=1)
        self._positions = prefix(self._rows, longest)
        self._longest = (self._positions >= 0).sum(0, keepdim=True)
        self._firsts = self.ends - self._longest if aligns_ends else self.starts

    def padded(self, x: Tensor) -> Tensor:
        rows = (self._firsts.unsqueeze(1) + self._positions).minimum(self._count - 1).clamp(min=0)
        x = x.squeeze(0).index_select(-2, rows.flatten())
        return torch.unflatten(x, -2, rows.shape).movedim(-3, 0)

    def packed(self, x: Tensor) -> Tensor:
        sequences = (self._rows.unsqueeze(1) >= self.ends).sum(1).minimum(self._order[-1:])
        slots = sequences * self._longest + self._rows - self._firsts[sequences]
        is_inside = (self._rows >= self.starts[:1]) & (self._rows < self.ends[-1:])
        x = x.movedim(0, -3).flatten(-3, -2).index_select(-2, slots.where(is_inside, 0))
        return x.where(is_inside.unsqueeze(1), 0).unsqueeze(0)
