"""`load_quantized`: a checkpoint's weights, never at their full size."""

import copy
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_kernels.frontend.transformers._pieces import pieces_of
from torch_kernels.frontend.transformers._saving import save_as_compressed_tensors
from torch_kernels.frontend.weights import _layouts as layouts
from torch_kernels.frontend.weights._slots import slots_of
from torch_kernels.nn._quantized import QuantizedWeight


def load_quantized(
    name_or_path: str | os.PathLike[str],
    *,
    model_class: Any = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str = "cpu",
    revision: str | None = None,
) -> Any:
    """A transformers model from a compressed-tensors, GPTQ, AWQ or FP8 checkpoint, still quantised.

    Args:
        name_or_path: A folder, or a model's name on the Hugging Face Hub.
        model_class: Such as `LlamaForCausalLM`. By default the one that the checkpoint names.
        dtype: Of the activations and the other weights. By default the checkpoint's.
        device: Where the model goes.
        revision: A branch, tag or commit on the Hub.
    """
    import huggingface_hub
    import transformers

    folder = Path(name_or_path)
    if not folder.is_dir():
        patterns = ["*.json", "*.safetensors"]
        name = os.fspath(name_or_path)
        folder = Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
        )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    try:
        model = _load(folder, config, model_class, dtype or config.dtype or torch.float16, device)
    except ValueError as error:
        raise ValueError(f"load_quantized: {os.fspath(name_or_path)}: {error}") from error
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    if (folder / "generation_config.json").exists() and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    save_as_compressed_tensors(model)
    return model


def _load(folder: Path, config: Any, model_class: Any, dtype: torch.dtype, device: Any) -> Any:
    import transformers

    if not (scheme := vars(config).pop("quantization_config", None)):
        raise ValueError("config.json has no quantization_config")
    reader = layouts.reader_for(scheme)
    model_class = model_class or getattr(transformers, "".join(config.architectures or ""), None)
    if not hasattr(model_class, "base_model_prefix"):
        raise ValueError(
            f"transformers has no model class {config.architectures}; give model_class"
        )
    tensors = _read_tensors(folder)
    with torch.device("meta"):
        skeleton = model_class(copy.deepcopy(config))
    stored = dict(_take_weights(skeleton, tensors, reader, dtype, device))
    # Such as experts that are stored in one tensor, with scales under a name of their own.
    if unread := [key for key, x in tensors.items() if x.dtype == torch.float8_e4m3fn]:
        raise ValueError(f"{unread[0]} is in FP8, in a layout that is not supported")
    for key in stored:
        # It takes no memory, and transformers copies nothing that has its dtype and device.
        tensors[key] = torch.zeros((), dtype=dtype).expand(skeleton.get_parameter(key).shape)
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"the tensor {missing[0]} is missing")
    slots = [(slot, slot.weight) for slot in slots_of(model)]
    by_parameter = {parameter: stored[slot.key] for slot, parameter in slots if slot.key in stored}
    for slot, parameter in slots:
        if parameter in by_parameter and slot.weight is parameter:
            if slot.obstacle:
                raise ValueError(f"{slot.key} cannot stay quantised, because {slot.obstacle}")
            slot.fill(stored.get(slot.key, by_parameter[parameter]))
    return model.to(device)


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    """They are mapped, and take memory only while they are used."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    index = folder / "model.safetensors.index.json"
    places = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}
    tensors: dict[str, Tensor] = {}
    for name in sorted(set(places.values())) or ["model.safetensors"]:
        try:
            tensors |= load_file(folder / name)
        except (SafetensorError, FileNotFoundError) as error:
            raise ValueError(f"{name} cannot be read ({error})") from error
    return tensors


def _take_weights(
    model: Any, tensors: dict[str, Tensor], reader: layouts.Reader, dtype: torch.dtype, device: Any
) -> Iterator[tuple[str, QuantizedWeight]]:
    """Removes all quantised matrices from `tensors`."""
    stems = {
        stem
        for stem, _, name in (key.rpartition(".") for key in tensors)
        if name in (*layouts.SCALE_NAMES, "qweight", "weight_packed")
        or (name == "weight" and tensors[f"{stem}.weight"].element_size() == 1)
    }
    unread = set(stems)
    shapes = {slot.key: slot.matrices.shape for slot in slots_of(model)}
    prefix = f"{model.base_model_prefix}."
    for key, pieces in pieces_of(model, shapes).items():
        spellings = (
            [piece._replace(stem=rename(piece.stem)) for piece in pieces]
            for rename in (str, prefix.__add__, lambda stem: stem.removeprefix(prefix))
        )
        found = next((x for x in spellings if any(piece.stem in stems for piece in x)), None)
        if found is None:
            continue
        parts = [reader(layouts.Matrix(tensors, x.stem, x.rows, shapes[key][-1])) for x in found]
        weight = _joined(key, parts, shapes[key]).to(device)
        may_widen = weight.values.dtype != torch.uint8 and weight.dtype != dtype
        weight.to(torch.float32 if may_widen else dtype)
        unread -= {piece.stem for piece in found}
        yield key, weight
    # Also the unread ones. transformers would take their codes for values, and now reports them as
    # missing, unless the class has no such layer.
    for stem, name in itertools.product(stems, (*layouts.SCALE_NAMES, *layouts.OTHER_NAMES)):
        tensors.pop(f"{stem}.{name}", None)
    modules = {path.removeprefix(prefix) for path, _ in model.named_modules()}
    if known := sorted(stem for stem in unread if stem.removeprefix(prefix) in modules):
        raise ValueError(f"{known[0]} has scales, which its kind of module does not support")


def _joined(key: str, parts: list[QuantizedWeight], shape: torch.Size) -> QuantizedWeight:
    first = parts[0]
    if len(shape) == 2 and len(parts) == 1:
        return first
    kinds = {(x.values.dtype, x.group_size, len(x.scale), x.zero_point is None) for x in parts}
    if len(kinds) > 1 or any(part.input_order is not None for part in parts):
        raise ValueError(f"the parts of {key} differ in their schemes, or are in activation order")
    size = first.group_size
    has_blocks = all(x.scale.shape[1] * size == len(x.values) for x in parts)

    def joined(name: str) -> Tensor:
        columns = []
        for part in parts:
            given, count = getattr(part, name), len(part.values)
            if not has_blocks and given.shape[1] != count:
                given = given.repeat_interleave(count if given.shape[1] == 1 else size, 1)
            columns.append(given[:, :count].T)
        return torch.cat(columns).view(*shape[:-2], -1, len(first.scale)).mT

    values = torch.cat([part.values for part in parts]).view(*shape[:-1], -1)
    zero_point = None if first.zero_point is None else joined("zero_point")
    return QuantizedWeight(values, joined("scale"), zero_point, size)
