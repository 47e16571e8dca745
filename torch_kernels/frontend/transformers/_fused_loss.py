"""A language model's loss without its logits.

The model's own forward runs, on a twin whose head returns `PendingLogits` instead of a tensor.
If the model only reshapes them and takes their cross entropy, that is `linear_cross_entropy`. Any
other use forms them after all. So the shift, the scaling and any other terms are the model's own.
"""

import inspect
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_kernels.frontend.optimize._hooks import global_hook_ids, hook_ids
from torch_kernels.frontend.transformers._wanted import LossCall, during
from torch_kernels.ops.loss.function import linear_cross_entropy


class FusedLoss:
    """Runs the calls of one model that are given labels in training mode."""

    _has_formed_logits = False

    def __init__(self, model: Any) -> None:
        name = type(model).__name__
        parameters = list(inspect.signature(type(model).forward).parameters)[1:]
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        names = [child for child, module in model.named_children() if module is head]
        if "labels" not in parameters or not names:
            raise ValueError(
                "optimize: fused_loss needs a transformers language model that takes labels and "
                f"whose head is its own child, such as LlamaForCausalLM, but got a {name}"
            )
        self._head_name: str = names[0]
        self._labels_position = parameters.index("labels")
        self._has_warned = False

    def is_asked(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not model.training:  # Metrics need the logits.
            return False
        position = self._labels_position
        if (args[position] if len(args) > position else kwargs.get("labels")) is not None:
            return True
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self._warn(model, "it is trained without labels")
        return False

    def run(
        self,
        model: nn.Module,
        forward: Callable[[nn.Module], tuple[Any, str | None]],
        kwargs: dict[str, Any],
    ) -> Any:
        """`forward` runs the model that it is given, and returns what `settle` does."""
        head = getattr(model, self._head_name)
        obstacle = _why_not_plain(head)
        if obstacle is None:
            # Another thread may be using the model itself.
            attributes = vars(model) | {self._head_name: _DeferringHead(head)}
            twin = object.__new__(type(model))
            vars(twin).update(attributes)
            # Layers skip nothing in their first call, which shows whether logits are formed.
            with during(None if self._has_formed_logits else LossCall(model, kwargs)):
                output, obstacle = forward(twin)
            self._has_formed_logits |= obstacle is not None
            for name, value in vars(twin).items():
                if name not in attributes or attributes[name] is not value:
                    vars(model)[name] = value
        else:
            output, _ = forward(model)
        if obstacle is not None:
            self._warn(model, obstacle)
        return output

    def _warn(self, model: nn.Module, obstacle: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"torch_kernels.optimize: fused_loss saves nothing in {type(model).__name__}, "
                f"because {obstacle}. The model forms its logits and its loss as usual.",
                stacklevel=1,
            )


def _why_not_plain(head: nn.Module) -> str | None:
    if type(head) is not nn.Linear:
        return f"its head is a {type(head).__module__}.{type(head).__name__}, not an nn.Linear"
    if type(head.weight) not in (nn.Parameter, Tensor):
        return f"its head's weight is a {type(head.weight).__name__}"
    if "forward" in vars(head):
        return "its head's forward has been replaced"
    if hook_ids(head) or global_hook_ids():
        return "its head has hooks"
    return None


def settle(output: Any) -> tuple[Any, str | None]:
    """The output with None for logits that were never formed; and if they were, why."""
    values = output.values() if isinstance(output, dict) else output
    pending = [value for value in values if isinstance(value, PendingLogits)]
    if not pending:
        return output, "it changes its logits between the head and the loss"
    product = pending[0].product
    is_fused = product.has_loss and not product.tensors

    def final(value: Any) -> Any:
        if not isinstance(value, PendingLogits):
            return value
        return None if is_fused else value.form()

    if isinstance(output, dict):
        output = type(output)(**{name: final(value) for name, value in output.items()})
    else:
        output = tuple(final(value) for value in output)
    return output, None if is_fused else "it needs its logits for more than a plain cross entropy"


class _DeferringHead:
    def __init__(self, head: nn.Module) -> None:
        self.head = head

    def __call__(self, hidden: Tensor) -> Any:
        if type(hidden) is not Tensor:
            return self.head(hidden)
        product = _Product(hidden, self.head.weight, self.head.bias)
        return PendingLogits(product, 0, hidden, is_float32=False)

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
    """Stands for `rows @ weight.T + bias`, and becomes that tensor when it must."""

    def __init__(self, product: _Product, index: int, rows: Tensor, *, is_float32: bool) -> None:
        self.product, self.index, self.rows, self.is_float32 = product, index, rows, is_float32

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

    def _step(self, method: str, args: tuple[Any, ...], rows: Tensor) -> Any:
        product = self.product
        needs_grad, _, _ = product.modes
        if product.tensors or torch.is_grad_enabled() != needs_grad:
            return getattr(self.form(), method)(*args)
        product.steps.append((self.index, method, args))
        is_float32 = self.is_float32 or method == "float"
        return PendingLogits(product, len(product.steps), rows, is_float32=is_float32)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
            return loss
        return function(*_formed(args), **{name: _formed(value) for name, value in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"the logits of a model with fused_loss have no {name!r}")
        return getattr(self.form(), name)

    # Python looks operators up on the class. Without its in-place form, one would miss aliases.
    __add__, __radd__ = _forming(operator.add), _forming(operator.add, reflected=True)
    __sub__, __rsub__ = _forming(operator.sub), _forming(operator.sub, reflected=True)
    __mul__, __rmul__ = _forming(operator.mul), _forming(operator.mul, reflected=True)
    __truediv__ = _forming(operator.truediv)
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
    return linear_cross_entropy(
        rows,
        product.weight,
        target,
        product.bias,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        out_dtype=torch.float32 if input.is_float32 else None,
    )
