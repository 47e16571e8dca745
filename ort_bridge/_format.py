"""What identifies our nodes in an ONNX file."""

import mmap
import os
from pathlib import Path

DOMAIN = "torch_kernels"
VERSION = 1
# Of the standard operators in a body. PyTorch converts only whole models to older ones.
OLDEST_OPSET = 18

# How the name starts of a Slice that drops the tokens which need not be computed.
COUNTING_NODE = "torch_kernels/skip_padding"

# How protobuf stores a node's domain: its field's tag, the length, and the text.
_DOMAIN_FIELD = bytes([7 << 3 | 2, len(DOMAIN)]) + DOMAIN.encode()


def has_our_nodes(model: str | os.PathLike[str] | bytes) -> bool:
    return contains(model, _DOMAIN_FIELD)


def contains(model: str | os.PathLike[str] | bytes, part: bytes) -> bool:
    """Without parsing it, for which a server need not have the package."""
    if isinstance(model, bytes):
        return part in model
    if Path(model).stat().st_size == 0:
        return False
    with Path(model).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data.find(part) >= 0
