"""The real kernels on TensorFlow's GPU, against float64 on the CPU.

TensorFlow compiles many of its elementwise kernels at their first use, so the tests avoid them.
"""

import functools

import numpy as np
import pytest

from tests.support import tensorflow_formulas as formulas

tf = pytest.importorskip("tensorflow")
tk = pytest.importorskip("torch_kernels.tensorflow", exc_type=ModuleNotFoundError)

pytestmark = pytest.mark.skipif(
    not tf.config.get_visible_devices("GPU"), reason="TensorFlow sees no GPU"
)
modes = pytest.mark.parametrize("mode", [lambda f: f, tf.function], ids=["eager", "graph"])

# Of the largest expected value. For the half types, it is two units in the last place.
TOLERANCES = {"float32": 2**-17, "float16": 2**-9, "bfloat16": 2**-6}


@pytest.fixture(autouse=True)
def _without_tf32():
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    yield
    tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def random(shapes, dtype, seed=0):
    generator, kind = np.random.default_rng(seed), tf.as_dtype(dtype).as_numpy_dtype
    return [tf.identity(generator.normal(size=shape).astype(kind)) for shape in shapes]


def wide(tensor):
    return tensor.numpy().astype(np.float64)


def in_float64(function, *arguments):
    with tf.device("CPU"):
        return function(*tf.nest.map_structure(lambda x: tf.constant(wide(x)), arguments))


def assert_close(found, expected, dtype, name="out"):
    assert "GPU" in found.device, name
    assert (found.dtype, found.shape) == (dtype, expected.shape), name
    tolerance = TOLERANCES[dtype] * np.abs(expected).max()
    np.testing.assert_allclose(wide(found), expected, 0, tolerance, err_msg=name)


def with_gradients(function):
    def run(inputs, grads):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = tf.nest.flatten(function(*inputs))
        found = tape.gradient(outputs, inputs, grads[: len(outputs)])
        named = {f"output {index}": each for index, each in enumerate(outputs)}
        return named | {f"gradient {index}": each for index, each in enumerate(found)}

    return run


def assert_same_with_gradients(run, formula, shapes, out_shape, dtype):
    arguments = random(shapes, dtype), random([out_shape] * 2, dtype, seed=1)
    found = run(*arguments)
    for name, expected in in_float64(with_gradients(formula), *arguments).items():
        assert_close(found[name], expected, dtype, name)


X, ROW, OUT = (2, 96, 128), (2, 1, 128), (2, 96, 72)
NORM = {"dims": 1, "eps": 2**-10}
CASES = {
    "gelu": ("gelu", [(3, 1001)], (3, 1001), {}),
    "gelu_tanh": ("gelu", [X], X, {"approximate": True}),
    "gemm": ("gemm", [X, (128, 72), (72,)], OUT, {"alpha": 0.5, "beta": -2.0}),
    "gemm_batched": ("gemm", [X, (2, 128, 72)], OUT, {}),
    "gemm_unaligned": ("gemm", [(33, 37), (37, 19)], (33, 19), {}),
    "linear": ("linear", [X, (72, 128), (72,), OUT], OUT, {"activation": 4}),
    "linear_one_row": ("linear", [(1, 128), (72, 128)], (1, 72), {}),
    "layer_norm": ("layer_norm", [X, (128,), (128,)], X, NORM),
    "rms_norm": ("rms_norm", [X, (128,)], X, NORM),
    "add_layer_norm": ("add_layer_norm", [X, X, (128,), (128,)], X, NORM),
    "add_rms_norm": ("add_rms_norm", [X, X, (128,)], X, NORM),
    "modulated_norm": ("modulated_norm", [X, ROW, ROW], X, {}),
    "add_modulated_norm": ("add_modulated_norm", [X, X, ROW, ROW, ROW], X, {}),
}


@modes
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, dtype, mode):
    name, shapes, out_shape, attributes = CASES[case]
    ours = with_gradients(lambda *inputs: getattr(tk, name)(*inputs, **attributes))
    formula = functools.partial(getattr(formulas, name), **attributes)
    assert_same_with_gradients(mode(ours), formula, shapes, out_shape, dtype)


def test_a_saved_model(tmp_path):
    def block(ops, x, weight):
        return ops.gelu(ops.linear(ops.layer_norm(x), weight))

    model = tf.Module()
    model.weight = tf.Variable(*random([(72, 128)], "float16", seed=2))
    signature = [tf.TensorSpec([None, 128], tf.float16)]
    model.run = tf.function(lambda x: block(tk, x, model.weight), input_signature=signature)
    tf.saved_model.save(model, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    formula = functools.partial(block, formulas, weight=wide(model.weight))
    assert_same_with_gradients(
        with_gradients(loaded.run), formula, [(96, 128)], (96, 72), "float16"
    )


@modes
def test_it_runs_in_order_with_tensorflows_kernels(mode):
    def chain(x):
        for _ in range(16):
            x = tk.gelu(x + 1) * 2  # From 16 on, GELU changes nothing.
        return x

    # So large that each kernel is still running when the next is queued.
    found = mode(chain)(tf.fill([2**26], 16.0)).numpy()
    assert found.min() == found.max() == 18 * 2**16 - 2


@modes
def test_scratch_memory_lasts_until_the_kernels_have_run(mode):
    # The hidden layer is scratch memory, which the next call gets again.
    *xs, w1, w2 = random([(512, 128)] * 4 + [(1024, 128), (72, 1024)], "bfloat16")
    outputs = mode(lambda xs: [tk.mlp(x, w1, None, w2, None, activation=3) for x in xs])(xs)
    for x, found in zip(xs, outputs, strict=True):
        assert_close(found, np.maximum(wide(x) @ wide(w1).T, 0) @ wide(w2).T, "bfloat16")


def test_it_follows_the_tf32_setting():
    a, b = random([(512, 512)] * 2, "float32")
    exact = tk.gemm(a, b)
    assert_close(exact, wide(a) @ wide(b), "float32")
    tf.config.experimental.enable_tensor_float_32_execution(True)
    assert 1e-3 < np.abs(wide(tk.gemm(a, b)) - wide(exact)).max() < 0.2


def test_a_call_on_constants_survives_their_folding_on_the_cpu():
    found = tf.function(lambda: tk.gemm(tf.ones([8, 8]), tf.ones([8, 8])))()
    np.testing.assert_array_equal(found, np.full([8, 8], 8))


@modes
@pytest.mark.parametrize("kind", [np.int32, np.int64])
def test_indices_reach_the_gpu(kind, mode):
    # TensorFlow keeps int32 in host memory, even for its own GPU kernels.
    (x,), index = random([(50, 64)], "float32"), np.array([7, 0, 48, 7], kind)
    given, computed = mode(lambda x, i: (tk.gather_rows(x, i), tk.gather_rows(x, i + 1)))(
        x, tf.constant(index)
    )
    np.testing.assert_array_equal(given, x.numpy()[index])
    np.testing.assert_array_equal(computed, x.numpy()[index + 1])


@modes
def test_attention(mode):
    def formula(q, k, v):
        scores = q @ tf.linalg.matrix_transpose(k) / 8 + np.triu(np.full([200, 200], -np.inf), 1)
        return tf.nn.softmax(scores) @ v

    inputs = random([(2, 3, 200, 64)] * 3, "float16")
    found = mode(tk.attention)(*inputs, is_causal=True)
    assert_close(found, in_float64(formula, *inputs), "float16")


def test_max_pool2d():
    (x,) = random([(2, 8, 6, 10)], "float16")
    expected = x.numpy().reshape(2, 8, 3, 2, 5, 2).max((3, 5))
    np.testing.assert_array_equal(tk.max_pool2d(x, 2, 2, 2, 2), expected)


def test_outputs_of_other_dtypes():
    (x,) = random([(5, 64)], "float16")
    values, scale = tk.quantize(x)
    np.testing.assert_allclose(wide(values) * wide(scale), wide(x), 2**-4, 1e-4)
    found = tk.unpad_indices([[True, False], [True, True]])
    assert [each.numpy().tolist() for each in found] == [[0, 2, 3, 1], [[0, -1], [1, 2]], [0, 1, 3]]


def test_an_update_leaves_its_argument_alone():
    cache, values = random([(1, 2, 16, 64), (1, 2, 3, 64)], "float16")
    expected = cache.numpy()
    found = tk.write_cache(cache, values, [5])
    np.testing.assert_array_equal(cache + 0, expected)  # Not a copy that the host has kept.
    expected[:, :, 5:8] = values
    np.testing.assert_array_equal(found, expected)


def test_a_bad_call_names_its_cause_and_leaves_the_gpu_usable():
    a, b = random([(8, 16), (24, 8)], "float16")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"gemm: .*\[24, 8\]"):
        tk.gemm(a, b)
    with pytest.raises(tf.errors.UnimplementedError, match=r"conv2d: .*float"):
        tk.conv2d(*random([(1, 8, 8, 8), (8, 8, 3, 3)], "float32"))
    assert_close(tk.gemm(b, a), wide(b) @ wide(a), "float16")
