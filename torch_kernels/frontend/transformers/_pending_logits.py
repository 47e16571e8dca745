"""Logits that are formed only if a model does more with them than our loss can."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_kernels.ops.loss._cross_entropy import Options
from torch_kernels.ops.loss.function import linear_cross_entropy

_METHODS = torch.tanh, torch.logsumexp


class DeferringHead:
    def __init__(self, head: nn.Module) -> None:
        self.head = head

    def __call__(self, hidden: Tensor) -> Any:
        if type(hidden) is not Tensor:
            return self.head(hidden)
        product = _Product(hidden, self.head.weight, self.head.bias)
        return PendingLogits(product, 0, hidden, False, 1.0, 0.0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)


def _modes(device: str) -> tuple[bool, bool, torch.dtype]:
    autocasts = torch.is_autocast_enabled(device)
    return torch.is_grad_enabled(), autocasts, torch.get_autocast_dtype(device)


class _Product:
    """One call of the head, and the steps that were then taken from its result."""

    def __init__(self, hidden: Tensor, weight: Any, bias: Any) -> None:
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.modes = _modes(hidden.device.type)
        self.steps: list[tuple[int, str, tuple[Any, ...]]] = []
        self.tensors: list[Tensor] = []
        self.has_loss = False

    def form(self) -> None:
        """Forms all results at once, so that they share memory as they would have."""
        needs_grad, autocasts, dtype = self.modes
        device = self.hidden.device.type
        with torch.set_grad_enabled(needs_grad), torch.autocast(device, dtype, autocasts):
            self.tensors.append(F.linear(self.hidden, self.weight, self.bias))
            for source, method, args in self.steps:
                self.tensors.append(getattr(self.tensors[source], method)(*args))


def _is_scale(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


def _formed(value: Any) -> Any:
    if isinstance(value, PendingLogits):
        return value.form()
    if type(value) in (list, tuple):
        return type(value)([_formed(item) for item in value])
    return value


def _forming(operation: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "PendingLogits", *others: Any) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        return operation(*_formed(operands))

    return method


class PendingLogits:
    """Stands for `rows @ weight.T + bias`, scaled and capped. It becomes that tensor if it must."""

    def __init__(
        self,
        product: _Product,
        index: int,
        rows: Tensor,
        is_float32: bool,
        scale: float,
        softcap: float,
    ) -> None:
        self.product, self.index, self.rows, self.is_float32 = product, index, rows, is_float32
        self.scale, self.softcap = scale, softcap

    def form(self) -> Tensor:
        if not self.product.tensors:
            self.product.form()
        return self.product.tensors[self.index]

    @property
    def shape(self) -> torch.Size:
        if self.product.tensors:
            return self.form().shape
        return torch.Size([*self.rows.shape[:-1], self.product.weight.shape[0]])

    @property
    def device(self) -> torch.device:
        return self.rows.device

    @property
    def dtype(self) -> torch.dtype:
        _, autocasts, dtype = self.product.modes
        if self.is_float32:
            return torch.float32
        return dtype if autocasts and self.rows.dtype != torch.float64 else self.rows.dtype

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def float(self) -> Any:
        return self._step("float", (), self.rows)

    def tanh(self) -> Any:
        if self.softcap:
            return self.form().tanh()
        return self._step("tanh", (), self.rows, softcap=1.0)

    def __mul__(self, other: Any) -> Any:
        if not _is_scale(other):
            return self.form() * _formed(other)
        return self._step("mul", (other,), self.rows, other, self.softcap * other)

    def __truediv__(self, other: Any) -> Any:
        if not _is_scale(other):
            return self.form() / _formed(other)
        return self._step("div", (other,), self.rows, 1 / other, self.softcap / other)

    __rmul__ = __mul__

    def logsumexp(self, dim: Any, keepdim: bool = False) -> Any:
        """For a z-loss: any class's cross entropy, plus its logit."""
        product, device = self.product, self.rows.device.type
        if (
            dim not in (-1, self.rows.dim() - 1)
            or keepdim
            or product.tensors
            or _modes(device) != product.modes
        ):
            return self.form().logsumexp(dim, keepdim)
        bias = None if product.bias is None else product.bias[:1]
        first = F.linear(self.rows, product.weight[:1], bias).squeeze(-1)
        classes = torch.zeros_like(first, dtype=torch.int64)
        losses = self.cross_entropy(
            classes, reduction="none", out_dtype=torch.float32 if first.element_size() < 4 else None
        )
        options = Options(logit_scale=self.scale, softcap=self.softcap)
        total = losses + options.transformed(first.to(losses.dtype))
        # A GPU's autocast runs logsumexp in float32.
        return total if product.modes[1] and device == "cuda" else total.to(self.dtype)

    def cross_entropy(self, target: Tensor, **options: Any) -> Tensor:
        weight, bias = self.product.weight, self.product.bias
        # With `dynamic=True`, a float that is left at its default becomes an input of the graph.
        options |= {"logit_scale": self.scale, "softcap": self.softcap, "z_loss": 0.0}
        return linear_cross_entropy(self.rows, weight, target, bias, **options)

    def contiguous(self, **options: Any) -> Any:
        if options:
            return self.form().contiguous(**options)
        return self._step("contiguous", (), self.rows)

    def view(self, *shape: Any) -> Any:
        return self._reshape("view", shape)

    def reshape(self, *shape: Any) -> Any:
        return self._reshape("reshape", shape)

    def __getitem__(self, index: Any) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        only_slices = all(part is ... or isinstance(part, slice) for part in parts)
        if only_slices and parts and parts[-1] == slice(None):
            return self._step("__getitem__", (index,), self.rows[index])
        return self.form()[index]

    def _reshape(self, method: str, shape: tuple[Any, ...]) -> Any:
        if len(shape) == 2 and shape[0] == -1 and shape[1] == self.shape[-1]:
            return self._step(method, shape, self.rows.reshape(-1, self.rows.shape[-1]))
        return getattr(self.form(), method)(*shape)

    def _step(
        self,
        method: str,
        args: tuple[Any, ...],
        rows: Tensor,
        factor: Any = 1.0,
        softcap: Any = None,
    ) -> Any:
        product = self.product
        needs_grad, _, _ = product.modes
        if product.tensors or torch.is_grad_enabled() != needs_grad:
            return getattr(self.form(), method)(*args)
        product.steps.append((self.index, method, args))
        is_float32 = self.is_float32 or method == "float"
        transform = self.scale * factor, self.softcap if softcap is None else softcap
        return PendingLogits(product, len(product.steps), rows, is_float32, *transform)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
            return loss
        if function in _METHODS and args and isinstance(args[0], cls) and "out" not in kwargs:
            return getattr(args[0], function.__name__)(*args[1:], **kwargs)
        return function(*_formed(args), **{name: _formed(value) for name, value in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"the logits of a model with fused_loss have no {name!r}")
        return getattr(self.form(), name)

    # Python looks operators up on the class. Without its in-place form, one would miss aliases.
    __add__, __radd__ = _forming(operator.add), _forming(operator.add, reflected=True)
    __sub__, __rsub__ = _forming(operator.sub), _forming(operator.sub, reflected=True)
    __rtruediv__ = _forming(operator.truediv, reflected=True)
    __iadd__, __isub__ = _forming(operator.iadd), _forming(operator.isub)
    __imul__, __itruediv__ = _forming(operator.imul), _forming(operator.itruediv)
    __neg__, __pow__ = _forming(operator.neg), _forming(operator.pow)
    __matmul__, __setitem__ = _forming(operator.matmul), _forming(operator.setitem)
    __lt__, __le__ = _forming(operator.lt), _forming(operator.le)
    __gt__, __ge__ = _forming(operator.gt), _forming(operator.ge)
    __eq__, __ne__ = _forming(operator.eq), _forming(operator.ne)
    __hash__ = object.__hash__


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: Any = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """`F.cross_entropy` of pending logits, or None if it needs them formed."""
    if not isinstance(input, PendingLogits) or not isinstance(target, Tensor):
        return None
    rows, product = input.rows, input.product
    is_plain = weight is None and size_average is None and reduce is None
    has_classes = rows.dim() == 2 and target.dtype in (torch.int64, torch.uint8)
    if not is_plain or not has_classes or product.tensors:
        return None
    if _modes(rows.device.type) != product.modes:
        return None
    product.has_loss = True
    return input.cross_entropy(
        target,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        out_dtype=torch.float32 if input.is_float32 else None,
    )
