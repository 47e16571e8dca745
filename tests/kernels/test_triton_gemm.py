"""The Triton GEMM's configurations and its autotuner."""

import json

import pytest
import torch

from tests.op_table import GEMM_SAMPLES, Maker, pytorch_gemm
from tests.support import c_api
from tests.support.accuracy import assert_accurate, assert_matches, to_float64
from tests.support.differentiation import assert_trains_alike
from torch_kernels import _gpu
from torch_kernels.ops.gemm._product import describe_product
from torch_kernels.triton import matmul, matmul_autotuned
from torch_kernels.triton._gemm_tiles import choose_config, list_configs

_autotune = pytest.importorskip("torch_kernels.triton._autotune", reason="needs Triton")

H100, A100 = _gpu.Gpu("H100", 90, 132), _gpu.Gpu("A100", 80, 108)
CONFIGS = [
    pytest.param(dtype, config, id=f"{dtype.itemsize * 8}-{config}".replace(" ", "-"))
    for dtype, gpu in [(torch.float16, H100), (torch.float16, A100), (torch.float32, H100)]
    for config in list_configs(dtype, gpu)
]


@pytest.mark.parametrize(("dtype", "config"), CONFIGS)
@pytest.mark.parametrize("layout", ["aligned", "odd_transposed"])
def test_every_config_fills_its_output_and_nothing_else(dtype, config, layout, triton_device):
    if config.programs_per_sm and _gpu.describe(torch.device(triton_device)).arch != 90:
        pytest.skip("needs TMA")
    make = Maker(triton_device, dtype)
    batches = 30 if triton_device == "cuda" else 2  # More tiles than programs.
    if layout == "aligned":
        args = make(batches, 264, 200), make(1, 200, 392), make(392), 0.5, 2.0, None
    else:
        args = make(batches, 131, 259).mT, make(batches, 261, 131).mT, None, 1.0, 1.0, None
    product = describe_product(*args)
    fenced = product.out.new_full((product.out.numel() + 2048,), 7777)
    product = product._replace(out=fenced[1024:-1024].view_as(product.out))
    _autotune.launch_gemm(product, config)
    assert_accurate(product.out, pytorch_gemm(*args), pytorch_gemm(*map(to_float64, args)))
    assert (fenced[:1024] == 7777).all()
    assert (fenced[-1024:] == 7777).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["half", "float32"])
def test_matmul_trains_on_the_kernel(dtype, triton_device):
    a, b = GEMM_SAMPLES["mm_nt"](Maker(triton_device, dtype))
    assert_trains_alike(matmul, torch.matmul, a, b)
    out = matmul(a.requires_grad_(), b)
    assert c_api.kernel_launched_by(out.sum().backward).startswith("gemm_triton")


def test_the_heuristic_takes_smaller_tiles_for_smaller_products():
    def area(size):
        x = torch.empty(size, size, dtype=torch.float16, device="meta")
        config = choose_config(describe_product(x, x, None, 1, 1, None), H100)
        return config.block_m * config.block_n

    assert area(256) < area(1024) < area(4096) == 128 * 256


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_KERNELS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_autotune, "_chosen", {})
    return tmp_path


@pytest.fixture
def timings(cache, monkeypatch):
    """Stands in for the GPU: the last configuration is the fastest. Lists what was timed."""
    timed = []

    def fastest(product, configs):
        timed.append(product.extents)
        return configs[-1]

    monkeypatch.setattr(_autotune, "_can_time", lambda device: True)
    monkeypatch.setattr(_autotune, "_fastest", fastest)
    return timed


def tune(m, gpu=H100, *, transposed=False):
    """As in a new process."""
    _autotune._chosen.clear()
    a, b = torch.empty(m, 512, dtype=torch.float16), torch.empty(512, 512, dtype=torch.float16)
    return _autotune.tuned_config(
        describe_product(a, b.T if transposed else b, None, 1, 1, None), gpu
    )


def test_a_new_size_in_a_known_bucket_is_not_tuned_again(timings):
    assert tune(600) == tune(1000) == tune(1024) == list_configs(torch.float16, H100)[-1]
    assert len(timings) == 1
    tune(1025)
    tune(600, transposed=True)
    tune(600, A100)
    assert len(timings) == 4


@pytest.mark.parametrize("damage", [b"", b"[]", b"\xff\xfe\x00", b"[" * 10**6], ids=range(4))
def test_a_damaged_entry_is_reported_and_replaced(damage, cache, timings):
    expected = tune(600)
    (entry,) = cache.glob("*/*")
    entry.write_bytes(damage)
    with pytest.warns(RuntimeWarning, match=f"tunes again.*{entry.name}"):
        assert tune(600) == expected
    assert json.loads(entry.read_text())["config"] == str(expected)


def test_a_cache_that_cannot_be_written_is_a_warning(cache, timings, monkeypatch):
    (cache / "file").touch()
    monkeypatch.setenv("TORCH_KERNELS_CACHE_DIR", str(cache / "file"))
    with pytest.warns(RuntimeWarning, match="TORCH_KERNELS_CACHE_DIR"):
        assert tune(600) == list_configs(torch.float16, H100)[-1]


def test_autotuned_values_and_gradients(device, cache):
    make = Maker(device, torch.bfloat16)
    assert_trains_alike(matmul_autotuned, torch.matmul, make(512, 256), make(256, 384))
    compiled = torch.compile(matmul_autotuned, backend="aot_eager", fullgraph=True)
    assert_trains_alike(compiled, torch.matmul, make(496, 256), make(256, 384))
    assert len(list(cache.glob("*/*"))) == (3 if device == "cuda" else 0)


@pytest.mark.gpu
def test_nothing_is_tuned_during_a_capture(cache):
    make = Maker("cuda", torch.bfloat16)
    a, b = make(256, 256), make(256, 256)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = matmul_autotuned(a, b)
    graph.replay()
    assert_matches(lambda *_: out, torch.matmul, a, b)
    assert not list(cache.iterdir())
