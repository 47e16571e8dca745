"""`quantize_weights`: which weights of a model to quantise."""

import fnmatch
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from tqdm.auto import tqdm

from torch_kernels.frontend.transformers import _models as models
from torch_kernels.frontend.transformers._saving import save_as_compressed_tensors
from torch_kernels.frontend.weights._search import STORED_DTYPES, Format, quantize_matrices
from torch_kernels.frontend.weights._slots import Slot, slots_of
from torch_kernels.nn._quantized import QuantizedWeight
from torch_kernels.ops.gemv.dequantize import GROUP_SIZE

Model = TypeVar("Model", bound=nn.Module)

_GROUP_SIZES = 128, 64, 32
_DTYPES = torch.float16, torch.bfloat16, torch.float32


def quantize_weights(
    model: Model,
    format: Format,
    *,
    group_size: int = GROUP_SIZE,
    skip: str | Iterable[str] = (),
    head: bool = False,
    embeddings: bool = False,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Model:
    """Stores the weights of linear layers and experts in 4 or 8 bits: in place, and layer by layer.

    Args:
        model: Any module. It is also the result.
        format: `"int4"`, with a scale and a zero point for each group. Or `"int8"` or `"fp8"`,
            with a scale for each output feature.
        group_size: For int4: 32, 64 or 128. A layer that it does not divide gets smaller groups.
        skip: Modules to keep, with all that is in them: each a name, a path or a pattern with `*`.
        head: Whether to quantise the head of a transformers model too.
        embeddings: Likewise for the embeddings. Weights that are tied are quantised together.
        device: Where to search for the ranges, if not on each layer's own device.
        progress: Whether to show a progress bar.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize_weights: model is a {type(model).__name__}, not an nn.Module")
    if format not in STORED_DTYPES:
        choices = ", ".join(map(repr, STORED_DTYPES))
        raise ValueError(f"quantize_weights: format is {format!r}, but must be one of {choices}")
    if group_size not in _GROUP_SIZES:
        raise ValueError(f"quantize_weights: group_size is {group_size!r}, not 32, 64 or 128")

    skipped = _skipped(model, [skip] if isinstance(skip, str) else skip)
    chosen, kept = _choose(model, format, skipped, head=head, embeddings=embeddings)
    if not chosen:
        cause = "".join(f"; {path} is kept because {reason}" for path, reason in kept[:1])
        raise ValueError(f"quantize_weights: the model has no weight left to quantise{cause}")
    for tied in chosen:
        _require_values(tied[0])
    # First, so that a model whose quantisation is interrupted still saves.
    save_as_compressed_tensors(model)
    for tied in tqdm(chosen, f"Quantising to {format}", unit="layer", disable=not progress):
        weight = tied[0].matrices
        # compressed-tensors has no shorter last group, and one scheme for a module's experts.
        size = math.gcd(group_size, *tied[0].depths) if format == "int4" else GROUP_SIZE
        stored = quantize_matrices(weight, format, size, torch.device(device or weight.device))
        for slot in tied:
            slot.fill(stored)
    if kept:
        lines = "".join(f"\n  {path}: {reason}" for path, reason in kept)
        warnings.warn(f"quantize_weights kept these as they were:{lines}", stacklevel=2)
    return model


def _skipped(model: nn.Module, patterns: Iterable[str]) -> set[nn.Module]:
    skipped = set(models.sensitive_modules(model))
    for pattern in patterns:
        found = [
            inner
            for path, module in model.named_modules(remove_duplicate=False)
            if fnmatch.fnmatchcase(f".{path}", f"*.{pattern}")
            for inner in module.modules()
        ]
        if not found:
            raise ValueError(f"quantize_weights: skip has {pattern!r}, which matches no module")
        skipped.update(found)
    return skipped


def _choose(
    model: nn.Module, form: Format, skipped: set[nn.Module], *, head: bool, embeddings: bool
) -> tuple[list[list[Slot]], list[tuple[str, str]]]:
    """The slots of each weight to quantise; and those that cannot be, with the reasons."""
    by_weight: dict[Any, dict[Any, Slot]] = defaultdict(dict)
    for slot in slots_of(model):
        if not isinstance(slot.weight, QuantizedWeight):
            by_weight[slot.weight].setdefault((slot.module, slot.name), slot)
    owners = Counter(each for module in model.modules() for each in module._parameters.values())
    optional = dict.fromkeys(models.head_modules(model), head)
    optional |= dict.fromkeys((x for x in model.modules() if isinstance(x, nn.Embedding)), False)
    optional |= dict.fromkeys(models.token_embeddings(model), embeddings)

    chosen, kept = [], []
    for weight, places in by_weight.items():
        tied = list(places.values())
        asked = [optional[slot.module] for slot in tied if slot.module in optional]
        if any(slot.module in skipped for slot in tied) or (asked and not any(asked)):
            continue
        reason = next(filter(None, (slot.obstacle for slot in tied)), None)
        if reason is None and owners[weight] > len(tied):
            reason = "its weight is tied to another kind of module"
        if reason := reason or _why_unfit(tied, form):
            kept.append((tied[0].key, reason))
        else:
            chosen.append(tied)
    return chosen, kept


def _why_unfit(tied: list[Slot], form: Format) -> str | None:
    weight, multiple = tied[0].matrices, 32 if form == "int4" else 16
    if weight.dtype not in _DTYPES:
        return f"its weight has dtype {weight.dtype}"
    if any(slot.matrices.stride() != weight.stride() for slot in tied):
        return "its weight is tied to a transposed one"
    if math.gcd(*tied[0].depths) % multiple or not weight.numel():
        return f"it has shape {tuple(weight.shape)}, and needs inputs in multiples of {multiple}"
    return None


def _require_values(slot: Slot) -> None:
    if slot.weight.is_meta:
        raise ValueError(f"quantize_weights: {slot.key} is on the meta device, or offloaded")
    if not torch.stack(slot.weight.detach().aminmax()).isfinite().all():
        raise ValueError(f"quantize_weights: {slot.key} has a NaN or an infinity")
