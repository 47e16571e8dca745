"""The ops in TensorFlow, with no torch. Run as a command, it compiles their binding."""

import sys

if __name__ == "__main__":
    from torch_kernels_common.tensorflow_build import main

    sys.exit(main())

from torch_kernels_common.tensorflow import __all__, __dir__, __getattr__  # noqa: F401
