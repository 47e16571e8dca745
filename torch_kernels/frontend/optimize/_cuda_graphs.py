"""Lets go of what Inductor's CUDA graphs hold of a model that is gone."""

import weakref
from collections.abc import Collection
from typing import Any


def release_outputs_with(owner: object, compile_ids: Collection[Any]) -> None:
    """A graph keeps its last outputs: the weights that it saves, and a `grad_fn` with them all."""
    from torch_kernels._torch_compat import cuda_graph_state

    # They are this thread's, and another may drop the owner.
    containers = getattr(cuda_graph_state, "tree_manager_containers", {})
    weakref.finalize(owner, _release, containers, compile_ids).atexit = False


def _release(containers: dict[int, Any], compile_ids: Collection[Any]) -> None:
    for manager in filter(None, (each.tree_manager for each in containers.values())):
        nodes = list(manager.get_roots())
        while nodes:
            node = nodes.pop()
            nodes += [child for children in node.children.values() for child in children]
            function = node.wrapped_function.id
            # A backward pass may still come.
            is_backward = manager.id_to_mode[function].name == "BACKWARD"
            if manager.id_to_compile_id[function] in compile_ids and not is_backward:
                node.remove_node_cached_tensors()
                node.static_output_tensors = [None] * len(node.static_output_tensors)
