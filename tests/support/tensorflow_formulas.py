"""What the ops compute, in TensorFlow's own."""

import functools

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow")


def gelu(x, approximate=False):
    # tf.nn.gelu rounds its constants to float32.
    inner = (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)
    return 0.5 * x * (1 + (tf.tanh(inner) if approximate else tf.math.erf(x / 2**0.5)))


ACTIVATIONS = [
    tf.identity,
    gelu,
    functools.partial(gelu, approximate=True),
    tf.nn.relu,
    lambda x: x / (1 + tf.exp(-x)),
    lambda x: x / (1 + tf.exp(-1.702 * x)),
    lambda x: x * tf.nn.relu(x),
]


def gemm(a, b, c=0.0, alpha=1.0, beta=1.0):
    left, right = "k" if a.shape.rank == 1 else "...mk", "k" if b.shape.rank == 1 else "...kn"
    out = "..." * ("." in left + right) + "m" * ("m" in left) + "n" * ("n" in right)
    return alpha * tf.einsum(f"{left},{right}->{out}", a, b) + beta * c


def linear(x, weight, bias=0.0, residual=0.0, activation=0):
    return ACTIVATIONS[activation](gemm(x, tf.transpose(weight)) + bias) + residual


def layer_norm(x, weight=None, bias=0.0, dims=1, eps=1e-5, weight_offset=0.0, centered=True):
    axes = list(range(-dims, 0))
    if centered:
        x = x - tf.reduce_mean(x, axes, keepdims=True)
    x = x * tf.math.rsqrt(tf.reduce_mean(x * x, axes, keepdims=True) + eps)
    return (x if weight is None else x * (weight + weight_offset)) + bias


def rms_norm(x, weight, dims, eps, weight_offset=0.0):
    return layer_norm(x, weight, 0.0, dims, eps, weight_offset, centered=False)


def modulated_norm(x, scale=None, shift=0.0, eps=1e-6, scale_offset=1.0, centered=True):
    return layer_norm(x, scale, shift, 1, eps, scale_offset, centered)


def add_layer_norm(x, residual, weight=None, bias=0.0, dims=1, eps=1e-5, weight_offset=0.0):
    return layer_norm(x + residual, weight, bias, dims, eps, weight_offset), x + residual


def add_rms_norm(x, residual, weight, dims, eps, weight_offset=0.0):
    return rms_norm(x + residual, weight, dims, eps, weight_offset), x + residual


def add_modulated_norm(
    x, residual, gate=1.0, scale=None, shift=0.0, eps=1e-6, scale_offset=1.0, centered=True
):
    total = residual + gate * x
    return modulated_norm(total, scale, shift, eps, scale_offset, centered), total
