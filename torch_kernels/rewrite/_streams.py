"""Runs a graph that uses streams or events. Inductor drops waits, and keeps to one stream."""

from typing import Any

import torch
from torch import fx

from torch_kernels._torch_compat import external_object
from torch_kernels.rewrite.graph._effects import stream_of
from torch_kernels.rewrite.graph._nodes import value


def uses_streams(module: fx.GraphModule) -> bool:
    return any(
        stream_of(node) is not None
        or str(node.target).startswith("streams.")
        or any(isinstance(value(x), (torch.Stream, torch.Event)) for x in node.all_input_nodes)
        for node in module.graph.nodes
    )


def run_on_streams(module: fx.GraphModule, *args: Any) -> Any:
    return _Interpreter(module).run(*args)


class _Interpreter(fx.Interpreter):
    def run_node(self, n: fx.Node) -> Any:
        if (index := stream_of(n)) is None:
            return super().run_node(n)
        with external_object(index):
            return super().run_node(n)

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = str(target).removeprefix("streams.")
        if name not in ("record_event", "wait_event"):
            return super().call_function(target, args, kwargs)
        event, stream = map(external_object, args)
        return self.call_method(name, (stream, event), kwargs)

    def call_method(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        owner, *rest = args
        # Dynamo makes device-agnostic streams, which silently ignore a torch.cuda.Event.
        if type(owner) is torch.Stream and owner.device.type == "cuda":
            identity = ("stream_id", "device_index", "device_type")
            owner = torch.cuda.Stream(**{name: getattr(owner, name) for name in identity})
        return super().call_method(target, (owner, *rest), kwargs)
