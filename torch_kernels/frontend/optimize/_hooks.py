"""Which hooks there are. All handles draw their ids from one counter, so later ones are larger."""

from torch import nn

_KINDS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"


def hook_ids(module: nn.Module) -> list[int]:
    return [handle for kind in _KINDS for handle in getattr(module, kind)]


def global_hook_ids() -> list[int]:
    return [handle for kind in _KINDS for handle in getattr(nn.modules.module, "_global" + kind)]


def has_global_hook_since(first_id: int) -> bool:
    return any(handle >= first_id for handle in global_hook_ids())


def has_inner_hook_since(model: nn.Module, first_id: int) -> bool:
    """The model's own hooks do not count, for they run outside its forward."""
    submodules = (module for module in model.modules() if module is not model)
    return any(handle >= first_id for module in submodules for handle in hook_ids(module))
