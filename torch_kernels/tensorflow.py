"""The ops in TensorFlow. Run as a command, it compiles their binding.

Where PyTorch is installed, the package above imports it. `torch_kernels_common.tensorflow` has the
same functions, and never does.
"""

import sys

if __name__ == "__main__":
    from torch_kernels_common.tensorflow_build import main

    sys.exit(main())

from torch_kernels_common.tensorflow import __all__, __dir__, __getattr__  # noqa: F401
