"""Keeps torch out of a process that came for `torch_kernels.tensorflow`, until it is wanted.

A later `import torch_kernels` runs no code, and nor does `torch.ops.Kernels.gemm`. So the package
is completed as soon as anything imports torch or another of our modules.
"""

import importlib
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_TENSORFLOW = "torch_kernels.tensorflow"


def is_for_tensorflow() -> bool:
    """Only the import machinery's frames know which submodule a package is imported for."""
    return "torch" not in sys.modules and any(
        frame.f_globals.get("__name__") in ("importlib._bootstrap", "_frozen_importlib", "runpy")
        and _TENSORFLOW in (frame.f_locals.get("name"), frame.f_locals.get("mod_name"))
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


class Finder:
    """On `sys.meta_path` while the package is incomplete."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == _TENSORFLOW or not (name == "torch" or name.startswith("torch_kernels.")):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_complete(module: ModuleType) -> None:
            sys.meta_path.remove(Finder)
            execute(module)
            package = sys.modules["torch_kernels"]
            del package.__getattr__  # It would refuse the names that are about to be imported.
            importlib.reload(package)

        vars(spec.loader)["exec_module"] = execute_and_complete
        return spec
