"""The YAML settings."""

import re
import time

import pytest
import yaml

from torch_kernels.benchmark import (
    BenchmarkConfig,
    _config,
    _yaml,
    get_module_config,
    load_benchmark_config,
    load_module_defaults,
)

OVERRIDES = "# µs\nbenchmark:\n  rounds: 3\nmodules:\n  gemm:\n    shapes: [[1, 2, 3]]\n"


@pytest.fixture(params=[_yaml._Loader, yaml.SafeLoader], ids=["default", "pure-python"])
def write(request, tmp_path, monkeypatch):
    monkeypatch.setattr(_yaml, "_Loader", request.param)

    def write(content):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def test_the_defaults_are_the_documented_method_and_pass_their_own_checks():
    assert load_benchmark_config() == BenchmarkConfig(rounds=9, round_ms=25, seed=0)
    assert list(load_module_defaults()) == ["gemm", "linear", "gelu", "flash_attention"]
    assert load_module_defaults(_config._DEFAULTS_PATH) == load_module_defaults()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_overrides_key_by_key(write, encoding, newline):
    path = write(OVERRIDES.replace("\n", newline).encode(encoding))
    expected = load_module_defaults()
    expected["gemm"]["shapes"] = [[1, 2, 3]]
    assert load_benchmark_config(path) == BenchmarkConfig(rounds=3, round_ms=25, seed=0)
    assert load_module_defaults(str(path)) == expected
    assert get_module_config("gemm", path) == expected["gemm"]


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "benchmark:\nmodules:\n  gemm:\n"])
def test_an_empty_file_or_section_changes_nothing(write, text):
    assert _config.load_settings(write(text)) == _config.load_settings(None)


def test_aliases_and_merge_keys_work_and_share_nothing(write):
    modules = load_module_defaults(
        write(
            "modules:\n"
            "  gemm: &common {dtype: float16, shapes: [[1, 2, 3]]}\n"
            "  linear: {<<: *common, dtype: float32}\n"
        )
    )
    modules["gemm"]["shapes"][0][0] = 9
    assert (modules["linear"]["dtype"], modules["linear"]["shapes"]) == ("float32", [[1, 2, 3]])


def test_changing_a_result_does_not_change_the_defaults():
    get_module_config("gemm")["shapes"].clear()
    assert get_module_config("gemm")["shapes"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("benchmark: {round: 3}", "benchmark.round is not a setting; the keys there are rounds,"),
        ("modules: {conv: {}}", "modules.conv is not a setting"),
        ("modules: {gemm: {causal: true}}", "modules.gemm.causal is not a setting"),
        ("benchmark: {rounds: 0}", "benchmark.rounds is 0, but must be an integer from 1"),
        ("benchmark: {rounds: true}", "benchmark.rounds is True"),
        ("benchmark: {rounds: '3'}", "benchmark.rounds is '3'"),
        ("benchmark: {rounds: }", "benchmark.rounds is empty"),
        ("benchmark: {round_ms: .nan}", "benchmark.round_ms is nan"),
        ("benchmark: [1]", "benchmark is [1], but must be a mapping"),
        ("just text", "the top level is 'just text'"),
        ("modules: {gelu: {dtype: fp16}}", "modules.gelu.dtype is 'fp16', but must be one of"),
        ("modules: {gemm: {shapes: []}}", "modules.gemm.shapes is [], but must be a list"),
        ("modules: {gemm: {shapes: [1, 2, 3]}}", "shapes[0] is 1, but must be a list of 3"),
        ("modules: {gemm: {cpu_shapes: [[1, 2, 0]]}}", "cpu_shapes[0] is [1, 2, 0]"),
        ("modules: {gemm: {backends: [cublas]}}", "backends[0] is 'cublas'"),
        ("modules: {flash_attention: {shapes: [[1, 1, 1, 512]]}}", "head size of at most 256"),
        ("modules: {flash_attention: {causal: 1}}", "causal is 1, but must be true or false"),
        ("benchmark:\n  seed: 1\n  'seed': 2", "line 3: the key 'seed' appears twice"),
        ("benchmark:\n\tseed: 1", "line 2"),
        ("benchmark: &a {seed: *a}", "the alias *a is recursive"),
        ("benchmark: *a", "the alias *a has no anchor"),
        ("? [a]\n: 1", "a key must be a plain name"),
        ("benchmark: !!python/name:os.getcwd", "settings take no tags"),
        ("benchmark: {seed: 2024-13-45}", "month"),
        ("benchmark:\n---\nmodules:\n", "expected a single document"),
        ("# µs".encode("cp1252"), "is not text in UTF-8 or UTF-16"),
    ],
)
def test_a_mistake_names_the_file_and_the_place(write, content, message):
    path = write(content)
    for load in (load_benchmark_config, load_module_defaults):
        with pytest.raises(ValueError, match=f"^{re.escape(str(path))}.*{re.escape(message)}"):
            load(path)


def chain(first, link, length):
    links = (f"a{i + 1}: &a{i + 1} {link.replace('*', f'*a{i}')}" for i in range(length))
    return "\n".join([f"a0: &a0 {first}", *links])


TOO_MUCH = {
    "size": ("#" * 2**20 + "\n", "is larger than 1 MB"),
    "aliases": (chain("[]", "[*, *, *, *, *, *, *, *, *]", 20), "expand the file past 1 MB"),
    "merges": (chain("{x: 1}", "{<<: [*, *, *, *, *, *, *]}", 12), "expand the file past 1 MB"),
    "long text": (chain("x" * 10_000, f"[{'*, ' * 200}]", 1), "expand the file past 1 MB"),
    "nesting": ("[" * 100_000, "nest"),
    "indentation": ("".join(f"{' ' * i}a:\n" for i in range(40)), "nested more than 32 deep"),
    "nesting by aliases": (chain("[]", "[*]", 100), "nested more than 32 deep"),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_too_much_is_refused_at_once(write, case):
    content, message = TOO_MUCH[case]
    path, start = write(content), time.process_time()
    with pytest.raises(ValueError, match=rf"mine\.yaml.*{message}"):
        load_benchmark_config(path)
    assert time.process_time() - start < 2


def test_a_file_of_exactly_the_limit_is_read(write):
    assert load_benchmark_config(write("benchmark: {seed: 7}\n".ljust(2**20, "#"))).seed == 7


def test_a_missing_file_or_module_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.yaml"):
        load_benchmark_config(tmp_path / "absent.yaml")
    with pytest.raises(ValueError, match="module_name is 'conv', but must be one of gemm"):
        get_module_config("conv")
