import pytest

from tvm_bridge.loops import _cache, _kernel, _variant


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(_cache.VARIABLE, str(tmp_path / "cache"))
    return _cache.cache_folder()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Under `ALSO_ON_OPENCL` it may be "opencl": arrays on the CPU, whose calls all go there."""
    if request.param != "opencl":
        return request.param
    monkeypatch.setattr(_kernel, "kind_for", lambda *_: "opencl")
    return "cpu"


@pytest.fixture
def builds(monkeypatch):
    """The target of each compilation."""
    targets, stock = [], _variant._compile

    def build(mod, target):
        targets.append(target)
        return stock(mod, target)

    monkeypatch.setattr(_variant, "_compile", build)
    return targets
