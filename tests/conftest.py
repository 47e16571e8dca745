"""Markers, and fixtures that every test file shares."""

import gc
import importlib
import logging

import pytest
import torch

from ort_bridge._cuda import why_no_provider
from tests.support.downloads import CANNOT_DOWNLOAD
from tests.support.gpus import why_no_gpu, why_no_hopper
from torch_kernels.ops.backends import TRITON_IS_INTERPRETED, why_unavailable

MARKERS = {
    "gpu": "uses CUDA; skipped without a GPU or a CUDA build",
    "hopper": "needs our Hopper kernels; implies gpu; skipped under TORCH_KERNELS_ARCH",
    "cutile": "needs cuTile on the GPU; implies gpu",
    "ort_cuda": "needs ONNX Runtime's CUDA provider; implies gpu",
    "large": "has a tensor of more than 2^31 elements",
    "slow": "runs Inductor, a subprocess, a whole model or many compilations",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    # pytest gives a handler to a logger that does not propagate. With one on this logger, every
    # compilation would print its graphs at each stage.
    logging.getLogger("torch.__trace").propagate = True
    # The collector would otherwise take a tenth of the time, mostly to walk through modules.
    gc.set_threshold(100_000, 20, 50)


def pytest_collection_finish():
    gc.freeze()


def _needs_cutile(item):
    on_gpu = item.get_closest_marker("gpu") and "cutile" in item.name
    return on_gpu or item.get_closest_marker("cutile")


# Before `-m` deselects, so that `-m gpu` includes the tests marked `hopper`.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("ort_cuda"):
            item.add_marker(pytest.mark.gpu)
            reason = why_no_gpu() or why_no_provider(importlib.import_module("onnxruntime"))
        elif _needs_cutile(item):
            item.add_marker(pytest.mark.gpu)
            reason = why_no_gpu() or why_unavailable("cutile", torch.float16, "cuda")
        elif item.get_closest_marker("hopper"):
            item.add_marker(pytest.mark.gpu)
            reason = why_no_hopper()
        else:
            reason = item.get_closest_marker("gpu") and why_no_gpu()
        if reason:
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_unconfigure(config):
    gc.unfreeze()
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    reports = reporter.stats.get("skipped", []) if reporter else []
    if names := [each.nodeid for each in reports if CANNOT_DOWNLOAD in each.longreprtext]:
        reporter.write_line("\n  ".join(["Skipped for want of a download:", *names]))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the CPU and on the GPU."""
    return request.param


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request):
    """Runs a test wherever the Triton kernels run."""
    if request.param == "cuda":
        return "cuda"
    if not TRITON_IS_INTERPRETED:
        pytest.skip("runs under TRITON_INTERPRET=1, which test_triton_offline.py starts")
    return "cpu"


@pytest.fixture
def _allow_tf32():
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = before


@pytest.fixture
def on_hopper(device):
    """Whether half-precision products on `device` must run our kernel."""
    return device == "cuda" and why_no_hopper() is None
