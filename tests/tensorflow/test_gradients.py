"""The registered gradients, against TensorFlow's own of plain formulas.

Only gelu has a CPU kernel. So a traced graph's other nodes of ours are replaced with formulas.
"""

import inspect

import numpy as np
import pytest

from tests.support.tensorflow_formulas import (
    ACTIVATIONS,
    add_layer_norm,
    add_modulated_norm,
    add_rms_norm,
    gelu,
    gemm,
    layer_norm,
    linear,
    modulated_norm,
    rms_norm,
)

tf = pytest.importorskip("tensorflow")
tk = pytest.importorskip("torch_kernels.tensorflow", exc_type=ModuleNotFoundError)


def activation_backward(grad, x, activation):
    return tf.gradients(ACTIVATIONS[activation](x), x, grad)


def norm_backward(grad, x, dims, eps, weight_offset, centered, weight=None, grad_sum=0.0):
    bias = tf.zeros(tf.shape(x)[-dims:], x.dtype)
    out = layer_norm(x, weight, bias, dims, eps, weight_offset, centered)
    sources = [x, bias if weight is None else weight, bias]
    grad_x, grad_weight, grad_bias = tf.gradients(out, sources, grad)
    return grad_x + grad_sum, None, grad_weight, grad_bias


FORWARD = [gelu, gemm, linear, layer_norm, rms_norm, modulated_norm]
FORWARD += [add_layer_norm, add_rms_norm, add_modulated_norm]
FORMULAS = {
    each.__name__.title().replace("_", ""): each
    for each in [*FORWARD, activation_backward, norm_backward]
}


def substitute_formulas(graph):
    """Returns the types of the nodes that it replaced."""
    ours = [op for op in graph.get_operations() if op.type.startswith("TorchKernels")]
    for op in ours:
        formula = FORMULAS[op.type.removeprefix("TorchKernels").removeprefix("Private")]
        names = [each.name for each in op.op_def.input_arg]
        given = [name for name in names if op.get_attr(f"T_{name}") != []]
        arguments = dict(zip(given, map(tf.identity, op.inputs), strict=True))
        for name in inspect.signature(formula).parameters.keys() & set(op.node_def.attr):
            arguments[name] = op.get_attr(name)
        for old, new in zip(op.outputs, tf.nest.flatten(formula(**arguments)), strict=True):
            for user in old.consumers():
                for index in [i for i, each in enumerate(user.inputs) if each is old]:
                    assert 0 not in list(old.shape), "it reads an output that it did not ask for"
                    user._update_input(index, new)
    return [op.type for op in ours]


def gradients(function, tensors, attributes):
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        outputs = tf.nest.flatten(function(**tensors, **attributes))
        loss = sum(tf.reduce_sum(tf.sin(out + index)) for index, out in enumerate(outputs))
    return tape.gradient(loss, tensors)


def second_order(function, tensors, attributes):
    return gradients(lambda **given: gradients(function, given, attributes), tensors, {})


def random(shapes, dtype=tf.float64):
    generator = np.random.default_rng(0)
    return {key: tf.cast(generator.normal(size=shape), dtype) for key, shape in shapes.items()}


# Float attributes are exact in float32.
X, ROW, EPS = (2, 3, 8), (2, 1, 8), {"eps": 0.125}
NORM = {"dims": 2, "weight_offset": 1.0, **EPS}
CASES = [
    (gemm, {"a": (3, 4), "b": (4, 5)}, {}),
    (gemm, {"a": (2, 3, 4), "b": (4, 5), "c": (5,)}, {"alpha": 0.5, "beta": -2.0}),
    (gemm, {"a": (2, 1, 3, 4), "b": (6, 4, 5), "c": (3, 1)}, {"beta": 0.0}),
    (gemm, {"a": (3, 4), "b": (2, 4, 5)}, {}),
    (gemm, {"a": (4,), "b": (2, 4, 5)}, {}),
    (gemm, {"a": (4,), "b": (4, 5)}, {}),
    (gemm, {"a": (2, 3, 4), "b": (4,)}, {}),
    (gemm, {"a": (4,), "b": (4,)}, {}),
    (linear, {"x": X, "weight": (8,)}, {}),
    (linear, {"x": X, "weight": (5, 8), "residual": (3, 5)}, {"activation": 3}),
    *[
        (linear, {"x": X, "weight": (5, 8), "bias": (5,), "residual": (2, 3, 5)}, {"activation": i})
        for i in range(len(ACTIVATIONS))
    ],
    (layer_norm, {"x": X}, EPS),
    (layer_norm, {"x": X, "bias": (8,)}, EPS),
    (layer_norm, {"x": X, "weight": (3, 8), "bias": (3, 8)}, NORM),
    (rms_norm, {"x": X, "weight": (3, 8)}, NORM),
    (add_layer_norm, {"x": X, "residual": (3, 8), "weight": (8,), "bias": (8,)}, EPS),
    (add_rms_norm, {"x": X, "residual": X, "weight": (3, 8)}, NORM),
    (modulated_norm, {"x": X, "shift": ROW}, {"centered": False, **EPS}),
    (modulated_norm, {"x": X, "scale": ROW, "shift": ROW}, {"scale_offset": 0.5, **EPS}),
    (add_modulated_norm, {"x": X, "residual": X, "gate": ROW, "scale": ROW, "shift": ROW}, EPS),
]
cases = pytest.mark.parametrize(("formula", "shapes", "attributes"), CASES)


@cases
@pytest.mark.parametrize(
    ("differentiate", "knows_sizes"), [(gradients, True), (gradients, False), (second_order, True)]
)
def test_values(formula, shapes, attributes, differentiate, knows_sizes):
    @tf.function(autograph=False)
    def ours(tensors):
        found = differentiate(getattr(tk, formula.__name__), tensors, attributes)
        found = tf.nest.map_structure(tf.identity, found)
        assert substitute_formulas(tf.compat.v1.get_default_graph())
        return found

    tensors = random(shapes)
    specs = {
        key: tf.TensorSpec(shape if knows_sizes else [None] * len(shape), tf.float64)
        for key, shape in shapes.items()
    }
    found = ours.get_concrete_function(specs)(tensors)
    for key, expected in differentiate(formula, tensors, attributes).items():
        assert found[key].shape == expected.shape
        np.testing.assert_allclose(found[key], expected, 1e-9, 1e-9, err_msg=key)


@cases
def test_an_eager_tape_gives_each_input_its_dtype(formula, shapes, attributes):
    # With nothing to write, an op runs on any device.
    tensors = random({key: (0,) * len(shape) for key, shape in shapes.items()}, tf.float16)
    tensors |= {key: tf.cast(tensors[key], tf.float32) for key in {"c", "residual"} & set(shapes)}
    if all(len(shape) == 1 for shape in shapes.values()):
        tensors["a"] = tensors["a"][:, None] * tensors["a"]  # A dot product writes a zero.
    found = gradients(getattr(tk, formula.__name__), tensors, attributes)
    for key, tensor in tensors.items():
        assert (found[key].dtype, found[key].shape) == (tensor.dtype, tensor.shape)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_on_the_cpu(approximate):
    tensors, attributes = {"x": 3 * random({"x": X})["x"]}, {"approximate": approximate}
    with tf.device("CPU"):
        expected = gradients(gelu, tensors, attributes)["x"]
        for run in (gradients, tf.function(gradients)):
            np.testing.assert_allclose(run(tk.gelu, tensors, attributes)["x"], expected, 1e-9, 1e-9)


@pytest.mark.parametrize("approximate", [False, True])
def test_beside_a_gpu_gelu_uses_the_backward_kernel(approximate, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
    tensors, attributes = random({"x": X}), {"approximate": approximate}

    @tf.function(autograph=False)
    def ours(tensors):
        found = tf.identity(gradients(tk.gelu, tensors, attributes)["x"])
        replaced = substitute_formulas(tf.compat.v1.get_default_graph())
        assert replaced == ["TorchKernelsGelu", "TorchKernelsPrivateActivationBackward"]
        return found

    np.testing.assert_allclose(ours(tensors), gradients(gelu, tensors, attributes)["x"], 1e-9)


def test_what_cannot_be_differentiated_says_so():
    traced = tf.function(gradients, autograph=False).get_concrete_function
    unranked, heads = tf.TensorSpec(None), tf.TensorSpec([1, 2, 4, 8])
    with pytest.raises(ValueError, match="needs its operands' ranks"):
        traced(tk.gemm, {"a": unranked, "b": unranked}, {})
    with pytest.raises(LookupError, match="TorchKernelsAttention"):
        traced(tk.attention, dict.fromkeys("qkv", heads), {})
