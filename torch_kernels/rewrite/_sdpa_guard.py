"""Compiles a graph with attention again under another `sdpa_kernel`, which Dynamo would not."""

from typing import Any

from torch import fx

from torch_kernels._torch_compat import (
    GlobalStateSource,
    install_guard,
    is_cudnn_sdpa_enabled,
    is_efficient_sdpa_enabled,
    is_flash_sdpa_enabled,
    is_math_sdpa_enabled,
    is_overrideable_sdpa_enabled,
)


def has_attention(module: fx.GraphModule) -> bool:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    calls = (node for graph in graphs for node in graph.nodes if node.op == "call_function")
    return any("attention" in str(node.target) for node in calls)


def _enabled_backends() -> tuple[Any, ...]:
    """For every call, where PyTorch's own list of them would take 5 us."""
    fused = is_cudnn_sdpa_enabled(), is_flash_sdpa_enabled(), is_efficient_sdpa_enabled()
    return fused, is_math_sdpa_enabled(), is_overrideable_sdpa_enabled()


def guard_sdpa_backends() -> None:
    names = {"sdpa_backends": _enabled_backends, "traced": _enabled_backends()}

    def add(builder: Any, guard: Any) -> None:
        code, cause = "sdpa_backends() == traced", "sdpa_kernel enables other backends"
        builder.add_python_lambda_leaf_guard_to_root([code], [cause], names)

    install_guard(GlobalStateSource().make_guard(add))
