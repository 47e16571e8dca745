"""Models that call ops from `tvm_bridge.kernel`, with their libraries, on both providers."""

import concurrent.futures
import inspect
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import tvm_ffi
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from onnxscript import opset18
from tvm import tirx

import ort_bridge
from benchmarks.harness.case import deterministically
from examples import python_kernels as examples
from ort_bridge.exporting import _export
from tests.support import exported_kernels
from tests.support.decoders import make_decoder
from tests.support.exported_kernels import (
    add,
    as_op,
    assert_as_pytorch,
    everything,
    export,
    inputs_of_everything,
    serve,
    session_of,
    sum_and_count,
    wave,
)
from tests.support.onnx_models import Function, export_quietly, run_session
from tests.support.toolchain import ROOT
from tvm_bridge import kernel, precision

pytestmark = pytest.mark.slow

ON_BOTH = pytest.mark.parametrize(
    "provider", ["cpu", pytest.param("cuda", marks=pytest.mark.ort_cuda)]
)
HAS_NVCC = shutil.which("nvcc") is not None


def exported(function, args, folder, **options):
    export(function, args, folder / "model.onnx", **options)
    return session_of(folder / "model.onnx")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With CUDA code, whether or not there is a GPU."""
    path = tmp_path_factory.mktemp("everything") / "model.onnx"
    export(everything, inputs_of_everything(2), path, cuda_kernels=HAS_NVCC)
    return path


@ON_BOTH
def test_every_kernel_at_other_batch_sizes(model, provider):
    session = session_of(model, provider)
    # The large one first leaves other values in the memory that must start as zeros.
    for batch in (3000, 7, 1, 0, 2):
        args = inputs_of_everything(batch)
        assert_as_pytorch(run_session(session, args), everything, args)


@ON_BOTH
def test_a_scatter_that_is_exported_in_deterministic_mode_keeps_its_order(provider, tmp_path):
    """In float64, the term before the large one is lost, and that after its opposite stays."""
    op = as_op(lambda x, rows: x.new_empty(300, x.shape[1]))(examples.segment_sums)
    x = torch.tensor([1.0, 2**60, -(2**60), 3]).repeat_interleave(300)[:, None].repeat(1, 2)
    args, path = (x, torch.arange(300).repeat(4)), tmp_path / "model.onnx"
    deterministically(lambda: export(op, args, path, cuda_kernels=provider == "cuda"))
    (found,) = run_session(session_of(path, provider), args)
    assert (found == 3).all()


@ON_BOTH
def test_runs_at_the_same_time(model, provider):
    session = session_of(model, provider, intra_op_num_threads=3)
    batches = [inputs_of_everything(batch) for batch in range(100, 2500, 200)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda args: run_session(session, args), batches))
    for outputs, args in zip(results, batches, strict=True):
        assert_as_pytorch(outputs, everything, args)


@ON_BOTH
@pytest.mark.parametrize(("row", "shown"), [(5, "5"), (-6, "-6"), (2**60, r"\d+ or beyond")])
def test_a_bad_index_is_an_error_with_its_line(model, provider, row, shown):
    session, (x, rows) = session_of(model, provider), inputs_of_everything(3)
    lines = inspect.getsource(exported_kernels).splitlines()
    line = 1 + lines.index("            out[rows[i], j] += x[i, j]")
    message = (
        rf" exported_kernels.py:{line}: index {shown} is out of bounds for dimension 0 of out, "
        r"whose shape is \[5, 12\]\n    out\[rows\[i\], j\]"
    )
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, {"x0": x.numpy(), "x1": np.int64([0, row, 1])})
    assert_as_pytorch(run_session(session, (x, rows)), everything, (x, rows))


@ON_BOTH
def test_a_server_with_no_torch_no_tvm_and_no_compiler(model, provider, tmp_path):
    """It also has only stock ONNX Runtime, and the files in another folder."""
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["torch", "tvm", "tvm_ffi", "tvm_bridge", "onnx"]))
        import numpy as np, onnxruntime, ort_bridge
        feeds = dict(np.load("inputs.npz"))
        session = ort_bridge.create_session("model.onnx", sys.argv[1], kernels="model.kernels.so")
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library("./model.kernels.so")
        stock = onnxruntime.InferenceSession("model.onnx", options, session.get_providers())
        np.savez("outputs.npz", *session.run(None, feeds), *stock.run(None, feeds))
        assert "libtvm" not in open("/proc/self/maps").read()
    """
    shutil.copytree(model.parent, tmp_path, dirs_exist_ok=True)
    x, rows = inputs_of_everything(7)
    np.savez(tmp_path / "inputs.npz", x0=x.numpy(), x1=rows.numpy())
    done = serve(script, tmp_path, provider)
    assert done.returncode == 0, done.stderr
    outputs = list(map(torch.tensor, np.load(tmp_path / "outputs.npz").values()))
    assert_as_pytorch(outputs, lambda *args: 2 * everything(*args), (x, rows))


def test_the_file_is_valid_and_has_the_shapes(model):
    onnx.checker.check_model(model, full_check=True)
    shapes = [each.shape for each in session_of(model).get_outputs()]
    assert shapes[:6] == [["batch", 12]] * 3 + [["batch"]] * 2 + [[5, 12]]


def test_the_files_hold_no_path(model):
    assert {each.name for each in model.parent.iterdir()} == {"model.onnx", "model.kernels.so"}
    for path in model.parent.iterdir():
        for folder in (ROOT, model.parent, sys.prefix, "/tmp/tmp", "/usr/local"):
            assert str(folder).encode() not in path.read_bytes()


def test_the_library_is_loaded_only_when_named(model, tmp_path):
    shutil.copytree(model.parent, tmp_path, dirs_exist_ok=True)
    path = tmp_path / model.name
    with pytest.raises(RuntimeError, match=r"wrote to model\.kernels\.so\..*kernels=path"):
        ort_bridge.create_session(path, "cpu")
    with pytest.raises(Fail, match=r"register\.model\.kernels\.so"):
        onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    with pytest.raises(FileNotFoundError, match=r"no library of kernels at typo\.so"):
        ort_bridge.create_session(path, "cpu", kernels="typo.so")


def scaling_by(factor):
    @as_op(lambda x: x)
    @kernel
    def scale(x, out):
        for i in range(x.shape[0]):
            out[i] = factor * x[i]

    return scale


def test_a_new_export_of_a_kernel_with_the_same_name(tmp_path):
    x, path, old = torch.ones(3), tmp_path / "model.onnx", tmp_path / "old"
    doubling = exported(scaling_by(2), [x], tmp_path)
    shutil.copytree(tmp_path, old)
    tripling = exported(scaling_by(3), [x], tmp_path)
    assert [run_session(each, [x])[0][0] for each in (doubling, tripling)] == [2, 3]

    with pytest.raises(RuntimeError, match=r"old/model\.kernels\.so is from another export"):
        ort_bridge.create_session(path, "cpu", kernels=old / "model.kernels.so")

    options = onnxruntime.SessionOptions()
    libraries = [folder / "model.kernels.so" for folder in (old, tmp_path, old)]
    ort_bridge.register_custom_ops(options, libraries)
    for folder, factor in (old, 2), (tmp_path, 3):
        session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, ["CPUExecutionProvider"]
        )
        assert run_session(session, [x])[0][0] == factor


@pytest.mark.parametrize("step", ["compiling", "saving"])
def test_a_failed_export_leaves_the_old_files(step, model, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("the disk is full")

    shutil.copytree(model.parent, tmp_path, dirs_exist_ok=True)
    before = {each.name: each.read_bytes() for each in tmp_path.iterdir()}
    if step == "compiling":
        monkeypatch.setenv("CXX", "c++ --no-such-option")
    else:
        monkeypatch.setattr(_export, "save_model", fail)
    with pytest.raises((OSError, RuntimeError), match=r"no-such-option|the disk is full"):
        export(wave, [torch.ones(2, 3)], tmp_path / model.name)
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == before


def test_an_export_without_nvcc(tmp_path, monkeypatch):
    which, x, path = shutil.which, torch.ones(2, 3), tmp_path / "model.onnx"
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "nvcc" else which(name))
    with pytest.raises(RuntimeError, match="nvcc is not on PATH"):
        export(wave, [x], path, cuda_kernels=True)
    with pytest.warns(UserWarning, match="for the CPU alone") as caught:
        export(wave, [x], path, cuda_kernels=None)
    assert exported_kernels.__file__ in [each.filename for each in caught]
    assert_as_pytorch(run_session(session_of(path), [x]), wave, [x])


def _mark_the_fast_version(mod):
    def mark(node):
        return tirx.FloatImm(node.ty.dtype, 7.0) if node.value == 5 else node

    function = mod["python_kernel_fast"]
    body = tvm_ffi.structural_map(function.body, (tirx.FloatImm, mark), order="post")
    mod["python_kernel_fast"] = function.with_body(body)
    return mod


@as_op(lambda x, y: x)
@kernel(passes=[_mark_the_fast_version])
def marked(x, y, out):
    for i in range(x.shape[0]):
        out[i] = 5.0 * y[i + x.shape[0] - 3]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_fast_version_runs_wherever_it_is_safe(is_dynamic, tmp_path):
    session = exported(marked, [torch.ones(3), torch.ones(4)], tmp_path, is_dynamic=is_dynamic)

    def run(*lengths):
        return set(run_session(session, list(map(torch.ones, lengths)))[0].tolist())

    assert run(3, 4) == {7}
    if is_dynamic:
        assert run(50, 97) == {7}
        assert run(2, 4) == {5}, "an index is negative"
        with pytest.raises(InvalidArgument, match="index 96 is out of bounds"):
            run(50, 96)


def test_sizes_that_were_equal_in_the_trace_are_checked(tmp_path):
    x, batch = torch.ones(2), torch.export.Dim("batch")
    shapes, path = (({0: batch}, {0: batch}),), tmp_path / "model.onnx"
    ort_bridge.export(
        Function(add), (x, x.clone()), path, dynamic_shapes=shapes, cuda_kernels=False
    )
    session = session_of(path)
    assert run_session(session, [torch.ones(3), torch.ones(9)])[0].tolist() == [2, 2, 2]
    with pytest.raises(InvalidArgument, match=r"of y, whose shape is \[3\]"):
        run_session(session, [torch.ones(9), torch.ones(3)])


def test_a_file_whose_fixed_sizes_were_edited(model):
    edited = onnx.load(model)
    del edited.graph.value_info[:]
    for value in (*edited.graph.input, *edited.graph.output):
        value.type.tensor_type.ClearField("shape")
    library = model.with_suffix(".kernels.so")
    session = ort_bridge.create_session(edited.SerializeToString(), "cpu", kernels=library)
    with pytest.raises(InvalidArgument, match=r"was exported with \[any, 12\]"):
        run_session(session, [torch.ones(2, 11), torch.zeros(2, dtype=torch.int64)])


@as_op(lambda x: x.new_empty(x.shape[0] - 2))
@kernel
@precision({"input": "fp16"})
def trimmed(x, out):
    for i in range(out.shape[0]):
        out[i] = x[i + 1]


def test_precision_and_an_output_that_is_shorter(tmp_path):
    x = torch.full((5,), 0.1)
    session = exported(trimmed, [x], tmp_path)
    assert torch.equal(run_session(session, [x])[0], x[:3].half().float())
    with pytest.raises(InvalidArgument, match=r"out would have the shape \[-1\]"):
        run_session(session, [x[:1]])


class Layers(torch.nn.Module):
    """A kernel of weights alone, in a branch, after a size from data, and with an unread output."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8, dtype=torch.float16)

    def forward(self, x):
        x = wave(self.linear(x) + wave(self.linear.weight)[0])
        x = torch.cond(x[0, 0] > 0, lambda x: wave(x, 2.0), lambda x: wave(x, scale=3.0), (x,))
        return sum_and_count(x[x[:, 1] > 1])[0]


@pytest.mark.parametrize("optimize", [True, False])
def test_kernels_among_other_layers(optimize, tmp_path):
    layers, x = Layers().eval().requires_grad_(False), torch.randn(4, 8).half()
    session = exported(layers, [x], tmp_path, optimize=optimize, is_dynamic=False)
    assert_as_pytorch(run_session(session, [x]), layers, [x])


def test_verifying_uses_the_library(tmp_path, recwarn):
    export(wave, [torch.ones(2, 3)], tmp_path / "right.onnx", verify=True)
    assert not [each for each in recwarn if "differs" in str(each.message)]
    with pytest.warns(UserWarning, match="differs from PyTorch's"):
        # PyTorch adds ones, where the translation multiplies them.
        export(
            lambda x: wave(x[None]) + add(x, x),
            [torch.ones(3)],
            tmp_path / "wrong.onnx",
            verify=True,
            custom_translation_table={add.default: opset18.Mul},
        )


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: add(x, x[1:]), IndexError, "index 2 is out of bounds"),
        (lambda x: scaled(x, x.shape[0]), NotImplementedError, "scalars must be constants"),
    ],
)
def test_calls_that_are_refused(function, error, message, tmp_path):
    with pytest.raises(error, match=message):
        export(function, [torch.ones(3)], tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@as_op(lambda x, factor: x)
@kernel
def scaled(x, factor, out):
    for i in range(x.shape[0]):
        out[i] = factor * x[i]


@as_op([lambda n, mask: n.new_empty((), dtype=torch.float64), lambda n, mask: mask])
@kernel
def collatz(n, mask, steps, is_long):
    for i in range(n.shape[0]):
        value, count = n[i], 0
        while mask[i] and value > 1:
            value = 3 * value + 1 if value % 2 else value // 2
            count += 1
        steps[()] += count
        is_long[i] = count > 10


def test_a_while_loop_with_bools_and_a_scalar_output(tmp_path):
    args = torch.tensor([1, 6, 27, 27]), torch.tensor([True, True, True, False])
    session = exported(collatz, [x[:2].clone() for x in args], tmp_path, cuda_kernels=HAS_NVCC)
    steps, is_long = run_session(session, args)
    assert (steps.tolist(), is_long.tolist()) == (8 + 111, [False, False, True, False])


def test_a_language_model(tmp_path):
    model, path, prompt = make_decoder("llama"), tmp_path / "model.onnx", torch.tensor([[1, 2, 3]])
    model.model.layers[0].mlp.act_fn = Function(lambda x: scaled(x.flatten(), 9).view(x.shape))
    export_quietly(model.eval(), (), path, cuda_kernels=False)
    tokens = ort_bridge.generate(session_of(path), prompt.numpy(), max_new_tokens=4)
    assert tokens.tolist() == model.generate(prompt, max_new_tokens=4).tolist()
