"""`torch_kernels_common.files`, and each saver that is built on it."""

import contextlib
import errno
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import ort_bridge
import tvm_bridge
from torch_kernels.benchmark import BenchmarkReport
from torch_kernels_common.files import check_writable, without_folders, write_file

ROOT = Path(__file__).parents[2]
NOBODY = 65534


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_new_file_follows_the_umask_even_behind_a_dangling_link(path):
    link = path.with_name("link")
    link.symlink_to(path.name)
    umask = os.umask(0o027)
    try:
        write_file(link, "new")
    finally:
        os.umask(umask)
    assert link.is_symlink()
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o640)


def test_a_reader_keeps_the_old_file_and_the_new_one_its_owner(path):
    path.write_text("old")
    if os.geteuid() == 0:
        os.chown(path, NOBODY, NOBODY)
    before = path.stat()
    with path.open() as reader:
        write_file(path, "new")
        assert reader.read() == "old"
    assert (path.stat().st_uid, path.stat().st_gid) == (before.st_uid, before.st_gid)


@pytest.mark.parametrize("new", ["a", "longer than it was"])
def test_every_hard_link_gets_the_content(path, new):
    path.write_text("old")
    path.with_name("other").hardlink_to(path)
    write_file(path, new)
    assert [each.read_text() for each in path.parent.iterdir()] == [new, new]


@pytest.mark.parametrize("old", ["old", "old" * 100])
def test_a_failed_write_in_place_is_undone(path, old):
    path.write_text(old)
    path.with_name("other").hardlink_to(path)
    with pytest.raises(OSError, match="too large") as caught, files_of_at_most(100):
        write_file(path, "new" * 200)
    assert caught.value.errno == errno.EFBIG
    assert [each.read_text() for each in path.parent.iterdir()] == [old, old]


def test_permissions_are_those_of_open(path, monkeypatch):
    @contextlib.contextmanager
    def as_a_user():
        user = os.geteuid()
        os.seteuid(user or NOBODY)
        try:
            yield
        finally:
            os.seteuid(user)

    monkeypatch.chdir(path.parent)
    for name, mode in ("read-only", 0o444), ("writable", 0o666):
        Path(name).write_text("old")
        Path(name).chmod(mode)
    path.parent.chmod(0o555)
    with as_a_user():
        for refused in "read-only", "missing":
            with pytest.raises(PermissionError, match=f"cannot write {refused}"):
                check_writable(refused)
        write_file("writable", "new")
    path.parent.chmod(0o700)
    assert {x.name: x.read_text() for x in Path().iterdir()} == {
        "read-only": "old",
        "writable": "new",
    }


def test_a_loop_of_links_is_refused(path):
    path.symlink_to(path)
    with pytest.raises(OSError, match=r"cannot write .*symbolic links"):
        write_file(path, "new")


def test_stored_errors_lose_their_folders():
    text = 'File "/home/a b/run.py", line 3: x = a / b // c\nld -o /tmp/x/k.so -I/opt/cuda/include'
    assert without_folders(text) == 'File "run.py", line 3: x = a / b // c\nld -o k.so -Iinclude'


def negate(x, out):
    for i in range(len(x)):
        out[i] = -x[i]


@pytest.fixture(scope="module", params=["model", "kernel", "onnx", "gelu", "report"])
def save(request):
    layer, x = torch.nn.Linear(64, 64).eval(), torch.ones(1, 64)
    match request.param:
        case "model":
            return tvm_bridge.compile(layer, x, "llvm").save
        case "kernel":
            return lambda path: tvm_bridge.kernel(negate).save(path, "llvm")
        case "onnx":
            program = torch.export.export(layer.half(), (x.half(),))
            return lambda path: ort_bridge.export(program, (), path)
        case "gelu":
            return lambda path: ort_bridge.create_gelu_test_model(output_path=path)
    return BenchmarkReport().save_json


@pytest.mark.slow
def test_each_saver_treats_a_path_as_open_would_and_stores_none(save, path):
    link, pipe = path.with_name("link"), path.with_name("pipe")
    path.touch(mode=0o600)
    link.symlink_to(path)
    save(link)
    content = path.read_bytes()
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    for folder in ROOT, path.parents[2], Path(torch.__file__).parents[1]:
        assert bytes(folder) not in content

    os.mkfifo(pipe)
    received = []
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    save(pipe)
    reader.join(60)
    assert pipe.is_fifo()
    assert len(received[0]) == len(content) > 0

    with pytest.raises(OSError, match=r"cannot write .*too large"), files_of_at_most(64):
        save(link)
    assert path.read_bytes() == content
    assert sorted(path.parent.iterdir()) == [path, link, pipe]


@pytest.mark.slow
def test_saving_the_test_model_imports_no_torch(path):
    code = "import sys, ort_bridge; ort_bridge.create_gelu_test_model((1,), sys.argv[1])"
    command = [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", path]
    subprocess.run(command, cwd=ROOT, check=True)
    assert path.stat().st_size > 0
