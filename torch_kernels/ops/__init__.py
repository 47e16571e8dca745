"""The Python half of `torch.ops.Kernels`, with a folder or a module for each family.

Importing this package loads the binding, which defines the ops and their CUDA kernels. Each module
then adds references, derivatives and transforms through `_registration.register`.
"""

import torch

from torch_kernels import _native

_OLDEST_TORCH = (2, 10)

# Compare release numbers alone, so that a pre-release of the oldest version passes.
if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST_TORCH:
    raise ImportError(
        f"torch_kernels needs the stable ABI of PyTorch 2.10 or later, but found "
        f"{torch.__version__}. Upgrade with `pip install --upgrade torch`."
    )

_native.load(_native.library_path(), torch.ops.load_library)

# From here on, a CUDA call that none of our kernels serves goes to its reference, not to cuBLASLt.
torch.ops.Kernels._use_references()
