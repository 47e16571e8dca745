"""The gradients of gelu, gemm, linear and the norms.

Products use TensorFlow's matmul, which reads a transposed operand in place. Its tensors have no
strides, so ours would need a copy.
"""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from torch_kernels_common import c_api
from torch_kernels_common.tensorflow import _ops

Tensor = Any
Gradients = dict[str, Tensor]

# TensorFlow would do arithmetic on int64 shapes on the GPU, and then wait for the result.
_HOST = "CPU"

# By the values of TkActivation.
_GELU, _GELU_TANH = 1, 2
_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    _GELU: lambda x: 0.5 * x * tf.math.erfc(x * -math.sqrt(0.5)),
    _GELU_TANH: lambda x: x * tf.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)),
    3: tf.nn.relu,
    4: lambda x: x * tf.sigmoid(x),
    5: lambda x: x * tf.sigmoid(1.702 * x),
    6: lambda x: tf.square(tf.nn.relu(x)),
}


def _gradient_of(*names: str) -> Callable[[Callable[..., Gradients]], Callable[..., Gradients]]:
    """A rule gets the node, its inputs by name and its outputs' gradients, and names its own."""

    def register(name: str, rule: Callable[..., Gradients]) -> None:
        def gradient(op: Any, *grads: Tensor) -> list[Tensor]:
            given = [key for key in c_api.input_names(name) if op.get_attr(f"T_{key}") != []]
            inputs = dict(zip(given, op.inputs, strict=True))
            found = rule(op, inputs, *map(tf.convert_to_tensor, grads))
            return [_sum_to(found[key], tensor) for key, tensor in inputs.items()]

        tf.RegisterGradient(_ops.type_name(name))(gradient)

    def decorate(rule: Callable[..., Gradients]) -> Callable[..., Gradients]:
        for name in names:
            register(name, rule)
        return rule

    return decorate


def _shape(tensor: Tensor) -> Tensor:
    return tf.shape(tensor, tf.int64)


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def _sum_to(grad: Tensor, tensor: Tensor) -> Tensor:
    """Undoes the broadcasting and the promotion of `tensor`."""
    if not (tensor.shape.is_fully_defined() and grad.shape == tensor.shape):
        if grad.shape.rank != tensor.shape.rank or (tensor.shape.rank and 1 in tensor.shape):
            grad = _widened(grad)  # Otherwise there is seldom anything to add.
        axes, _ = tf.raw_ops.BroadcastGradientArgs(s0=_shape(tensor), s1=_shape(grad))
        with tf.device(_HOST):
            axes = tf.cast(axes, tf.int32)  # The gradient of a sum fails on int64 axes.
        grad = tf.reshape(tf.reduce_sum(grad, axes), _shape(tensor))
    return tf.cast(grad, tensor.dtype)


def _pull_back(function: Callable[[Any], Tensor], inputs: Any, grad: Tensor = None) -> Any:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        out = function(inputs)
    return tape.gradient(out, inputs, grad, tf.UnconnectedGradients.ZERO)


@_gradient_of("gelu")
def _gelu(op: Any, inputs: Gradients, grad: Tensor) -> Gradients:
    x, activation = inputs["x"], _GELU_TANH if op.get_attr("approximate") else _GELU
    # A graph's nodes may have no device yet. The backward kernel needs a GPU.
    if "CPU" not in x.device and tf.config.get_visible_devices("GPU"):
        return {"x": _ops.function("_activation_backward")(grad, x, activation)}
    return {"x": _pull_back(_ACTIVATIONS[activation], _widened(x), _widened(grad))}


def _as_rows(tensor: Tensor) -> Tensor:
    shape = _shape(tensor)
    with tf.device(_HOST):
        # Not -1, which an empty tensor leaves open.
        shape = tf.stack([tf.reduce_prod(shape[:-1]), shape[-1]])
    return tf.reshape(tensor, shape)


def _product(grad: Tensor, a: Tensor, b: Tensor, transposes: bool) -> tuple[Tensor, Tensor]:
    """The gradients of `a @ b` or `a @ b.T`, with the batch dimensions of `grad`."""
    if b.shape.rank is None or (b.shape.rank > 2 and a.shape.rank is None):
        raise ValueError("a product's gradient needs its operands' ranks; use tf.ensure_shape")
    grad = tf.cast(grad, a.dtype)
    if b.shape.rank == 1:
        grad_a, grad_b = _product(grad[..., None], a, b[None], transposes=True)
        return grad_a, grad_b[0]
    if b.shape.rank == 2:
        grad, rows = _as_rows(grad), _as_rows(a)
        grad_a = tf.reshape(tf.matmul(grad, b, transpose_b=not transposes), _shape(a))
        return grad_a, tf.matmul(*((grad, rows) if transposes else (rows, grad)), transpose_a=True)
    if a.shape.rank == 1:
        grad, a = grad[..., None, :], a[None]
    return tf.matmul(grad, b, transpose_b=True), tf.matmul(a, grad, transpose_a=True)


@_gradient_of("gemm")
def _gemm(op: Any, inputs: Gradients, grad: Tensor) -> Gradients:
    alpha, beta = op.get_attr("alpha"), op.get_attr("beta")
    a, b = _product(grad if alpha == 1 else grad * alpha, inputs["a"], inputs["b"], False)
    return {"a": a, "b": b, "c": grad * beta if "c" in inputs and beta != 1 else grad}


@_gradient_of("linear")
def _linear(op: Any, inputs: Gradients, grad: Tensor) -> Gradients:
    x, weight, inner = inputs["x"], inputs["weight"], grad
    if activation := op.get_attr("activation"):
        preactivation = _ops.function("linear")(x, weight, inputs.get("bias"))
        backward = _ops.function("_activation_backward")
        inner = backward(tf.cast(grad, x.dtype), preactivation, activation)
    grad_x, grad_weight = _product(inner, x, weight, transposes=True)
    return {"x": grad_x, "weight": grad_weight, "bias": inner, "residual": grad}


@_gradient_of("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm")
def _norm(op: Any, inputs: Gradients, grad: Tensor, grad_sum: Tensor = None) -> Gradients:
    total, _, weight, bias = _ops.function("_norm_backward")(
        grad,
        op.outputs[1] if "residual" in inputs else inputs["x"],
        inputs.get("weight"),
        grad_sum,
        *map(op.get_attr, ("dims", "eps", "weight_offset")),
        centered=op.type.endswith("LayerNorm"),
        wants_x=True,
        copy_dtype=None,
        wants_weight="weight" in inputs,
        bias_dtype=inputs["bias"].dtype if "bias" in inputs else None,
    )
    return {"x": total, "residual": total, "weight": weight, "bias": bias}


@_gradient_of("modulated_norm", "add_modulated_norm")
def _modulated_norm(op: Any, inputs: Gradients, grad: Tensor, grad_sum: Tensor = None) -> Gradients:
    x = op.outputs[1] if "residual" in inputs else inputs["x"]
    eps, centered = op.get_attr("eps"), bool(op.get_attr("centered"))
    found = {"shift": grad}
    if "scale" in inputs:
        found["scale"] = grad * _ops.function("modulated_norm")(x, eps=eps, centered=centered)
        scale = _widened(inputs["scale"]) + op.get_attr("scale_offset")
        grad = tf.cast(tf.cast(grad, scale.dtype) * scale, x.dtype)
    options = 1, eps, 0.0, centered, True, None, False, None
    total = _ops.function("_norm_backward")(grad, x, None, grad_sum, *options)[0]
    found["x"] = found["residual"] = total
    if "gate" in inputs:
        found["x"] = total * tf.cast(inputs["gate"], total.dtype)
        found["gate"] = total * tf.cast(inputs["x"], total.dtype)
    return found


# Higher orders come from formulas. TensorFlow also asks for them when a persistent tape records
# nested functions, as a SavedModel's are.


@_gradient_of("_activation_backward")
def _activation_backward(op: Any, inputs: Gradients, outer: Tensor) -> Gradients:
    activation = _ACTIVATIONS[op.get_attr("activation")]
    wide = tf.nest.map_structure(_widened, inputs)
    found: Gradients = _pull_back(
        lambda given: _pull_back(activation, given["x"], given["grad"]), wide, _widened(outer)
    )
    return found


@_gradient_of("_norm_backward")
def _norm_backward(op: Any, inputs: Gradients, *outer: Tensor) -> Gradients:
    axes, dtype = list(range(-op.get_attr("dims"), 0)), _widened(inputs["x"]).dtype
    of_x, _, of_weight, of_bias = (tf.cast(each, dtype) for each in outer)

    def normalize(x: Tensor) -> Tensor:
        if op.get_attr("centered"):
            x = x - tf.reduce_mean(x, axes, keepdims=True)
        return x * tf.math.rsqrt(tf.reduce_mean(x * x, axes, keepdims=True) + op.get_attr("eps"))

    def terms(given: Gradients) -> Tensor:
        """Their sum is that of each output times its gradient."""
        grad, x, weight = given["grad"], given["x"], given.get("weight")
        scaled = grad if weight is None else grad * (weight + op.get_attr("weight_offset"))
        total = (_pull_back(normalize, x, scaled) + given.get("grad_sum", 0.0)) * of_x
        if op.get_attr("wants_weight"):
            total += grad * normalize(x) * of_weight
        return total + grad * of_bias if op.get_attr("bias_dtype") else total

    found: Gradients = _pull_back(terms, {key: tf.cast(x, dtype) for key, x in inputs.items()})
    return found
