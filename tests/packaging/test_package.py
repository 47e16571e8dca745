"""What only a fresh process shows: loading, first calls, the log, and missing parts."""

import os
import shutil
import subprocess
import sys
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torch_kernels
from torch_kernels import _native
from torch_kernels.ops._core import _row

PACKAGE = Path(torch_kernels.__file__).parent
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


def python(code, *args, root=PACKAGE.parent, **environment):
    """Runs `code` with the package under `root`."""
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *args],
        cwd=root,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def succeeds(code, *args, **options):
    result = python(code, *args, **options)
    assert result.returncode == 0, result.stderr
    return result


def test_the_paths_lead_to_the_built_files():
    assert Path(torch_kernels.library_path()).is_file()
    assert Path(torch_kernels.core_library_path()).is_file()
    assert Path(torch_kernels.include_dir(), "torch_kernels", "c_api.h").is_file()


@pytest.mark.slow
def test_without_torch_the_rest_works_and_ops_say_what_is_missing():
    code = "import torch_kernels as tk; print(tk.core_library_path(), tk.dlpack.__name__); tk.gemm"
    result = python(WITHOUT_TORCH + code)
    assert result.stdout.split() == [torch_kernels.core_library_path(), "torch_kernels.dlpack"]
    assert "ImportError: torch_kernels.gemm needs PyTorch" in result.stderr
    assert "pip install torch" in result.stderr

    info = succeeds(WITHOUT_TORCH + "from torch_kernels.__main__ import main; main(['info'])")
    assert "not installed" in info.stdout


# With a stand-in for the functions, so that it needs no TensorFlow.
FOR_TENSORFLOW = """
import importlib.util, sys, types
sys.modules["torch_kernels_common.tensorflow"] = types.SimpleNamespace(
    __all__=["gelu"], __dir__=list, __getattr__=lambda name: getattr(ops, name)
)
ops = types.SimpleNamespace(gelu=None)
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ("-c", FOR_TENSORFLOW + "import torch_kernels.tensorflow as tk; tk.gelu"),
        ("-c", FOR_TENSORFLOW + "from torch_kernels.tensorflow import gelu; import torch_kernels"),
        ("-c", FOR_TENSORFLOW + "importlib.import_module('torch_kernels.tensorflow')"),
        ("-m", "torch_kernels.tensorflow", "--help"),
    ],
    ids=["import", "from", "import_module", "command"],
)
def test_tensorflow_leaves_torch_out(arguments, tmp_path):
    (tmp_path / "torch.py").write_text("raise AssertionError('torch was imported')")
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(PACKAGE.parent)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("import torch", ""),
        ("", "importlib.util.find_spec('torch'); import torch"),
        ("", "from torch_kernels import gemm"),
        ("", "torch_kernels.ops.gemm.matmul"),
        ("", "from torch_kernels.nn import Linear"),
        ("", "import torch_kernels.ops.norm.functions"),
    ],
)
def test_after_tensorflow_the_whole_package_works(before, after):
    code = f"""
{before}
import torch_kernels.tensorflow
{after}
torch = sys.modules["torch"]
x = torch.ones(2, 2, requires_grad=True)
torch.ops.Kernels.gemm(x, x).sum().backward()
print(x.grad.sum().item(), set(torch_kernels.__all__) - set(vars(torch_kernels)))
"""
    assert succeeds(FOR_TENSORFLOW + code).stdout == "16.0 set()\n"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["missing", "truncated"])
def test_a_broken_library_is_reported_with_its_fix(fault, tmp_path):
    copy = tmp_path / "torch_kernels"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("lib", "include", "__pycache__"))
    binding = copy / "lib" / Path(torch_kernels.library_path()).name
    if fault == "truncated":
        binding.parent.mkdir()
        binding.touch()
    message = python("import torch_kernels", root=tmp_path).stderr.splitlines()[-1]
    cause = "is not built" if fault == "missing" else "cannot load"
    assert message.startswith(f"ImportError: torch_kernels {cause}")
    assert binding.name in message
    assert "pip install" in message


@pytest.mark.slow
def test_an_old_torch_is_reported_with_its_fix():
    result = python("import torch; torch.__version__ = '2.9.1+cpu'; import torch_kernels")
    assert "PyTorch 2.10 or later, but found 2.9.1+cpu. Upgrade with" in result.stderr


@pytest.mark.slow
def test_the_binding_alone_defines_the_ops():
    code = """
        import sys, torch
        torch.ops.load_library(sys.argv[1])
        assert "torch_kernels" not in sys.modules
        for name in ("gemm", "linear", "gelu"):
            print(*(a.name for a in getattr(torch.ops.Kernels, name).default._schema.arguments))
    """
    assert succeeds(code, torch_kernels.library_path()).stdout.splitlines() == [
        "a b c alpha beta out_dtype",
        "x weight bias residual activation",
        "x approximate",
    ]


@pytest.mark.gpu
@pytest.mark.slow
def test_the_binding_alone_serves_first_calls_from_two_processes_of_eight_threads():
    # Small integers make every product exact, whatever the order of the sums.
    code = """
        import sys, threading, torch
        from concurrent.futures import ThreadPoolExecutor
        torch.ops.load_library(sys.argv[1])
        K, start = torch.ops.Kernels, threading.Barrier(8)

        def first_calls(index):
            dtype = (torch.float16, torch.bfloat16, torch.float32)[index % 3]
            a, b = (torch.randint(-1, 2, (size, 72)).float() for size in (24 + 40 * index, 56))
            on_gpu = a.to("cuda", dtype), b.to("cuda", dtype)
            start.wait(60)
            product, layer = K.gemm(on_gpu[0], on_gpu[1].T), K.linear(*on_gpu, activation=3)
            assert torch.equal(product.float().cpu(), a @ b.T)
            assert torch.equal(layer.float().cpu(), (a @ b.T).relu())
            torch.testing.assert_close(K.gelu(on_gpu[0]), torch.nn.functional.gelu(on_gpu[0]))

        torch.cuda.init()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(first_calls, range(8)))
        assert "torch_kernels" not in sys.modules
    """
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(succeeds, [code] * 2, [torch_kernels.library_path()] * 2))


@pytest.mark.hopper
@pytest.mark.slow
def test_the_very_first_call_can_be_captured_and_is_logged_once():
    code = """
        import torch, torch_kernels as tk
        x, weight = (torch.zeros(size, 67, device="cuda", dtype=torch.half) for size in (9, 40))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            hidden = tk.linear(x, weight, activation="relu")
            out = tk.gelu(hidden)
        for _ in range(2):
            x.random_(-1, 2), weight.random_(-1, 2)
            graph.replay()
            assert torch.equal(hidden.cpu(), (x.cpu() @ weight.cpu().T).relu())
            assert torch.equal(hidden, tk.linear(x, weight, activation="relu"))
            torch.testing.assert_close(out, torch.nn.functional.gelu(hidden))
    """
    log = succeeds(code, TORCH_KERNELS_LOG="1").stderr.splitlines()
    assert sum("linear" in line and "gemm_sm90" in line for line in log) == 1, log
    assert sum("gelu" in line and "gemm_sm90" not in line for line in log) == 1, log


@pytest.mark.slow
def test_the_log_has_one_line_per_distinct_problem_and_is_off_by_default():
    code = """
        import torch, torch_kernels as tk
        for rows in (11, 11, 13, 11):
            tk.gemm(torch.ones(rows, 4), torch.ones(4, 4))
    """
    log = succeeds(code, TORCH_KERNELS_LOG="1").stderr.splitlines()
    first, second = (line for line in log if "gemm" in line)
    assert "11" in first
    assert "13" in second
    assert "gemm" not in succeeds(code, TORCH_KERNELS_LOG="").stderr


@pytest.fixture
def unusable_build(monkeypatch):
    reason = "this is a CPU-only build; reinstall with FORCE_CUDA=1"
    monkeypatch.setattr(_native, "cuda_unavailable_reason", lambda: reason)
    _row._warn_once.cache_clear()
    yield reason
    _row._warn_once.cache_clear()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_build_that_cannot_run_warns_once_and_only_for_cuda_tensors(mode, unusable_build, device):
    x = torch.ones(4, 4, device=device)  # No build has a float32 product of its own.
    with mode(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert torch.equal(torch_kernels.gemm(x, x), 4 * x)
    assert sum(unusable_build in str(warning.message) for warning in caught) == (device == "cuda")
