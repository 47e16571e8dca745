"""`save_pretrained` for quantised weights, in the layout of compressed-tensors."""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from torch_kernels.frontend.optimize._binding import BoundFunction, set_method
from torch_kernels.frontend.transformers._models import pretrained_models
from torch_kernels.frontend.transformers._pieces import Piece, pieces_of
from torch_kernels.frontend.weights import _layouts as layouts
from torch_kernels.frontend.weights._slots import Slot, slots_of
from torch_kernels.nn._quantized import QuantizedWeight


def save_as_compressed_tensors(root: nn.Module) -> None:
    """Makes that the layout which `save_pretrained` writes."""
    for model in pretrained_models(root):
        set_method("save_pretrained", BoundFunction(_save_pretrained, model))


def _save_pretrained(model: Any, *args: Any, state_dict: Any = None, **options: Any) -> Any:
    slots = list(slots_of(model))
    filled = {slot.key: slot for slot in slots if isinstance(slot.weight, QuantizedWeight)}
    given = model.state_dict() if state_dict is None else state_dict
    tensors = {key: value for key, value in given.items() if key.rpartition(".")[0] not in filled}
    # transformers loads no packed embedding, nor a head that is tied to one.
    tables = {slot.weight for slot in filled.values() if isinstance(slot.module, nn.Embedding)}
    plain = {table: table.dequantize(model.dtype) for table in tables}
    tensors |= {key: plain[slot.weight] for key, slot in filled.items() if slot.weight in plain}
    filled = {key: slot for key, slot in filled.items() if slot.weight not in plain}

    pieces = pieces_of(model, {key: slot.weight.shape for key, slot in filled.items()})
    targets = defaultdict(list)
    for key, slot in filled.items():
        is_split = slot.name == "weight" and len(pieces.get(key, ())) > 1
        if key not in pieces or is_split or slot.weight.input_order is not None:
            raise ValueError(
                f"save_pretrained: compressed-tensors has no layout for {key}, which is in "
                "activation order or stored in another shape"
            )
        for piece in pieces[key]:
            part, path = _part_of(slot.weight, piece), _path_of(slot, piece)
            named = layouts.compressed_tensors(part).items()
            tensors |= {f"{path}.{name}": tensor for name, tensor in named}
        targets[json.dumps(layouts.compressed_scheme(part))].append(_target_of(slot))

    twin = copy.copy(model)
    twin.config = copy.deepcopy(model.config)
    if targets:
        kept = [_target_of(slot) for slot in slots if slot.key not in filled]
        twin.config.quantization_config = _compressed_config(targets, kept)
    return type(model).save_pretrained(twin, *args, state_dict=tensors, **options)


def _target_of(slot: Slot) -> str:
    if slot.name == "weight":
        return slot.path
    # Other readers have a module for each expert's layer, and may rename the block around them.
    layer, *_, experts = map(re.escape, slot.path.rsplit(".", 2))
    return rf"re:{layer}\..*{experts}\..*"


def _path_of(slot: Slot, piece: Piece) -> str:
    """transformers renames the modules' paths when it saves them, but knows no expert's."""
    return (
        slot.path if slot.name == "weight" else ".".join([slot.path, *piece.stem.split(".")[-2:]])
    )


def _part_of(weight: QuantizedWeight, piece: Piece) -> QuantizedWeight:
    if len(weight.shape) == 2:
        return weight
    shared = weight.shape[-2] // weight.scale.shape[-1]

    def cut(tensor: Tensor, dim: int, step: int) -> Tensor:
        part = tensor[piece.expert].narrow(dim, piece.first // step, piece.rows // step)
        return part.to("cpu", copy=True)  # safetensors saves no two that share memory.

    zero_point = None if weight.zero_point is None else cut(weight.zero_point, 1, shared)
    stored = cut(weight.values, 0, 1), cut(weight.scale, 1, shared), zero_point
    return QuantizedWeight(*stored, weight.group_size)


def _compressed_config(targets: Mapping[str, list[str]], kept: list[str]) -> dict[str, Any]:
    """The commonest scheme is that of all linear layers. Any other names its own."""
    schemes = sorted(targets, key=lambda scheme: -len(targets[scheme]))
    groups = [{"targets": targets[scheme]} | json.loads(scheme) for scheme in schemes]
    groups[0]["targets"] = ["Linear", *(x for x in groups[0]["targets"] if x.startswith("re:"))]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": kept,
    }
