"""One quantised matrix as the tensors of a checkpoint: GPTQ, AWQ, FP8 and compressed-tensors."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_kernels.nn._quantized import QuantizedWeight
from torch_kernels.ops.gemv.dequantize import GROUP_SIZE

# Every quantised matrix has one of these tensors.
SCALE_NAMES = "scales", "weight_scale", "weight_scale_inv"
# The others that it may have. Activations stay in 16 bits, so their scales are not read.
OTHER_NAMES = (
    *("qweight", "qzeros", "g_idx", "input_scale", "input_zero_point"),
    *("weight", "weight_packed", "weight_zero_point", "weight_shape", "weight_g_idx"),
)
# Where AWQ keeps each of eight adjacent columns.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_PLAIN_FORMATS = {f"{kind}-quantized" for kind in ("pack", "int", "float", "naive")}


class Matrix:
    """The tensors of one matrix. Its errors name them."""

    def __init__(self, tensors: Mapping[str, Tensor], stem: str, columns: int, depth: int) -> None:
        self._tensors, self.stem, self.columns, self.depth = tensors, stem, columns, depth

    def __contains__(self, name: str) -> bool:
        return f"{self.stem}.{name}" in self._tensors

    def read(self, name: str, *shapes: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        if name not in self:
            raise ValueError(f"the tensor {self.stem}.{name} is missing")
        tensor = self._tensors[f"{self.stem}.{name}"]
        if (shapes and tensor.shape not in shapes) or dtype not in (None, tensor.dtype):
            raise ValueError(
                f"{self.stem}.{name} has shape {tuple(tensor.shape)} and {tensor.dtype}, which "
                f"does not fit a supported weight of shape {(self.columns, self.depth)}"
            )
        return tensor

    def weight(
        self,
        codes: Tensor,
        scale: Tensor,
        zero_point: Tensor | None,
        group_sizes: Collection[int],
        groups: Tensor | None = None,
    ) -> QuantizedWeight:
        """`codes` has a byte for each value, and `groups` the group of each input."""
        has_nibbles, (rows, across) = codes.dtype == torch.uint8, scale.shape
        fitting = (
            size
            for size in (*group_sizes, *[GROUP_SIZE] * (rows == 1))
            if size in ((32, 64, 128) if has_nibbles else (64, 128))
            and rows in (1, -(-self.depth // size))
            and across in (1, self.columns, -(-self.columns // size))
        )
        if (size := next(fitting, None)) is None:
            raise ValueError(
                f"{self.stem} has {rows} x {across} scales for {self.depth} inputs and "
                f"{self.columns} outputs. Groups of 64 or 128 are supported, and of 32 with 4 bits."
            )
        if zero_point is not None and not has_nibbles:
            if (zero_point != 128).any():
                raise ValueError(f"{self.stem} has 8 bits and zero points, which is not supported")
            zero_point = None
        order = None
        plain = torch.arange(self.depth) // size * (rows > 1)
        if groups is not None and not torch.equal(groups.long(), plain):
            ordered, order = groups.long().sort(stable=True)
            if not torch.equal(ordered, plain):
                raise ValueError(f"{self.stem} has a g_idx whose groups are not of size {size}")
            codes, order = codes[:, order], order.int()
        if scale.nbytes == 2 and not has_nibbles:  # The kernels would copy it in every call.
            scale = scale.expand(1, self.columns)
        values = codes[:, ::2] | codes[:, 1::2] << 4 if has_nibbles else codes
        return QuantizedWeight(values, scale, zero_point, size, order)


Reader = Callable[[Matrix], QuantizedWeight]


def reader_for(config: Mapping[str, Any]) -> Reader:
    """Refuses a `quantization_config` whose weights would mean something else to it."""
    method = _require(config, "quant_method", "compressed-tensors", "gptq", "awq", "fp8")
    if method == "fp8":
        sizes = config.get("weight_block_size") or ()
        if len(set(sizes)) > 1:
            raise ValueError(f"weight_block_size is {sizes}, but only square blocks are supported")
        schemes = [{"num_bits": 8, "group_size": next(iter(sizes), None)}]
        return functools.partial(_read_compressed, schemes=schemes)
    if method == "compressed-tensors":
        return functools.partial(_read_compressed, schemes=list(_compressed_schemes(config)))

    _require(config, "rotation", None)
    overrides = [config, *(config.get("dynamic") or {}).values()]
    sizes = [each["group_size"] for each in overrides if "group_size" in each]
    names = "checkpoint_format", "format", "version"
    if method == "awq":
        _require(config, "bits", 4)
        for name in names:
            _require(config, name, "gemm", None)
        return functools.partial(_read_awq, group_sizes=sizes)
    _require(config, "bits", 4, 8)
    formats = [_require(config, name, "gptq", "gptq_v2", None) for name in names[:2]]
    options: Any = {
        "is_offset": "gptq_v2" not in formats,
        "is_reordered": bool(config.get("desc_act")),
    }
    return functools.partial(_read_gptq, group_sizes=sizes, **options)


def _require(config: Mapping[str, Any], name: str, *supported: Any) -> Any:
    value = config.get(name) or None
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        choices = ", ".join(str(each) for each in supported if each is not None) or "none"
        raise ValueError(f"{name} is {value!r}, which is not supported (only {choices})")
    return value


def _compressed_schemes(config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    _require(config, "transform_config", None)
    _require(config.get("sparsity_config") or {}, "format", "dense", None)
    _require(config, "format", *sorted(_PLAIN_FORMATS), "mixed-precision")
    for group in (config.get("config_groups") or {}).values():
        _require(group, "format", *sorted(_PLAIN_FORMATS), None)
        if weights := group.get("weights"):
            _require(weights, "num_bits", *([8] if weights.get("type") == "float" else [4, 8]))
            _require(weights, "strategy", "tensor", "channel", "group", "block")
            blocks = weights.get("block_structure") or [weights.get("group_size")]
            if len(set(blocks)) > 1:
                raise ValueError(f"block_structure is {blocks}, but only square ones are supported")
            yield weights | {"group_size": blocks[0]}


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Along the last dimension, lowest bits first, as uint8."""
    codes = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([codes & 15, codes >> 4], -1).flatten(1) if bits == 4 else codes


def _pack(codes: Tensor) -> Tensor:
    """4-bit codes as int32."""
    codes = F.pad(codes, (0, -codes.shape[1] % 8))
    return (codes[:, ::2] | codes[:, 1::2] << 4).flatten().view(torch.int32).view(len(codes), -1)


def _signed(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 4 else (codes ^ 128).view(torch.int8)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _read_gptq(
    matrix: Matrix, group_sizes: Collection[int], is_offset: bool, is_reordered: bool
) -> QuantizedWeight:
    columns, depth = matrix.columns, matrix.depth
    shapes = {(_words(depth, bits), columns): bits for bits in (4, 8)}
    words = matrix.read("qweight", *shapes, dtype=torch.int32)
    bits, groups = shapes[len(words), columns], len(matrix.read("scales"))
    zeros = matrix.read("qzeros", (groups, _words(columns, bits)), dtype=torch.int32)
    if is_offset:  # The first version stores each less 1.
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    return matrix.weight(
        _signed(_unpack(words.T, bits)[:, :depth], bits),
        matrix.read("scales", (groups, columns)),
        _unpack(zeros, bits)[:, :columns],
        group_sizes,
        matrix.read("g_idx", (depth,)) if is_reordered or "g_idx" in matrix else None,
    )


def _read_awq(matrix: Matrix, group_sizes: Collection[int]) -> QuantizedWeight:
    def unpacked(name: str, rows: int) -> Tensor:
        words = matrix.read(name, (rows, matrix.columns // 8), dtype=torch.int32)
        return _unpack(words, 4).view(rows, -1, 8)[..., _AWQ_PLACES].flatten(1)

    groups = len(matrix.read("scales"))
    scale = matrix.read("scales", (groups, matrix.columns))
    codes = unpacked("qweight", matrix.depth).T
    return matrix.weight(codes, scale, unpacked("qzeros", groups), group_sizes)


def _read_compressed(matrix: Matrix, schemes: Collection[Mapping[str, Any]]) -> QuantizedWeight:
    columns, depth, bits = matrix.columns, matrix.depth, 8
    scale = matrix.read("weight_scale_inv" if "weight_scale_inv" in matrix else "weight_scale")
    scale = scale.float() if scale.element_size() == 1 else scale
    scale = (scale if scale.dim() == 2 else scale.view(-1, 1)).T
    if is_packed := "weight_packed" in matrix or "weight_shape" in matrix:
        shapes = {(columns, _words(depth, bits)): bits for bits in (4, 8)}
        words = matrix.read("weight_packed", *shapes, dtype=torch.int32)
        bits = shapes[columns, words.shape[1]]
        codes = _signed(_unpack(words, bits)[:, :depth], bits)
    else:
        dtype = torch.float8_e4m3fn if matrix.read("weight").is_floating_point() else torch.int8
        codes = matrix.read("weight", (columns, depth), dtype=dtype)

    # A tensor is required if every scheme that this matrix could have needs it.
    own = [scheme for scheme in schemes if scheme["num_bits"] == bits] or schemes
    zero_point = groups = None
    if "weight_zero_point" in matrix or not any(x.get("symmetric", True) for x in own):
        if is_packed:
            shape = _words(columns, bits), len(scale)
            zeros = matrix.read("weight_zero_point", shape, dtype=torch.int32)
            zero_point = _unpack(zeros.T, bits)[:, :columns]
        else:
            zero_point = matrix.read("weight_zero_point").float() + 128
    if "weight_g_idx" in matrix or all(x.get("actorder") in ("group", "dynamic") for x in own):
        groups = matrix.read("weight_g_idx", (depth,))
    return matrix.weight(codes, scale, zero_point, [x["group_size"] for x in own], groups)


def compressed_scheme(weight: QuantizedWeight) -> dict[str, Any]:
    """Its entry of `config_groups`, without the targets."""
    (rows, across), size = weight.scale.shape[-2:], weight.group_size
    is_float, has_nibbles = weight.values.is_floating_point(), weight.values.dtype == torch.uint8
    strategy: dict[str, Any]
    if across == weight.shape[-2]:
        is_grouped = rows > 1 or (has_nibbles and weight.shape[-1] == size)
        strategy = {"strategy": "group", "group_size": size} if is_grouped else {}
    else:
        is_whole = rows == across == 1 and max(weight.shape[-2:]) > size
        blocks = {"strategy": "block", "block_structure": [size, size]}
        strategy = {"strategy": "tensor"} if is_whole else blocks
    kind = {"num_bits": 4 if has_nibbles else 8, "type": "float" if is_float else "int"}
    return {
        "format": "float-quantized" if is_float else "pack-quantized",
        "weights": kind
        | {"symmetric": weight.zero_point is None, "strategy": "channel"}
        | strategy,
    }


def compressed_tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Of one matrix, by their names within its layer."""
    values, scale = weight.values.detach(), weight.scale.detach().T.contiguous()
    if compressed_scheme(weight)["weights"]["strategy"] == "tensor":
        scale = scale.view(1)
    if values.is_floating_point():
        return {"weight": values, "weight_scale": scale}
    codes = values if values.dtype == torch.uint8 else values.view(torch.uint8) ^ 128
    tensors = {
        "weight_packed": codes.view(torch.int32),
        "weight_scale": scale,
        "weight_shape": torch.tensor(weight.shape),
    }
    if weight.zero_point is not None:
        tensors["weight_zero_point"] = _pack(weight.zero_point).T.contiguous()
    return tensors
