import pytest

from tvm_bridge.loops import _build, _cache, _variant


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv(_cache.VARIABLE, str(tmp_path / "cache"))
    return _cache.cache_folder()


@pytest.fixture
def builds(monkeypatch):
    """The target of each compilation."""
    targets = []

    def build(mod, target):
        targets.append(target)
        return _build.build(mod, target)

    monkeypatch.setattr(_variant, "build", build)
    return targets
