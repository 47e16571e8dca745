"""torch.compile's caches never give an entry that was made under other conditions."""

import contextlib
import pickle
import subprocess
import sys
import types

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_kernels
from torch_kernels.ops._core import _compile_cache
from torch_kernels.rewrite._backend import backend

X, W = torch.randn(4, 16), torch.randn(16, 16)


def layer(x, weight):
    return torch_kernels.linear(x, weight, activation="gelu")


def is_cached(compiler, **options):
    torch.compiler.reset()
    counters.clear()
    torch.compile(layer, backend=compiler, **options)(X, W)
    return counters["aot_autograd"]["autograd_cache_hit"] == 1


def key():
    settings = torch._inductor.config.save_config_portable()
    return pickle.dumps(settings["unsafe_marked_cacheable_functions"])


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["inductor", backend])
def test_another_build_or_arch_meets_no_old_entry(compiler, monkeypatch):
    # The op stays whole.
    monkeypatch.setattr("torch_kernels.rewrite.patterns.references.ROWS", {})
    own = {"unsafe_marked_cacheable_functions": {"mine": "1"}}
    with fresh_cache(), torch._inductor.config.patch(own):
        assert [is_cached(compiler), is_cached(compiler)] == [False, True]
        monkeypatch.setattr(_compile_cache, "_build", lambda: "another")
        assert not is_cached(compiler)
        monkeypatch.setenv("TORCH_KERNELS_ARCH", "sm_75")
        assert not is_cached(compiler)
        with torch.compiler.config.patch(cache_key_tag="mine"):
            assert not is_cached(compiler)
            assert torch.compiler.config.cache_key_tag == "mine"
        assert is_cached(compiler)
        assert torch._inductor.config.unsafe_marked_cacheable_functions["mine"] == "1"


def test_the_build_is_the_content_of_the_sources_and_the_libraries(tmp_path, monkeypatch):
    source, library = tmp_path / "ops" / "linear.py", tmp_path / "library.so"
    source.parent.mkdir()
    monkeypatch.setattr(_compile_cache, "_PACKAGE", tmp_path)
    monkeypatch.setattr(_compile_cache._native, "core_library_path", lambda: library)

    def build(python, native, imported_at=float("inf")):
        source.write_text(python)
        library.write_text(native)
        monkeypatch.setattr(_compile_cache, "_IMPORTED_AT", imported_at)
        return _compile_cache._build.__wrapped__()

    assert build("a", "b") == build("a", "b")
    assert len({build("a", "b"), build("c", "b"), build("a", "c"), build("a", "b", 0.0)}) == 4


def test_the_key_names_every_card(monkeypatch):
    def key_with(*names):
        cards = [
            types.SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=1)
            for name in names
        ]
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
        return key()

    assert key_with("H100", "H100") != key_with("H100", "A100")


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_key_has_the_state_that_tracing_reads():
    states = [
        contextlib.nullcontext,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
        lambda: default_dtype(torch.float64),
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: torch.backends.cudnn.flags(enabled=False),
        torch.inference_mode,
    ]
    keys = set()
    for state in states:
        with state():
            keys.add(key())
    assert len(keys) == len(states)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["inductor", backend])
def test_each_autocast_dtype_has_its_own_entry(compiler, device):
    torch.compiler.reset()
    function = torch.compile(lambda x, w: x @ w, backend=compiler)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype):
            assert function(X.to(device), W.to(device)).dtype == dtype


PROGRAM = """
import sys, torch, torch_kernels
from torch._dynamo.utils import counters

x = torch.ones(64, 64, device="cuda")
with torch.autocast("cuda", getattr(torch, sys.argv[1])):
    out = torch.compile(lambda x: torch_kernels.linear(x, x))(x)
print(out.dtype, counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_processes_share_entries_only_under_the_same_conditions(tmp_path, monkeypatch):
    def run(dtype):
        return subprocess.check_output([sys.executable, "-c", PROGRAM, dtype], text=True).split()

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert run("bfloat16") == ["torch.bfloat16", "0"]
    assert run("float16") == ["torch.float16", "0"]
    assert run("float16") == ["torch.float16", "1"]
