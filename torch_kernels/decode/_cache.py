"""The keys and values of a batch, and attention over them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_kernels.decode._trace import Site
from torch_kernels.ops.attention.function import attention
from torch_kernels.ops.cache.attend import decode_attention_
from torch_kernels.ops.cache.write import write_cache_
from torch_kernels.rewrite._target import Target

Pair = tuple[Tensor, Tensor]

# The most scores that a prompt with a soft cap forms at once.
_MOST_SCORES = 1 << 26


class Prompt(NamedTuple):
    tokens: Tensor  # Those that `past` does not cover.
    positions: Tensor | None
    starts: Tensor | None  # The first slot of each sequence, after its padding.
    past_length: int
    past: Mapping[int, Pair]  # By layer. A window may have only its last rows.
    source: Tensor | None
    source_bounds: Pair | None

    @property
    def length(self) -> int:
        return self.past_length + self.tokens.shape[1]


class Layout(NamedTuple):
    batch: int
    capacity: int
    source_capacity: int
    keeps_all: bool  # Also the rows that have left a window.

    def rows_for(self, site: Site) -> int:
        if site.is_cross:
            return self.source_capacity
        is_ring = site.window is not None and not self.keeps_all
        return min(site.window, self.capacity) if is_ring and site.window else self.capacity


class Cache:
    """A CUDA graph knows its tensors by their addresses, which only `grow` changes."""

    def __init__(self, sites: Sequence[Site], layout: Layout, device: torch.device) -> None:
        self.sites, self.layout, self._device = sites, layout, device
        self._pairs = [self._allocate(site) for site in sites]
        # In one tensor, so that one kernel advances them.
        self.counters = torch.empty(2 + layout.batch, dtype=torch.int64, device=device)
        self.offset, self._end = self.counters[0], self.counters[1]
        self.positions = self.counters[2:, None]
        bounds = self.counters.new_empty(3, layout.batch)
        self._starts, self._source_starts, self._source_ends = bounds
        self.tokens = self.counters.new_empty(layout.batch, 1)
        self.prompt: Prompt | None = None

    @property
    def nbytes(self) -> int:
        return sum(pair.nbytes for pair in self._pairs)

    def _allocate(self, site: Site) -> Tensor:
        shape = self.layout.batch, site.key_heads, self.layout.rows_for(site), site.head_size
        return torch.empty(2, *shape, dtype=site.dtype, device=self._device)

    def grow(self, capacity: int) -> None:
        self.layout = self.layout._replace(capacity=capacity)
        for index, site in enumerate(self.sites):
            rows = self._pairs[index].shape[3]
            # A ring that grows has not yet wrapped around.
            if rows < self.layout.rows_for(site):
                old, self._pairs[index] = self._pairs[index], self._allocate(site)
                self._pairs[index][:, :, :, :rows] = old

    def reorder(self, sources: Tensor, length: int) -> None:
        """Gives each sequence the past of another, which has the same prompt."""
        for site, pair in zip(self.sites, self._pairs, strict=True):
            if not site.is_cross:
                live = pair[:, :, :, :length]
                live.copy_(live.index_select(1, sources))

    def begin(self, prompt: Prompt) -> None:
        """Sets the counters to those of the prompt's last token."""
        self.prompt = prompt
        self.counters.fill_(prompt.length - 1)
        self._end.fill_(prompt.length)
        if prompt.positions is not None:
            self.positions.copy_(prompt.positions[:, -1:])
        self._starts[:] = 0 if prompt.starts is None else prompt.starts
        if prompt.source is not None:
            bounds = prompt.source_bounds or (0, prompt.source.shape[1])
            self._source_starts[:], self._source_ends[:] = bounds

    def attend_prompt(
        self, index: int, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
    ) -> Tensor:
        site, prompt = self.sites[index], self.prompt
        assert prompt is not None
        if not site.is_cross and site.layer in prompt.past:
            k, v = (torch.cat(x, 2) for x in zip(prompt.past[site.layer], (k, v), strict=True))
        end = k.shape[2] if site.is_cross else prompt.length
        for ring, rows in zip(self._pairs[index], (k, v), strict=True):
            if end <= ring.shape[2]:
                ring[:, :, end - rows.shape[2] : end] = rows
            else:
                kept = rows[:, :, -ring.shape[2] :]
                write_cache_(ring, kept, self._end - kept.shape[2])

        mask = bias
        if (prompt.source_bounds if site.is_cross else prompt.starts) is not None:
            starts, ends = (x.view(-1, 1, 1, 1) for x in self._bounds(site))
            slots = torch.arange(end - k.shape[2], end, device=q.device)
            mask = (starts <= slots) & (slots < ends)
            mask = mask if bias is None else torch.where(mask, bias, -torch.inf)
        if site.softcap and Target.DEVICE.why_unserved("attention", q.dtype, q.device):
            return _capped_attention(site, q, k, v, mask)
        return attention(
            q,
            k,
            v,
            mask,
            is_causal=not site.is_cross,
            scale=site.scale,
            enable_gqa=True,
            window=None if site.window is None else (site.window - 1, 0),
            lower_right=not site.is_cross and prompt.past_length > 0,
            softcap=site.softcap,
        )

    def attend_step(self, index: int, q: Tensor, **given: Any) -> Tensor:
        site = self.sites[index]
        starts, ends = self._bounds(site)
        if site.window is not None and self.layout.keeps_all:
            starts = torch.maximum(starts, ends - site.window)
        for name in given.keys() & {"cos", "sin"}:
            given[name] = given[name].reshape(-1, 1, given[name].shape[-1])
        keys, values = self._pairs[index]
        options: dict[str, Any] = {"scale": site.scale, "softcap": site.softcap} | given
        return decode_attention_(q, keys, values, ends, starts, **options)

    def _bounds(self, site: Site) -> Pair:
        return (
            (self._source_starts, self._source_ends) if site.is_cross else (self._starts, self._end)
        )

    def rows(self, index: int, start: int, end: int) -> Tensor:
        """A copy of the keys and the values of those slots that a site still has."""
        pair = self._pairs[index]
        slots = torch.arange(max(start, end - pair.shape[3]), end, device=pair.device)
        return pair.index_select(3, slots % pair.shape[3])


def _capped_attention(site: Site, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Without its kernels, `attention` would hold all scores. The mask is of keys alone."""
    batch, heads, count, size = q.shape
    length, outs = k.shape[2], []
    slots = torch.arange(length, device=q.device)
    chunk = max(1, _MOST_SCORES // (batch * heads * length))
    for queries, own in zip(q.split(chunk, 2), slots[length - count :].split(chunk), strict=True):
        grouped = queries.reshape(batch, site.key_heads, -1, size)
        scores = (grouped @ k.mT).view(batch, heads, -1, length).float()
        scores = torch.tanh(scores * (site.scale or size**-0.5) / site.softcap) * site.softcap
        age = own[:, None] - slots
        is_seen = (age >= 0) & (age < (site.window or length))
        is_seen = is_seen if mask is None else is_seen & mask
        # Not -inf: a query in the padding sees no key, and must give no NaN.
        weights = scores.masked_fill(~is_seen, torch.finfo(scores.dtype).min).softmax(-1)
        out = weights.to(v.dtype).view(batch, site.key_heads, -1, length) @ v
        outs.append(out.view(queries.shape))
    return torch.cat(outs, 2)
