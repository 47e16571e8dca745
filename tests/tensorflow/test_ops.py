"""The binding in a real TensorFlow on the CPU. `python -m torch_kernels.tensorflow` comes first."""

import doctest
import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from torch_kernels_common import c_api, tensorflow_build

tf = pytest.importorskip("tensorflow")
tk = pytest.importorskip("torch_kernels.tensorflow", exc_type=ModuleNotFoundError)

F16, F32 = tf.float16, tf.float32


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with tf.device("CPU"):
        yield


def spec(*shape, dtype=F16):
    return tf.TensorSpec(shape, dtype)


def trace(name, *inputs, **attributes):
    function = tf.function(lambda *tensors: getattr(tk, name)(*tensors, **attributes))
    return tf.nest.flatten(function.get_concrete_function(*inputs).structured_outputs)


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    options = {"capture_output": True, "text": True, "timeout": 300}
    return subprocess.run(command, env=os.environ | environment, check=False, **options)


def test_the_manual():
    page = Path(__file__).parents[2] / "docs/tensorflow.md"
    names = {"path": str(tensorflow_build.library_path())}
    failed, attempted = doctest.testfile(str(page), module_relative=False, globs=names)
    assert attempted > 0
    assert failed == 0


def test_every_row_is_an_op_with_its_parameters():
    library = tf.load_op_library(str(tensorflow_build.library_path()))
    raw = {
        name.removeprefix("TorchKernels").lower(): function
        for name, function in vars(library).items()
        if name.startswith("TorchKernels")
    }
    assert len(raw) == len(c_api.rows())
    for name, row in c_api.rows().items():
        names = [each.name.decode() for each in row.parameters[: row.parameter_count]]
        is_private = name.startswith("_")
        op = raw["private" * is_private + name.replace("_", "")]
        assert set(inspect.signature(op).parameters) == {*names, "Tout", "name"}
        assert hasattr(tk, name) != is_private
        if not is_private:
            assert list(inspect.signature(getattr(tk, name)).parameters) == names


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(F16, 2**-10), (tf.bfloat16, 2**-7), (F32, 1e-6), (tf.float64, 1e-12)]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7), (3, 100_003)])
def test_gelu(shape, dtype, tolerance, approximate):
    x = tf.cast(3 * tf.random.stateless_normal(shape, (0, 0)), dtype)
    wide = tf.cast(x, tf.float64)  # tf.nn.gelu rounds its constants to float32.
    inner = (2 / np.pi) ** 0.5 * (wide + 0.044715 * wide**3)
    expected = 0.5 * wide * (1 + (tf.tanh(inner) if approximate else tf.math.erf(wide / 2**0.5)))
    for function in (tk.gelu, tf.function(tk.gelu)):
        out = function(x, approximate)
        assert (out.dtype, out.shape) == (dtype, shape)
        np.testing.assert_allclose(tf.cast(out, tf.float64), expected, tolerance, tolerance)


def test_a_saved_model_runs_in_a_process_without_torch(tmp_path):
    model = tf.Module()
    model.weight = tf.Variable([1.0, -2.0])
    model.run = tf.function(
        lambda x: tk.gelu(x * model.weight), input_signature=[spec(None, 2, dtype=F32)]
    )
    model.layer = tf.function(
        lambda x: tk.layer_norm(x, bias=model.weight), input_signature=[spec(None, 2)]
    )
    tf.saved_model.save(model, str(tmp_path / "model"))
    (tmp_path / "torch.py").write_text("raise AssertionError('torch was imported')")
    code = """if True:
        import sys
        sys.path.insert(0, sys.argv[1])
        import numpy as np, tensorflow as tf, torch_kernels.tensorflow
        model, x = tf.saved_model.load(sys.argv[1] + "/model"), tf.ones([3, 2])
        with tf.GradientTape(persistent=True) as tape:
            ours, theirs = model.run(x), tf.nn.gelu(x * model.weight)
        np.testing.assert_allclose(ours, theirs, 1e-5)
        np.testing.assert_allclose(*(tape.gradient(y, model.weight) for y in (ours, theirs)), 1e-5)
        with tf.GradientTape(persistent=True) as tape:
            out = model.layer(tf.ones([0, 2], tf.float16))
        print(out.shape)
    """
    result = python("-c", code, str(tmp_path))
    assert result.stdout == "(0, 2)\n", result.stderr


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "outputs"),
    [
        ("gelu", [spec(None, 8)], {}, [spec(None, 8)]),
        ("gelu", [tf.TensorSpec(None, F16)], {}, [tf.TensorSpec(None, F16)]),
        ("gemm", [spec(5, 1, 2, 3), spec(4, 3, 7)], {}, [spec(5, 4, 2, 7)]),
        ("gemm", [spec(2, None), spec(None, 7)], {"out_dtype": F32}, [spec(2, 7, dtype=F32)]),
        ("linear", [spec(None, None, 8), spec(4, 8), spec(4)], {}, [spec(None, None, 4)]),
        # The unknown size has to be 8, which the number of rows must not be taken for.
        (
            "linear",
            [spec(None, None), spec(4, 8), None, spec(None, 4, dtype=F32)],
            {},
            [spec(None, None, dtype=F32)],
        ),
        (
            "add_rms_norm",
            [spec(None, 8), spec(None, 8, dtype=F32), spec(8)],
            {"dims": 1, "eps": 1e-6},
            [spec(None, 8, dtype=F32)] * 2,
        ),
        ("attention", [spec(None, 4, None, 64)] * 3, {"scale": 0.5}, [spec(None, 4, None, 64)]),
        # With image and filter equally large, the result would always be 1 high.
        ("conv2d", [spec(2, 8, None, 9), spec(16, 8, None, 3)], {}, [spec(2, 16, None, 7)]),
        (
            "quantize",
            [spec(None, 16)],
            {},
            [spec(None, 16, dtype=tf.dtypes.experimental.float8_e4m3fn), spec(None, 1, dtype=F32)],
        ),
    ],
)
def test_tracing_gives_shapes_and_dtypes(name, inputs, attributes, outputs):
    found = trace(name, *inputs, **attributes)
    assert [tf.TensorSpec(each.shape, each.dtype) for each in found] == outputs


def test_a_bad_shape_is_reported_as_soon_as_it_is_known():
    a, b, message = tf.ones([2, 3]), tf.ones([4, 5]), r"gemm: .*\[4, 5\]"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tk.gemm(a, b)
    with pytest.raises(ValueError, match=message):
        trace("gemm", a, b)
    late = tf.function(lambda a: tk.gemm(a, b)).get_concrete_function(spec(2, None, dtype=F32))
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        late(a)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tk.gelu([1, 2]), tf.errors.InvalidArgumentError, "gelu: x has dtype int32"),
        (lambda x: tk.gelu(tf.ones([1] * 17)), tf.errors.InvalidArgumentError, "17 dimensions"),
        (lambda x: tk.linear(x, x, activation=9), tf.errors.InvalidArgumentError, "is 9, but"),
        (lambda x: tk.gelu([1j]), TypeError, "gelu: x has dtype complex128"),
        (lambda x: tk.gelu(None), TypeError, "gelu: x needs to be a tensor"),
        (tk.gemm, TypeError, "gemm: missing a required argument: 'b'"),
        (lambda x: tk.gemm(x, x, out_dtype="big"), TypeError, "out_dtype needs to be a dtype"),
        (lambda x: tk.linear(x, x, activation="relu"), TypeError, "needs to be an integer"),
        (lambda x: tk.gemm(x, x), tf.errors.UnimplementedError, "gemm: .* CPU, but it needs a GPU"),
    ],
)
def test_a_bad_call_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call(tf.ones([2, 2]))


@pytest.mark.parametrize(
    ("biases", "types", "message"),
    [
        ([1.0, 2.0], [F32], "bias is a list of 2"),
        (["one"], [F32], "bias has dtype string"),
        ([], [F32, F32], "Tout has 2 dtypes, but needs 1"),
        ([], [F16], "output 0 has dtype float, but Tout says half"),
    ],
)
def test_a_raw_op_checks_its_lists(biases, types, message):
    x, raw = tf.ones([2, 2]), tf.load_op_library(str(tensorflow_build.library_path()))
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        raw.TorchKernelsLinear(x=x, weight=x, bias=biases, residual=[], Tout=types)


def test_the_import_says_how_to_compile(tmp_path):
    result = python("-c", "import torch_kernels.tensorflow", TORCH_KERNELS_CACHE_DIR=str(tmp_path))
    assert "ImportError: torch_kernels is not compiled for TensorFlow" in result.stderr
    assert tensorflow_build.COMMAND in result.stderr


@pytest.mark.parametrize(
    ("compiler", "message"), [("no-such-c++", "install no-such-c++"), ("false", "compiler failed")]
)
def test_a_failed_build_says_why_and_leaves_nothing(
    compiler, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("TORCH_KERNELS_CACHE_DIR", str(tmp_path))
    assert tensorflow_build.main([]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
