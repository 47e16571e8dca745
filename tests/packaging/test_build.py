"""The decisions of the build, and CI's reading of ptxas."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from build_support import cuda, machine, staging
from build_support.command import replace_atomically
from build_support.ninja_file import NinjaFile
from tests.support.toolchain import ROOT, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA builds need Linux")


@pytest.fixture(autouse=True)
def _empty_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("FORCE_CUDA", "MAX_JOBS", "CUDA_HOME", "CUDA_PATH", "CXX"):
        monkeypatch.delenv(name, raising=False)


def write(path, text):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_script(path, body):
    script = write(path, f"#!/bin/sh\n{body}\n")
    script.chmod(0o755)
    return script


def install_nvcc(home, version):
    return write_script(f"{home}/bin/nvcc", f"echo 'Cuda compilation tools, release {version}, V1'")


@pytest.fixture
def no_system_toolkit(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "on_path/bin"))
    monkeypatch.setattr(cuda, "DEFAULT_CUDA_HOME", str(tmp_path / "default"))


@pytest.mark.parametrize(
    ("force", "gpu", "wanted"),
    [("", False, False), ("", True, True), ("1", False, True), ("0", True, False)],
)
def test_cuda_follows_the_gpu_unless_forced(monkeypatch, force, gpu, wanted):
    monkeypatch.setenv("FORCE_CUDA", force)
    monkeypatch.setattr(machine, "has_nvidia_gpu", lambda: gpu)
    assert cuda.wanted() is wanted
    assert (cuda.CUTLASS_REQUIREMENT in cuda.build_requirements()) is wanted


@pytest.mark.parametrize(
    ("name", "value", "read"),
    [("FORCE_CUDA", "yes", cuda.wanted), ("MAX_JOBS", "0", machine.job_count)],
)
def test_bad_setting_is_named(monkeypatch, name, value, read):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .*'{value}'"):
        read()


@pytest.mark.usefixtures("no_system_toolkit")
@pytest.mark.parametrize(
    ("version", "needs_wheel"), [(None, True), ("11.8", True), ("12.4", False), ("13.0", False)]
)
def test_nvcc_wheel_only_without_a_usable_nvcc(monkeypatch, version, needs_wheel):
    monkeypatch.setenv("FORCE_CUDA", "1")
    if version:
        install_nvcc("on_path", version)
    assert (cuda.TOOLKIT_REQUIREMENT in cuda.build_requirements()) is needs_wheel


@pytest.mark.usefixtures("no_system_toolkit")
def test_nvcc_search_order(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    for home in ("default", "on_path", "home"):
        nvcc = install_nvcc(home, "12.8")
        assert cuda.system_nvcc() == nvcc


@pytest.mark.parametrize(("free_gb", "jobs"), [(1, 1), (10, 3), (1000, 16)])
def test_cuda_jobs_fit_in_memory(monkeypatch, free_gb, jobs):
    monkeypatch.setenv("MAX_JOBS", "16")
    monkeypatch.setattr(machine, "free_memory", lambda: free_gb << 30)
    assert machine.cuda_job_count() == jobs


def test_staged_headers_are_stable_across_build_environments(monkeypatch):
    def stage_from(environment, version):
        record = f"{environment}/demo-{version}.dist-info"
        write(f"{record}/METADATA", f"Name: demo\nVersion: {version}\n")
        write(f"{record}/RECORD", "demo/include/demo.h,,\n")
        write(f"{environment}/demo/include/demo.h", version)
        monkeypatch.syspath_prepend(Path(environment).absolute())
        header = staging.stage(["demo"], "demo/include") / "demo.h"
        return header, header.stat().st_mtime_ns, header.read_text()

    first = stage_from("first", "1.0")
    assert stage_from("second", "1.0") == first
    assert stage_from("third", "2.0")[2] == "2.0"


def test_missing_build_requirement_is_named():
    with pytest.raises(RuntimeError, match="needs the package not-installed"):
        staging.stage(["not-installed"], "include")


def test_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="install no-such-compiler, or set CXX"):
        NinjaFile(Path(), nvcc=None)


def test_replacing_a_product_spares_its_readers():
    installed = write("package/library", "old")
    with installed.open() as reader:
        replace_atomically(write("build/library", "new"), installed)
        assert reader.read() == "old"
    assert installed.read_text() == "new"
    assert list(installed.parent.iterdir()) == [installed]


def test_only_a_changed_header_rebuilds():
    write("value.h", "constexpr int kValue = 1;")
    write("user.cpp", '#include "value.h"\nint value() { return kValue; }')
    write("bystander.cpp", "int other() { return 0; }")
    ninja = NinjaFile(Path(), nvcc=None)
    for source in ("user.cpp", "bystander.cpp"):
        ninja.compile(Path(source), [])
    ninja.write()
    run("ninja")
    assert "no work to do" in run("ninja")

    write("value.h", "constexpr int kValue = 2;")
    assert run("ninja").splitlines() == ["[1/1] CXX user.cpp"]


@pytest.mark.skipif(shutil.which("ninja") is None, reason="ninja is not installed")
def test_nvcc_errors_are_shown_and_its_report_is_kept(monkeypatch):
    monkeypatch.setenv("CCACHE_DISABLE", "1")
    nvcc = write_script("nvcc", "printf 'ptxas info : 8 registers\\nerror: typo\\n' >&2; exit 2")
    write("kernel.cu", "")
    ninja = NinjaFile(Path(), nvcc)
    ninja.compile(Path("kernel.cu"), [])
    ninja.write()
    result = subprocess.run(["ninja"], capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "error: typo" in result.stdout
    assert "8 registers" not in result.stdout
    assert "8 registers" in Path("kernel.cu.o.ptxas").read_text()


def report(spilled_bytes=0, note=""):
    return (
        f"ptxas info    : {note}\n"
        "ptxas info    : Function properties for _Z4gemm\n"
        f"    8 bytes stack frame, {spilled_bytes} bytes spill stores, 0 bytes spill loads\n"
    )


@pytest.mark.parametrize(
    ("source", "text", "complaint"),
    [
        ("gemm_sm90.cu", report(), None),
        ("gelu.cu", report(spilled_bytes=16), None),
        ("gemm_sm90.cu", report(spilled_bytes=16), "_Z4gemm: 16 bytes spill stores"),
        ("gemm_sm90.cu", report(note="Potential Performance Loss: wgmma"), "Loss: wgmma"),
        ("gemm_sm90.cu", report(note="'setmaxnreg' ignored"), "'setmaxnreg' ignored"),
        ("gemm_sm90.cu", "", "name no function"),
        ("gemm_sm90.cu", None, "no ptxas report"),
    ],
    ids=["clean", "other spill", "spill", "serialised", "setmaxnreg", "empty", "missing"],
)
def test_ptxas_check(capsys, source, text, complaint):
    write(f"csrc/{source}", "")
    if text is not None:
        write(f"build/native/cuda-13.0/csrc/{source}.o.ptxas", text)
    status = runpy.run_path(str(ROOT / ".ci/check_ptxas.py"))["main"]()
    assert status == (1 if complaint else 0)
    assert (complaint or "no Hopper spill") in capsys.readouterr().out
