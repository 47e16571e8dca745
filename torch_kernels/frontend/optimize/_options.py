"""The options that `optimize` passes on to torch.compile."""

from typing import Any

_NAMES = "mode", "dynamic", "fullgraph", "options"
_MODES_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}


def check_options(options: dict[str, Any]) -> None:
    """Raises now what torch.compile would raise only at the first call, or not at all."""
    from torch_kernels._torch_compat import list_mode_options, list_options

    for name in options:
        if name not in _NAMES:
            choices = ", ".join(("fused_loss", "precision", "skip_padding", *_NAMES))
            raise TypeError(f"optimize: {name!r} is not an option; the options are {choices}")
    mode, settings = options.get("mode"), options.get("options")
    if mode is not None and settings is not None:
        raise ValueError("optimize: mode and options cannot both be given")
    if mode is not None and mode not in list_mode_options():
        choices = ", ".join(map(repr, list_mode_options()))
        raise ValueError(f"optimize: mode is {mode!r}, but must be one of {choices}")
    if settings is not None and not isinstance(settings, dict):
        raise TypeError(f"optimize: options is a {type(settings).__name__}, but must be a dict")
    for name in settings or ():
        if name.replace("-", "_") not in list_options():
            raise ValueError(f"optimize: options has {name!r}, which is not an option of Inductor")


def without_cuda_graphs(options: dict[str, Any]) -> dict[str, Any]:
    if (mode := options.get("mode")) in _MODES_WITHOUT_CUDA_GRAPHS:
        return options | {"mode": _MODES_WITHOUT_CUDA_GRAPHS[mode]}
    if (settings := options.get("options")) and settings.get("triton.cudagraphs"):
        return options | {"options": settings | {"triton.cudagraphs": False}}
    return options
