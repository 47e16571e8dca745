"""The places in a model where a quantised weight can stand."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from torch_kernels.frontend.transformers import _experts
from torch_kernels.frontend.transformers._models import is_conv1d
from torch_kernels.nn._linear import Linear
from torch_kernels.nn._quantized import QuantizedEmbedding, QuantizedLinear, QuantizedWeight


class Slot(NamedTuple):
    path: str
    module: Any
    name: str

    @property
    def key(self) -> str:
        return f"{self.path}.{self.name}".lstrip(".")

    @property
    def weight(self) -> Any:
        return getattr(self.module, self.name)

    @property
    def matrices(self) -> Tensor:
        """A weight that is not yet quantised, as `(..., out, in)`."""
        found: Tensor = self.weight.T if is_conv1d(self.module) else self.weight
        return found

    @property
    def depths(self) -> list[int]:
        """The inputs of each of its module's weights."""
        names = _experts.weight_names(self.module) or [self.name]
        return [self._replace(name=name).matrices.shape[-1] for name in names]

    @property
    def obstacle(self) -> str | None:
        """Why a weight that is not yet quantised has to stay so."""
        module, forward = self.module, type(self.module).forward
        if type(module._parameters.get(self.name)) is not nn.Parameter:
            return "its weight is computed, sharded or of another library's kind"
        if self.name != "weight":
            return _experts.obstacle(module)
        is_stock = forward in (nn.Linear.forward, Linear.forward, nn.Embedding.forward)
        if not (is_stock or is_conv1d(module)) or getattr(module, "max_norm", None) is not None:
            return f"it is a {type(module).__name__} that computes in its own way"
        return None

    def fill(self, weight: QuantizedWeight) -> None:
        """In place, so that the module keeps its hooks, and whoever holds it sees the change."""
        module = self.module
        del module._parameters[self.name]
        if isinstance(module, nn.Embedding):
            module.__class__ = QuantizedEmbedding
        elif self.name == "weight":
            module.out_features, module.in_features = weight.shape
            module.__class__ = QuantizedLinear
        else:
            _experts.convert(module)
        module.add_module(self.name, weight.train(module.training))


def slots_of(model: nn.Module) -> Iterator[Slot]:
    """Filled or not. A module that has several paths has a slot for each."""
    for path, module in model.named_modules(remove_duplicate=False):
        is_layer = isinstance(module, (nn.Linear, nn.Embedding)) or is_conv1d(module)
        for name in ["weight"] if is_layer else _experts.weight_names(module):
            yield Slot(path, module, name)
